import json

import pandas as pd
import pytest
import torch
from training.tiny import build_recipe, build_slice_set, copy_initial_network

from fedmaf_flwr import InputError
from fedmaf_flwr.evaluation.distribution import REFERENCE_RANGE, ImageRange
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.model.flat_weights import describe_layout, get_weights
from fedmaf_flwr.model.saved import load_model, save_model
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.training.inference import predict_slices

THRESHOLDS = Thresholds(stage1=0.3, patient=0.6, subtypes=dict.fromkeys(SUBTYPES, 0.4))


def save_network(directory, network, **options):
    weights, layout = get_weights(network), describe_layout(network)
    save_model(directory, weights, layout, build_recipe().network, THRESHOLDS, **options)


def test_load_model_gives_scores_and_description_of_saved_network(tmp_path):
    network, slices = copy_initial_network(), build_slice_set(tmp_path / "cache")
    batch = slices.build_batch(range(6))
    with (
        torch.no_grad()
    ):  # Training mode changes the BatchNorm statistics, which must be saved too.
        network.train()(batch.images, batch.metadata, batch.has_metadata)
    image_range = ImageRange(level=(20, 40), noise=(1, 5))
    save_network(tmp_path, network, image_range=image_range, run_ids=("a1",))

    saved = load_model(tmp_path)
    assert saved.settings == build_recipe().network
    assert saved.thresholds == THRESHOLDS
    assert saved.description.image_range == image_range
    assert saved.description.run_ids == ("a1",)
    expected = predict_slices(network, slices, precision="float32", with_masks=True)
    actual = predict_slices(saved.network, slices, precision="float32", with_masks=True)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_load_model_migrates_format_1_and_rejects_later_format(tmp_path):
    save_network(tmp_path, copy_initial_network())
    path = tmp_path / "model.json"
    document = json.loads(path.read_text())
    path.write_text(
        json.dumps({key: document[key] for key in ("network", "thresholds")} | {"format": 1})
    )
    assert load_model(tmp_path).description.image_range == REFERENCE_RANGE
    path.write_text(json.dumps(document | {"format": 3}))
    with pytest.raises(InputError, match="Upgrade"):
        load_model(tmp_path)


def test_load_model_with_non_finite_weights_is_rejected(tmp_path):
    network = copy_initial_network()
    torch.nn.init.constant_(network.heads["bleed"].bias, torch.nan)
    save_network(tmp_path, network)
    with pytest.raises(InputError, match="non-finite"):
        load_model(tmp_path)
