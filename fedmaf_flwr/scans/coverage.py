"""Detection, from pixels, of scans that do not cover the entire cranial cavity."""

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.scans.windows import BONE_GREY, TISSUE_GREY

_SAMPLED_SIDE = 160
# Minimum fraction of a slice's tissue that bone encloses. A neck or a chest has far less.
_MIN_CRANIAL_FRACTION = 0.3
# Maximum intracranial area of the first and the last slice, as a fraction of the largest area.
_MAX_END_AREA_FRACTION = 0.7
_MIN_CAVITY_AREA_FRACTION = 0.25
_MAX_BORDER_BRAIN_FRACTION = 0.3
_MAX_CRANIUM_HEIGHT_MM = 200
_CAVITY_AREA_RANGE_CM2 = (25, 400)  # An adult has about 180, and a newborn about 80.


def measure_intracranial_areas(brain: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Count the soft-tissue pixels that bone encloses in each slice of the brain window `brain`.

    A pixel is enclosed if there is bone in all four directions. Unlike a flood fill, this
    tolerates fractures and open sutures.
    """
    is_enclosed = _mask_tissue_between_bone(brain, 1) & _mask_tissue_between_bone(brain, 2)
    return np.asarray(np.count_nonzero(is_enclosed, axis=(1, 2)), np.int64)


def find_widest_cranial_slice(brain: NDArray[np.uint8]) -> int | None:
    """Return the index in `brain` of the largest section of the cranial cavity, if there is one."""
    sample = _subsample_planes(brain)
    areas = measure_intracranial_areas(sample)
    tissue_areas = np.count_nonzero(sample > TISSUE_GREY, axis=(1, 2))
    areas[areas < _MIN_CRANIAL_FRACTION * tissue_areas] = 0
    return int(areas.argmax()) if areas.any() else None


def describe_missing_anatomy(
    brain: NDArray[np.uint8],
    slice_thicknesses: NDArray[np.float64] | None = None,
    pixel_area_mm2: float | None = None,
) -> str:
    """Return why the brain window `brain` is not a complete head, or "" if it is complete.

    `slice_thicknesses` (mm) and `pixel_area_mm2` enable checks that the head has a human size.
    """
    if (widest := find_widest_cranial_slice(brain)) is None:
        return "No slice shows a closed cranial cavity, so it is not a complete head."
    areas = measure_intracranial_areas(_subsample_planes(brain))
    fractions = areas / areas[widest]
    if fractions[-1] > _MAX_END_AREA_FRACTION:
        return "It ends below the vertex, so it is not a complete head."
    if fractions[0] > _MAX_END_AREA_FRACTION:
        return "It starts above the skull base, so it is not a complete head."
    is_cavity = fractions > _MIN_CAVITY_AREA_FRACTION
    first, last = np.flatnonzero(is_cavity)[[0, -1]]
    cavity = brain[first : last + 1]
    for border in (cavity[:, 0], cavity[:, -1], cavity[:, :, 0], cavity[:, :, -1]):
        if _mask_tissue_between_bone(border, 1).mean(axis=1).max() > _MAX_BORDER_BRAIN_FRACTION:
            return "The field of view cuts through the brain, so it is not a complete head."
    height_mm = 0 if slice_thicknesses is None else slice_thicknesses[is_cavity].sum()
    if height_mm > _MAX_CRANIUM_HEIGHT_MM:
        return (
            f"Its cranial cavity is {height_mm:.0f} mm tall, so the slice spacing in its header "
            "is probably wrong."
        )
    if pixel_area_mm2 is not None:
        area_cm2 = measure_intracranial_areas(brain[widest][None])[0] * pixel_area_mm2 / 100
        if not _CAVITY_AREA_RANGE_CM2[0] < area_cm2 < _CAVITY_AREA_RANGE_CM2[1]:
            return (
                f"Its cranial cavity has a cross-section of {area_cm2:.3g} cm², so the pixel "
                "spacing in its header is probably wrong."
            )
    return ""


def _mask_tissue_between_bone(brain: NDArray[np.uint8], axis: int) -> NDArray[np.bool_]:
    is_bone = brain >= BONE_GREY
    follows_bone = np.logical_or.accumulate(is_bone, axis)
    precedes_bone = np.flip(np.logical_or.accumulate(np.flip(is_bone, axis), axis), axis)
    return np.asarray((brain > TISSUE_GREY) & ~is_bone & follows_bone & precedes_bone)


def _subsample_planes(brain: NDArray[np.uint8]) -> NDArray[np.uint8]:
    step = max(1, max(brain.shape[1:]) // _SAMPLED_SIDE)
    return brain[:, ::step, ::step]
