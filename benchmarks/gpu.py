"""Check the GPU training step against eager execution, and time it against plain training.

    python -m benchmarks.gpu [--recipes paper transfer] [--json]

It needs no data, download, Flower or Ray, and exits with status 1 if a check fails. Our times are
of whole rounds on the phantom, with batching and augmentation. Plain training replays one batch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.plain import compute_plain_loss, create_plain_network
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import Recipe
from fedmaf_flwr.data.preprocessing import resize_pixels
from fedmaf_flwr.data.slices import SliceSet
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.model.flat_weights import get_weights, set_weights
from fedmaf_flwr.model.initialization import initialize_network
from fedmaf_flwr.phantom.cohort import generate_phantom_cohort
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.training.cuda_graphs import get_graph_cache
from fedmaf_flwr.training.device import resolve_device, resolve_precision
from fedmaf_flwr.training.gradient_rules import GradientRule
from fedmaf_flwr.training.trainer import train_network

_PHANTOM = ("phantom.patients=8", "phantom.slices=16", "train.negative_share=1", "train.epochs=3")
_REPETITION_COUNT = 3


def measure_recipe(name: str, device: torch.device) -> dict[str, Any]:
    """Return the self-check's result and the milliseconds a step of recipe `name` on `device`."""
    config = load_config([f"recipe={name}", *_PHANTOM])
    recipe, cohort = config.site_recipe, generate_phantom_cohort(config.phantom)

    class PhantomStore:
        def load_pixels(self, scan: Scan) -> dict[str, Tensor]:
            return resize_pixels(cohort.loaders[scan.id](), recipe.network)

    slices = SliceSet(cohort.scans, PhantomStore(), recipe.network, device)
    step_count = len(slices) * recipe.train.epochs // recipe.train.batch_size
    network = initialize_network(recipe.network, pretrained=False, seed=0).to(device)
    initial_weights, precision = get_weights(network), resolve_precision(device)

    def train_round() -> None:
        train_network(network, slices, recipe, GradientRule(), 0, precision=precision)

    trained_weights = []
    for _ in range(2):
        set_weights(network, initial_weights)
        train_round()
        trained_weights.append(get_weights(network))
    graph_seconds = measure_seconds(train_round)
    with patch("fedmaf_flwr.training.trainer.supports_graphs", return_value=False):
        eager_seconds = measure_seconds(train_round)
    plain_seconds = measure_seconds(build_plain_round(recipe, slices, step_count))
    graphs = get_graph_cache(network)
    return {
        "recipe": name,
        "precision": precision,
        "failure": graphs.failure,
        "self_check_error": max(graphs.relative_errors, default=None),
        "repeats_exactly": bool(np.array_equal(*trained_weights)),
        "plain_ms": round(1000 * plain_seconds / step_count, 1),
        "eager_ms": round(1000 * eager_seconds / step_count, 1),
        "graph_ms": round(1000 * graph_seconds / step_count, 1),
        "speedup": round(plain_seconds / graph_seconds, 2),
    }


def build_plain_round(recipe: Recipe, slices: SliceSet, step_count: int) -> Callable[[], None]:
    """Return a function that takes `step_count` eager float32 steps on one batch of `slices`.

    `recipe` gives the network and training settings.
    """
    plain = create_plain_network(recipe.network).to(slices.device).train()
    optimizer = torch.optim.AdamW(plain.parameters(), recipe.train.learning_rate)
    batch = slices.build_batch(range(recipe.train.batch_size))

    def train_round() -> None:
        for _ in range(step_count):
            compute_plain_loss(plain, batch, recipe).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train_round


def measure_seconds(function: Callable[[], None]) -> float:
    """Return the median duration of `function` and the GPU work that it queues, after a warm-up."""
    durations = []
    for _ in range(1 + _REPETITION_COUNT):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:])


def main() -> None:
    """Run the benchmark, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["paper", "transfer"])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    try:
        device = resolve_device("cuda")
        results = [measure_recipe(name, device) for name in arguments.recipes]
    except InputError as error:
        parser.error(str(error))
    hardware = f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    if arguments.json:
        print(json.dumps({"hardware": hardware, "results": results}))
    else:
        print(hardware)
        for result in results:
            print(", ".join(f"{key}: {value}" for key, value in result.items()))
    raise SystemExit(any(result["failure"] for result in results))


if __name__ == "__main__":
    main()
