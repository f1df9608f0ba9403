"""The local training loop: one site, one round."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedmaf_flwr.config.schema import Precision, Recipe, TrainSettings
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.model.flat_weights import get_trainable_parameters
from fedmaf_flwr.model.losses import compute_total_loss
from fedmaf_flwr.training.batching import augment_on_device, iterate_training_batches
from fedmaf_flwr.training.cuda_graphs import get_graph_cache, supports_graphs
from fedmaf_flwr.training.device import disable_tf32, enable_mixed_precision
from fedmaf_flwr.training.forward import run_forward_pass
from fedmaf_flwr.training.gradient_rules import GradientRule


@dataclass(frozen=True)
class TrainingResult:
    """The statistics of one round of local training."""

    slices_seen: int
    loss: float  # The mean over the slices seen.
    attention: list[float]  # A_k: pass 1's attention, averaged over heads and slices.


@disable_tf32()
def train_network(
    network: nn.Module,
    slices: SliceSet,
    recipe: Recipe,
    rule: GradientRule,
    seed: int,
    *,
    precision: Precision,
) -> TrainingResult:
    """Train `network` in place on `slices`, with a new optimizer and the settings of `recipe`.

    `rule` may change the loss and the gradients of each step. All randomness derives from `seed`,
    so the result does not depend on earlier calls. The forward pass uses `precision`.
    """
    torch.manual_seed(seed)
    network.train()
    parameters = get_trainable_parameters(network)
    optimizer = build_optimizer(network, recipe.train)
    optimizer.zero_grad()
    rng = np.random.default_rng(seed)
    slice_count, loss_sums, attention_sums = 0, [], []
    for batch in iterate_training_batches(network, slices, recipe, rng, precision):
        loss_sum, attention_sum = set_gradients(network, parameters, batch, recipe, precision, rule)
        step_optimizer(optimizer, parameters, rule)
        # The sums stay on the device: reading them at each step would synchronize with the GPU.
        slice_count += len(batch.images)
        loss_sums.append(loss_sum)
        attention_sums.append(attention_sum)
    return TrainingResult(
        slices_seen=slice_count,
        loss=torch.stack(loss_sums).sum().item() / slice_count,
        attention=(torch.stack(attention_sums).sum(0) / slice_count).tolist(),
    )


def set_gradients(
    network: nn.Module,
    parameters: Sequence[Tensor],
    batch: Batch,
    recipe: Recipe,
    precision: Precision,
    rule: GradientRule | None = None,
) -> tuple[Tensor, Tensor]:
    """Set `grad` of `parameters` for a drawn `batch`, by a CUDA graph where one is supported.

    Returns the loss, without any term of `rule`, and pass 1's attention, each summed over slices.
    `network` runs in `precision`, with the settings of `recipe`.
    """
    step = partial(compute_gradients, network, parameters, recipe=recipe, precision=precision)
    outputs: Sequence[Tensor]
    if rule and rule.has_loss_term:  # A graph would keep the tensors of the round that captured it.
        outputs = step(batch, rule=rule)
    elif supports_graphs(network, batch):
        # The learning rate changes every round, and the optimizer is outside the graph.
        train = recipe.train.model_copy(update={"learning_rate": 1.0})
        key = (recipe.model_copy(update={"train": train}), precision)
        outputs = get_graph_cache(network).run_function(network, key, step, batch.pad_masks())
    else:
        outputs = step(batch)
    loss_sum, attention_sum, *gradients = outputs
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return loss_sum.clone(), attention_sum.clone()


def compute_gradients(
    network: nn.Module,
    parameters: Sequence[Tensor],
    batch: Batch,
    *,
    recipe: Recipe,
    precision: Precision,
    rule: GradientRule | None = None,
) -> list[Tensor]:
    """Return the summed loss and attention of `batch`, then the gradients of `parameters`.

    Each parameter's `grad` must be None, and is None again afterwards. `network` runs in
    `precision`, with the settings of `recipe` and any loss term of `rule`.
    """
    batch = augment_on_device(batch, recipe)
    output = run_forward_pass(network, batch, batch.mask_rows, precision)
    loss = compute_total_loss(output, batch, recipe)
    with enable_mixed_precision(batch.images.device, precision):
        loss_term = rule.compute_loss_term(network, batch, output) if rule else None
    (loss if loss_term is None else loss + loss_term).backward()
    outputs = [loss.detach() * len(batch.images), output.attention.detach().sum(0)]
    for parameter in parameters:
        outputs.append(_ensure_gradient(parameter))
        parameter.grad = None
    return outputs


def build_optimizer(network: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Return the optimizer that `settings` names, for the trainable parameters of `network`.

    The decoder and its output layer have their own multiples of the learning rate.
    """
    multipliers = {"decoder.out.": settings.outline_boost, "decoder.": settings.decoder_boost}
    parameters_by_learning_rate: dict[float, list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            matches = (value for prefix, value in multipliers.items() if name.startswith(prefix))
            learning_rate = next(matches, 1) * settings.learning_rate
            parameters_by_learning_rate.setdefault(learning_rate, []).append(parameter)
    groups = [{"params": group, "lr": rate} for rate, group in parameters_by_learning_rate.items()]
    optimizer_class = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.SGD
    return optimizer_class(groups, weight_decay=settings.weight_decay, fused=True)


@torch.no_grad()
def step_optimizer(
    optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], rule: GradientRule
) -> None:
    """Apply `rule` to the gradients of `parameters`, step `optimizer`, and clear the gradients."""
    rule.adjust_gradients(parameters, [_ensure_gradient(parameter) for parameter in parameters])
    optimizer.step()
    optimizer.zero_grad()


def _ensure_gradient(parameter: Tensor) -> Tensor:
    """An unused parameter gets a zero gradient, so that skipping the decoder changes no result."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
