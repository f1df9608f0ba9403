"""Tables that describe an assignment (the paper's Tables 3 and 4), and the table of slices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedmaf_flwr.data.assignment import Assignment, get_patient_ids
from fedmaf_flwr.data.split import PARTS
from fedmaf_flwr.scans.cohort import Scan, count_positive_slices, count_slices
from fedmaf_flwr.scans.subtypes import SUBTYPES

if TYPE_CHECKING:
    import pandas as pd

Table = list[dict[str, object]]
# Listed so that a table with no rows has the same columns.
_SLICE_COLUMNS = (
    "patient",
    "scan",
    "slice",
    "label",
    *SUBTYPES,
    "has_mask",
    "age",
    "sex",
    "position",
    "scan_subtypes",
)


def build_split_table(assignment: Assignment) -> Table:
    """Return Table 3: the counts of patients, slices and subtypes in each part of `assignment`."""
    return [{"part": part} | _count_labels(getattr(assignment, part)) for part in PARTS]


def build_partition_table(assignment: Assignment) -> Table:
    """Return Table 4: the same counts for the training patients of each site of `assignment`."""
    return [
        {"site": name}
        | _count_labels(site.train)
        | {
            "validation_patients": len(get_patient_ids(site.validation)),
            "metadata": any(scan.has_metadata for scan in site.train),
        }
        for name, site in assignment.sites.items()
    ]


def compute_slice_positions(slice_count: int) -> list[float]:
    """Return `slice_count` evenly spaced positions from 0 to 1, or 0.5 for a single slice."""
    if slice_count <= 1:
        return [0.5]
    return [index / (slice_count - 1) for index in range(slice_count)]


def build_slice_table(scans: Sequence[Scan]) -> "pd.DataFrame":
    """Return the labels and metadata of each slice of `scans`. An unknown label is NaN."""
    import pandas as pd

    rows = []
    for scan in scans:
        scan_subtypes = " ".join(filter(scan.subtypes.__contains__, SUBTYPES))
        positions = compute_slice_positions(len(scan.slices))
        rows += [
            {
                "patient": scan.patient,
                "scan": scan.id,
                "slice": scan_slice.number,
                "label": None if scan_slice.label is None else int(scan_slice.label),
                **{name: int(name in scan_slice.subtypes) for name in SUBTYPES},
                "has_mask": int(scan_slice.has_mask),
                "age": scan.age,
                "sex": scan.sex,
                "position": position,
                "scan_subtypes": scan_subtypes,
            }
            for scan_slice, position in zip(scan.slices, positions, strict=True)
        ]
    table = pd.DataFrame(rows, columns=_SLICE_COLUMNS).astype({"age": float, "sex": float})
    return table.astype({"label": float}) if table["label"].hasnans else table


def _count_labels(scans: Sequence[Scan]) -> dict[str, object]:
    subtypes = [name for scan in scans for name in scan.subtypes]
    return {
        "patients": len(get_patient_ids(scans)),
        "positive_patients": len(get_patient_ids(scan for scan in scans if scan.is_positive)),
        "slices": count_slices(scans),
        "positive_slices": count_positive_slices(scans),
        **{name: subtypes.count(name) for name in SUBTYPES},
    }
