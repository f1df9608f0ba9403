"""Reading of a DICOM SEG as the mask of its source series."""

from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels.utils import iter_pixels

from fedmaf_flwr.image_io.dicom.files import (
    get_geometry_values,
    get_text,
    list_frame_datasets,
    read_dataset,
)
from fedmaf_flwr.image_io.segments import LPS_TO_RAS, REDRAW_REMEDY, LabelMapBuilder
from fedmaf_flwr.image_io.source import RECOPY_REMEDY, InvalidScanError, check_size
from fedmaf_flwr.image_io.volume import LabelMap
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry

_MAX_PLANE_DISTANCE_MM = 0.5


def read_segmentation(path: Path, geometry: VolumeGeometry) -> LabelMap:
    """Read the binary, fractional or label-map SEG at `path` onto the scan's `geometry`.

    Frames are placed by position, because a SEG can be cropped, flipped or omit empty frames.
    """
    try:
        return _build_label_map(read_dataset(path), geometry)
    except InvalidScanError:
        raise
    except Exception as error:  # pydicom parses values lazily, and raises unrelated types.
        raise InvalidScanError(
            f"'{path.name}' is a truncated or malformed SEG ({type(error).__name__})", RECOPY_REMEDY
        ) from None


def _build_label_map(dataset: Dataset, geometry: VolumeGeometry) -> LabelMap:
    check_size(1, dataset.Rows, dataset.Columns)
    names = {int(segment.SegmentNumber): _get_name(segment) for segment in dataset.SegmentSequence}
    names.pop(0, None)  # A label map's background.
    builder = LabelMapBuilder(geometry, names)
    slice_count, row_count, column_count = geometry.canonical_shape
    # Opposite corners of each slice, to test whether it lies in a frame's plane.
    corners = [[0, 0, 0, 1], [0, row_count - 1, 0, 1], [0, 0, column_count - 1, 1]]
    slice_corners = np.array(
        [corners @ geometry.compute_slice_affine(index).T for index in range(slice_count)]
    )
    threshold = dataset.get("MaximumFractionalValue", 1) / 2
    for frame_index, frame in enumerate(iter_pixels(dataset)):
        datasets = list_frame_datasets(dataset, frame_index)
        if dataset.SegmentationType == "LABELMAP":
            numbers = frame.astype(np.uint16)
        else:
            numbers = (frame > threshold) * np.uint16(get_text(datasets, "ReferencedSegmentNumber"))
        numbers *= np.isin(numbers, builder.segment_numbers)
        if not numbers.any():
            continue
        affine = _build_frame_affine(datasets)
        distances = np.abs(slice_corners @ np.linalg.inv(affine)[0]).max(axis=1)
        if distances.min() >= _MAX_PLANE_DISTANCE_MM:
            raise InvalidScanError(
                f"its frame {frame_index + 1} is {distances.min():.1f} mm from the nearest slice",
                REDRAW_REMEDY,
            )
        builder.add_block(numbers[None], affine, [int(distances.argmin())])
    return builder.build_label_map()


def _get_name(segment: Dataset) -> str:
    """Editors leave the default label and code the finding, or the reverse, so both are read."""
    label = get_text([segment], "SegmentLabel")
    meaning = get_text(segment.get("SegmentedPropertyTypeCodeSequence", []), "CodeMeaning")
    return (
        label if meaning.casefold() in ("", "tissue", "mass", "lesion") else f"{label} ({meaning})"
    )


def _build_frame_affine(datasets: list[Dataset]) -> FloatArray:
    """Map (millimetres from the frame's plane, row, column) to RAS."""
    orientation = get_geometry_values(datasets, "ImageOrientationPatient", 6)
    row_direction, column_direction = np.reshape(orientation, (2, 3))
    row_spacing, column_spacing = get_geometry_values(datasets, "PixelSpacing", 2)
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [
            np.cross(row_direction, column_direction),
            column_direction * row_spacing,
            row_direction * column_spacing,
            get_geometry_values(datasets, "ImagePositionPatient", 3),
        ]
    )
    return np.asarray(LPS_TO_RAS @ affine)
