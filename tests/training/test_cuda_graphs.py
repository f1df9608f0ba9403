"""On the CPU, a recorder of operations replaces the CUDA graph. One test needs a GPU."""

from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training.tiny import (
    build_head_batch,
    build_random_batch,
    build_recipe,
    build_slice_set,
    compute_relative_error,
    copy_initial_network,
)

from fedmaf_flwr.model.flat_weights import get_trainable_parameters
from fedmaf_flwr.training.cuda_graphs import GraphCache, check_graph_outputs, get_graph_cache
from fedmaf_flwr.training.forward import run_inference
from fedmaf_flwr.training.trainer import compute_gradients, set_gradients

TRANSFER = ("recipe=transfer", "image_size=64")
# Each reads a value on the host, gives a shape that depends on the data, or copies from the host.
HOST_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "lift_fresh"}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.operations.append((function.overloadpacket.__name__, getattr(result, "shape", None)))
        return result


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same memory, with no Python control flow."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            new_result = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(new_result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@contextmanager
def emulate_graphs(network):
    """Run `network` on the CPU through the GPU's code path, with RecordedGraph."""
    fork_rng = torch.random.fork_rng

    @contextmanager
    def capture_graph(graph, pool, capture_error_mode):
        state = deepcopy(network.state_dict())  # A real capture executes nothing.
        with fork_rng([]), graph:
            yield
        network.load_state_dict(state)

    with (
        patch.multiple(
            "torch.cuda",
            CUDAGraph=RecordedGraph,
            graph=capture_graph,
            device=nullcontext,
            stream=nullcontext,
            current_stream=lambda: None,
        ),
        patch("torch.random.fork_rng", lambda devices: fork_rng([])),
        patch("fedmaf_flwr.training.trainer.supports_graphs", return_value=True),
        patch("fedmaf_flwr.training.forward.supports_graphs", return_value=True),
    ):
        yield


@pytest.mark.slow
def test_set_gradients_replayed_graph_equals_eager_step_on_new_batch():
    recipe, first = build_recipe(*TRANSFER), build_head_batch(4, size=64)
    second = replace(first, images=0.9 * first.images, labels=torch.tensor([1.0, 1, 0, 0]))
    results = []
    for uses_graph in (True, False):
        network = copy_initial_network(*TRANSFER)
        parameters = get_trainable_parameters(network)
        torch.manual_seed(0)
        with emulate_graphs(network) if uses_graph else nullcontext():
            for batch in (first, second):
                network.zero_grad()
                set_gradients(network, parameters, batch.pad_masks(), recipe, "float32")
        assert len(get_graph_cache(network).graphs) == uses_graph
        tensors = [*(parameter.grad for parameter in parameters), *network.buffers()]
        results.append(torch.cat([tensor.flatten() for tensor in tensors]))
    torch.testing.assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("with_masks", [False, True])
def test_run_inference_replayed_graph_equals_eager_output_of_each_scan(tmp_path, with_masks):
    network, slices = copy_initial_network(), build_slice_set(tmp_path)

    def infer_scans():
        return [
            vars(run_inference(network, slices, rows, "float32", with_masks=with_masks)[0])
            for rows in slices.scan_rows
        ]

    expected = infer_scans()
    with emulate_graphs(network):
        actual = infer_scans()
    assert len(get_graph_cache(network).graphs) == 1
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def run_step(batch, *overrides):
    network = copy_initial_network(*overrides)
    parameters, recipe = get_trainable_parameters(network), build_recipe(*overrides)
    with OperationRecorder() as recorder:
        outputs = compute_gradients(network, parameters, batch, recipe=recipe, precision="float32")
    return outputs, recorder.operations


def test_compute_gradients_padded_batch_has_static_shapes_and_no_host_operation():
    batch = build_head_batch(4, size=64)
    negatives = replace(
        batch, labels=torch.zeros(4), mask_rows=batch.mask_rows[:0], masks=batch.masks[:0]
    )
    _, operations = run_step(batch.pad_masks(), *TRANSFER)
    _, other_operations = run_step(negatives.pad_masks(), *TRANSFER)
    assert operations == other_operations
    assert HOST_OPERATIONS.isdisjoint(name for name, _ in operations)


def test_compute_gradients_padding_changes_no_result():
    overrides = ("dropout=0", "train.attention_weight=0.3")
    expected, _ = run_step(build_random_batch(), *overrides)
    actual, _ = run_step(build_random_batch().pad_masks(), *overrides)
    assert actual[0].item() == pytest.approx(expected[0].item(), rel=1e-5)
    gradients = (torch.cat(list(map(torch.flatten, outputs[2:]))) for outputs in (actual, expected))
    assert compute_relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("actual", [[3.0, 4.5], [3.0, float("nan")]])
def test_check_graph_outputs_different_result_raises(actual):
    with pytest.raises(RuntimeError, match="self-check"):
        check_graph_outputs(torch.tensor(actual), torch.tensor([3.0, 4.0]))


def test_check_graph_outputs_rounding_returns_relative_error():
    error = check_graph_outputs(torch.tensor([3.0, 4.05]), torch.tensor([3.0, 4.0]))
    assert error == pytest.approx(0.01, rel=1e-3)


def test_graph_cache_failed_capture_runs_eagerly_and_warns_once():
    cache, network, batch = GraphCache(), torch.nn.Identity(), build_random_batch()
    with (
        patch.object(cache, "_capture_graph", side_effect=RuntimeError("mismatch")),
        patch("fedmaf_flwr.training.cuda_graphs._logger") as logger,
    ):
        for _ in range(2):
            (total,) = cache.run_function(network, "key", lambda batch: [batch.labels.sum()], batch)
            assert total == 1
    assert cache.failure == "mismatch"
    logger.warning.assert_called_once()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_set_gradients_on_gpu_replays_one_checked_graph():
    network, batch = copy_initial_network(*TRANSFER).cuda(), build_head_batch(4, size=64)
    batch = replace(batch, **{name: tensor.cuda() for name, tensor in batch.tensors.items()})
    for server_round in (1, 2):
        network.zero_grad()
        recipe = build_recipe(*TRANSFER).apply_schedule(server_round)
        set_gradients(network, get_trainable_parameters(network), batch, recipe, "float32")
    assert get_graph_cache(network).failure is None
    assert len(get_graph_cache(network).graphs) == 1
