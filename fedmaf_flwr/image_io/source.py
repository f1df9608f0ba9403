"""The interface that every file format implements: a scan on disk, before it is labelled."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, Literal, Self

import joblib
import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.scan_index import ScanIndex
from fedmaf_flwr.scans.cohort import MAX_DECODER_THREADS, Exclusion, Pixels
from fedmaf_flwr.scans.coverage import describe_missing_anatomy
from fedmaf_flwr.scans.duplicates import ScanSignature
from fedmaf_flwr.text import escape_text

MAX_SLICES, MAX_SIDE, MAX_VOXELS = 2000, 4096, 2**29
RECOPY_REMEDY = "Copy it again from the source."


class InvalidScanError(InputError):
    """One scan or file is unusable. The rest of the cohort is not affected."""

    def __init__(self, reason: str, remedy: str) -> None:
        self.reason, self.remedy = escape_text(reason), remedy
        super().__init__(f"{self.reason[0].upper()}{self.reason[1:]}. {remedy}")

    def to_exclusion(
        self, kind: Literal["scan", "series", "slice", "file"], item: str, slice_count: int = 0
    ) -> Exclusion:
        """Return the record that `item`, of this `kind` and `slice_count`, is excluded."""
        return Exclusion(
            kind=kind, item=item, reason=self.reason, remedy=self.remedy, slices=slice_count
        )


@dataclass(frozen=True, slots=True)
class Demographics:
    """A patient's age in years and sex (1 is male), and where they were read."""

    age: float | None = None
    sex: Literal[0, 1] | None = None
    origin: str = field(default="", compare=False)

    def fill_from(self, fallback: Self) -> Self:
        """Return a copy whose missing values are taken from `fallback`."""
        age_source = fallback if self.age is None else self
        sex_source = fallback if self.sex is None else self
        origins = dict.fromkeys(filter(None, (age_source.origin, sex_source.origin)))
        return type(self)(age_source.age, sex_source.sex, " and ".join(origins))


@dataclass(frozen=True)
class ScanSummary:
    """What labelling needs from a scan's pixels and mask."""

    signature: ScanSignature
    mask_values: Sequence[frozenset[int]] | None = None  # Each slice's non-zero mask values.
    mask_digest: str = ""
    mask_subtypes: Mapping[int, str] = field(default_factory=dict)  # From segment names.
    unmasked_slices: frozenset[int] = frozenset()  # Numbers of the slices with no mask file.
    warnings: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ScanSource(ABC):
    """A scan whose files are known and whose pixels are not yet decoded."""

    id: str
    patient: str
    slice_numbers: Sequence[int]  # Ascending from the skull base.
    file_slice_numbers: Sequence[int | None]  # The files' own numbering, in the same order.
    has_positional_numbers: bool = True  # False if `file_slice_numbers` are identifiers.
    # The next three hold normalised ids by which a sheet can name the scan, its series or a slice.
    aliases: frozenset[str] = frozenset()
    series_aliases: frozenset[str] = frozenset()
    slice_aliases: Mapping[str, int] = field(default_factory=dict)
    has_alternative_series: bool = False
    has_patient_id: bool = False  # Whether `patient` is from a header or a sheet, not a path.
    study_count: int = 1  # The patient's CT studies, including unusable ones.
    demographics: Demographics = Demographics()
    description: str = ""
    warnings: tuple[str, ...] = ()
    excluded_slices: tuple[Exclusion, ...] = ()

    def __post_init__(self) -> None:
        # These come from file names and headers, and go to terminals, JSON and CSV.
        for name in ("id", "patient", "description"):
            object.__setattr__(self, name, escape_text(getattr(self, name)))
        object.__setattr__(self, "warnings", tuple(map(escape_text, self.warnings)))

    @abstractmethod
    def list_files(self) -> list[Path]:
        """Return the files of the scan and of its masks."""

    def describe_parameters(self) -> str:
        """Return everything other than `list_files` that the scan's summary depends on."""
        return repr((list(self.slice_numbers), self.get_warnings()))

    @abstractmethod
    def summarize_content(self) -> ScanSummary:
        """Read the scan and its mask, and return their digests, mask values and warnings."""

    @abstractmethod
    def load_pixels(self) -> Pixels:
        """Decode the scan and its mask. Raises InvalidScanError if the scan is unreadable."""

    @property
    def has_masks(self) -> bool:
        return False

    def drop_masks(self) -> Self:
        """Return a copy that does not read the scan's masks."""
        return self

    def get_warnings(self) -> list[str]:
        """Return the warnings that need no pixels."""
        return [*self._get_coverage_warnings(), *self.warnings]

    def inspect_pixels(self) -> list[str]:
        """Return the warnings that are too slow to compute before training."""
        return []

    def get_incomplete_reason(self, pixels: Pixels) -> str:
        """Return why the scan, decoded as `pixels`, is not a complete head, or "" if it is."""
        warnings = self._get_coverage_warnings()
        if warnings:
            return warnings[0]
        return describe_missing_anatomy(
            pixels.windows[:, 0], pixels.slice_steps_mm, pixels.pixel_area_mm2
        )

    def _get_coverage_warnings(self) -> list[str]:
        if len(self.slice_numbers) == 1:
            return ["It is a single slice, not a complete head."]
        return [
            f"Slices are missing between slices {lower} and {upper}."
            for lower, upper in pairwise(self.slice_numbers)
            if upper > lower + 1
        ]


