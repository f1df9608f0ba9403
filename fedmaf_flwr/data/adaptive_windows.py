"""`second_window=adaptive`: input windows that follow the brain tissue of each slice.

Scanners differ by several HU, and the level of an exported image is often unknown. Both windows
are therefore placed relative to the slice's own tissue level, within the range that every
cohort keeps. They are computed from the brain window alone, after augmentation.
"""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from fedmaf_flwr.scans.windows import ADAPTIVE_BONE_HU, ADAPTIVE_RANGES_HU, WINDOWS

_LEVEL, _WIDTH = WINDOWS["brain"]
MIN_HU, MAX_HU = _LEVEL - _WIDTH / 2, _LEVEL + _WIDTH / 2

_TYPICAL_TISSUE_HU = 32.0
_TISSUE_HU_RANGE = (15.0, 50.0)
_MEAN_SHIFT_BANDWIDTHS_HU = (15.0, 8.0, 8.0)
_PRIOR_PIXEL_COUNT = 4  # Gives a slice with no soft tissue the typical level.


def convert_to_hounsfield(images: Tensor) -> Tensor:
    """Return the first channel of `images`, the brain window from 0 to 1, in clipped HU."""
    return images[:, :1] * _WIDTH + MIN_HU


def replace_hounsfield(images: Tensor, hounsfield: Tensor) -> Tensor:
    """Return `images` with `hounsfield`, clipped to the brain window, as the first channel."""
    return torch.cat([((hounsfield - MIN_HU) / _WIDTH).clamp(0, 1), images[:, 1:]], dim=1)


def estimate_tissue_level(hounsfield: Tensor) -> Tensor:
    """Return the mode of the soft tissue in each slice of `hounsfield`, as (batch, 1, 1, 1).

    Mean shift finds it. Unlike a mean or a median, it is not moved by a haematoma or ventricles.
    """
    values = hounsfield[..., 2::4, 2::4].flatten(1)
    level = torch.full_like(values[:, :1], _TYPICAL_TISSUE_HU)
    for bandwidth in _MEAN_SHIFT_BANDWIDTHS_HU:
        weights = (-0.5 * ((values - level) / bandwidth).square()).exp()
        total = (weights * values).sum(1, keepdim=True) + _PRIOR_PIXEL_COUNT * _TYPICAL_TISSUE_HU
        level = total / (weights.sum(1, keepdim=True) + _PRIOR_PIXEL_COUNT)
    return level.clamp(*_TISSUE_HU_RANGE)[..., None, None]


def apply_adaptive_windows(images: Tensor) -> Tensor:
    """Return a brain window and a blood window, from 0 to 1, of the first channel of `images`.

    The blood window is 0 on bone and its neighbouring pixels, whose partial volume resembles blood.
    """
    hounsfield = convert_to_hounsfield(images)
    relative = hounsfield - estimate_tissue_level(hounsfield)
    brain, blood = (
        ((relative - low) / (high - low)).clamp(0, 1) for low, high in ADAPTIVE_RANGES_HU.values()
    )
    return torch.cat([brain, blood * (max_pool2d(hounsfield, 3, 1, 1) < ADAPTIVE_BONE_HU)], dim=1)
