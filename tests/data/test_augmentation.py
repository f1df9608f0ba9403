from dataclasses import replace

import numpy as np
import pytest
import torch
from training.tiny import build_random_batch

from fedmaf_flwr.config.schema import AugmentSettings
from fedmaf_flwr.data.augmentation import augment_batch, drop_metadata


def apply_augmentation(batch, *, flip=False, degrees=0, intensity=0, scale=0, shift=0):
    settings = AugmentSettings(
        flip=flip, degrees=degrees, intensity=intensity, scale=scale, shift=shift, paint=0
    )
    return augment_batch(batch, settings, np.random.default_rng(0))


def build_lesion_batch(size=32):
    """Return a batch in which every image equals the mask, and the odd rows have that mask."""
    batch = build_random_batch(size)
    rows = torch.arange(1, size, 2)
    images, masks = batch.masks.repeat(size, 2, 1, 1), batch.masks.repeat(len(rows), 1, 1, 1)
    return replace(batch, images=images, mask_rows=rows, masks=masks)


def compute_centroids(images):
    """Return each image's centroid relative to the image centre, as x + iy."""
    axis = torch.arange(64) - 31.5
    return (images[:, 0] * (axis + 1j * axis[:, None])).sum((1, 2)) / images[:, 0].sum((1, 2))


def test_augment_batch_masks_get_transform_of_their_image():
    batch = apply_augmentation(build_lesion_batch(), flip=True, degrees=90, intensity=0.1)
    mask_centroids = compute_centroids(batch.masks)
    assert batch.masks.unique().tolist() == [0, 1]
    assert (mask_centroids - compute_centroids(batch.images)[batch.mask_rows]).abs().max() < 0.5
    assert mask_centroids.std() > 5


def test_augment_batch_flip_mirrors_some_slices_horizontally():
    batch = build_random_batch(16)
    images = apply_augmentation(batch, flip=True).images
    is_unchanged = (images - batch.images).abs().amax((1, 2, 3)) < 1e-4
    is_flipped = (images - batch.images.flip(3)).abs().amax((1, 2, 3)) < 1e-4
    assert (is_unchanged ^ is_flipped).all()
    assert 0 < is_flipped.sum() < 16


def test_augment_batch_rotation_is_centred_and_spans_range():
    batch = build_lesion_batch()
    rotated = apply_augmentation(batch, degrees=10)
    rotation = compute_centroids(rotated.images) / compute_centroids(batch.images)
    degrees = rotation.angle().rad2deg()
    assert (rotation.abs() - 1).abs().max() < 0.01
    assert -10.1 < degrees.min() < -7
    assert 7 < degrees.max() < 10.1


def test_augment_batch_intensity_uses_one_gain_per_slice_and_clamps():
    batch = build_random_batch(32)
    assert apply_augmentation(batch, intensity=0.1).images.max() == 1
    grey_batch = replace(batch, images=torch.full_like(batch.images, 0.5))
    gains = 2 * apply_augmentation(grey_batch, intensity=0.1).images
    assert gains.std((1, 2, 3)).max() < 1e-4
    assert 0.9 <= gains.min() < 0.93
    assert 1.07 < gains.max() <= 1.1


def test_augment_batch_shift_spans_range():
    batch = build_lesion_batch(200)
    shifted = apply_augmentation(batch, shift=0.1)
    offsets = compute_centroids(shifted.images) - compute_centroids(batch.images)
    assert torch.view_as_real(offsets).abs().amax(0).tolist() == pytest.approx([6.4, 6.4], abs=0.2)


def test_augment_batch_scale_spans_range_and_applies_to_masks():
    scaled = apply_augmentation(build_lesion_batch(200), scale=0.2)
    zooms = (scaled.images[:, 0].sum((1, 2)) / 160).rsqrt()
    assert zooms.min() == pytest.approx(0.8, abs=0.03)
    assert zooms.max() == pytest.approx(1.2, abs=0.03)
    image_centroids = compute_centroids(scaled.images[scaled.mask_rows])
    assert (compute_centroids(scaled.masks) - image_centroids).abs().max() < 1


def test_augment_batch_without_masks_returns_no_masks():
    batch = build_random_batch()
    batch = replace(batch, mask_rows=batch.mask_rows[:0], masks=batch.masks[:0])
    assert apply_augmentation(batch, degrees=10).masks.shape == (0, 1, 64, 64)


@pytest.mark.parametrize("probability", [0, 0.3])
def test_drop_metadata_meets_probability_and_adds_none(probability):
    batch = replace(build_random_batch(), images=torch.zeros(1000, 1))
    batch = replace(batch, has_metadata=torch.arange(1000) % 2 == 1)
    has_metadata = drop_metadata(batch, probability, np.random.default_rng(0)).has_metadata
    assert not has_metadata[~batch.has_metadata].any()
    kept_fraction = has_metadata[batch.has_metadata].float().mean().item()
    assert kept_fraction == pytest.approx(1 - probability, abs=probability / 5)
