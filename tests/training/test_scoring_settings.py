import numpy as np
import pytest
import torch
from scipy.special import logit
from training.tiny import build_recipe, build_slice_set, copy_initial_network

from fedmaf_flwr.training.inference import score_scan


@pytest.fixture(scope="module")
def score_with_overrides(tmp_path_factory):
    slices = build_slice_set(tmp_path_factory.mktemp("cache"), count=9)
    network, rows = copy_initial_network(), slices.scan_rows[1]

    def score_second_scan(*overrides):
        slices.settings = build_recipe(*overrides).network
        return score_scan(network, slices, rows, precision="float32", with_masks=True)

    return score_second_scan


@pytest.fixture(scope="module")
def default_scores(score_with_overrides):
    return score_with_overrides()


def test_score_scan_mask_threshold_shifts_margins(score_with_overrides, default_scores):
    margins = score_with_overrides("scoring.outline_at=0.1").margins
    assert torch.allclose(margins, default_scores.margins + np.log(9), atol=1e-5)


def test_score_scan_smoothing_convolves_logits_within_scan(score_with_overrides, default_scores):
    logits, kernel = logit(default_scores.scores[:, 0]), np.exp(-0.5 * np.arange(-4, 5) ** 2)
    expected = np.convolve(np.pad(logits, 4, "edge"), kernel / kernel.sum(), "valid")
    actual = logit(score_with_overrides("scoring.smoothing=1").scores[:, 0])
    assert actual == pytest.approx(expected, abs=1e-7)
    assert np.abs(expected - logits).max() > 1e-6


@pytest.mark.parametrize(("reference_slices", "smoothing"), [(3, 1.5), (36, 0.5)])
def test_score_scan_reference_slices_widens_smoothing_of_longer_scan_only(
    score_with_overrides, reference_slices, smoothing
):
    actual = score_with_overrides(
        "scoring.smoothing=0.5", f"scoring.reference_slices={reference_slices}"
    )
    expected = score_with_overrides(f"scoring.smoothing={smoothing}")
    np.testing.assert_array_equal(actual.scores, expected.scores)
