"""The region inside the skull, where synthetic lesions are placed.

Lengths are fractions of the image side. Intensities are those of the brain window, from 0 to 1.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

FloatImage = NDArray[np.floating]
BinaryImage = NDArray[np.bool_]

_BRAIN_INTENSITY_RANGE = (0.25, 0.6)
_MIN_SKULL_INTENSITY = 0.85
_MIN_DENSE_BONE_INTENSITY = 0.9
_MIN_CAVITY_AREA_FRACTION = 0.04
_MAX_SUTURE_HALF_WIDTH = 1 / 80  # A skull with a wider gap counts as open.


def find_cranial_cavity(image: FloatImage) -> BinaryImage | None:
    """Return the region of `image` that bone encloses with the most brain tissue, or None."""
    radius = max(1, round(_MAX_SUTURE_HALF_WIDTH * len(image)))
    skull = ndimage.binary_dilation(image > _MIN_SKULL_INTENSITY, iterations=radius)
    components, _ = ndimage.label(~skull)
    is_brain = (image > _BRAIN_INTENSITY_RANGE[0]) & (image < _BRAIN_INTENSITY_RANGE[1])
    brain_areas = np.bincount(components.ravel(), weights=is_brain.ravel())
    # Component 0 is bone, and a component that touches the border is outside the skull.
    brain_areas[[0, *components[[0, -1]].ravel(), *components[:, [0, -1]].ravel()]] = 0
    if brain_areas.max() < _MIN_CAVITY_AREA_FRACTION * image.size:
        return None
    interior = ndimage.binary_fill_holes(components == brain_areas.argmax())
    dilated = ndimage.binary_dilation(interior, iterations=radius + 1)
    cavity: BinaryImage = dilated & (image < _MIN_DENSE_BONE_INTENSITY)
    return cavity


def compute_cavity_depth(cavity: BinaryImage) -> FloatImage:
    """Return each pixel's distance in pixels from the outside of `cavity`, ignoring its holes."""
    depth: FloatImage = ndimage.distance_transform_edt(ndimage.binary_fill_holes(cavity))
    return depth
