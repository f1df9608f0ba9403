"""The entry point of the readers: from a data directory to a labelled cohort."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedmaf_flwr.config.schema import Config, LabelSettings
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.image_io.label_sheet import read_labels
from fedmaf_flwr.image_io.labelling import label_scans
from fedmaf_flwr.image_io.scan_index import ScanIndex, open_scan_index
from fedmaf_flwr.image_io.source import DiscoveredScans
from fedmaf_flwr.scans.cohort import Cohort
from fedmaf_flwr.text import escape_text


def read_cohort(data_path: Path | None, config: Config) -> Cohort:
    """Read the labelled scans under `data_path`, or generate `config`'s phantom if it is None."""
    if data_path is not None:
        with open_scan_index(get_index_directory(config), data_path) as index:
            _, cohort = read_directory(data_path, config.label_settings, index=index)
        return require_scans(cohort, data_path)
    if config.labels:
        raise InputError("A label sheet needs its scans. Add --data DIR.")
    from fedmaf_flwr.phantom.cohort import generate_phantom_cohort

    return generate_phantom_cohort(config.phantom)


def read_directory(
    data_path: Path,
    settings: LabelSettings,
    *,
    allow_unlabelled: bool = False,
    index: ScanIndex | None = None,
) -> tuple[DiscoveredScans, Cohort]:
    """Find the scans under `data_path` and label them according to `settings`.

    With `allow_unlabelled`, a directory that has no labels at all keeps its scans. With
    `index`, only the files that changed since it was saved are decoded.
    """
    with translate_os_errors():
        discovered = find_scans(data_path, settings.labels, index)
        entries = read_labels(discovered.sheet_path) if discovered.sheet_path else []
        cohort = label_scans(discovered, entries, settings, allow_unlabelled=allow_unlabelled)
    return discovered, cohort


def get_index_directory(config: Config) -> Path | None:
    """Return the cache directory of `config`, or None for an account that has none."""
    try:
        return config.cache_directory
    except InputError:
        return None


def require_scans(cohort: Cohort, data_path: Path) -> Cohort:
    """Return `cohort`, or raise InputError with the first exclusion if `data_path` gave no scan."""
    if cohort.scans:
        return cohort
    exclusions = sorted(cohort.excluded, key=lambda exclusion: exclusion.kind != "scan")
    first_exclusion = f" Excluded: {exclusions[0]}" if exclusions else ""
    raise InputError(
        f"'{data_path}' has no usable scan with labels.{first_exclusion} "
        "`fedmaf check` lists what was found, and why each item was excluded."
    )


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Re-raise an OSError as an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"'{escape_text(str(error.filename))}' cannot be read: {error.strerror}. "
            "Check the path and its permissions."
        ) from None
