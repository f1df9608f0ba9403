"""Without federation: plain training steps on all cores, then each data pipeline on one thread."""

import json
import time
from itertools import batched, chain, islice, repeat

import numpy as np
import torch

from benchmarks.task import Task, Timings, load_task
from benchmarks.tutorial import (
    TutorialNetwork,
    create_loader,
    create_optimizer,
    load_slices,
    train_batch,
)
from fedmaf_flwr.data.augmentation import augment_batch, drop_metadata

_WARM_UP_BATCH_COUNT, _TIMED_BATCH_COUNT = 2, 20


def time_plain_steps(task: Task) -> float:
    """Return the milliseconds a slice of plain steps on `task`, with the batches built first."""
    epochs = chain.from_iterable(repeat(create_loader(task.assignment.train, "train")))
    batches = list(islice(epochs, _WARM_UP_BATCH_COUNT + _TIMED_BATCH_COUNT))
    network = TutorialNetwork()
    optimizer = create_optimizer(network.parameters())
    for batch in batches[:_WARM_UP_BATCH_COUNT]:
        train_batch(network, optimizer, batch)
    timed_batches, start_time = batches[_WARM_UP_BATCH_COUNT:], time.perf_counter()
    for batch in timed_batches:
        train_batch(network, optimizer, batch)
    slice_count = sum(len(batch["images"]) for batch in timed_batches)
    return 1000 * (time.perf_counter() - start_time) / slice_count


def time_data_pipelines(task: Task) -> Timings:
    """Return the milliseconds a slice of a DataLoader and of FedMAF's batches, on `task`."""
    slices, recipe, rng = load_slices(task.assignment.train), task.recipe, np.random.default_rng(0)
    for pixels in (*slices.windows, *slices.masks):
        pixels.max()  # Faults in the mapped pages, so that neither pipeline is charged for it.
    start_time = time.perf_counter()
    for _ in create_loader(task.assignment.train, "train"):
        pass
    loader_end_time = time.perf_counter()
    for rows in batched(
        rng.permutation(len(slices)).tolist(), recipe.train.batch_size, strict=False
    ):
        batch = augment_batch(slices.build_batch(rows), recipe.augment, rng)
        drop_metadata(batch, recipe.metadata_dropout, rng)
    return {
        "loader_ms": 1000 * (loader_end_time - start_time) / len(slices),
        "batch_pipeline_ms": 1000 * (time.perf_counter() - loader_end_time) / len(slices),
    }


def main() -> None:
    """Run the benchmark, and print its results."""
    task = load_task()
    torch.set_num_threads(task.core_count)
    timings = {"seconds": time_plain_steps(task) * task.count_round_slices("train") / 1000}
    torch.set_num_threads(1)
    (task.directory / "timings.json").write_text(json.dumps(timings | time_data_pipelines(task)))


if __name__ == "__main__":
    main()
