import numpy as np
import pytest
import torch
from training.tiny import copy_initial_network

from fedmaf_flwr.model.flat_weights import (
    describe_layout,
    flatten_tensors,
    get_weights,
    set_weights,
)


@pytest.fixture
def network():
    return copy_initial_network()


def test_set_weights_round_trips_and_follows_layout(network):
    layout = describe_layout(network)
    weights = np.random.default_rng(0).integers(1000, size=layout.size).astype(np.float32)
    weights.flags.writeable = False  # As in a message.
    set_weights(network, weights)
    state = network.state_dict()
    assert sorted(state) == sorted(entry.name for entry in layout.entries)
    for entry, span in layout.spans():
        assert np.array_equal(state[entry.name].numpy(), weights[span].reshape(entry.shape))
    assert np.array_equal(get_weights(network), weights)
    # SCAFFOLD's corrections and gradients depend on this order.
    assert np.array_equal(flatten_tensors(list(network.parameters())), weights[layout.parameters])


def test_get_weights_returns_copy(network):
    expected = network.metadata.null.clone()
    get_weights(network)[:] += 1
    assert torch.equal(network.metadata.null, expected)


def test_describe_layout_assigns_branches_and_kinds(network):
    entries = describe_layout(network).entries
    actual = {entry.name: (entry.branch, entry.kind) for entry in entries}
    expected = {
        "encoder.backbone.bn1.weight": ("image", "parameter"),
        "encoder.backbone.bn1.running_var": ("image", "statistic"),
        "encoder.backbone.bn1.num_batches_tracked": ("image", "counter"),
        "encoder.transformer.0.attn.qkv.weight": ("image", "parameter"),
        "metadata.mlp.3.bias": ("metadata", "parameter"),
        "metadata.null": ("null", "parameter"),
    }
    assert {name: actual[name] for name in expected} == expected
    shared_modules = {entry.name.split(".")[0] for entry in entries if entry.branch == "shared"}
    assert shared_modules == {"fusion", "heads", "decoder"}
