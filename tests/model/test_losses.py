from dataclasses import replace
from math import log

import numpy as np
import pytest
import torch
from torchvision.ops import sigmoid_focal_loss
from training.tiny import (
    LESION,
    SIZE,
    build_random_batch,
    build_recipe,
    build_weakly_labelled_slice_set,
)

from fedmaf_flwr.model.losses import (
    compute_attention_loss,
    compute_focal_loss,
    compute_mask_loss,
    compute_total_loss,
)
from fedmaf_flwr.model.network import NetworkOutput

ZERO_LOGIT_LOSS = log(2) / 4  # The focal loss at γ = 2.


def build_output():
    """Return logits of 0, except for confident subtype logits on the negative slices."""
    subtype_logits = torch.full((4, 5), -100.0)
    subtype_logits[1] = 0
    return NetworkOutput(
        detection_logits=torch.zeros(4),
        subtype_logits=subtype_logits,
        mask_logits=torch.zeros(1, 1, 64, 64),
        attention=torch.zeros(4, 4),
        image_embedding=torch.zeros(4, 256, requires_grad=True),
        metadata_embedding=torch.arange(4.0)[:, None].repeat(1, 256).requires_grad_(),
    )


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_compute_focal_loss_matches_torchvision(gamma):
    logits, targets = torch.linspace(-6, 6, 12), torch.arange(12.0) % 2
    expected = sigmoid_focal_loss(logits, targets, alpha=-1, gamma=gamma)
    torch.testing.assert_close(compute_focal_loss(logits, targets, gamma), expected)


def test_compute_focal_loss_extreme_logit_has_finite_gradient():
    logits = torch.tensor([200.0, -200.0], requires_grad=True)
    compute_focal_loss(logits, torch.ones(2), 0.5).sum().backward()
    assert logits.grad.tolist() == pytest.approx([0, -1])


def test_compute_mask_loss_is_per_slice_and_smoothed_by_one():
    masks = torch.tensor([[[[1.0, 0], [0, 0]]], [[[1, 1], [1, 1]]]])
    expected = [1 - 2 / 4 + log(2), 1 - 5 / 7 + log(2)]
    assert compute_mask_loss(torch.zeros_like(masks), masks).tolist() == pytest.approx(expected)


def test_compute_attention_loss_uses_tokens_that_overlap_mask():
    masks = torch.zeros(2, 1, SIZE, SIZE)
    masks[0, 0][LESION] = masks[1, 0, 40, 5] = 1
    losses = compute_attention_loss(torch.tensor([[0.1, 0.2, 0.3, 0.4]] * 2), masks)
    assert losses.tolist() == pytest.approx(-np.log([0.1, 0.3]), abs=2e-3)


@pytest.mark.parametrize(
    ("subtype_loss", "subtype_term"), [("positive", ZERO_LOGIT_LOSS), ("all", ZERO_LOGIT_LOSS / 4)]
)
def test_compute_total_loss_averages_each_term_over_its_slices(subtype_loss, subtype_term):
    mask_term = 1 - (160 + 1) / (2048 + 160 + 1) + log(2)
    alignment_term = 0.1 * (1**2 + 3**2) / 2
    recipe = build_recipe(f"subtype_loss={subtype_loss}")
    loss = compute_total_loss(build_output(), build_random_batch(), recipe)
    assert loss.item() == pytest.approx(ZERO_LOGIT_LOSS + subtype_term + mask_term + alignment_term)


def test_compute_total_loss_empty_gates_contribute_zero():
    batch = replace(build_random_batch(), labels=torch.zeros(4), has_metadata=torch.zeros(4).bool())
    loss = compute_total_loss(replace(build_output(), mask_logits=None), batch, build_recipe())
    assert loss.item() == pytest.approx(ZERO_LOGIT_LOSS)


def test_compute_total_loss_alignment_gradient_reaches_only_metadata():
    output = build_output()
    compute_total_loss(output, build_random_batch(), build_recipe()).backward()
    assert output.image_embedding.grad is None
    assert output.metadata_embedding.grad.any(dim=1).tolist() == [False, True, False, True]


def test_compute_total_loss_bag_uses_log_sum_exp_pooling(tmp_path):
    logits, zeros = torch.tensor([-1.0, 3.0, -2.0, 0.5], requires_grad=True), torch.zeros(4, 5)
    output = NetworkOutput(logits, zeros, None, zeros, zeros, zeros)
    batch = build_weakly_labelled_slice_set(tmp_path).build_batch([6, 0, 1, 2])
    recipe = build_recipe("train.focal_gamma=0")
    loss = compute_total_loss(output, batch, recipe)
    bag_odds = np.exp([3.0, -2.0, 0.5]).sum()
    assert loss.item() == pytest.approx((np.log1p(np.exp(-1)) + np.log1p(1 / bag_odds)) / 2)
    loss.backward()
    assert logits.grad[1] < 100 * logits.grad[2] < 0, "a low-scoring slice gets little gradient"
    assert compute_total_loss(output, replace(batch, bags=()), recipe) > loss
