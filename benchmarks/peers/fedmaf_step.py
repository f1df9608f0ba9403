"""FedMAF's network, step and data pipeline, behind the same two functions as the tutorial's."""

import torch

from benchmarks.task import load_task
from benchmarks.tutorial import load_slices
from fedmaf_flwr.config.schema import Precision
from fedmaf_flwr.model.network import Network
from fedmaf_flwr.seeding import derive_seed
from fedmaf_flwr.training.device import resolve_precision, retain_freed_memory
from fedmaf_flwr.training.gradient_rules import GradientRule
from fedmaf_flwr.training.inference import predict_slices
from fedmaf_flwr.training.trainer import train_network


def create_network() -> Network:
    """Return FedMAF's network for the task, and apply FedMAF's allocator settings."""
    retain_freed_memory()
    return Network(load_task().config.network)


def train_site(network: Network, site_index: int, round_number: int) -> None:
    """Train `network` on the scans of the site at `site_index` in `round_number`."""
    task = load_task()
    with task.record_entry(round_number, "train") as entry:
        if scans := task.get_scans(site_index, "train", round_number):
            seed = derive_seed(task.config.seed, "train", round_number, str(site_index))
            slices, precision = load_slices(scans), _get_precision()
            result = train_network(
                network, slices, task.recipe, GradientRule(), seed, precision=precision
            )
            entry.slice_count = result.slices_seen


def validate_site(network: Network, site_index: int, round_number: int) -> float:
    """Return the accuracy of `network` at the site at `site_index` in `round_number`."""
    task = load_task()
    with task.record_entry(round_number, "validation") as entry:
        if not (scans := task.get_scans(site_index, "validation", round_number)):
            return 0.0
        table = predict_slices(network, load_slices(scans), precision=_get_precision())
        entry.slice_count = len(table)
        return float(((table["score"] > 0.5) == table["label"]).mean())


def _get_precision() -> Precision:
    return resolve_precision(torch.device("cpu"), load_task().config.precision)
