from copy import deepcopy
from dataclasses import fields, replace

import pytest
import torch
from training.tiny import (
    build_random_batch,
    build_recipe,
    compute_relative_error,
    copy_initial_network,
)

from benchmarks.plain import compute_plain_loss, create_plain_network
from fedmaf_flwr.model.losses import compute_total_loss
from fedmaf_flwr.training.device import resolve_precision
from fedmaf_flwr.training.forward import run_forward_pass

RECIPE = build_recipe("dropout=0")


@pytest.fixture
def network():
    return copy_initial_network("dropout=0")


@pytest.fixture(scope="module")
def initial_reference():
    """The plain PyTorch network of the benchmarks, with the weights of `network`."""
    reference = create_plain_network(RECIPE.network)
    reference.load_state_dict(copy_initial_network("dropout=0").state_dict())
    return reference


@pytest.fixture
def reference(initial_reference):
    return deepcopy(initial_reference)


def flatten_gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.35)])
def test_network_outputs_and_gradients_match_reference(network, reference, precision, tolerance):
    if precision not in ("float32", resolve_precision(torch.device("cpu"))):
        pytest.skip("this CPU has no bfloat16")
    batch = build_random_batch(8)
    output = run_forward_pass(network, batch, batch.mask_rows, precision)
    expected_output = run_forward_pass(reference, batch, batch.mask_rows, "float32")
    for field in fields(output):
        actual, expected = getattr(output, field.name), getattr(expected_output, field.name)
        assert actual.dtype == torch.float32
        assert compute_relative_error(actual, expected) < tolerance, field.name
    assert output.attention.sum(1).tolist() == pytest.approx([1] * 8, abs=1e-6)

    compute_total_loss(output, batch, RECIPE).backward()
    compute_total_loss(expected_output, batch, RECIPE).backward()
    error = compute_relative_error(flatten_gradients(network), flatten_gradients(reference))
    assert error < tolerance
    assert not [name for name, parameter in network.named_parameters() if not parameter.grad.any()]


def test_network_without_mask_rows_skips_decoder_whose_gradient_is_zero(network, reference):
    batch = build_random_batch()
    batch = replace(batch, mask_rows=batch.mask_rows[:0], masks=batch.masks[:0])
    output = run_forward_pass(network, batch, batch.mask_rows, "float32")
    assert output.mask_logits is None
    loss, expected = (
        compute_total_loss(output, batch, RECIPE),
        compute_plain_loss(reference, batch, RECIPE),
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    expected.backward()
    assert not flatten_gradients(reference.decoder).any()


@torch.no_grad()
def test_network_mask_logits_do_not_depend_on_other_mask_rows(network):
    batch, rows = build_random_batch(), torch.tensor([3, 1])
    all_logits = run_forward_pass(network, batch, torch.arange(4), "float32").mask_logits
    assert all_logits.shape == (4, 1, 64, 64)
    logits = run_forward_pass(network, batch, rows, "float32").mask_logits
    torch.testing.assert_close(logits, all_logits[rows], atol=1e-4, rtol=0)


@torch.no_grad()
def test_network_ignores_metadata_where_gate_is_false(network):
    batch = build_random_batch()
    before = run_forward_pass(network, batch, None, "float32")
    after = run_forward_pass(network, replace(batch, metadata=1 - batch.metadata), None, "float32")
    assert torch.equal(before.detection_logits != after.detection_logits, batch.has_metadata)


def test_network_has_about_eight_million_parameters(network):
    assert 7.5e6 < sum(parameter.numel() for parameter in network.parameters()) < 8.6e6
