"""Per-unit gradients of the real network, against the plain network run on single slices."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from training.tiny import (
    build_recipe,
    build_slice_set,
    compute_relative_error,
    copy_initial_network,
)

from benchmarks.plain import compute_plain_loss, create_plain_network
from clients.scaffold import ScaffoldClient
from fedmaf_flwr.config.schema import Mechanism
from fedmaf_flwr.model.flat_weights import describe_layout, get_weights
from fedmaf_flwr.privacy.noise import add_clipped_gradients
from fedmaf_flwr.training import private
from fedmaf_flwr.training.gradient_rules import GradientRule
from fedmaf_flwr.training.private import (
    UnitGradients,
    freeze_batch_norm,
    group_examples_by_unit,
    train_with_dp_sgd,
)

DETERMINISTIC = (
    *("dropout=0", "train.metadata_dropout=0", "train.batch_size=2"),
    *("augment.flip=false", "augment.degrees=0", "augment.intensity=0"),
)


@pytest.fixture
def slices(tmp_path):
    return build_slice_set(tmp_path)


@pytest.fixture(scope="module")
def calibrated_network(tmp_path_factory):
    """Its BatchNorm statistics fit its inputs, as a pretrained network's do."""
    network = copy_initial_network(*DETERMINISTIC).train()
    batch = build_slice_set(tmp_path_factory.mktemp("slices")).build_batch(range(6))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(batch.images, batch.metadata, batch.has_metadata)
    freeze_batch_norm(network)
    return network


@pytest.fixture
def network(calibrated_network):
    return copy.deepcopy(calibrated_network)


def create_unit_gradients(network, slices):
    recipe = build_recipe(*DETERMINISTIC)
    return UnitGradients(network, slices, recipe, "float32", np.random.default_rng(0))


def flatten_gradients(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


def build_private_recipe(**changes):
    settings = {"unit": "slice", "sample_rate": 0.5, "steps": 2, "clip": 1, "sigma": 1}
    return build_recipe().model_copy(update={"privacy": Mechanism(**settings | changes)})


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "unit_count"), [("slice", 6), ("patient", 2)])
def test_iterate_gradients_each_unit_is_mean_of_its_slices(network, slices, unit, unit_count):
    recipe = build_recipe(*DETERMINISTIC)
    reference = create_plain_network(recipe.network).eval()
    reference.load_state_dict(network.state_dict())
    units = group_examples_by_unit(slices, unit)
    assert len(units) == unit_count
    units = units[:2]  # A negative and a positive slice, or both patients.
    gradients = create_unit_gradients(network, slices).iterate_gradients(units)
    for examples, _ in zip(units, gradients, strict=True):
        reference.zero_grad()
        for rows in examples:
            (
                compute_plain_loss(reference, slices.build_batch(rows), recipe) / len(examples)
            ).backward()
        error = compute_relative_error(flatten_gradients(network), flatten_gradients(reference))
        assert error < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "scale"), [("slice", 1), ("patient", 1e6), ("slice", 1e30), ("patient", float("nan"))]
)
def test_iterate_gradients_extreme_unit_changes_sum_within_norm(network, slices, unit, scale):
    units, load_batch = group_examples_by_unit(slices, unit)[:2], slices.build_batch

    def load_scaled_batch(rows):
        batch = load_batch(rows)
        factor = scale if any(rows[0] in example for example in units[1]) else 1
        return replace(batch, images=batch.images * factor, metadata=(batch.metadata + 1) * factor)

    slices.build_batch = load_scaled_batch
    gradients = create_unit_gradients(network, slices)
    # The extreme unit is first, where it could corrupt the next unit's gradient.
    size = sum(parameter.numel() for parameter in network.parameters())
    with_extreme, without_extreme = (
        add_clipped_gradients(torch.zeros(size), gradients.iterate_gradients(sample), 0.01)
        for sample in (units[::-1], units[:1])
    )
    distance = (with_extreme - without_extreme).double().norm()
    assert distance <= 0.01 * (1 + 1e-5)
    if scale == 1:
        assert distance == pytest.approx(0.01)


