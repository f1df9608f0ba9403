"""The scan and cohort types that every reader returns."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.scans.duplicates import ScanSignature
from fedmaf_flwr.text import escape_text

# Each decoder thread holds one full-size scan in memory.
MAX_DECODER_THREADS = 8

_EscapedText = Annotated[str, BeforeValidator(lambda value: escape_text(str(value)))]


class Slice(FrozenModel):
    """The labels of one slice."""

    number: int
    label: bool | None  # None in a positive scan that has only a scan-level label.
    subtypes: tuple[str, ...]  # Empty in a positive slice if the subtype is unknown.
    has_mask: bool


class Scan(FrozenModel):
    """A scan's labels and metadata, with its slices ordered from the skull base.

    Every field is hashed into the cohort fingerprint, so a new field invalidates stored runs.
    """

    id: str
    patient: str
    age: float | None
    sex: Literal[0, 1] | None  # 1 is male.
    slices: tuple[Slice, ...]
    digest: str  # Hash of the pixels and masks.
    whole_subtypes: tuple[str, ...] = ()  # Scan-level subtypes that are assigned to no slice.

    @property
    def is_weakly_labelled(self) -> bool:
        """Whether the scan is positive and its positive slices are unknown."""
        return any(scan_slice.label is None for scan_slice in self.slices)

    @property
    def is_positive(self) -> bool:
        return any(scan_slice.label is not False for scan_slice in self.slices)

    @property
    def subtypes(self) -> list[str]:
        """The scan's subtypes, each repeated once for every label that names it."""
        slice_subtypes = (name for scan_slice in self.slices for name in scan_slice.subtypes)
        return [*self.whole_subtypes, *slice_subtypes]

    @property
    def has_metadata(self) -> bool:
        return self.age is not None and self.sex is not None

    def drop_metadata(self) -> Self:
        """Return a copy with no age and no sex."""
        return self.model_copy(update={"age": None, "sex": None})


@dataclass(frozen=True)
class Pixels:
    """A decoded scan at its original resolution."""

    windows: NDArray[np.uint8]  # (slices, brain and bone window, height, width)
    masks: NDArray[np.bool_]  # (slices, height, width)
    aspect_ratio: float = 1.0  # Pixel height divided by pixel width.
    is_cropped: bool = True  # Whether the head already fills the image as in CT-ICH's JPEGs.
    pixel_area_mm2: float | None = None
    slice_steps_mm: NDArray[np.float64] | None = None  # The slab that each slice represents.
    nominal_thickness_mm: float | None = None  # The reconstructed thickness, if it is stated.


class Exclusion(FrozenModel):
    """An input item that is not used, with the reason and the remedy."""

    kind: Literal["scan", "series", "slice", "file", "row"]
    item: _EscapedText
    reason: _EscapedText
    remedy: str
    slices: int = 0  # How many of the discovered slices it accounts for.

    def __str__(self) -> str:
        return f"{self.kind} {self.item}: {self.reason}. {self.remedy}"


@dataclass(frozen=True)
class Cohort:
    """Labelled scans whose pixels are decoded on demand."""

    name: str
    scans: tuple[Scan, ...]
    loaders: Mapping[str, Callable[[], Pixels]]  # By scan id.
    synthetic: bool = False
    labelled: bool = True
    credit: str = ""
    label_disagreements: int = 0
    excluded: tuple[Exclusion, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    signatures: Mapping[str, ScanSignature] = field(default_factory=dict)  # By scan id.

    def select_patients(self, patients: Collection[str]) -> Self:
        """Return a copy that has only the scans of `patients`."""
        return replace(self, scans=tuple(scan for scan in self.scans if scan.patient in patients))


def count_slices(scans: Sequence[Scan]) -> int:
    """Return the number of slices in `scans`."""
    return sum(len(scan.slices) for scan in scans)


def count_positive_slices(scans: Sequence[Scan]) -> int:
    """Return the number of slices in `scans` that have a positive slice-level label."""
    return sum(scan_slice.label is True for scan in scans for scan_slice in scan.slices)


def compute_fingerprint(scans: Sequence[Scan]) -> str:
    """Hash the pixels, labels and metadata of `scans`. File locations do not affect the hash."""
    return hashlib.sha256("".join(scan.model_dump_json() for scan in scans).encode()).hexdigest()


def describe_cohort(cohort: Cohort) -> dict[str, Any]:
    """Return the `data` section of a summary for `cohort`."""
    return {
        "name": cohort.name,
        "synthetic": cohort.synthetic,
        "credit": cohort.credit,
        "fingerprint": compute_fingerprint(cohort.scans),
        "patients": len({scan.patient for scan in cohort.scans}),
        "scans": len(cohort.scans),
        "slices": count_slices(cohort.scans),
        "positive_scans": sum(scan.is_positive for scan in cohort.scans),
        "positive_slices": count_positive_slices(cohort.scans),
        "unlocated_scans": sum(scan.is_weakly_labelled for scan in cohort.scans),
        "label_disagreements": cohort.label_disagreements,
        "excluded": [dict(exclusion) for exclusion in cohort.excluded],
    }
