import numpy as np
import pytest
import torch
from torch import nn
from training.tiny import build_recipe, build_slice_set, build_weakly_labelled_slice_set

from fedmaf_flwr.model.network import NetworkOutput
from fedmaf_flwr.training.batching import build_batches, draw_examples, iterate_training_batches
from fedmaf_flwr.training.private import group_examples_by_unit


class MeanIntensityNetwork(nn.Module):
    """Scores a slice by its mean intensity. In training mode, dropout zeroes every score."""

    def __init__(self):
        super().__init__()
        self.dropout, self.frozen_norm = nn.Dropout(1.0), nn.BatchNorm2d(2).eval()

    def forward(self, images, metadata, has_metadata, mask_rows):
        return NetworkOutput(self.dropout(images.mean((1, 2, 3))), *[None] * 5)


def test_draw_examples_returns_all_positives_and_fills_batches_with_negatives(tmp_path):
    slices = build_slice_set(tmp_path, count=30)
    settings = build_recipe("train.negative_share=0.2", "train.batch_size=8").train
    first, second = (
        {example.start for example in draw_examples(slices, settings, np.random.default_rng(seed))}
        for seed in (0, 1)
    )
    assert len(first) == 16
    assert {1, 31} <= first & second
    assert first != second


def test_draw_examples_with_bag_keeps_every_negative(tmp_path):
    slices = build_weakly_labelled_slice_set(tmp_path)
    settings = build_recipe("train.negative_share=0.2", "train.batch_size=2").train
    examples = draw_examples(slices, settings, np.random.default_rng(0))
    assert sorted(examples, key=min) == slices.list_examples()


def test_build_batches_long_bag_keeps_highest_scoring_slices(tmp_path):
    slices, network = build_weakly_labelled_slice_set(tmp_path), MeanIntensityNetwork()
    intensities = torch.stack(slices.windows[:6]).float().mean((1, 2, 3))
    batches = list(build_batches(slices.list_examples(), network, slices, 4, "float32"))
    assert batches == [[*intensities.argsort(descending=True)[:2].tolist(), 6, 7], [8, 9, 10, 11]]
    assert network.dropout.training
    assert not network.frozen_norm.training


def test_group_examples_by_unit_keeps_bag_as_one_example(tmp_path):
    units = group_examples_by_unit(build_weakly_labelled_slice_set(tmp_path), "patient")
    assert [len(examples) for examples in units] == [1, 6]


@pytest.mark.parametrize(
    ("overrides", "expected_bag_count"),
    [((), 2), (("recipe=transfer", "image_size=64", "train.batch_size=16"), 1)],
)
def test_iterate_training_batches_groups_negative_scan_only_without_subtyped_lesions(
    tmp_path, overrides, expected_bag_count
):
    slices, recipe = build_weakly_labelled_slice_set(tmp_path), build_recipe(*overrides)
    rng = np.random.default_rng(0)
    (batch,) = iterate_training_batches(MeanIntensityNetwork(), slices, recipe, rng, "float32")
    assert len(batch.images) == 12
    assert len(batch.bags) == expected_bag_count