def test_group_examples_by_unit_patient_with_two_scans_is_one_unit(slices):
    slices.scans = tuple(scan.model_copy(update={"patient": "a"}) for scan in slices.scans)
    assert group_examples_by_unit(slices, "patient") == [slices.list_examples()]


@pytest.mark.slow
def test_train_with_dp_sgd_one_step_changes_parameters_and_no_buffer(network, slices):
    before, layout = get_weights(network.train()), describe_layout(network)
    recipe = build_private_recipe(steps=1, sample_rate=1, unit="patient")
    train_with_dp_sgd(network, slices, recipe, GradientRule(), 2, precision="float32")
    after = get_weights(network)
    for entry, span in layout.spans():
        assert (before[span] != after[span]).any() == (entry.kind == "parameter"), entry.name


def test_train_with_dp_sgd_classifier_only_takes_logistic_gradient_step(network, slices):
    before, batch = get_weights(network), slices.build_batch(range(6))
    with torch.no_grad():
        logits = network.eval()(batch.images, batch.metadata, batch.has_metadata).detection_logits
    recipe = build_private_recipe(
        unit="patient", sample_rate=1, steps=1, clip=1e3, sigma=0, tuned_parameters="classifier"
    )
    sgd = {"optimiser": "sgd", "learning_rate": 0.1, "weight_decay": 0}
    recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update=sgd)})
    train_with_dp_sgd(network, slices, recipe, GradientRule(), 2, precision="float32")

    change = get_weights(network) - before
    spans = {tensor.name: span for tensor, span in describe_layout(network).spans()}
    changed = {name for name, span in spans.items() if change[span].any()}
    assert changed == {"heads.bleed.weight", "heads.bleed.bias"}
    expected_bias_change = -0.1 * float((logits.sigmoid() - batch.labels).mean())
    assert change[spans["heads.bleed.bias"]][0] == pytest.approx(expected_bias_change, abs=1e-4)


def test_train_with_dp_sgd_empty_batch_steps_with_noise_over_declared_count(slices):
    network = torch.nn.Linear(999, 400)
    rule = ScaffoldClient(correction=np.ones(400_000, np.float32))
    rule.start_round(network, {})
    recipe = build_private_recipe(sample_rate=1e-8, steps=4, clip=2e-6, sigma=3)
    train_with_dp_sgd(network, slices, recipe, rule, 100, precision="float32")
    # SCAFFOLD's c_k is the mean of the four noisy gradients, before its correction is added.
    mean_gradient = rule.compute_summaries()["gradient"]
    assert mean_gradient.std() == pytest.approx(3 * 2e-6 / (1e-8 * 100) / 2, rel=0.01)
    assert abs(mean_gradient.mean()) < 0.05


def test_train_with_dp_sgd_many_steps_samples_binomial_batches(slices, monkeypatch):
    batch_sizes = []
    monkeypatch.setattr(private, "create_secure_generator", lambda: np.random.default_rng(0))
    monkeypatch.setattr(
        UnitGradients, "iterate_gradients", lambda _, units: batch_sizes.append(len(units)) or []
    )
    recipe = build_private_recipe(sample_rate=0.3, steps=2000)
    train_with_dp_sgd(torch.nn.Linear(1, 1), slices, recipe, GradientRule(), 6, precision="float32")
    assert np.mean(batch_sizes) == pytest.approx(6 * 0.3, rel=0.1)
    assert np.var(batch_sizes) == pytest.approx(6 * 0.3 * 0.7, rel=0.1)


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda network: network[0].register_forward_hook(print),
        lambda network: network[0].weight.register_hook(print),
    ],
    ids=["activations", "gradients"],
)
def test_train_with_dp_sgd_network_with_hook_is_refused(register_hook):
    network = torch.nn.Sequential(torch.nn.Linear(2, 1))
    register_hook(network)
    mechanism = Mechanism(unit="slice", sample_rate=1, steps=1, clip=1, sigma=1)
    recipe = build_recipe().model_copy(update={"privacy": mechanism})
    with pytest.raises(PermissionError, match="torch hook"):
        train_with_dp_sgd(network, None, recipe, GradientRule(), 1, precision="float32")
