"""The base of DICOM and NIfTI scans: voxels in Hounsfield units, with geometry and a mask."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.image_io.source import (
    InvalidScanError,
    ScanSource,
    ScanSummary,
    check_mask_alignment,
)
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.duplicates import compute_signature
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry
from fedmaf_flwr.scans.windows import apply_windows
from fedmaf_flwr.text import escape_text

AIR_HU, PADDING_HU = -1024, -2048
AIR_HU_RANGE = (-1100, -850)
MIN_AIR_FRACTION = 0.005

_MAX_PIXEL_ASPECT_RATIO = 2.5
_MIN_BRAIN_HEIGHT_MM = 80
_THIN_SLICE_MM = 2.0
_MAX_PARTIAL_SLICE_COUNT = 3
_MAX_MASK_FRACTION = 0.25


@dataclass(frozen=True)
class LabelMap:
    """A mask on its scan's grid, in canonical order. Every value above 0 is haemorrhage."""

    values: NDArray[np.uint16]
    subtypes: Mapping[int, str] = field(default_factory=dict)  # By value, if the file names them.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class MaskFile:
    """A mask file, and the function that reads its format onto a scan's grid."""

    path: Path
    reader: Callable[[Path, VolumeGeometry], LabelMap]


@dataclass(frozen=True, kw_only=True)
class VolumeSource(ScanSource):
    """A scan whose header gives its geometry."""

    geometry: VolumeGeometry
    nominal_thickness_mm: float | None = None
    mask_files: tuple[MaskFile, ...] = ()
    missing_slice_warnings: tuple[str, ...] = ()

    @abstractmethod
    def read_voxels(self) -> NDArray[np.int16]:
        """Return the HU in canonical order, with padding set to PADDING_HU."""

    @property
    def has_masks(self) -> bool:
        return bool(self.mask_files)

    @override
    def drop_masks(self) -> Self:
        return replace(self, mask_files=())

    @override
    def get_warnings(self) -> list[str]:
        warnings, thicknesses = super().get_warnings(), self.geometry.slice_thicknesses
        is_stack = thicknesses is not None and len(thicknesses) > 1
        if is_stack and (thickness := np.median(np.asarray(thicknesses))) < _THIN_SLICE_MM:
            warnings.append(
                f"Its slices are {thickness:.2g} mm apart, and may be noisier than 5 mm slices."
            )
        return warnings

    @override
    def summarize_content(self) -> ScanSummary:
        voxels, (mask, mask_warnings) = self._read_hounsfield(), self._read_mask()
        digest = hashlib.sha256(f"{voxels.shape} {self._aspect_ratio:.3f}".encode())
        digest.update(voxels.data)
        pixels = self._build_pixels(voxels, mask)
        brain = pixels.windows[:, 0]
        warnings = [
            self.get_incomplete_reason(pixels),
            *self.get_warnings(),
            *mask_warnings,
            *check_mask_alignment(brain[pixels.masks]),
        ]
        summary = ScanSummary(
            compute_signature(digest.hexdigest(), brain),
            warnings=tuple(dict.fromkeys(filter(None, warnings))),
        )
        if mask is None:
            return summary
        return replace(
            summary,
            mask_values=[frozenset(map(int, np.unique(plane[plane > 0]))) for plane in mask.values],
            mask_digest=hashlib.sha256(np.packbits(pixels.masks).data).hexdigest(),
            mask_subtypes=mask.subtypes,
        )

    @override
    def load_pixels(self) -> Pixels:
        return self._build_pixels(self._read_hounsfield(), self._read_mask()[0])

    @property
    def _aspect_ratio(self) -> float:
        return round(self.geometry.spacing[0] / self.geometry.spacing[1], 3)

    def _get_coverage_warnings(self) -> list[str]:
        warnings = [*map(escape_text, self.missing_slice_warnings)]
        warnings += super()._get_coverage_warnings()
        thicknesses = self.geometry.slice_thicknesses
        if thicknesses is not None and len(thicknesses) > 1:
            height_mm = thicknesses.sum()
            if height_mm < _MIN_BRAIN_HEIGHT_MM:
                warnings.append(f"It covers only {height_mm:.0f} mm of the head.")
        return warnings

    def _build_pixels(self, voxels: NDArray[np.int16], mask: LabelMap | None) -> Pixels:
        has_scale = self.geometry.slice_thicknesses is not None
        return Pixels(
            apply_windows(voxels),
            np.zeros(voxels.shape, np.bool_) if mask is None else mask.values > 0,
            self._aspect_ratio,
            is_cropped=False,
            pixel_area_mm2=prod(self.geometry.spacing) if has_scale else None,
            slice_steps_mm=self.geometry.slice_thicknesses,
            nominal_thickness_mm=self.nominal_thickness_mm,
        )

    def _read_hounsfield(self) -> NDArray[np.int16]:
        voxels = self.read_voxels()
        _check_hounsfield_scale(voxels)
        return np.maximum(voxels, AIR_HU, out=voxels)

    def _read_mask(self) -> tuple[LabelMap | None, list[str]]:
        """Return the mask and its warnings. A mask that does not fit is a warning, not an error."""
        if not self.mask_files:
            return None, []
        try:
            if len(self.mask_files) > 1:
                names = " and ".join(f"'{file.path.name}'" for file in self.mask_files)
                raise InvalidScanError(f"{names} could each be its mask", "Keep only one.")
            mask = self.mask_files[0].reader(self.mask_files[0].path, self.geometry)
            if np.count_nonzero(mask.values) > mask.values.size * _MAX_MASK_FRACTION:
                raise InvalidScanError(
                    "it covers too much to be a haemorrhage", "Give the background the value 0."
                )
        except InvalidScanError as error:
            return None, [f"Its mask does not fit, and is not used: {error.reason}. {error.remedy}"]
        return mask, list(mask.warnings)


