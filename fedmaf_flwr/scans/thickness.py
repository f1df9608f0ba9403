"""Averaging of thin slices to the slice thickness that a model was trained on."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.windows import WINDOWS, apply_windows

_MAX_THIN_FRACTION = 2 / 3  # Of the target thickness. Thicker slices are not averaged.


def average_thin_slices(pixels: Pixels, thickness_mm: float | None) -> Pixels:
    """Replace each thin slice of `pixels` by the mean HU of a slab of `thickness_mm` around it.

    The slice count does not change, so labels, scores and masks stay on the scan's own grid.
    With None, or for a scan without geometry, `pixels` is returned unchanged.
    """
    if thickness_mm is None or pixels.slice_steps_mm is None:
        return pixels
    steps = pixels.slice_steps_mm
    # Overlapping reconstructions are thicker than their step.
    thicknesses = np.maximum(steps, pixels.nominal_thickness_mm or 0)
    thin_indices = np.flatnonzero(thicknesses <= _MAX_THIN_FRACTION * thickness_mm)
    if len(steps) == 1 or not thin_indices.size:
        return pixels
    tops = np.cumsum(steps)
    hounsfield = np.stack([_invert_windows(*planes) for planes in pixels.windows])
    windows = pixels.windows.copy()
    for index in thin_indices:
        centre = tops[index] - steps[index] / 2
        slab = centre - thickness_mm / 2, centre + thickness_mm / 2
        overlaps = tops.clip(*slab) - (tops - steps).clip(*slab)
        neighbours = np.flatnonzero(overlaps > 1e-6)
        weights = (overlaps[neighbours] / overlaps.sum()).astype(np.float32)
        mean = np.tensordot(weights, hounsfield[neighbours], 1)
        windows[index] = apply_windows(np.rint(mean).astype(np.int16)[None])[0]
    return replace(pixels, windows=windows)


def _invert_windows(brain: NDArray[np.uint8], bone: NDArray[np.uint8]) -> NDArray[np.int16]:
    """Return the HU: exact within the brain window, and from the bone window outside it."""
    brain_hu, bone_hu = (
        np.rint(level + width * (np.arange(256) / 255 - 0.5)).astype(np.int16)
        for level, width in WINDOWS.values()
    )
    return np.where((brain == 0) | (brain == 255), bone_hu.take(bone), brain_hu.take(brain))
