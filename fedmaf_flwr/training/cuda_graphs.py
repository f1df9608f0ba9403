"""CUDA graphs: a network's kernels are recorded once, then replayed with one launch.

A small batch is otherwise bound by the host's launches. Each graph is checked against eager
execution before its first use, and eager execution replaces a graph that fails.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.model.network import Network

BatchFunction = Callable[[Batch], Sequence[Tensor]]

# Atomic additions make bfloat16 gradients differ by about 1% between two eager runs.
MAX_RELATIVE_ERROR = 0.05
_MAX_GRAPH_COUNT = 64

_logger = logging.getLogger("fedmaf.site")


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    outputs: Sequence[Tensor]


class GraphCache:
    """The graphs of one network. They share a memory pool, so only one may run at a time."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}
        self.relative_errors: list[float] = []  # Of each self-check.
        self.failure: str | None = None  # Why this network runs eagerly.

    def run_function(
        self, network: nn.Module, key: Hashable, function: BatchFunction, batch: Batch
    ) -> Sequence[Tensor]:
        """Return `function(batch)`, in tensors that the next call may overwrite.

        `key` and the tensor shapes of `batch` must determine the operations of `function`, which
        may change only the buffers of `network` and the state of the random generator.
        """
        key = (key, *((name, tensor.shape) for name, tensor in batch.tensors.items()))
        if key not in self.graphs and not self.failure and len(self.graphs) < _MAX_GRAPH_COUNT:
            try:
                self.graphs[key] = self._capture_graph(network, function, batch)
            except RuntimeError as error:
                self.failure = str(error).partition("\n")[0]
                self.graphs.clear()
                network.zero_grad()  # An interrupted backward pass leaves partial gradients.
                _logger.warning("CUDA graphs are off, so steps run eagerly: %s", self.failure)
        if not (graph := self.graphs.get(key)):
            return function(batch)
        for name, tensor in batch.tensors.items():
            graph.inputs[name].copy_(tensor)
        graph.graph.replay()
        return graph.outputs

    def _capture_graph(self, network: nn.Module, function: BatchFunction, batch: Batch) -> _Graph:
        """Raises RuntimeError if the capture fails, or its result differs from the eager one."""
        device = batch.images.device
        inputs = {name: tensor.clone() for name, tensor in batch.tensors.items()}
        static_batch = replace(batch, **inputs)  # type: ignore[arg-type]
        # The eager run also lets cuDNN and cuBLAS initialize, which a capture cannot do.
        with _preserve_state(network, device):
            expected = _flatten_outputs(function(static_batch))
        pool = next((graph.graph.pool() for graph in self.graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream()),  # Restored even if the capture fails.
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            outputs = function(static_batch)
        with _preserve_state(network, device):
            graph.replay()
        self.relative_errors.append(check_graph_outputs(_flatten_outputs(outputs), expected))
        return _Graph(graph, inputs, outputs)


_caches: "WeakKeyDictionary[nn.Module, GraphCache]" = WeakKeyDictionary()


def get_graph_cache(network: nn.Module) -> GraphCache:
    """Return the graphs of `network`. They stay valid while its tensors change only in place."""
    return _caches.setdefault(network, GraphCache())


def supports_graphs(network: nn.Module, batch: Batch) -> bool:
    """Return whether to run `network` on `batch` as a graph. Bags have no static shape."""
    return batch.images.is_cuda and isinstance(network, Network) and not batch.bags


def check_graph_outputs(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error of `actual` from `expected`. Raises RuntimeError if it is large."""
    error = float((actual - expected).norm() / expected.norm())
    if not error <= MAX_RELATIVE_ERROR:  # Also true of NaN.
        raise RuntimeError(
            f"the self-check found a relative error of {error:.2g} from the eager result, "
            f"and the limit is {MAX_RELATIVE_ERROR}"
        )
    return error


def _flatten_outputs(outputs: Sequence[Tensor]) -> Tensor:
    return torch.cat([output.flatten().float() for output in outputs])


@contextmanager
def _preserve_state(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore BatchNorm statistics and the generator, so that a self-check changes no result."""
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        with torch.random.fork_rng([device]):
            yield
    finally:
        for buffer, saved in buffers:
            buffer.copy_(saved)
