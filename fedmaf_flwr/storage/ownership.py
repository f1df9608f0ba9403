"""Ownership of the files in an output directory.

A manifest in the directory records each file that the command wrote, with its digest. No other
file is replaced or deleted, and neither is a recorded file whose content has changed since.
"""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.storage.files import (
    JOURNAL_FILE,
    TEMPORARY_SUFFIX,
    compute_file_digest,
    create_journal,
    read_journal_digests,
    write_json,
)
from fedmaf_flwr.storage.formats import StoredFormat
from fedmaf_flwr.storage.paths import list_files, restrict_to_owner

MANIFEST_FORMAT = StoredFormat("output manifest")
MANIFEST_FILE = ".fedmaf-manifest.json"
_STAGING_DIRECTORY = f".staging{TEMPORARY_SUFFIX}"
# Left by a killed `write_atomically`, or by safetensors inside it.
_TEMPORARY_FILE_PATTERN = re.compile(
    rf"(.*/)?\.(.+\.[0-9a-f]{{8}}{re.escape(TEMPORARY_SUFFIX)}|tmp[A-Za-z0-9]{{6}})"
)
_IGNORED_FILE_PATTERN = re.compile(
    rf"{re.escape(MANIFEST_FILE)}|\.(launch|server|study)\.lock|(.*/)?(\.nfs\w+|\.DS_Store)"
    rf"|{re.escape(JOURNAL_FILE)}|{_TEMPORARY_FILE_PATTERN.pattern}"
)
_UNCHECKED = ""  # The digest of a state file.


@dataclass(frozen=True)
class OutputKind:
    """What one command keeps in its output directory.

    Attributes:
        name: The noun for the results, in the manifest and in messages.
        find_legacy_files: Lists the command's files in a directory of release 0.1, which wrote
            no manifest. It must recognise them by their content.
        result_pattern: Results that the command writes in place, without staging.
        state_pattern: Working files that it writes in place. Their content is not checked, since
            users restore them from backups.
        nested_directory: A subdirectory that holds output directories of its own.
        allows_other_files: Whether the results may be added to a directory with other files.
    """

    name: str
    find_legacy_files: Callable[[Path], Iterable[str]] | None = None
    result_pattern: str = ""
    state_pattern: str = ""
    nested_directory: str = ""
    allows_other_files: bool = False


class _Manifest(BaseModel):
    format: int = MANIFEST_FORMAT.version
    kind: str
    files: dict[str, str]  # SHA-256 by relative name.
    # Journal entries, from which the next command recovers if this one is killed.
    staged_files: dict[str, str] | None = None
    stamps_before_writing: dict[str, tuple[int, int]] | None = None


