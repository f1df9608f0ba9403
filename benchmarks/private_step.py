"""Time three ways to sum clipped per-slice gradients: python -m benchmarks.private_step."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from benchmarks.plain import PlainNetwork
from benchmarks.timing import measure_median_seconds
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.model.network import Network, NetworkOutput
from fedmaf_flwr.phantom.cohort import generate_phantom_cohort
from fedmaf_flwr.privacy.noise import add_clipped_gradients, create_secure_generator
from fedmaf_flwr.training.device import resolve_precision, retain_freed_memory
from fedmaf_flwr.training.private import UnitGradients, freeze_batch_norm

SLICE_COUNT = 4  # The expected sample at a CT-ICH site, with a sampling rate of 0.01.


def _sum_clipped(per_slice_gradients: list[Tensor]) -> None:
    rows = torch.cat([gradient.flatten(1) for gradient in per_slice_gradients], dim=1)
    add_clipped_gradients(torch.zeros(rows.shape[1]), rows, 1)


def _sum_logits(output: NetworkOutput) -> Tensor:
    """Both alternatives do less work than FedMAF's loop: no data pipeline, decoder or loss."""
    return output.detection_logits.sum() + output.subtype_logits.sum()


def sum_with_vmap(network: nn.Module, batch: Batch) -> None:
    """Sum the clipped gradients of `network` on each slice of `batch`, with torch.func."""

    def compute_objective(parameters: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        return _sum_logits(functional_call(network, parameters, inputs))

    parameters = {name: parameter.detach() for name, parameter in network.named_parameters()}
    inputs = (tensor[:, None] for tensor in (batch.images, batch.metadata, batch.has_metadata))
    compute_gradients = vmap(grad(compute_objective), (None, 0, 0, 0), randomness="different")
    _sum_clipped(list(compute_gradients(parameters, *inputs).values()))


def sum_with_opacus(module: GradSampleModule, batch: Batch) -> None:
    """Sum the clipped gradients of `module` on each slice of `batch`, with Opacus's hooks."""
    module.zero_grad(set_to_none=True)
    _sum_logits(module(batch.images, batch.metadata, batch.has_metadata)).backward()
    gradients = (parameter.grad_sample for parameter in module.parameters())
    _sum_clipped([gradient for gradient in gradients if gradient is not None])


def wrap_for_opacus(network: nn.Module) -> GradSampleModule:
    """Wrap `network`, freezing what the hooks do not support: BatchNorm and bare parameters."""
    for module in network.modules():
        if isinstance(module, nn.SiLU):
            module.inplace = False
        if not isinstance(module, nn.Conv2d | nn.Linear | nn.LayerNorm):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
    wrapped = GradSampleModule(network, loss_reduction="sum", strict=False)
    freeze_batch_norm(wrapped)
    return wrapped


def main() -> None:
    """Run the benchmark, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    retain_freed_memory()
    torch.set_num_threads(1)
    config = load_config(["recipe=paper", "phantom.patients=2", f"image_size={options.image_size}"])
    cohort, cpu = generate_phantom_cohort(config.phantom), torch.device("cpu")
    with TemporaryDirectory() as directory:
        cache = ScanCache(Path(directory), config.network)
        cache.add_scans(cohort, cohort.scans)
        slices = SliceSet(cohort.scans, cache, config.network, cpu)
    rows = np.flatnonzero(slices.labels == 0)[:SLICE_COUNT].tolist()
    batch = slices.build_batch(rows)
    network, plain_network = Network(config.network), PlainNetwork(config.network)
    freeze_batch_norm(network)
    freeze_batch_norm(plain_network)
    opacus_module = wrap_for_opacus(PlainNetwork(config.network))
    methods: dict[str, Callable[[], object]] = {
        "torch.func.vmap": partial(sum_with_vmap, plain_network, batch),
        "Opacus's hooks": partial(sum_with_opacus, opacus_module, batch),
    }
    units = [[range(row, row + 1)] for row in rows]
    for precision in dict.fromkeys(("float32", resolve_precision(cpu))):
        rng = create_secure_generator()
        gradients = UnitGradients(network, slices, config.site_recipe, precision, rng)
        methods[f"FedMAF's loop, {precision}"] = partial(gradients.compute_clipped_sum, units, 1)
    for name, method in methods.items():
        method()  # Warm-up.
        seconds = measure_median_seconds(method, options.repeats)
        print(f"{name:28}{1000 * seconds / SLICE_COUNT:6.0f} ms a slice")


if __name__ == "__main__":
    main()
