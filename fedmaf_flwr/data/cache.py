"""The on-disk cache of preprocessed scans: one file for each scan, named by its digest.

DIRECTORY/v2-160px-head-blood/DIGEST.safetensors     pixels, for one preprocessing
DIRECTORY/v2-160px-head-blood/DIGEST.features-*      features of the frozen backbone
DIRECTORY/sources/*.json                             the digests that each data set had
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from fedmaf_flwr.config.schema import PreprocessingSettings
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import MAX_DECODER_THREADS, Cohort, Scan
from fedmaf_flwr.storage.files import write_atomically, write_text
from fedmaf_flwr.storage.tensors import open_tensor_file, read_tensor_file

if TYPE_CHECKING:
    from torch import Tensor

# Increment it whenever decoding, windowing or resizing changes.
CACHE_FORMAT = 2
_VARIANT_PATTERN = re.compile(r"v[0-9]+-[0-9]+px-.+")
# The leading dot matches the temporary file of an interrupted write.
_ENTRY_PATTERN = re.compile(r"\.?(?P<digest>[^.]+)\.(safetensors|features-).*")


@dataclass(frozen=True)
class ScanCache:
    """The entries under `directory` for one choice of preprocessing `settings`."""

    directory: Path
    settings: PreprocessingSettings

    def get_path(self, scan: Scan) -> Path:
        """Return the path of the entry for `scan`, whether or not it exists."""
        settings = self.settings
        variant = (
            f"v{CACHE_FORMAT}-{settings.image_size}px-{settings.frame}-{settings.second_window}"
        )
        if settings.slice_thickness is not None:
            variant += f"-{settings.slice_thickness}mm"
        return self.directory / variant / f"{scan.digest}.safetensors"

    def load_pixels(self, scan: Scan) -> "dict[str, Tensor]":
        """Memory-map the tensors that `resize_pixels` returned for `scan`."""
        return read_tensor_file(self.get_path(scan), "pt")

    def has_scan(self, scan: Scan) -> bool:
        """Return whether the entry for `scan` exists and is complete."""
        try:
            with open_tensor_file(self.get_path(scan), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def add_scans(self, cohort: Cohort, scans: Sequence[Scan]) -> None:
        """Decode and store those of `scans` that are not cached, with the loaders of `cohort`."""
        # Imported here because eviction must not wait for torch.
        from safetensors.torch import save_file
        from torch import get_num_threads

        from fedmaf_flwr.data.preprocessing import resize_pixels

        def add_scan(scan: Scan) -> None:
            tensors = resize_pixels(cohort.loaders[scan.id](), self.settings)
            _create_private_subdirectory(self.get_path(scan).parent)
            with write_atomically(self.get_path(scan)) as temporary_path:
                save_file(tensors, temporary_path)

        with (
            _translate_write_errors(self.directory),
            ThreadPoolExecutor(min(get_num_threads(), MAX_DECODER_THREADS)) as pool,
        ):
            list(pool.map(add_scan, [scan for scan in scans if not self.has_scan(scan)]))


def retain_scans(cache_directory: Path, scans: Iterable[Scan]) -> int:
    """Delete the entries of all but `scans` from a `cache_directory` that serves one data set.

    Returns the number of files deleted.
    """
    digests = {scan.digest for scan in scans}
    with _translate_write_errors(cache_directory):
        return _delete_entries(cache_directory, lambda digest: digest not in digests)


def evict_withdrawn_scans(
    cache_directory: Path, scans_by_source: dict[Path, Sequence[Scan]], label_sheet: Path | None
) -> int:
    """Delete from a shared `cache_directory` the scans that have left their data set.

    `scans_by_source` maps the path of each data set that was just read, with `label_sheet`, to
    its scans. A scan is withdrawn if the last such read found it and this one did not, or if its
    data set no longer exists. It stays cached while another data set has it.

    Returns the number of files deleted.
    """
    with _translate_write_errors(cache_directory):
        records = _read_source_records(cache_directory)
        updated = {
            path: _SourceRecord(record.source, record.digests if _is_present(record) else set())
            for path, record in records.items()
        }
        for source, scans in scans_by_source.items():
            key = hashlib.sha256(os.fsencode(f"{source}\0{label_sheet}")).hexdigest()
            path, digests = cache_directory / "sources" / f"{key}.json", {s.digest for s in scans}
            withdrawn = records[path].digests - digests if path in records else set()
            for record in updated.values():  # The same data set, read with other label sheets.
                if record.source == str(source):
                    record.digests = record.digests - withdrawn
            updated[path] = _SourceRecord(str(source), digests)

        evicted = _collect_digests(records.values()) - _collect_digests(updated.values())
        # The records change last, so that the next call repeats an interrupted eviction.
        deleted_count = _delete_entries(cache_directory, evicted.__contains__) if evicted else 0
        for path, record in updated.items():
            if not record.digests:
                path.unlink(missing_ok=True)
            elif record != records.get(path):
                _create_private_subdirectory(path.parent)
                content = {"source": record.source, "digests": sorted(record.digests)}
                write_text(path, json.dumps(content))
        return deleted_count


@dataclass
class _SourceRecord:
    source: str
    digests: set[str]


def _read_source_records(cache_directory: Path) -> dict[Path, _SourceRecord]:
    records = {}
    for path in cache_directory.glob("sources/*.json"):
        # Another run may have just deleted the file. A damaged one is replaced by the next read.
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            content = json.loads(path.read_bytes())
            records[path] = _SourceRecord(str(content["source"]), set(content["digests"]))
    return records


def _is_present(record: _SourceRecord) -> bool:
    return os.path.exists(record.source)  # noqa: PTH110 - Path.exists can raise PermissionError.


def _collect_digests(records: Iterable[_SourceRecord]) -> set[str]:
    return {digest for record in records for digest in record.digests}


def _delete_entries(cache_directory: Path, is_evicted: Callable[[str], bool]) -> int:
    """Delete each entry, of any preprocessing, whose digest `is_evicted`. Return the count."""
    paths = [
        path
        for path in cache_directory.glob("v*/*")
        if _VARIANT_PATTERN.fullmatch(path.parent.name)
        and (match := _ENTRY_PATTERN.fullmatch(path.name))
        and is_evicted(match["digest"])
    ]
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def _create_private_subdirectory(path: Path) -> None:
    """Create `path` and the cache directory above it for the owner alone: they hold scans."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def _translate_write_errors(cache_directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The cache '{cache_directory}' cannot be written ({error}). "
            "Free some disk space, or choose another directory with cache_dir=DIR."
        ) from None
