"""Conversion from Hounsfield units to the CT windows that are the network's input channels."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.config.schema import SecondWindow

# (level, width), as in CT-ICH.
WINDOWS = {"brain": (40, 120), "bone": (700, 3200)}
# Grey levels in the brain window, the only precise window in CT-ICH's JPEGs.
TISSUE_GREY = 40  # About 0 HU.
BLOOD_GREYS = (100, 200)  # 27 to 74 HU.
BONE_GREY = 245  # 95 HU.
# `second_window=adaptive`: the limits in HU from the slice's tissue level, and the HU of bone.
ADAPTIVE_RANGES_HU = {"brain": (-30.0, 50.0), "blood": (-3.0, 45.0)}
ADAPTIVE_BONE_HU = 92.0
# Fraction of the image width, rounded up: about 1 mm, or two pixels for a head in a 512 px scan.
_BONE_DILATION_FRACTION = 1 / 330


def apply_windows(hounsfield: NDArray[np.int16]) -> NDArray[np.uint8]:
    """Convert `hounsfield` (slices, height, width) to grey levels (slices, 2, height, width)."""
    windows = np.empty((len(hounsfield), len(WINDOWS), *hounsfield.shape[1:]), np.uint8)
    for plane, greys in zip(hounsfield, windows, strict=True):
        _build_lookup_table().take(plane.view(np.uint16), axis=1, out=greys, mode="clip")
    return windows


def apply_blood_window(brain: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Narrow the brain window `brain` to blood, and set bone and its blurred edge to black.

    Call it before downsampling, which gives the edge of the skull the grey level of blood.
    """
    is_soft = brain < BONE_GREY
    for _ in range(math.ceil(_BONE_DILATION_FRACTION * brain.shape[-1])):
        for lines in (is_soft, is_soft.swapaxes(-1, -2)):  # SciPy's filters are many times slower.
            lines[..., 1:] &= lines[..., :-1]
            lines[..., :-1] &= lines[..., 1:]
    greys = np.rint(255 * convert_to_second_window(np.arange(256) / 255, "blood")).astype(np.uint8)
    return greys.take(brain) * is_soft


def convert_to_second_window(
    brain: NDArray[np.floating], window: SecondWindow
) -> NDArray[np.floating]:
    """Convert soft-tissue intensities `brain` from the brain window to `window`, both 0 to 1."""
    if window == "blood":
        return np.asarray(np.interp(255 * brain, BLOOD_GREYS, (0, 1)))
    (brain_level, brain_width), (level, width) = WINDOWS.values()
    return np.asarray(((brain - 0.5) * brain_width + brain_level - level) / width + 0.5)


def describe_windows(second_window: SecondWindow) -> dict[str, dict[str, float]]:
    """Return the levels and widths, in HU, of the brain window and of `second_window`."""
    if second_window == "adaptive":
        adaptive = {
            name: {"level_above_tissue": (low + high) / 2, "width": high - low}
            for name, (low, high) in ADAPTIVE_RANGES_HU.items()
        }
        adaptive["blood"]["black_above"] = ADAPTIVE_BONE_HU
        return adaptive
    descriptions: dict[str, dict[str, float]] = {
        name: {"level": level, "width": width} for name, (level, width) in WINDOWS.items()
    }
    level, width = WINDOWS["brain"]
    low, high, bone = (
        round(level + width * (grey / 255 - 0.5)) for grey in (*BLOOD_GREYS, BONE_GREY)
    )
    descriptions["blood"] = {"level": (low + high) / 2, "width": high - low, "black_above": bone}
    return {name: descriptions[name] for name in ("brain", second_window)}


@cache
def _build_lookup_table() -> NDArray[np.uint8]:
    """Return each window's grey level for every 16-bit value."""
    values = np.arange(2**16, dtype=np.uint16).view(np.int16).astype(np.float32)
    intensities = [
        np.clip((values - level) / width + 0.5, 0, 1) for level, width in WINDOWS.values()
    ]
    return np.rint(np.stack(intensities) * 255).astype(np.uint8)
