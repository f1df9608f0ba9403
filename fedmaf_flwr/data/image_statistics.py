"""Two statistics of a scan's pixels that differ between scanners and reconstruction kernels."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fedmaf_flwr.scans.windows import WINDOWS

# Fractions of the scan's height, between the skull base and the vertex.
_SLICE_POSITIONS = (0.4, 0.55, 0.7)
_TISSUE_GREYS = (8, 247)  # In the brain window. Air, fat and bone are outside.
_MIN_TISSUE_FRACTION = 0.01
_MAD_TO_STANDARD_DEVIATION = 1.4826


def measure_image_statistics(brain_window: NDArray[np.uint8]) -> tuple[float, float]:
    """Return the soft-tissue level and the noise, in HU, of the slices `brain_window`.

    It needs the scan's full resolution, because resizing averages the noise away. Both values
    are NaN if the slices show almost no soft tissue.
    """
    indices = sorted({round(position * (len(brain_window) - 1)) for position in _SLICE_POSITIONS})
    images = brain_window[indices].astype(np.float32)
    width = max(3, round(images.shape[-1] / 100) | 1)  # About 2 mm, and odd.
    smoothed = ndimage.uniform_filter(images, (1, width, width))
    in_window = (smoothed > _TISSUE_GREYS[0]) & (smoothed < _TISSUE_GREYS[1])
    # Erosion removes the scalp and the blurred edge of the skull.
    is_tissue = ndimage.minimum_filter(in_window, (1, 3 * width, 3 * width))
    if is_tissue.mean() < _MIN_TISSUE_FRACTION:
        return math.nan, math.nan
    window_level, window_width = WINDOWS["brain"]
    level = window_level + window_width * (np.median(smoothed[is_tissue]) / 255 - 0.5)
    deviation = np.median(np.abs(images - smoothed)[is_tissue]) * _MAD_TO_STANDARD_DEVIATION
    return float(level), float(window_width * deviation / 255)
