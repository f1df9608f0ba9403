"""The training loss (equations 18-22)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, max_pool2d

from fedmaf_flwr.config.schema import Recipe
from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.model.encoder import STRIDE
from fedmaf_flwr.model.network import NetworkOutput


def compute_total_loss(output: NetworkOutput, batch: Batch, recipe: Recipe) -> Tensor:
    """Return the scalar loss of `output` against the labels of `batch`.

    Each term is averaged over the slices that it applies to, and weighted as `recipe` specifies.
    """
    terms = _iterate_loss_terms(output, batch, recipe)
    means = [weight * compute_gated_mean(values, gate) for weight, values, gate in terms]
    return torch.stack(means).sum()


def compute_slice_losses(output: NetworkOutput, batch: Batch, recipe: Recipe) -> Tensor:
    """Return the loss of `output` for each slice of `batch`, with the weights of `recipe`.

    No term is divided by a count over the batch, as DP-SGD requires.
    """
    terms = _iterate_loss_terms(output, batch, recipe)
    return torch.stack([weight * values * gate for weight, values, gate in terms]).sum(0)


def compute_focal_loss(logits: Tensor, targets: Tensor, gamma: float) -> Tensor:
    """Return −(1 − p_t)^`gamma` · log p_t for each of `logits` and binary `targets`.

    It is computed in log space, so a logit of any size has a finite gradient.
    """
    margin = logits * (2 * targets - 1)
    return -(gamma * logsigmoid(-margin)).exp() * logsigmoid(margin)


def compute_mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return Dice loss, smoothed by 1, plus the BCE of `logits` against `masks`, for each slice."""
    logits, masks = logits.flatten(1), masks.flatten(1)
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * masks).sum(1) + 1) / (probabilities.sum(1) + masks.sum(1) + 1)
    return 1 - dice + binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(1)


def compute_attention_loss(attention: Tensor, masks: Tensor) -> Tensor:
    """Return −log of the `attention` on the tokens that overlap `masks`, for each slice."""
    return -((attention * max_pool2d(masks, STRIDE).flatten(1)).sum(1) + 1e-4).log()


def compute_gated_mean(values: Tensor, gate: Tensor) -> Tensor:
    """Return the mean of `values` where `gate` is 1, or 0 if `gate` is 0 everywhere."""
    return (values * gate).sum() / gate.sum().clamp(min=1)


def _iterate_loss_terms(
    output: NetworkOutput, batch: Batch, recipe: Recipe
) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Yield each term's weight, its value for every slice, and a gate: 1 where it applies."""
    gamma = recipe.train.focal_gamma
    detection_logits, subtype_logits, is_example = _pool_bags(output, batch)
    yield 1, compute_focal_loss(detection_logits, batch.labels, gamma), is_example

    # A positive slice with no subtype label has an unknown subtype.
    subtype_gate = batch.labels * batch.subtypes.amax(1)
    if recipe.subtype_loss == "all":
        subtype_gate = subtype_gate + 1 - batch.labels
    subtype_losses = compute_focal_loss(subtype_logits, batch.subtypes, gamma).mean(1)
    yield 1, subtype_losses, subtype_gate * is_example

    distance = (output.image_embedding.detach() - output.metadata_embedding).square().mean(1)
    yield recipe.train.alignment_weight, distance, batch.has_metadata

    if output.mask_logits is not None:
        zeros, rows = torch.zeros_like(is_example), batch.mask_rows
        mask_losses = compute_mask_loss(output.mask_logits, batch.masks)
        if weight := recipe.train.attention_weight:
            attention = output.attention.index_select(0, rows)
            mask_losses = mask_losses + weight * compute_attention_loss(attention, batch.masks)
        gate = zeros.index_fill(0, rows, 1) if batch.mask_gate is None else batch.mask_gate
        yield 1, zeros.index_copy(0, rows, mask_losses), gate


def _pool_bags(output: NetworkOutput, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Replace the logits in the first row of each bag by the bag's log-sum-exp pooling.

    Returns the detection logits, the subtype logits, and a gate that is 0 on a bag's other rows.
    """
    slice_logits = output.detection_logits
    detection_logits, subtype_logits = slice_logits.clone(), output.subtype_logits.clone()
    is_example = torch.ones_like(batch.labels)
    for bag in batch.bags:
        detection_logits[bag.start] = slice_logits[bag].logsumexp(0)
        slice_weights = slice_logits[bag].detach().softmax(0)
        subtype_logits[bag.start] = slice_weights @ output.subtype_logits[bag]
        is_example[bag][1:] = 0
    return detection_logits, subtype_logits, is_example
