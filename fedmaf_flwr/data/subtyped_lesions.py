"""`augment.lesion_model=subtyped`: synthetic lesions of all five subtypes, made on the device.

Lengths are in millimetres, for an image as wide as a typical head, and intensities are in HU.
Every shape is computed for every row and one is selected, so no operation depends on the data.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from fedmaf_flwr.data.adaptive_windows import (
    convert_to_hounsfield,
    estimate_tissue_level,
    replace_hounsfield,
)
from fedmaf_flwr.data.random_fields import (
    apply_box_blur,
    resize_like,
    sample_log_uniform,
    sample_smooth_noise,
    sample_uniform,
)
from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.scans.subtypes import SUBTYPES

_IMAGE_SIDE_MM = 190.0
_MAX_SOFT_TISSUE_HU = 88.0
_MIN_LESION_AREA_MM2 = 12.0
_MIN_MASK_OPACITY = 0.45

# The first five are in the order of SUBTYPES. A lesion along the falx is subdural.
_EPIDURAL, _SUBDURAL, _SUBARACHNOID, _INTRAPARENCHYMAL, _INTRAVENTRICULAR, _FALCINE = range(6)
_CUMULATIVE_SHAPE_PROBABILITIES = (0.12, 0.36, 0.56, 0.78, 0.9)


@dataclass(frozen=True)
class SubtypedLesions:
    """One lesion for each row of a batch."""

    hounsfield: Tensor  # (batch, 1, size, size), the slices with their lesions
    masks: Tensor  # (batch, 1, size, size)
    subtypes: Tensor  # (batch, 5), one-hot
    is_valid: Tensor  # (batch,), false if the slice has no room for the shape that was drawn


def add_subtyped_lesions(batch: Batch, probability: float) -> Batch:
    """Try to add a lesion to each negative slice of `batch`, with `probability`.

    A slice that gets one becomes a positive with a subtype and a mask. If `batch` is padded, all
    tensor shapes are static. Otherwise only the selected slices are processed, which suits a CPU.
    """
    assert batch.cavity_depths is not None
    padded, depths = batch.pad_masks(), batch.cavity_depths
    assert padded.mask_gate is not None
    is_selected = (sample_uniform(depths).flatten() < probability) & (batch.labels == 0)
    if batch.is_padded:
        rows = batch.mask_rows
    elif not len(rows := (is_selected & (depths.flatten(1).amax(1) > 0)).nonzero()[:, 0]):
        return batch
    hounsfield = convert_to_hounsfield(batch.images)
    lesions = synthesize_subtyped_lesions(hounsfield[rows], depths[rows])
    is_added = is_selected[rows] & lesions.is_valid

    def update_rows(values: Tensor, new_values: Tensor | float) -> Tensor:
        condition = is_added.view(-1, *[1] * (values.ndim - 1))
        return values.index_copy(0, rows, torch.where(condition, new_values, values[rows]))

    updated = replace(
        padded,
        images=replace_hounsfield(batch.images, update_rows(hounsfield, lesions.hounsfield)),
        labels=update_rows(batch.labels, 1.0),
        subtypes=update_rows(batch.subtypes, lesions.subtypes),
        masks=update_rows(padded.masks, lesions.masks),
        mask_gate=update_rows(padded.mask_gate, 1.0),
    )
    return updated if batch.is_padded else updated.strip_mask_padding()


def synthesize_subtyped_lesions(hounsfield: Tensor, cavity_depths: Tensor) -> SubtypedLesions:
    """Add one lesion of a random shape to each slice of `hounsfield`.

    `cavity_depths` holds each pixel's distance inside the skull, as a fraction of the image side.
    """
    sampler = _LesionSampler(hounsfield, cavity_depths * _IMAGE_SIDE_MM)
    shape = sampler.shape
    clot_distance = sampler.sample_clot()
    signed_distance = torch.where(
        shape <= _SUBDURAL,
        sampler.sample_extra_axial(),
        torch.where(shape == _INTRAPARENCHYMAL, clot_distance / 1.5, sampler.sample_falcine()),
    )
    opacity = (signed_distance / sample_uniform(hounsfield, 0.25, 0.7)).sigmoid()
    opacity = torch.where(shape == _SUBARACHNOID, sampler.sample_subarachnoid(), opacity)
    opacity = torch.where(shape == _INTRAVENTRICULAR, sampler.sample_intraventricular(), opacity)
    opacity = opacity * sampler.is_soft_tissue

    background = hounsfield - sampler.sample_oedema(clot_distance) * (shape == _INTRAPARENCHYMAL)
    masks = (opacity > _MIN_MASK_OPACITY).float()
    area = masks.sum((1, 2, 3)) * sampler.pixel_mm**2
    subtype_index = torch.where(shape == _FALCINE, _SUBDURAL, shape).view(-1, 1)
    return SubtypedLesions(
        hounsfield=background + opacity * (sampler.sample_blood() - background).clamp(min=0),
        masks=masks,
        subtypes=(subtype_index == torch.arange(len(SUBTYPES), device=shape.device)).float(),
        is_valid=(area > _MIN_LESION_AREA_MM2) & sampler.center_candidates.any(1),
    )


class _LesionSampler:
    """The anatomy of a batch of slices, with a random shape and centre for each slice's lesion."""

    def __init__(self, hounsfield: Tensor, depth: Tensor) -> None:
        self.hounsfield, self.depth = hounsfield, depth
        size = hounsfield.shape[-1]
        self.pixel_mm = _IMAGE_SIDE_MM / size
        axis = (torch.arange(size, device=hounsfield.device) + 0.5) * self.pixel_mm
        self.x, self.y = axis.view(1, 1, 1, size), axis.view(1, 1, size, 1)

        self.level = estimate_tissue_level(hounsfield)
        self.denoised = apply_box_blur(hounsfield) - self.level
        self.csf = ((-13 - self.denoised) / 2).sigmoid()
        self.is_soft_tissue = (depth > 0) & (hounsfield < _MAX_SOFT_TISSUE_HU)

        draw = sample_uniform(hounsfield)
        self.shape = torch.stack([draw > edge for edge in _CUMULATIVE_SHAPE_PROBABILITIES]).sum(0)
        scores = torch.rand(self.center_candidates.shape, device=hounsfield.device)
        center = (scores * self.center_candidates).argmax(1).view(-1, 1, 1, 1)
        self.offset_x = self.x - axis[center % (size // 2) * 2]
        self.offset_y = self.y - axis[center // (size // 2) * 2]
        self.distance = (self.offset_x.square() + self.offset_y.square()).sqrt()
        self.coarse_noise, self.medium_noise, self.fine_noise = (
            sample_smooth_noise(hounsfield, cell_count) for cell_count in (10, 24, 56)
        )

    @cached_property
    def center_candidates(self) -> Tensor:
        """Whether each pixel of a half-resolution grid can be the centre, flattened by slice."""
        depth, csf = self.depth[..., ::2, ::2], self.csf[..., ::2, ::2]
        candidates = torch.where(self.shape <= _SUBDURAL, depth < 3, depth > 4)
        is_sulcal = (depth < 15) | ((csf > 0.5) & (depth < 30))
        candidates = torch.where(self.shape == _SUBARACHNOID, is_sulcal, candidates)
        is_ventricular = (csf > 0.6) & (depth > 24)
        candidates = torch.where(self.shape == _INTRAVENTRICULAR, is_ventricular, candidates)
        return (candidates & self.is_soft_tissue[..., ::2, ::2]).flatten(1)

    def sample_extra_axial(self) -> Tensor:
        """Return the signed distance, positive inside, to a lens or a crescent on the skull."""
        is_epidural = self.shape == _EPIDURAL
        half_length = torch.where(
            is_epidural, self._sample_length(10, 45), self._sample_length(30, 100)
        )
        thickness = torch.where(
            is_epidural, half_length * self._sample_uniform(0.2, 0.45), self._sample_length(2, 14)
        )
        roughness = (0.15 - 0.09 * is_epidural) * (self.coarse_noise + self.medium_noise / 2)
        profile = thickness * (1 - (self.distance / half_length).square()) * (1 + roughness)
        signed_distance = profile - self.depth + self.pixel_mm / 2
        return signed_distance.masked_fill(self.distance > half_length, -9)

    def sample_clot(self) -> Tensor:
        """Return the signed distance to an irregular ellipse."""
        angle, elongation = self._sample_uniform(0, math.pi), self._sample_length(1, 2)
        major = self.offset_x * angle.cos() + self.offset_y * angle.sin()
        minor = self.offset_y * angle.cos() - self.offset_x * angle.sin()
        distance = ((major / elongation).square() + minor.square() * elongation).sqrt()
        radius = self._sample_length(2.5, 20)
        edge = radius * (1 + 0.15 * (self.coarse_noise + self.medium_noise)) + 0.8 * self.fine_noise
        return (edge - distance).masked_fill(distance > 1.8 * radius, -30)

    def sample_falcine(self) -> Tensor:
        """Return the signed distance to a band along one end of the cavity's major axis."""
        cavity = (self.depth > 0).float()
        weights = cavity / (cavity.sum((2, 3), keepdim=True) + 1)

        def compute_mean(values: Tensor) -> Tensor:
            return (weights * values).sum((2, 3), keepdim=True)

        x, y = self.x - compute_mean(self.x), self.y - compute_mean(self.y)
        angle = torch.atan2(2 * compute_mean(x * y), compute_mean(y * y - x * x)) / 2
        angle = angle.clamp(-0.8, 0.8)
        along = y * (0.7 - self._sample_uniform(0, 1)).sign()  # Most often posterior.
        across = x * angle.cos() - y * angle.sin() + self.coarse_noise / 2
        taper = ((along - self._sample_uniform(0, 45)) / 5).sigmoid()
        half_width = self._sample_length(1.2, 3.5) * (1 + self.medium_noise / 4) * taper
        return half_width - across.abs() - 0.3

    def sample_subarachnoid(self) -> Tensor:
        """Return the opacity of blood in the visible sulci, and in random superficial curves."""
        parenchyma = self.denoised.clamp(-12, 8) * self.is_soft_tissue
        local_mean = resize_like(parenchyma, apply_box_blur(avg_pool2d(parenchyma, 4)))
        sulci = (local_mean - self.denoised - self._sample_uniform(3, 6)).sigmoid()
        # A young or swollen brain has no visible sulci. The zero set of noise imitates them.
        noise = (sample_smooth_noise(self.depth, 16) + self.fine_noise / 4).abs()
        curves = ((self._sample_uniform(0.08, 0.25) - noise) / 0.05).sigmoid()
        curves = curves * ((self._sample_uniform(10, 25) - self.depth) / 2).sigmoid()
        spaces = torch.maximum(
            sulci * (self.depth < 32), curves * (self._sample_uniform(0, 1) < 0.5)
        )
        radius = self._sample_length(10, 50) * (1 + 0.2 * self.coarse_noise)
        return (spaces + apply_box_blur(spaces)) / 2 * ((radius - self.distance) / 2).sigmoid()

    def sample_intraventricular(self) -> Tensor:
        """Return the opacity of blood in deep CSF, below a fluid level."""
        radius = self._sample_length(5, 30) * (1 + 0.2 * self.medium_noise)
        region = ((radius - self.distance) / 0.7).sigmoid()
        below_level = ((self.offset_y + self._sample_length(2, 40)) / 0.6).sigmoid()
        return self.csf * (self.depth - 20).sigmoid() * region * below_level

    def sample_oedema(self, clot_distance: Tensor) -> Tensor:
        """Return the HU to subtract around the clot whose signed distance is `clot_distance`."""
        width = self._sample_uniform(1, 7) * (1 + 0.4 * self.coarse_noise)
        region = ((clot_distance + width) / 1.2).sigmoid() * self.is_soft_tissue * (1 - self.csf)
        return region * self._sample_uniform(0, 13)

    def sample_blood(self) -> Tensor:
        """Return the HU of blood. It keeps the scanner's noise, or smoothness would reveal it."""
        # CSF dilutes subarachnoid blood.
        contrast = 14 + self._sample_uniform(0, 1) * (30 - 10 * (self.shape == _SUBARACHNOID))
        texture = self._sample_uniform(1, 5) * (self.medium_noise + self.fine_noise / 2)
        scanner_noise = (self.hounsfield - self.level - self.denoised).clamp(-7, 7)
        return self.level + contrast + texture + scanner_noise

    def _sample_uniform(self, low: float, high: float) -> Tensor:
        return sample_uniform(self.hounsfield, low, high)

    def _sample_length(self, low: float, high: float) -> Tensor:
        return sample_log_uniform(self.hounsfield, low, high)
