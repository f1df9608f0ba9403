"""The batches of local training: sampling of examples, grouping into batches, augmentation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedmaf_flwr.config.schema import Precision, Recipe, TrainSettings
from fedmaf_flwr.data.augmentation import augment_batch, drop_metadata
from fedmaf_flwr.data.lesion_synthesis import add_synthetic_lesions
from fedmaf_flwr.data.scanner_augmentation import simulate_scanner
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.data.subtyped_lesions import add_subtyped_lesions
from fedmaf_flwr.training.forward import run_inference


def iterate_training_batches(
    network: nn.Module,
    slices: SliceSet,
    recipe: Recipe,
    rng: np.random.Generator,
    precision: Precision,
) -> Iterator[Batch]:
    """Yield the drawn batches of `recipe.train.epochs` epochs over `slices`.

    `network` runs in `precision` to select the slices of each bag, with its current weights.
    Examples are drawn with `rng`.
    """
    # Subtyped lesions are positives with slice labels, so negative slices remain examples too.
    if not recipe.has_subtyped_lesions:
        slices = slices.group_negative_scans()
    for _ in range(recipe.train.epochs):
        examples = draw_examples(slices, recipe.train, rng)
        for rows in build_batches(examples, network, slices, recipe.train.batch_size, precision):
            yield draw_batch(slices, rows, recipe, rng)


def draw_examples(
    slices: SliceSet, settings: TrainSettings, rng: np.random.Generator
) -> list[range]:
    """Return the rows of one epoch's examples from `slices`, shuffled.

    These are all the positives and a random `settings.negative_share` of the negatives, rounded up
    to fill the last batch. All randomness comes from `rng`.
    """
    examples, is_positive = slices.list_examples(), slices.labels.bool().tolist()
    # A bag's highest logit is learnt only if all the negative slices compete with it.
    if settings.negative_share < 1 and not any(scan.is_weakly_labelled for scan in slices.scans):
        negatives = [example for example in examples if not is_positive[example.start]]
        examples = [example for example in examples if is_positive[example.start]]
        negative_count = math.ceil(settings.negative_share * len(negatives))
        negative_count += -(negative_count + len(examples)) % settings.batch_size
        examples += [negatives[index] for index in rng.permutation(len(negatives))[:negative_count]]
    return [examples[index] for index in rng.permutation(len(examples))]


def build_batches(
    examples: Iterable[range],
    network: nn.Module,
    slices: SliceSet,
    batch_size: int,
    precision: Precision,
) -> Iterator[list[int]]:
    """Group `examples` into batches of at most `batch_size` rows of `slices`.

    A bag is limited to half a batch: the slices that `network` scores highest, which dominate its
    log-sum-exp. The other half keeps BatchNorm statistics from revealing the bag's label. `network`
    runs in `precision`.
    """
    rows: list[int] = []
    max_bag_size = max(1, batch_size // 2)
    for example in examples:
        if len(rows) + min(len(example), max_bag_size) > batch_size:
            yield rows
            rows = []
        if len(example) <= max_bag_size:
            rows += example
        else:
            outputs = run_inference(network, slices, example, precision)
            logits = torch.cat([output.detection_logits for output in outputs])
            rows += (example[index] for index in logits.topk(max_bag_size).indices.tolist())
    yield rows


def draw_batch(
    slices: SliceSet, rows: Sequence[int], recipe: Recipe, rng: np.random.Generator
) -> Batch:
    """Return `rows` of `slices`, with the augmentation of `recipe` that draws from `rng`.

    `augment_on_device` applies the rest.
    """
    batch = slices.build_batch(rows)
    if slices.augmentable:
        if recipe.has_subtyped_lesions:
            batch = replace(batch, cavity_depths=slices.get_cavity_depths(rows))
        else:
            batch = add_synthetic_lesions(batch, recipe.augment.paint, recipe.network, rng)
        batch = augment_batch(batch, recipe.augment, rng)
    return drop_metadata(batch, recipe.metadata_dropout, rng)


def augment_on_device(batch: Batch, recipe: Recipe) -> Batch:
    """Apply the augmentation of `recipe` that draws from torch's generator to a drawn `batch`.

    On a padded batch it never waits for the device, so a CUDA graph can capture it.
    """
    if recipe.network.architecture == "head":  # Its batches hold features, not images.
        return batch
    if recipe.has_subtyped_lesions:
        batch = add_subtyped_lesions(batch, recipe.augment.paint)
    return simulate_scanner(batch, recipe.augment.scanner)