def build_geometry(shape: tuple[int, ...], affine: FloatArray) -> VolumeGeometry:
    """Return the geometry for `shape` and `affine`, which must describe an axial volume."""
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) < 1e-9:
        raise InvalidScanError("its geometry is not that of a volume", "Export it again.")
    geometry = VolumeGeometry.from_affine(shape, affine)
    if max(geometry.spacing) > _MAX_PIXEL_ASPECT_RATIO * min(geometry.spacing):
        raise InvalidScanError(
            "it is sagittal or coronal: its axial pixels are {:.2g} × {:.2g} mm".format(
                *geometry.spacing
            ),
            "Export the axial series.",
        )
    return geometry


def to_hounsfield(stored: NDArray[Any], slope: float, intercept: float) -> NDArray[np.int16]:
    """Rescale one slice, `stored`, by `slope` and `intercept`. NaN becomes PADDING_HU."""
    if slope == 1 and intercept == 0 and stored.dtype == np.int16:
        return stored
    values = stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    return np.fmax(values, PADDING_HU).clip(max=2**15 - 1).round().astype(np.int16)


def _check_hounsfield_scale(voxels: NDArray[np.int16]) -> None:
    """Require air, soft tissue and bone at their Hounsfield values."""
    step = max(1, max(voxels.shape[1:]) // 128)
    sample = voxels[:: max(1, len(voxels) // 32), ::step, ::step]
    solid = sample[sample > -600]
    is_air = (sample >= AIR_HU_RANGE[0]) & (sample <= AIR_HU_RANGE[1])
    tissues = {"air near -1000": is_air.mean() >= MIN_AIR_FRACTION}
    # A slice through the vertex or the neck can lack soft tissue or bone.
    if len(voxels) > _MAX_PARTIAL_SLICE_COUNT:
        soft_count = np.count_nonzero((solid >= -120) & (solid <= 120))
        tissues["soft tissue near 40"] = soft_count > solid.size / 7
        tissues["bone above 300"] = (solid > 300).any()
    if missing := [name for name, is_present in tissues.items() if not is_present]:
        raise InvalidScanError(
            f"it is not a head CT in Hounsfield units: its values run from {sample.min()} to "
            f"{sample.max()}, with no {missing[0]}",
            "Give the CT as the scanner made it, not rescaled, windowed or skull-stripped.",
        )
