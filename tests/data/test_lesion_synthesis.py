from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from training.tiny import build_random_batch, build_recipe, build_slice_set

from fedmaf_flwr.data.cranial_cavity import find_cranial_cavity
from fedmaf_flwr.data.lesion_synthesis import add_synthetic_lesions, synthesize_lesion
from fedmaf_flwr.scans.windows import apply_blood_window, apply_windows
from fedmaf_flwr.training.batching import draw_batch

BRAIN_INTENSITY = 0.4


def compute_radii(size):
    axis = (np.arange(size) + 0.5) / size - 0.5
    return np.hypot(axis, axis[:, None])


def build_head(size):
    """Return brain inside a ring of bone, with scalp of the same intensity outside it."""
    radii = compute_radii(size)
    regions = [radii < 0.36, radii < 0.42, radii < 0.47]
    return np.select(regions, [BRAIN_INTENSITY, 1, BRAIN_INTENSITY])


def build_head_batch(size):
    """Return a batch of heads in which only row 1 is positive."""
    batch = build_random_batch(size)
    batch.images[:, 0], batch.images[:, 1] = torch.from_numpy(build_head(64)), 0
    return batch


def add_lesions(batch, *overrides, probability=0.999):
    settings = build_recipe(*overrides).network
    return add_synthetic_lesions(batch, probability, settings, np.random.default_rng(0))


@pytest.mark.parametrize("size", [64, 160, 256])
def test_synthesize_lesion_brightens_only_its_mask_inside_skull(size):
    head, is_inside, touches_bone = build_head(size), compute_radii(size) < 0.36, []
    for seed in range(25):
        if not (lesion := synthesize_lesion(head, np.random.default_rng(seed))):
            continue
        increase = lesion.image - head
        assert increase.min() == 0
        assert not increase[~is_inside].any()
        assert not lesion.mask[~is_inside].any()
        assert increase[lesion.mask].mean() > 0.04
        is_distant = ~ndimage.binary_dilation(lesion.mask, iterations=size // 16)
        assert increase[is_distant].sum() < 0.1 * increase.sum()
        touches_bone.append((ndimage.binary_dilation(lesion.mask) & ~is_inside).any())
    assert len(touches_bone) > 20
    assert 0.3 < np.mean(touches_bone) < 0.9


def test_find_cranial_cavity_bridges_suture_but_not_open_skull():
    head = build_head(160)
    assert (find_cranial_cavity(head) != (compute_radii(160) < 0.36)).mean() < 0.003
    head[79:81, 120:] = BRAIN_INTENSITY
    assert find_cranial_cavity(head)[80, 80]
    assert not find_cranial_cavity(head)[80, 152]
    head[60:100, 120:] = BRAIN_INTENSITY
    assert find_cranial_cavity(head) is None


@pytest.mark.parametrize("intensity", [0, BRAIN_INTENSITY, 1])
def test_add_synthetic_lesions_without_skull_keeps_labels(intensity):
    batch = build_head_batch(4)
    batch.images[:] = intensity
    assert torch.equal(add_lesions(batch).labels, batch.labels)


def test_add_synthetic_lesions_labels_changed_slices_and_skips_positives():
    batch = build_head_batch(60)
    result = add_lesions(batch, probability=0.5)
    is_changed = (result.images != batch.images).flatten(1).any(1)
    assert 20 < is_changed.sum() < 40
    assert not is_changed[1]
    assert torch.equal(result.labels, batch.labels + is_changed)
    assert result.mask_rows.tolist() == [1, *is_changed.nonzero()[:, 0].tolist()]
    assert torch.equal(result.masks[:1], batch.masks)
    assert torch.equal(result.subtypes, batch.subtypes)
    increase = (result.images - batch.images)[result.mask_rows[1:], :1]
    assert ((increase * result.masks[1:]).sum((1, 2, 3)) > 0.6 * increase.sum((1, 2, 3))).all()


@pytest.mark.parametrize(("window", "tolerance"), [("bone", 0.005), ("blood", 0.02)])
def test_add_synthetic_lesions_second_window_matches_real_windowing(window, tolerance):
    def compute_second_window(brain):
        windows = apply_windows(np.rint(40 + 120 * (brain.numpy() - 0.5)).astype(np.int16))
        return (windows[:, 1] if window == "bone" else apply_blood_window(windows[:, 0])) / 255

    batch = build_head_batch(12)
    batch.images[:, 1] = torch.from_numpy(compute_second_window(batch.images[:, 0]))
    images = add_lesions(batch, f"second_window={window}").images
    errors = np.abs(images[:, 1].numpy() - compute_second_window(images[:, 0]))
    assert errors[:, compute_radii(64) < 0.32].max() < tolerance
    assert (images - batch.images)[:, 1].max() > tolerance / 2


def test_add_synthetic_lesions_skips_bags():
    labels = add_lesions(replace(build_head_batch(12), bags=(slice(2, 8),))).labels
    assert not labels[2:8].any()
    assert labels[8:].any()


def test_add_synthetic_lesions_ablations_get_no_unused_labels():
    batch = build_head_batch(8)
    assert add_lesions(batch, "without=image") is batch
    result = add_lesions(batch, "without=segmentation")
    assert result.labels.sum() > 1
    assert result.mask_rows.tolist() == [1]


@pytest.mark.parametrize("probability", [0, 0.9])
def test_draw_batch_adds_lesions_without_changing_slice_set(tmp_path, probability):
    slices, rows = build_slice_set(tmp_path, count=12), range(2, 12)
    slices.windows = [torch.from_numpy(255 * build_head(64)).byte().repeat(2, 1, 1)] * len(slices)
    original = slices.build_batch(rows).images
    recipe = build_recipe(f"augment.paint={probability}")
    batch = draw_batch(slices, rows, recipe, np.random.default_rng(0))
    assert batch.labels.mean().item() == pytest.approx(probability, abs=probability / 3)
    assert batch.masks.flatten(1).any(1).sum() == batch.labels.sum()
    assert torch.equal(slices.build_batch(rows).images, original)
    assert not slices.labels[2:12].any()
