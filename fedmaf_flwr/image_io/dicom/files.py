"""Opening DICOM files, and tolerant access to their attribute values."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.multival import MultiValue

from fedmaf_flwr.image_io.source import (
    MAX_VOXELS,
    RECOPY_REMEDY,
    InvalidScanError,
    check_inflated_size,
)

PREFIX_LENGTH = 132  # The preamble and "DICM".

_MAX_FILE_BYTES = 2 * MAX_VOXELS + 2**26
_FILE_META_LENGTH = 1024
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # How a file with no preamble starts.
_FUNCTIONAL_GROUPS = (
    *("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation"),
    *("CTReconstruction", "ContrastBolusUsage", "SegmentIdentification"),
)


def read_dataset(path: Path, *, stop_before_pixels: bool = False) -> Dataset:
    """Read the DICOM file at `path`, which can be deflated or lack its preamble.

    `stop_before_pixels` reads the header only.
    """
    with path.open("rb") as file:
        start = file.read(_FILE_META_LENGTH)
        has_preamble = start[PREFIX_LENGTH - 4 : PREFIX_LENGTH] == b"DICM"
        if not stop_before_pixels and path.stat().st_size > _MAX_FILE_BYTES:
            raise InvalidScanError(
                f"'{path.name}' is over {_MAX_FILE_BYTES:,} bytes", RECOPY_REMEDY
            )
        if uid.DeflatedExplicitVRLittleEndian.encode() in start:
            # pydicom inflates the entire file in memory, even for the header.
            length_offset = (PREFIX_LENGTH if has_preamble else 0) + 8
            meta_length = int.from_bytes(start[length_offset : length_offset + 4], "little")
            file.seek(length_offset + 4 + meta_length)
            check_inflated_size(file, _MAX_FILE_BYTES, window_bits=-zlib.MAX_WBITS)
        file.seek(0)
        dataset = pydicom.dcmread(
            file, stop_before_pixels=stop_before_pixels, force=start.startswith(_FIRST_GROUPS)
        )
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def list_frame_datasets(dataset: Dataset, frame_index: int | None) -> list[Dataset]:
    """Return where `dataset` can hold an attribute of frame `frame_index`, most specific first."""
    if frame_index is None:
        return [dataset]
    containers = [
        dataset.PerFrameFunctionalGroupsSequence[frame_index],
        *dataset.get("SharedFunctionalGroupsSequence", []),
    ]
    groups = (
        group
        for container in containers
        for name in _FUNCTIONAL_GROUPS
        for group in container.get(f"{name}Sequence", [])
    )
    return [*groups, dataset]


def get_text(datasets: Sequence[Dataset], keyword: str) -> str:
    """Return the first non-empty value of `keyword` in `datasets`, with multiple values joined."""
    for dataset in datasets:
        value = dataset.get(keyword)
        values = value if isinstance(value, MultiValue) else [value]
        if text := " ".join(str(item) for item in values if item is not None).strip():
            return text
    return ""


def get_numbers(datasets: Sequence[Dataset], keyword: str) -> tuple[float, ...] | None:
    """Return the first decimal or integer string `keyword` in `datasets`, allowing decimal commas.

    The result is empty if the attribute is absent, and None if it is malformed.
    """
    for dataset in datasets:
        element = dataset.get_item(keyword)  # The raw bytes, which pydicom would refuse to parse.
        value = None if element is None else element.value
        if isinstance(value, bytes):
            value = value.decode("latin-1").strip("\0 ")
        if isinstance(value, str):
            value = value.replace(",", ".").split("\\") if value else None
        if value is not None:
            try:
                numbers = np.array(value, float, ndmin=1)
            except ValueError:
                return None
            return tuple(numbers.tolist()) if np.isfinite(numbers).all() else None
    return ()


def get_optional_number(datasets: Sequence[Dataset], keyword: str) -> float | None:
    """Return the single number `keyword` in `datasets`, or None if it is absent or malformed."""
    numbers = get_numbers(datasets, keyword)
    return numbers[0] if numbers else None


def get_geometry_values(datasets: Sequence[Dataset], keyword: str, count: int) -> tuple[float, ...]:
    """Return the `count` numbers of the required geometry attribute `keyword` in `datasets`."""
    numbers = get_numbers(datasets, keyword)
    if numbers is None or len(numbers) != count:
        raise InvalidScanError(
            f"it has no {keyword}, so its slice order, orientation or size is unknown",
            "Export it again, with its geometry.",
        )
    return numbers
