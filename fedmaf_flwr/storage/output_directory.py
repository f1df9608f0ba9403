"""Private, locked output directories and files, whose results are replaced only when complete."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.files import (
    TEMPORARY_SUFFIX,
    compute_file_digest,
    write_atomically,
    write_text,
)
from fedmaf_flwr.storage.ownership import (
    OutputDirectory,
    OutputKind,
    check_directory_kind,
    create_earlier_results_error,
    digest_directory_entry,
    remove_unused_directory,
)
from fedmaf_flwr.storage.paths import restrict_to_owner

__all__ = [
    "OutputDirectory",
    "OutputKind",
    "acquire_lock",
    "exclude_newer_files",
    "open_output_directory",
    "stage_output_directory",
    "stage_output_file",
]

LOCK_FILE = ".launch.lock"


@contextmanager
def open_output_directory(
    path: Path, kind: OutputKind, *, record_writes: bool = True, lock_timeout_seconds: float = 0
) -> Iterator[OutputDirectory]:
    """Create or reopen `path` as a private, locked directory for results of `kind`.

    Without `record_writes`, the caller calls `start_recording` before it writes in place. If
    nothing is written, no new file or directory is left. Raises InputError if `path` belongs to
    something else or is still in use after `lock_timeout_seconds`.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"--out '{path}' is a file. Name a directory.")
    check_directory_kind(path, kind)
    new_directories = [parent for parent in (path, *path.parents) if not parent.exists()]
    with acquire_lock(path, LOCK_FILE, lock_timeout_seconds), ExitStack() as stack:
        stack.callback(remove_unused_directory, path, new_directories)
        output = OutputDirectory(path, kind)
        output.recover_interrupted_write()
        if not (kind.allows_other_files and output.list_other_files()):
            restrict_to_owner(path)
        if record_writes and (kind.result_pattern or kind.state_pattern):
            output.start_recording()
        try:
            yield output
        finally:
            with suppress(OSError):  # On a full disk, the next command completes the record.
                OutputDirectory(path, kind).finish_recording()


@contextmanager
def stage_output_directory(
    path: Path,
    kind: OutputKind,
    *,
    force: bool,
    inputs: Iterable[Path] = (),
    keep_partial: bool = False,
) -> Iterator[Path]:
    """Yield a staging directory whose content becomes the results in `path` on a normal exit.

    Earlier results of `kind` are replaced only with `force`, and never if one of the command's
    `inputs` is among them. `keep_partial` is as for `OutputDirectory.stage_results`.
    """
    with _convert_write_errors(path), open_output_directory(path, kind) as output:
        own_files = output.list_own_files()
        if not kind.allows_other_files:
            output.check_no_other_files()
            if own_files and not force:
                raise create_earlier_results_error(path)
            output.check_unmodified()
        own_paths = {(path / name).resolve() for name in own_files}
        own_paths |= {parent for own_path in own_paths for parent in own_path.parents}
        for input_path in map(Path.resolve, inputs):
            is_shared = kind.allows_other_files and input_path.is_dir()
            if input_path in own_paths and input_path.is_relative_to(path) and not is_shared:
                raise InputError(
                    f"--force would remove the input '{input_path}'. Choose another --out."
                )
        with output.stage_results(force=force, keep_partial=keep_partial) as staging_directory:
            yield staging_directory


@contextmanager
def stage_output_file(
    path: Path, *, force: bool, is_legacy_file: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """Yield a temporary path that becomes the private file `path` on a normal exit.

    An existing file is replaced only with `force`, and only if a hidden file beside it records its
    digest or, without such a record, `is_legacy_file` recognises its content.
    """
    record_path = path.with_name(f".{path.name}.sha256")

    def check_replaceable() -> list[str]:
        if not path.exists(follow_symlinks=False):
            return []
        digest = digest_directory_entry(path)
        if record_path.is_file():
            is_own = digest.encode() in record_path.read_bytes().split()
        else:
            is_own = path.is_file() and is_legacy_file is not None and is_legacy_file(path)
        if not is_own:
            raise InputError(
                f"'{path}' exists, and this command did not write it or it changed afterwards. "
                "Name a new file."
            )
        if not force:
            raise InputError(f"'{path}' holds earlier results. Name a new file, or add --force.")
        return [digest]

    with _convert_write_errors(path):
        check_replaceable()
        with write_atomically(path) as temporary_path:
            restrict_to_owner(temporary_path)
            yield temporary_path
            # The record lists both digests, so it is valid before and after the rename.
            digests = [*check_replaceable(), compute_file_digest(temporary_path)]
            write_text(record_path, "\n".join(digests) + "\n")
        restrict_to_owner(path)


def exclude_newer_files(
    directory: Path, names: Iterable[str], last_written: str, tolerance_seconds: int = 0
) -> list[str]:
    """Return the `names` in `directory` that are at most `tolerance_seconds` newer than the file
    `last_written`, which release 0.1 wrote after them."""
    end_time = (directory / last_written).stat().st_mtime_ns + tolerance_seconds * 10**9
    return [
        name
        for name in names
        if (directory / name).exists() and (directory / name).lstat().st_mtime_ns <= end_time
    ]


@contextmanager
def acquire_lock(directory: Path, name: str, timeout_seconds: float = 0) -> Iterator[None]:
    """Hold the lock file `name` in `directory`, waiting for up to `timeout_seconds`."""
    lock = FileLock(directory / name, timeout=timeout_seconds)
    with _convert_write_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another command is using '{directory}'. Wait for it to end, or choose another "
                "--out."
            ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename and not _is_related_path(Path(error.filename), path):
            raise
        raise InputError(
            f"'{path}' cannot be written: {error.strerror or error}. Free disk space, or choose "
            "another output path."
        ) from None


def _is_related_path(failed_path: Path, output_path: Path) -> bool:
    """Return whether `failed_path` was accessed to write `output_path`, and is not an input."""
    return (
        failed_path.is_relative_to(output_path)
        or output_path.is_relative_to(failed_path)
        or failed_path.suffix == TEMPORARY_SUFFIX
    )
