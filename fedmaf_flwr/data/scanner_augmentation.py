"""`augment.scanner`: random changes in HU that imitate the differences between scanners."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from fedmaf_flwr.data.adaptive_windows import (
    MAX_HU,
    MIN_HU,
    convert_to_hounsfield,
    estimate_tissue_level,
    replace_hounsfield,
)
from fedmaf_flwr.data.random_fields import (
    apply_box_blur,
    resize_like,
    sample_smooth_noise,
    sample_uniform,
)
from fedmaf_flwr.data.slices import Batch

# The limits at a strength of 1.
_MAX_LOG_GAIN = 0.22
_MAX_OFFSET_HU = 8.0
_MAX_SHADING_HU = 1.5
_MAX_NOISE_HU = 6.0
_RIM_RANGE_HU = (-25.0, 30.0)  # A negative draw means no rim.
_SHARPENING_RANGE = (-0.8, 1.0)  # The unsharp mask's amount. A negative one blurs.
_SATURATION_PROBABILITY = 0.3
_SATURATION_RANGE_HU = (38.0, 60.0)  # Above the tissue level.
# The true value of a pixel this close to the window's limit is unknown, so it is left unchanged.
_CLIPPED_MARGIN_HU = 15.0


def simulate_scanner(batch: Batch, strength: float) -> Batch:
    """Give each image of `batch` its own gain, offset, noise, sharpness and saturation.

    `strength` multiplies the ranges. At 0, `batch` is returned unchanged.
    """
    if not strength:
        return batch
    original = convert_to_hounsfield(batch.images)
    level = estimate_tissue_level(original)
    bone = (1 - (MAX_HU - original) / _CLIPPED_MARGIN_HU).clamp(0, 1)
    air = (1 - (original - MIN_HU) / _CLIPPED_MARGIN_HU).clamp(0, 1)

    gain = (strength * sample_uniform(original, -_MAX_LOG_GAIN, _MAX_LOG_GAIN)).exp()
    offset = sample_uniform(original, -_MAX_OFFSET_HU, _MAX_OFFSET_HU)
    shading = sample_uniform(original, 0, _MAX_SHADING_HU) * sample_smooth_noise(original, 5)
    artefacts = offset + shading + _sample_rim(bone) + _sample_noise(original)
    changed = level + (original - level) * gain + strength * artefacts
    changed = torch.lerp(changed, original, bone + air).clamp(MIN_HU, MAX_HU)

    sharpening = min(strength, 1) * sample_uniform(original, *_SHARPENING_RANGE)
    blurred = apply_box_blur(changed - MIN_HU) + MIN_HU  # Padded with air.
    changed = changed + sharpening * (changed - blurred)

    # A narrow window clips dense blood, which then has the value of bone.
    is_saturated = sample_uniform(original) < min(strength, 1) * _SATURATION_PROBABILITY
    limit = level + sample_uniform(original, *_SATURATION_RANGE_HU)
    changed = changed + (MAX_HU - changed) * ((changed - limit) / 6).clamp(0, 1) * is_saturated
    return replace(batch, images=replace_hounsfield(batch.images, changed))


def _sample_rim(bone: Tensor) -> Tensor:
    """Return the brightening next to `bone` that uncorrected beam hardening causes, in HU."""
    proximity = resize_like(bone, apply_box_blur(apply_box_blur(avg_pool2d(bone, 4))))
    return proximity * sample_uniform(bone, *_RIM_RANGE_HU).clamp(min=0)


def _sample_noise(images: Tensor) -> Tensor:
    """Return noise in HU, from white to correlated, and more often weak than strong."""
    white = torch.randn_like(images)
    noise = torch.lerp(white, 2.5 * apply_box_blur(white), sample_uniform(images))
    return noise * _MAX_NOISE_HU * sample_uniform(images).square()
