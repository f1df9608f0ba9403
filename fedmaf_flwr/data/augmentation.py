"""Random geometric and intensity augmentation of a batch, on the batch's own device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedmaf_flwr.config.schema import AugmentSettings
from fedmaf_flwr.data.slices import Batch

# Interpolation spreads the cavity outwards. A pixel that is less deep than this is outside.
_MIN_DEPTH_PIXELS = 0.35


def augment_batch(batch: Batch, settings: AugmentSettings, rng: np.random.Generator) -> Batch:
    """Flip, rotate, scale, shift and multiply each image of `batch` by its own draw from `rng`.

    `settings` gives the range of each draw. A mask gets the geometric transform of its image.
    """
    image_count = len(batch.images)
    angle = np.radians(rng.uniform(-settings.degrees, settings.degrees, image_count))
    flip_sign = rng.choice([-1, 1] if settings.flip else [1], image_count)
    gain = rng.uniform(1 - settings.intensity, 1 + settings.intensity, (image_count, 1, 1, 1))
    # Grid coordinates run from -1 to 1, so a shift of one image side is 2.
    zoom, shift_x, shift_y = (
        rng.uniform(-limit, limit, image_count) if limit else np.zeros(image_count)
        for limit in (settings.scale, 2 * settings.shift, 2 * settings.shift)
    )
    cos, sin = (1 + zoom) * np.cos(angle), (1 + zoom) * np.sin(angle)
    matrices = np.stack([flip_sign * cos, -sin, shift_x, flip_sign * sin, cos, shift_y], axis=1)

    grid = affine_grid(
        _convert_like(batch.images, matrices.reshape(image_count, 2, 3)),
        list(batch.images.shape),
        align_corners=False,
    )
    images = grid_sample(batch.images, grid, align_corners=False)
    images.mul_(_convert_like(images, gain)).clamp_(max=1)
    masks = grid_sample(batch.masks, grid[batch.mask_rows], mode="nearest", align_corners=False)
    if (depths := batch.cavity_depths) is not None:
        depths = grid_sample(depths, grid, align_corners=False)
        depths = depths * (depths > _MIN_DEPTH_PIXELS / depths.shape[-1])
    return replace(batch, images=images, masks=masks, cavity_depths=depths)


def drop_metadata(batch: Batch, probability: float, rng: np.random.Generator) -> Batch:
    """Mark the metadata of each slice of `batch` as absent with `probability`.

    The null embedding then gets a gradient at every site. The slices are drawn with `rng`.
    """
    samples = _convert_like(batch.images, rng.random(len(batch.images)))
    return replace(batch, has_metadata=batch.has_metadata & (samples >= probability))


def _convert_like(reference: Tensor, values: np.ndarray) -> Tensor:
    """Convert `values` to a tensor with the dtype and device of `reference`."""
    tensor = torch.tensor(values, dtype=reference.dtype)
    return tensor.to(reference.device, non_blocking=reference.is_cuda)
