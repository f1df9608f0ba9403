"""Assembly of DICOM frames into a volume. Order and geometry come from the positions alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.image_io.dicom.headers import DicomFrame
from fedmaf_flwr.image_io.dicom.pixel_data import decode_frames
from fedmaf_flwr.image_io.source import MAX_VOXELS, InvalidScanError, check_size
from fedmaf_flwr.image_io.volume import VolumeSource, build_geometry
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry

_LPS_TO_RAS = np.array([-1.0, -1.0, 1.0])
_MAX_TILT_DEGREES = 44  # A plane that is tilted more is closer to coronal or sagittal.
_SAME_POSITION_MM, _POSITION_ROUNDING_MM = 0.01, 0.1
_MAX_STEP_MM, _MAX_LENGTH_MM = 300, 2200
_MAX_REPEATED_FRACTION = 0.25
_GAP_RATIO, _GAP_CONTEXT = 1.9, 5


@dataclass(frozen=True, kw_only=True)
class DicomSource(VolumeSource):
    """A scan in one DICOM series, or in adjoining series of one study."""

    frames: tuple[DicomFrame, ...]  # Ascending from the skull base.

    @override
    def list_files(self) -> list[Path]:
        frame_paths = dict.fromkeys(frame.path for frame in self.frames)
        return [*frame_paths, *(mask.path for mask in self.mask_files)]

    @override
    def read_voxels(self) -> NDArray[np.int16]:
        voxels = np.empty(self.geometry.shape[::-1], np.int16)
        for plane, hounsfield in zip(voxels, decode_frames(self.frames), strict=True):
            plane[:] = hounsfield
        return np.ascontiguousarray(self.geometry.to_canonical_order(voxels.T))


@dataclass(frozen=True)
class FrameStack:
    """Parallel frames in ascending order, one for each position."""

    frames: tuple[DicomFrame, ...]
    heights: FloatArray  # In mm along the planes' normal.
    tilt_degrees: float  # Between that normal and the table's travel.
    geometry: VolumeGeometry
    copies: tuple[DicomFrame, ...]  # Identical to a frame in `frames`.
    superseded: tuple[DicomFrame, ...]  # Earlier images of a position that was imaged again.

    @property
    def steps(self) -> FloatArray:
        return np.diff(self.heights)

    @property
    def step_mm(self) -> float:
        return float(np.median(self.steps)) if self.steps.size else 1.0

    @property
    def length_mm(self) -> float:
        return float(self.steps.sum()) + self.step_mm

    def describe_spacing(self) -> str:
        """Return the slice count, the range of steps and the gantry tilt."""
        if not self.steps.size:
            return "1 slice"
        extremes = dict.fromkeys(f"{step:.1f}" for step in (self.steps.min(), self.steps.max()))
        tilt = f", tilted {self.tilt_degrees:.1f}°" if self.tilt_degrees >= 0.5 else ""
        return f"{len(self.frames)} slices {' to '.join(extremes)} mm apart{tilt}"

    def describe_gaps(self) -> list[str]:
        """Return a warning for each step that is much longer than the steps on both sides."""
        steps, warnings = self.steps, []
        for index, step in enumerate(steps):
            sides = steps[:index][-_GAP_CONTEXT:], steps[index + 1 :][:_GAP_CONTEXT]
            usual_step = max((np.median(side) for side in sides if side.size), default=step)
            # Thick slices that overlap elsewhere still cover a longer step.
            thickness = max(frame.thickness or 0 for frame in self.frames[index : index + 2])
            if step > _GAP_RATIO * usual_step and step > 1.1 * thickness:
                warnings.append(
                    f"A slice may be missing above slice {index + 1}: "
                    f"the step there is {step:.1f} mm."
                )
        return warnings


def build_stack(frames: Sequence[DicomFrame]) -> FrameStack:
    """Order `frames` and compute their geometry. Raises InvalidScanError if they are not axial."""
    first = frames[0]
    if not all(map(first.matches_grid, frames)):
        raise InvalidScanError("its frames are not parallel", "Export the axial series alone.")
    row_direction, column_direction = np.reshape(first.orientation, (2, 3)) * _LPS_TO_RAS
    normal = np.cross(row_direction, column_direction)
    if abs(np.linalg.norm(normal) - 1) > 0.01 or min(*first.spacing, *first.shape) <= 0:
        raise InvalidScanError("its orientation or pixel size is impossible", "Export it again.")
    if abs(normal[2]) < np.cos(np.radians(_MAX_TILT_DEGREES)):
        raise InvalidScanError("it is sagittal or coronal", "Export the axial series.")
    normal *= np.sign(normal[2])
    ordered, copies, superseded = _order_frames(frames, normal * _LPS_TO_RAS)
    count = len(ordered)
    check_size(count, *first.shape)

    origins = np.array([frame.position for frame in ordered]) * _LPS_TO_RAS
    heights = origins @ normal
    stride = normal * (first.thickness or 1)
    if count > 1:
        stride = (origins[-1] - origins[0]) / (count - 1)
    deviation = np.abs(origins - origins[0] - np.outer(range(count), stride)).max()
    is_uneven = bool(deviation > _POSITION_ROUNDING_MM)
    _check_extent(ordered, origins, is_uneven=is_uneven)
    affine = np.eye(4)
    edges = (row_direction * first.spacing[1], column_direction * first.spacing[0], stride)
    affine[:3] = np.column_stack([*edges, origins[0]])
    geometry = build_geometry((*first.shape[::-1], count), affine)
    if geometry.file_indices != range(count) or geometry.reorientation[2, 0] != 0:
        raise InvalidScanError(
            "its slices are not stacked along the head", "Export the axial series."
        )
    thicknesses = geometry.slice_thicknesses if first.thickness else None
    if count > 1:
        thicknesses = np.gradient(heights)  # Each slab extends halfway to its neighbours.
    geometry = replace(
        geometry, slice_thicknesses=thicknesses, origins=origins if is_uneven else None
    )
    tilt = np.degrees(np.arccos(min(1, stride @ normal / np.linalg.norm(stride))))
    return FrameStack(
        tuple(ordered), heights, float(tilt), geometry, tuple(copies), tuple(superseded)
    )


def _check_extent(frames: Sequence[DicomFrame], origins: FloatArray, *, is_uneven: bool) -> None:
    """The mask of an uneven series is resampled to even steps, so its length costs memory."""
    distances = np.linalg.norm(np.diff(origins, axis=0), axis=1)
    remedy = "Correct ImagePositionPatient, or remove the slice."
    if distances.size and distances.max() > _MAX_STEP_MM:
        lower, upper = frames[int(distances.argmax()) :][:2]
        raise InvalidScanError(
            f"'{lower.path.name}' and '{upper.path.name}' are {distances.max():,.0f} mm apart, "
            f"and the limit between neighbouring slices is {_MAX_STEP_MM} mm",
            remedy,
        )
    max_length_mm = float(_MAX_LENGTH_MM)
    if is_uneven:
        max_length_mm = min(max_length_mm, MAX_VOXELS / float(np.prod(frames[0].shape)))
    if distances.sum() > max_length_mm:
        raise InvalidScanError(
            f"it is {distances.sum():,.0f} mm long, and the limit is {max_length_mm:,.0f} mm",
            remedy,
        )


def _order_frames(
    frames: Sequence[DicomFrame], normal: FloatArray
) -> tuple[list[DicomFrame], list[DicomFrame], list[DicomFrame]]:
    """Return one frame for each position along `normal`, the copies and the superseded frames."""
    ordered: list[DicomFrame] = []
    copies: list[DicomFrame] = []
    superseded: list[DicomFrame] = []
    max_superseded = int(_MAX_REPEATED_FRACTION * len(frames))
    for frame in sorted(frames, key=lambda frame: float(normal @ frame.position)):
        previous = ordered[-1] if ordered else None
        if (
            not previous
            or normal @ np.subtract(frame.position, previous.position) > _SAME_POSITION_MM
        ):
            ordered.append(frame)
        elif not np.diff(list(decode_frames([previous, frame])), axis=0).any():
            copies.append(frame)
        elif len(superseded) < max_superseded:
            # A position is imaged again when the first image was poor, so the later one is kept.
            earlier, ordered[-1] = sorted(
                (previous, frame), key=lambda frame: (frame.instance_number or 0, frame.uid)
            )
            superseded.append(earlier)
        else:
            raise InvalidScanError(
                f"'{previous.path.name}' and '{frame.path.name}' are different images of one "
                "position in one series",
                "Export a single pass over the head.",
            )
    return ordered, copies, superseded