@dataclass
class DiscoveredScans:
    """Everything found under a data path."""

    name: str  # Of the format or the public data set.
    sources: list[ScanSource] = field(default_factory=list)
    excluded: list[Exclusion] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sheet_path: Path | None = None
    patient_names: set[str] = field(default_factory=set)  # To redact from outputs.
    credit: str = ""
    is_ct_ich: bool = False  # CT-ICH masks every lesion, and its sheets use the files' numbering.
    index: ScanIndex = field(default_factory=ScanIndex)

    def summarize_scan(self, source: ScanSource) -> ScanSummary:
        """Return `source.summarize_content()`, from the index if its files are unchanged."""
        return self.index.get_or_compute(
            ScanSummary, source.list_files(), source.summarize_content, source.describe_parameters()
        )

    def inspect_scan(self, source: ScanSource) -> list[str]:
        """Return `source.inspect_pixels()`, from the index if its files are unchanged."""
        return self.index.get_or_compute(
            list[str], source.list_files(), source.inspect_pixels, source.describe_parameters()
        )


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function`, which decodes a scan, to `items` in a bounded thread pool."""
    with ThreadPoolExecutor(min(joblib.cpu_count(), MAX_DECODER_THREADS)) as pool:
        return list(pool.map(function, items))


def check_mask_alignment(masked_greys: NDArray[np.uint8]) -> list[str]:
    """Return a warning if `masked_greys`, the brain window under a mask, cannot be blood."""
    # Chronic blood is dark, so only the extremes are evidence.
    if not masked_greys.size or 0 < np.median(masked_greys) < 250:
        return []
    return ["Its mask lies mostly on air, fat or bone. It may be shifted or rotated."]


def check_size(slice_count: int, height: int, width: int) -> None:
    """Reject `slice_count` slices of `height` × `width` if over the limits, before allocation."""
    side = max(height, width)
    # Cropping pads a slice to a square, so an elongated slice costs more than its own pixels.
    voxel_count = slice_count * max(height * width, side**2 // 2)
    if slice_count > MAX_SLICES or side > MAX_SIDE or voxel_count > MAX_VOXELS:
        raise InvalidScanError(
            f"it has {slice_count:,} slices of {height:,} × {width:,} pixels, and the limits are "
            f"{MAX_SLICES:,} slices, {MAX_SIDE:,} pixels a side and {MAX_VOXELS:,} in all",
            "Export the head alone, in thicker slices.",
        )


def check_inflated_size(file: BinaryIO, max_bytes: int, *, window_bits: int) -> None:
    """Reject the zlib stream (format `window_bits`) in `file` if it inflates past `max_bytes`."""
    decompressor, byte_count = zlib.decompressobj(window_bits), 0
    while not decompressor.eof and (chunk := file.read(2**14)):
        byte_count += len(decompressor.decompress(chunk))
        if byte_count > max_bytes:
            raise InvalidScanError(f"it decompresses to over {max_bytes:,} bytes", RECOPY_REMEDY)
    if not decompressor.eof:
        raise InvalidScanError("its compressed data is truncated", RECOPY_REMEDY)
