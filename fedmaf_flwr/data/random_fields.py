"""Random draws and filters for augmentation on the device.

Each function takes `images` of shape (batch, 1, size, size) and draws from torch's generator for
their device, which a CUDA graph can capture.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

# Bilinear interpolation reduces the standard deviation of white noise by about this factor.
_INTERPOLATION_GAIN = 1.3


def sample_uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Return one draw from `low` to `high` for each of `images`, as (batch, 1, 1, 1)."""
    return torch.rand(len(images), 1, 1, 1, device=images.device) * (high - low) + low


def sample_log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return one log-uniform draw from `low` to `high` for each of `images`."""
    return sample_uniform(images, math.log(low), math.log(high)).exp()


def sample_smooth_noise(images: Tensor, cell_count: int) -> Tensor:
    """Return noise like `images`, of unit variance, with `cell_count` independent cells a side."""
    cells = torch.randn(len(images), 1, cell_count, cell_count, device=images.device)
    return resize_like(images, _INTERPOLATION_GAIN * cells)


def resize_like(images: Tensor, values: Tensor) -> Tensor:
    """Interpolate `values` to the height and width of `images`."""
    return interpolate(values, size=images.shape[-2:], mode="bilinear")


def apply_box_blur(images: Tensor) -> Tensor:
    """Return the 3 × 3 mean of `images`, zero-padded. On a CPU, `avg_pool2d` is slower."""
    padded = pad(images, (1, 1, 1, 1))
    row_sums = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    return (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :]) / 9
