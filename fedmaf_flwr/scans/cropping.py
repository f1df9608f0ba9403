"""The square region of a scan that the network receives, and the inverse mapping."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fedmaf_flwr.config.schema import CropMode
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.coverage import find_widest_cranial_slice
from fedmaf_flwr.scans.windows import TISSUE_GREY

# The head's longer side divided by the box's side. `release` is the median in CT-ICH's JPEGs.
_HEAD_FRACTIONS = {"release": 0.79, "head": 0.97, "bounded_head": 0.97}
# A few slices through the vertex or the neck do not show the size of the head. For a scan that
# short, `bounded_head` keeps this fraction of the image width, which a typical head exceeds.
_MAX_SHORT_SCAN_SLICES, _MIN_WIDTH_FRACTION = 4, 0.65
_SEARCH_SIDE, _SEARCH_SLICE_COUNT = 130, 48
_OPENING_SIZE = (1, 5, 5)  # About 1 cm, which removes a head rest or a tube.
_MAX_WIDTH_RATIO = 1.5  # A slice this much wider than the cranium is through the shoulders.


@dataclass(frozen=True)
class CropBox:
    """A region in the scan's pixels. It is square in millimetres, and can exceed the image."""

    top: int
    left: int
    height: int
    width: int

    def crop_images(self, images: NDArray[Any]) -> NDArray[Any]:
        """Crop the last two axes of `images` to the box, padding with zeros."""
        if (self.top, self.left, self.height, self.width) == (0, 0, *images.shape[-2:]):
            return images
        cropped = np.zeros((*images.shape[:-2], self.height, self.width), images.dtype)
        scan_index, box_index = self._compute_overlap(images.shape[-2:])
        cropped[box_index] = images[scan_index]
        return cropped

    def uncrop_images(self, cropped: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """Invert `crop_images`: place `cropped` in zero-filled images of size `shape`."""
        images = np.zeros((*cropped.shape[:-2], *shape), cropped.dtype)
        scan_index, box_index = self._compute_overlap(shape)
        images[scan_index] = cropped[box_index]
        return images

    def _compute_overlap(self, shape: tuple[int, ...]) -> tuple[Any, Any]:
        """Return the shared pixels as an index into an image of `shape` and into the box."""
        scan_index, box_index = [], []
        for start, length, size in zip(
            (self.top, self.left), (self.height, self.width), shape, strict=True
        ):
            first, stop = max(start, 0), min(start + length, size)
            scan_index.append(slice(first, stop))
            box_index.append(slice(first - start, stop - start))
        return (..., *scan_index), (..., *box_index)


def compute_crop_box(pixels: Pixels, crop_mode: CropMode) -> CropBox:
    """Return the region of `pixels` that `crop_mode` (the `frame` setting) selects."""
    brain = pixels.windows[:, 0]
    top, bottom, left, right = 0, brain.shape[1], 0, brain.shape[2]
    head_fraction = 1.0
    keeps_image = crop_mode == "field" or (crop_mode == "release" and pixels.is_cropped)
    if not keeps_image and (bounds := _find_head_bounds(brain)):
        (top, bottom, left, right), head_fraction = bounds, _HEAD_FRACTIONS[crop_mode]
    width = max((bottom - top) * pixels.aspect_ratio, right - left) / head_fraction
    if crop_mode == "bounded_head" and len(brain) <= _MAX_SHORT_SCAN_SLICES:
        width = max(width, _MIN_WIDTH_FRACTION * brain.shape[2])
    height = width / pixels.aspect_ratio
    corner = (top + bottom - height) / 2, (left + right - width) / 2
    return CropBox(*map(round, (*corner, height, width)))


def _find_head_bounds(brain: NDArray[np.uint8]) -> tuple[int, int, int, int] | None:
    """Return the top, bottom, left and right of the largest connected tissue component."""
    step = max(1, round(max(brain.shape[1:]) / _SEARCH_SIDE))
    sample = brain[:: -(-len(brain) // _SEARCH_SLICE_COUNT), ::step, ::step]
    eroded = ndimage.minimum_filter(sample > TISSUE_GREY, _OPENING_SIZE)
    components, component_count = ndimage.label(ndimage.maximum_filter(eroded, _OPENING_SIZE))
    if not component_count:
        return None
    head = components == np.bincount(components.ravel())[1:].argmax() + 1
    widths = head.any(axis=1).sum(axis=1)
    if (widest := find_widest_cranial_slice(sample)) is not None and widths[widest]:
        head[widths > _MAX_WIDTH_RATIO * widths[widest]] = False
    areas = head.sum(axis=(1, 2))
    # The nose and the jaw are in few slices, and are omitted. The largest slice is always kept.
    projection = (head.sum(axis=0) >= np.count_nonzero(areas) / 4) | head[areas.argmax()]
    rows, columns = (np.flatnonzero(projection.any(axis=axis)) * step for axis in (1, 0))
    return int(rows[0]), int(rows[-1]) + step, int(columns[0]), int(columns[-1]) + step
