from dataclasses import replace

import pytest
import torch
from training.tiny import build_head_batch

from fedmaf_flwr.data.adaptive_windows import convert_to_hounsfield
from fedmaf_flwr.data.subtyped_lesions import add_subtyped_lesions
from fedmaf_flwr.scans.subtypes import SUBTYPES


@pytest.fixture(scope="module")
def original():
    return build_head_batch(96)


@pytest.fixture(scope="module")
def augmented(original):
    torch.manual_seed(0)
    return add_subtyped_lesions(original, 0.999)


def get_subtype_masks(batch, name):
    """Return the masks of the synthetic lesions of subtype `name`. Row 1 has a real lesion."""
    is_selected = (batch.subtypes[batch.mask_rows, SUBTYPES.index(name)] == 1) & (
        batch.mask_rows != 1
    )
    assert is_selected.any()
    return batch.masks[is_selected, 0] > 0


def test_add_subtyped_lesions_labels_exactly_the_changed_slices(original, augmented):
    is_changed = (augmented.images - original.images).abs().flatten(1).amax(1) > 1e-4
    assert is_changed.sum() > 70
    assert torch.equal(is_changed, augmented.labels > original.labels)
    assert torch.equal(augmented.subtypes.sum(1), augmented.labels)
    assert torch.equal(augmented.mask_rows, augmented.labels.nonzero()[:, 0])


def test_add_subtyped_lesions_keeps_real_lesion(original, augmented):
    assert torch.equal(augmented.masks[augmented.mask_rows == 1], original.masks)
    assert torch.equal(augmented.subtypes[1], original.subtypes[1])


def test_add_subtyped_lesions_brightens_masks_and_nothing_outside_skull(original, augmented):
    change = convert_to_hounsfield(augmented.images) - convert_to_hounsfield(original.images)
    assert change[original.cavity_depths == 0].abs().max() < 1e-3
    for row, mask in zip(augmented.mask_rows, augmented.masks, strict=True):
        assert row == 1 or change[row][mask > 0].mean() > 4


@pytest.mark.parametrize("name", SUBTYPES)
def test_add_subtyped_lesions_places_subtype_in_its_compartment(original, augmented, name):
    depth_mm = original.cavity_depths[0, 0] * 190
    is_ventricle = (convert_to_hounsfield(original.images)[0, 0] < 10) & (depth_mm > 0)
    masks = get_subtype_masks(augmented, name)
    if name == "intraventricular":
        assert (masks & is_ventricle).sum() / masks.sum() > 0.9
    elif name == "epidural":
        assert (masks & (depth_mm < 2)).flatten(1).any(1).all()
    elif name == "subarachnoid":
        assert (masks * depth_mm).max() < 32
    else:
        assert (masks & is_ventricle).sum() / masks.sum() < 0.3


def test_add_subtyped_lesions_without_cavity_changes_nothing(original):
    batch = replace(original, cavity_depths=torch.zeros_like(original.cavity_depths))
    assert add_subtyped_lesions(batch, 0.999) is batch


def test_add_subtyped_lesions_padded_batch_gates_the_selected_share():
    torch.manual_seed(0)
    batch = add_subtyped_lesions(build_head_batch(48).pad_masks(), 0.5)
    assert 12 < batch.labels.sum() < 34
    assert torch.equal(batch.mask_gate, batch.labels)
    assert torch.equal(batch.masks.flatten(1).amax(1), batch.labels)
