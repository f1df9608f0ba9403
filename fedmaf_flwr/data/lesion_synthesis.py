"""`augment.lesion_model=basic`: synthetic lesions of two shapes, made on the host.

Lengths are fractions of the image side. Intensities are those of the brain window, from 0 to 1.
"""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit

from fedmaf_flwr.config.schema import NetworkSettings
from fedmaf_flwr.data.cranial_cavity import (
    BinaryImage,
    FloatImage,
    compute_cavity_depth,
    find_cranial_cavity,
)
from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.scans.windows import convert_to_second_window

_MIN_LESION_AREA_FRACTION = 1 / 4000
_EXTRA_AXIAL_PROBABILITY = 0.55
_EXTRA_AXIAL_HALF_LENGTH_RANGE = (0.05, 0.31)
_EXTRA_AXIAL_THICKNESS_RANGE = (0.016, 0.07)
_INTRA_AXIAL_RADIUS_RANGE = (0.014, 0.07)
_CONTRAST_RANGE = (0.11, 0.36)  # 13 to 43 HU above the median of the brain.
_TEXTURE_AMPLITUDE_RANGE = (0.01, 0.05)
_TEXTURE_SIGMA_RANGE = (0.006, 0.019)
_EDGE_WIDTH_RANGE = (0.0013, 0.0038)


@dataclass(frozen=True)
class SyntheticLesion:
    """A brain-window image with a lesion added, and the lesion's segmentation mask."""

    image: FloatImage
    mask: BinaryImage


def add_synthetic_lesions(
    batch: Batch, probability: float, settings: NetworkSettings, rng: np.random.Generator
) -> Batch:
    """Try to add a lesion to each negative slice of `batch`, with `probability`.

    A slice that gets one becomes a positive of unknown subtype. Slices in a multiple-instance bag
    are skipped. `settings` names the second window, and says whether the network needs masks. All
    randomness comes from `rng`.
    """
    if not probability or "image" in settings.without:
        return batch
    rows = range(len(batch.images))
    bag_rows = set(chain.from_iterable(rows[bag] for bag in batch.bags))
    is_selected = (rng.random(len(rows)) < probability) & (batch.labels.cpu().numpy() == 0)
    images, labels = batch.images.clone(), batch.labels.clone()
    mask_rows, masks = [batch.mask_rows], [batch.masks]
    for row in rows:
        if not is_selected[row] or row in bag_rows:
            continue
        original = images[row, 0].cpu().numpy()
        if not (lesion := synthesize_lesion(original, rng)):
            continue
        before = convert_to_second_window(original, settings.second_window)
        after = convert_to_second_window(lesion.image, settings.second_window)
        images[row, 1].add_(images.new_tensor(after - before)).clamp_(max=1)
        images[row, 0], labels[row] = images.new_tensor(lesion.image), 1
        if settings.has_segmentation:
            mask_rows.append(batch.mask_rows.new_tensor([row]))
            masks.append(images.new_tensor(lesion.mask)[None, None])
    return replace(
        batch, images=images, labels=labels, mask_rows=torch.cat(mask_rows), masks=torch.cat(masks)
    )


def synthesize_lesion(image: FloatImage, rng: np.random.Generator) -> SyntheticLesion | None:
    """Add a random extra-axial or intra-axial lesion to a copy of the brain-window `image`.

    Returns None if the slice has no closed skull, or if the lesion that `rng` gives is too small.
    """
    cavity, image_size = find_cranial_cavity(image), len(image)
    if cavity is None:
        return None
    depth = compute_cavity_depth(cavity)
    if rng.random() < _EXTRA_AXIAL_PROBABILITY:
        signed_distance = _sample_extra_axial_shape(depth, rng)
    else:
        signed_distance = _sample_intra_axial_shape(depth, rng)
    mask = cavity & (signed_distance > 0)
    if mask.mean() < _MIN_LESION_AREA_FRACTION:
        return None

    brain_median = np.median(image[cavity])
    amplitude = rng.uniform(*_TEXTURE_AMPLITUDE_RANGE)
    sigma = image_size * rng.uniform(*_TEXTURE_SIGMA_RANGE)
    texture = amplitude * _sample_smooth_noise(image_size, sigma, rng)
    # Without some of the scanner's noise, the network could detect a lesion by its smoothness.
    scanner_noise = (image - brain_median).clip(-0.06, 0.06) / 2
    blood = brain_median + rng.uniform(*_CONTRAST_RANGE) + texture + scanner_noise
    opacity = cavity * expit(signed_distance / (image_size * rng.uniform(*_EDGE_WIDTH_RANGE)))
    return SyntheticLesion((image + opacity * (blood - image).clip(min=0)).clip(max=1), mask)


def _sample_extra_axial_shape(depth: FloatImage, rng: np.random.Generator) -> FloatImage:
    """Return the signed distance, positive inside, to a biconvex shape against the skull.

    `depth` is each pixel's distance from the skull.
    """
    image_size, distance = len(depth), np.abs(_sample_center_offsets(depth == 1, rng))
    half_length = image_size * _sample_log_uniform(_EXTRA_AXIAL_HALF_LENGTH_RANGE, rng)
    thickness = image_size * _sample_log_uniform(_EXTRA_AXIAL_THICKNESS_RANGE, rng)
    thickness = min(thickness, half_length / 2)
    noise = _sample_smooth_noise(image_size, image_size / 32, rng)
    profile = (1 - (distance / half_length) ** 2) * (1 + 0.15 * noise)
    signed_distance: FloatImage = thickness * profile - depth + 0.5
    return np.where(distance < half_length, signed_distance, -np.inf)


def _sample_intra_axial_shape(depth: FloatImage, rng: np.random.Generator) -> FloatImage:
    """Return the signed distance, positive inside, to an irregular ellipse in the brain."""
    image_size = len(depth)
    offsets = _sample_center_offsets(depth >= min(image_size / 50, float(depth.max())), rng)
    rotated = offsets * np.exp(1j * rng.uniform(0, np.pi))
    radius = image_size * _sample_log_uniform(_INTRA_AXIAL_RADIUS_RANGE, rng)
    elongation = _sample_log_uniform((1, 2), rng)
    distance = np.hypot(rotated.real / elongation, rotated.imag * elongation**0.5)
    noise = _sample_smooth_noise(image_size, max(image_size / 130, radius / 3), rng)
    signed_distance: FloatImage = radius * (1 + 0.3 * noise) - distance
    return np.where(distance < 1.7 * radius, signed_distance, -np.inf)


def _sample_center_offsets(
    candidates: BinaryImage, rng: np.random.Generator
) -> NDArray[np.complexfloating]:
    """Return each pixel's offset, as x + iy, from a random pixel among `candidates`."""
    row, column = rng.choice(np.argwhere(candidates))
    axis = np.arange(len(candidates))
    offsets: NDArray[np.complexfloating] = (axis - column) + 1j * (axis[:, None] - row)
    return offsets


def _sample_smooth_noise(image_size: int, sigma: float, rng: np.random.Generator) -> FloatImage:
    """Return Gaussian-filtered white noise with a standard deviation of 1."""
    noise = ndimage.gaussian_filter(rng.standard_normal((image_size, image_size)), sigma)
    normalized: FloatImage = noise / noise.std()
    return normalized


def _sample_log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))
