"""One site's training for one round, by DP-SGD."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedmaf_flwr.config.schema import Precision, PrivacyUnit, Recipe
from fedmaf_flwr.data.slices import SliceSet
from fedmaf_flwr.model.flat_weights import get_trainable_parameters
from fedmaf_flwr.model.losses import compute_slice_losses
from fedmaf_flwr.privacy.guarantee import check_unit
from fedmaf_flwr.privacy.noise import (
    add_clipped_gradients,
    compute_noisy_mean,
    create_secure_generator,
)
from fedmaf_flwr.training.batching import augment_on_device, build_batches, draw_batch
from fedmaf_flwr.training.device import disable_tf32
from fedmaf_flwr.training.forward import run_forward_pass
from fedmaf_flwr.training.gradient_rules import GradientRule
from fedmaf_flwr.training.private_classifier import ClassifierGradients
from fedmaf_flwr.training.trainer import build_optimizer, step_optimizer


@disable_tf32()
def train_with_dp_sgd(
    network: nn.Module,
    slices: SliceSet,
    recipe: Recipe,
    rule: GradientRule,
    unit_count: int,
    *,
    precision: Precision,
) -> None:
    """Train `network` in place on `slices`, by the mechanism of `recipe` and in `precision`.

    `rule` adjusts each noisy gradient, and `unit_count` is the site's public count of privacy
    units. Nothing is returned, because every training metric would be private.
    """
    mechanism, rng = recipe.privacy, create_secure_generator()
    assert mechanism is not None
    _check_no_hooks(network)
    freeze_batch_norm(network)
    parameters = get_trainable_parameters(network)
    units = group_examples_by_unit(slices, mechanism.unit)
    source: ClassifierGradients | UnitGradients
    if mechanism.tuned_parameters == "classifier":
        source = ClassifierGradients(network, slices, precision)
        tuned_module = source.classifier
        for parameter in parameters:  # `rule` expects a gradient for every parameter.
            parameter.grad = torch.zeros_like(parameter)
    else:
        source, tuned_module = UnitGradients(network, slices, recipe, precision, rng), network
    tuned = get_trainable_parameters(tuned_module)
    optimizer = build_optimizer(tuned_module, recipe.train)
    for _ in range(mechanism.steps):
        sampled = np.flatnonzero(rng.random(len(units)) < mechanism.sample_rate)
        gradients = source.iterate_gradients([units[index] for index in sampled])
        total = add_clipped_gradients(_allocate_gradient(tuned), gradients, mechanism.clip)
        _assign_gradient_views(compute_noisy_mean(total, mechanism, unit_count, rng), tuned)
        step_optimizer(optimizer, parameters, rule)
    network.zero_grad()


def freeze_batch_norm(network: nn.Module) -> None:
    """Stop the BatchNorm layers of `network` from mixing units and storing noiseless statistics."""
    network.train()
    for module in network.modules():
        if hasattr(module, "running_var"):  # Also BatchNorm1d and timm's variants.
            module.eval()


def group_examples_by_unit(slices: SliceSet, unit: PrivacyUnit) -> list[list[range]]:
    """Return the examples in `slices` of each `unit`. A patient's unit has all their scans."""
    check_unit(unit, slices.scans)
    patients = [scan.patient for scan in slices.scans for _ in scan.slices]
    units: dict[object, list[range]] = {}
    for rows in slices.list_examples():
        units.setdefault(patients[rows.start] if unit == "patient" else rows, []).append(rows)
    return list(units.values())


@dataclass(frozen=True)
class UnitGradients:
    """Runs each unit through the network separately, so no unit affects another's gradient."""

    network: nn.Module
    slices: SliceSet
    recipe: Recipe
    precision: Precision
    # With a known seed, adding one unit would shift the others' augmentation and dropout.
    rng: np.random.Generator

    def iterate_gradients(self, units: Sequence[Sequence[range]]) -> Iterator[Tensor]:
        """Yield the mean gradient over the examples of each of `units`, in one reused tensor."""
        parameters, size = get_trainable_parameters(self.network), self.recipe.train.batch_size
        gradient = _allocate_gradient(parameters)
        _assign_gradient_views(gradient, parameters)
        for examples in units:
            torch.manual_seed(int(self.rng.integers(2**63)))
            for rows in build_batches(examples, self.network, self.slices, size, self.precision):
                batch = draw_batch(self.slices, rows, self.recipe, self.rng)
                batch = augment_on_device(batch, self.recipe)
                output = run_forward_pass(self.network, batch, batch.mask_rows, self.precision)
                (compute_slice_losses(output, batch, self.recipe).sum() / len(examples)).backward()
            yield gradient
            gradient.zero_()


def _allocate_gradient(parameters: Sequence[Tensor]) -> Tensor:
    size = sum(parameter.numel() for parameter in parameters)
    return torch.zeros(size, device=parameters[0].device)


def _assign_gradient_views(flat: Tensor, parameters: Sequence[Tensor]) -> None:
    """Each view has its parameter's strides, to which the norm and the noise are invariant."""
    chunks = flat.split([parameter.numel() for parameter in parameters])
    for parameter, chunk in zip(parameters, chunks, strict=True):
        parameter.grad = chunk.as_strided(parameter.shape, parameter.stride())


def _check_no_hooks(network: nn.Module) -> None:
    """A client algorithm's hook would see activations or gradients before they are noised."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    for name, holder in (*network.named_modules(), *network.named_parameters()):
        if any(getattr(holder, kind, None) for kind in kinds):
            raise PermissionError(
                f"'{name or 'network'}' has a torch hook, which would see patients' data outside "
                "the noised gradient. Remove it from the client algorithm, or use privacy=none."
            )
