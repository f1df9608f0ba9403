import numpy as np
import pytest
import torch
from training.tiny import build_recipe, build_slice_set, copy_initial_network

from benchmarks.plain import create_plain_network
from fedmaf_flwr.model.flat_weights import get_weights
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.training.inference import predict_slices

SCORE_COLUMNS = ["score", *(f"{name}_score" for name in SUBTYPES)]


@pytest.fixture
def network():
    return copy_initial_network()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_predict_slices_matches_plain_network(network, tmp_path, precision, tolerance):
    slices, weights = build_slice_set(tmp_path, count=9), get_weights(network)
    table = predict_slices(network, slices, precision=precision)
    assert np.array_equal(get_weights(network), weights)
    assert list(table["scan"]) == ["a"] * 9 + ["b"] * 9
    assert "dice" not in table
    assert table["scan_score"].equals(table.groupby("scan")["score"].transform("max"))

    plain = create_plain_network(build_recipe().network).eval()
    batch = slices.build_batch(range(18))
    plain.load_state_dict(network.state_dict())
    with torch.no_grad():
        output = plain(batch.images, batch.metadata, batch.has_metadata)
    expected = torch.column_stack([output.detection_logits, output.subtype_logits]).sigmoid()
    np.testing.assert_allclose(table[SCORE_COLUMNS], expected, atol=tolerance)


@pytest.mark.parametrize(("logit", "dice"), [(1, 2 * 160 / (160 + 64**2)), (-1, 0)])
def test_predict_slices_gives_dice_only_for_slices_with_mask(network, tmp_path, logit, dice):
    torch.nn.init.zeros_(network.decoder.out.weight)
    torch.nn.init.constant_(network.decoder.out.bias, logit)
    table = predict_slices(network, build_slice_set(tmp_path), precision="float32", with_masks=True)
    np.testing.assert_allclose(table["dice"], [np.nan, dice, np.nan] * 2)
    # The third slice has a mask, but its label is negative.
    assert list(table["mask_pixels"]) == [0, 160, 0] * 2
