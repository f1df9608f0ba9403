"""The audit of a data directory. It reads the data through the same code as training."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.image_io.cohort_reader import get_index_directory, read_directory
from fedmaf_flwr.image_io.scan_index import open_scan_index
from fedmaf_flwr.image_io.source import (
    DiscoveredScans,
    InvalidScanError,
    ScanSource,
    map_in_threads,
)
from fedmaf_flwr.scans.cohort import Cohort, describe_cohort
from fedmaf_flwr.text import escape_text

_NO_LABELS_WARNING = (
    "There are no labels, so these scans can go to `fedmaf predict`, but not to training. "
    "Name a sheet in --labels, or add masks."
)


@dataclass(frozen=True)
class DataAudit:
    """A cohort, and the summary that `fedmaf check --json` prints."""

    cohort: Cohort
    summary: dict[str, Any]


def audit_data(data_path: Path, config: Config) -> DataAudit:
    """Read `data_path` with `config`'s label settings, and count what is used and excluded."""
    with open_scan_index(get_index_directory(config), data_path) as index:
        discovered, cohort = read_directory(
            data_path, config.label_settings, allow_unlabelled=True, index=index
        )
        sources_by_id = {source.id: source for source in discovered.sources}
        sources = [sources_by_id[scan.id] for scan in cohort.scans]
        pixel_warnings = map_in_threads(partial(_inspect_scan, discovered), sources)
    warnings = [_NO_LABELS_WARNING] if cohort.scans and not cohort.labelled else []
    warnings += chain(cohort.warnings, *pixel_warnings)
    summary = describe_cohort(cohort)
    used = {unit: summary[unit] for unit in ("scans", "slices")}
    excluded = {
        "scans": sum(exclusion.kind == "scan" for exclusion in cohort.excluded),
        "slices": sum(exclusion.slices for exclusion in cohort.excluded),
    }
    summary |= {
        "labelled": cohort.labelled,
        "sheet": discovered.sheet_path and escape_text(discovered.sheet_path.name),
        "found": {unit: used[unit] + excluded[unit] for unit in used},
        "used": used,
        "left_out": excluded,
        "warnings": warnings,
        "notes": list(cohort.notes),
        "series": {source.id: source.description for source in sources if source.description},
    }
    return DataAudit(cohort, summary)


def _inspect_scan(discovered: DiscoveredScans, source: ScanSource) -> list[str]:
    try:
        warnings = discovered.inspect_scan(source)
    except InvalidScanError as error:
        warnings = [f"{error} Training stops at this scan."]
    return [f"Scan {source.id}: {warning}" for warning in warnings]