class OutputDirectory:
    """The results of `kind` in `path`. The caller holds the lock of `open_output_directory`."""

    def __init__(self, path: Path, kind: OutputKind) -> None:
        self.path, self.kind = path, kind
        self._manifest = _load_manifest(path, kind)

    def list_own_files(self) -> list[str]:
        """Return the recorded files that still exist."""
        return [name for name in _list_content(self.path, self.kind) if name in self._files]

    def list_other_files(self) -> list[str]:
        """Return the files that the command did not write."""
        return [name for name in _list_content(self.path, self.kind) if name not in self._files]

    def list_unmodified_files(self) -> list[str]:
        """Return the recorded files that are safe to delete."""
        return [name for name in self.list_own_files() if self._is_unmodified(name)]

    def check_unmodified(self) -> None:
        """Raise InputError if writing results would replace a file that the user wrote."""
        in_place_pattern = f"{self.kind.result_pattern}|{self.kind.state_pattern}"
        conflicts = (
            name for name in self.list_other_files() if re.fullmatch(in_place_pattern, name)
        )
        self._check_replaceable([*self.list_own_files(), *conflicts])

    def check_no_other_files(self) -> None:
        """Raise InputError if the directory holds a file that the command did not write."""
        if other_files := self.list_other_files():
            raise InputError(
                f"--out '{self.path}' holds {format_truncated_list(other_files, 4)}, which this "
                "command did not write. Move them away, or choose a new or an empty directory."
            )

    def start_recording(self) -> None:
        """Attribute to the command the files that any process writes in place from now on."""
        if self.kind.result_pattern:
            create_journal(self.path, self.kind.result_pattern)
        self._manifest.stamps_before_writing = self._collect_stamps()
        self._save_manifest()

    def finish_recording(self, *, was_interrupted: bool = False) -> None:
        """Record the files that were written in place since `start_recording`, if it was called.

        If the command `was_interrupted`, the user may have written files since. A result is then
        recorded only if the journal has its digest.
        """
        if (previous_stamps := self._manifest.stamps_before_writing) is None:
            return
        written_files = [
            name
            for name, stamp in self._collect_stamps().items()
            if previous_stamps.get(name) != stamp
        ]
        existing_files = {name: self._files[name] for name in self.list_own_files()}
        digests = _digest_files(self.path, self.kind, written_files)
        if was_interrupted:
            own_digests = {_UNCHECKED, *read_journal_digests(self.path)}
            digests = {name: digest for name, digest in digests.items() if digest in own_digests}
        self._manifest.files = existing_files | digests
        self._manifest.stamps_before_writing = None
        self._save_manifest()
        (self.path / JOURNAL_FILE).unlink(missing_ok=True)

    def copy_to_nested_directory(self, marker_file: str) -> None:
        """Atomically create the nested directory with the recorded files and `marker_file`."""
        staging_directory, own_files = self.path / _STAGING_DIRECTORY, self.list_own_files()
        staging_directory.mkdir(mode=0o700)
        for name in own_files:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (staging_directory / name).hardlink_to(self.path / name)
            except OSError:  # The file system has no hard links.
                shutil.copy2(self.path / name, staging_directory / name)
        (staging_directory / marker_file).touch()
        files = {name: self._files[name] for name in own_files} | {marker_file: _UNCHECKED}
        manifest = _Manifest(kind=self.kind.name, files=files)
        write_json(staging_directory / MANIFEST_FILE, manifest.model_dump())
        staging_directory.rename(self.path / self.kind.nested_directory)

    @contextmanager
    def stage_results(self, *, force: bool = True, keep_partial: bool = False) -> Iterator[Path]:
        """Yield an empty directory whose content replaces the earlier results on a normal exit.

        Without `force`, only identical results are replaced. With `keep_partial`, the content is
        also kept after an exception, unless that would replace earlier results.
        """
        staging_directory = self.path / _STAGING_DIRECTORY
        staging_directory.mkdir(mode=0o700)
        try:
            try:
                yield staging_directory
            except BaseException:
                if keep_partial and not self.list_own_files():
                    self._commit_staged_files(force)
                raise
            self._commit_staged_files(force)
        finally:
            if self._manifest.staged_files is None:
                shutil.rmtree(staging_directory, ignore_errors=True)

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete the files `names`, in order, and the directories that this leaves empty."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def recover_interrupted_write(self) -> None:
        """Complete or undo what a killed command left unfinished."""
        if self._manifest.staged_files is not None:
            self._apply_staged_files(self._manifest.staged_files)
        shutil.rmtree(self.path / _STAGING_DIRECTORY, ignore_errors=True)
        self.finish_recording(was_interrupted=True)

    def remove_temporary_files(self) -> None:
        """Delete what killed writers left. No other process may be writing to the directory."""
        names = list_files(self.path, (_STAGING_DIRECTORY, self.kind.nested_directory))
        for name in filter(_TEMPORARY_FILE_PATTERN.fullmatch, names):
            (self.path / name).unlink(missing_ok=True)

    @property
    def _files(self) -> dict[str, str]:
        return self._manifest.files

    def _check_replaceable(self, names: Iterable[str]) -> None:
        if modified_files := [name for name in names if not self._is_unmodified(name)]:
            raise InputError(
                f"--out '{self.path}' holds {format_truncated_list(modified_files, 4)}, which "
                "this command did not write or which changed afterwards. Such a file is never "
                "replaced. Move it away, or choose another --out."
            )

    def _is_unmodified(self, name: str) -> bool:
        expected_digest = self._files.get(name)
        return expected_digest == _UNCHECKED or expected_digest == digest_directory_entry(
            self.path / name
        )

    def _commit_staged_files(self, force: bool) -> None:
        staging_directory = self.path / _STAGING_DIRECTORY
        staged_files = {
            name: digest_directory_entry(staging_directory / name)
            for name in list_files(staging_directory)
        }
        replaced_files = self._list_replaced_files(staged_files)
        self._check_replaceable(replaced_files)
        if replaced_files and not force:
            raise create_earlier_results_error(self.path)
        self._manifest.staged_files = staged_files
        self._save_manifest()
        self._apply_staged_files(staged_files)

    def _list_replaced_files(self, staged_files: dict[str, str]) -> list[str]:
        """Return the existing files whose content is lost when `staged_files` are committed."""
        staged_parents = {str(parent) for name in staged_files for parent in Path(name).parents}
        return [
            name
            for name in _list_content(self.path, self.kind)
            if (
                name in staged_files
                and staged_files[name] != digest_directory_entry(self.path / name)
            )
            or (name not in staged_files and (self._files.get(name) or name in staged_parents))
        ]

    def _apply_staged_files(self, staged_files: dict[str, str]) -> None:
        """Move the staged files into the directory. Safe to repeat after an interruption."""
        replaced_files = self._list_replaced_files(staged_files)
        self._check_replaceable(replaced_files)
        self.remove_files(name for name in replaced_files if name not in staged_files)
        staging_directory = self.path / _STAGING_DIRECTORY
        for name in list_files(staging_directory):
            if self.kind.allows_other_files:  # The directory itself may be public.
                restrict_to_owner(staging_directory / name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).replace(self.path / name)
        state_files = {name: digest for name, digest in self._files.items() if not digest}
        self._manifest.files, self._manifest.staged_files = state_files | staged_files, None
        self._save_manifest()

    def _collect_stamps(self) -> dict[str, tuple[int, int]]:
        """Return the size and modification time of each file that may be written in place."""
        pattern = f"{self.kind.result_pattern}|{self.kind.state_pattern}"
        stamps = {}
        for name in _list_content(self.path, self.kind):
            if re.fullmatch(pattern, name):
                with suppress(FileNotFoundError):
                    status = (self.path / name).lstat()
                    stamps[name] = (status.st_size, status.st_mtime_ns)
        return stamps

    def _save_manifest(self) -> None:
        write_json(self.path / MANIFEST_FILE, self._manifest.model_dump())


def create_earlier_results_error(path: Path) -> InputError:
    """Return the error for results in `path` that only --force may replace."""
    return InputError(f"--out '{path}' holds earlier results. Choose another, or add --force.")


def check_directory_kind(path: Path, kind: OutputKind) -> None:
    """Raise InputError if `path` holds files but no results of `kind`. Writes nothing."""
    if (path / MANIFEST_FILE).exists():
        _load_manifest(path, kind)
    elif path.exists() and not kind.allows_other_files and not _find_legacy_files(path, kind):
        # A large directory of the user's is refused by its top level, without a full listing.
        entries = sorted(path.iterdir())
        names = [
            entry.name
            for entry in entries
            if entry.name not in (_STAGING_DIRECTORY, kind.nested_directory)
            and not _IGNORED_FILE_PATTERN.fullmatch(entry.name)
            and not (entry.is_dir() and not any(entry.iterdir()))
        ]
        if names:
            raise InputError(
                f"--out '{path}' is not a {kind.name} directory, and holds "
                f"{format_truncated_list(names, 4)}. Choose a new or an empty directory."
            )


def list_unedited_results(path: Path) -> list[Path]:
    """Return the results of any command in `path` that are unchanged since it wrote them."""
    if not (path / MANIFEST_FILE).is_file():
        return []
    remedy = "Restore it from a copy, or move its directory away."
    manifest = MANIFEST_FORMAT.read_file(path / MANIFEST_FILE, _Manifest, remedy)
    return [
        path / name
        for name, digest in manifest.files.items()
        if digest and digest == digest_directory_entry(path / name)
    ]


def remove_unused_directory(path: Path, new_directories: list[Path]) -> None:
    """If `path` holds no results, delete its manifest and locks, then the `new_directories`."""
    with suppress(OSError):
        entries = list(path.iterdir())
        if all(_IGNORED_FILE_PATTERN.fullmatch(entry.name) for entry in entries):
            for entry in entries:
                if entry.name in (MANIFEST_FILE, JOURNAL_FILE) or entry.suffix == ".lock":
                    entry.unlink()
            for directory in new_directories:
                directory.rmdir()


def _load_manifest(path: Path, kind: OutputKind) -> _Manifest:
    if not (path / MANIFEST_FILE).exists():
        legacy_files = _digest_files(path, kind, _find_legacy_files(path, kind))
        return _Manifest(kind=kind.name, files=legacy_files)
    remedy = "Restore it from a copy, or choose another --out."
    manifest = MANIFEST_FORMAT.read_file(path / MANIFEST_FILE, _Manifest, remedy)
    if manifest.kind == kind.name:
        return manifest
    if _list_content(path, kind):
        raise InputError(
            f"--out '{path}' holds the results of another command ({manifest.kind}). "
            "Choose a new or an empty directory."
        )
    return _Manifest(kind=kind.name, files={})


def _find_legacy_files(path: Path, kind: OutputKind) -> list[str]:
    if kind.find_legacy_files is None or not (names := set(kind.find_legacy_files(path))):
        return []
    return [name for name in _list_content(path, kind) if name in names]


def _list_content(path: Path, kind: OutputKind) -> list[str]:
    names = list_files(path, (_STAGING_DIRECTORY, kind.nested_directory))
    return [name for name in names if not _IGNORED_FILE_PATTERN.fullmatch(name)]


def _digest_files(path: Path, kind: OutputKind, names: Iterable[str]) -> dict[str, str]:
    return {
        name: _UNCHECKED
        if re.fullmatch(kind.state_pattern, name)
        else digest_directory_entry(path / name)
        for name in names
    }


def digest_directory_entry(path: Path) -> str:
    """Return the digest of `path` if it is a regular file, and otherwise a placeholder."""
    return compute_file_digest(path) if path.is_file() and not path.is_symlink() else "special"
