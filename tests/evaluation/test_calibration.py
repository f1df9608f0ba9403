import numpy as np
import pytest
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

from fedmaf_flwr.evaluation.calibration import Calibration, PlattScaling, measure_calibration


def generate_overconfident_scores(seed, count=20_000):
    generator = np.random.default_rng(seed)
    logits = generator.normal(2, 4, count)
    return expit(logits), generator.random(count) < expit(0.5 * logits - 2)


def test_platt_scaling_recovers_true_parameters_and_calibrates_new_cases():
    scaling = PlattScaling.from_scores(*generate_overconfident_scores(0))
    assert scaling.slope == pytest.approx(0.5, abs=0.02)
    assert scaling.intercept == pytest.approx(-2, abs=0.08)
    scores, labels = generate_overconfident_scores(1)
    assert measure_calibration(scores, labels)["calibration_error"] > 0.2
    assert measure_calibration(scaling.scale_scores(scores), labels)["calibration_error"] < 0.015


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_platt_scaling_on_separable_scores_keeps_order_and_uncertainty(labels):
    scores = [0.0, 0.1, 0.9, 1.0]
    calibrated = PlattScaling.from_scores(scores, labels).scale_scores(scores)
    assert (np.diff(calibrated) > 0).all()
    assert 0.05 < calibrated.min() < calibrated.max() < 0.95


def test_measure_calibration_matches_scikit_learn():
    scores, labels = generate_overconfident_scores(0, 500)
    actual = measure_calibration(scores, labels)
    fractions, means = calibration_curve(labels, scores, n_bins=10, strategy="uniform")
    sizes = np.histogram(scores, np.linspace(0, 1, 11))[0]
    assert [entry["positive_fraction"] for entry in actual["bins"]] == pytest.approx(fractions)
    assert actual["calibration_error"] == pytest.approx(np.abs(fractions - means) @ sizes / 500)
    assert actual["brier_score"] == pytest.approx(brier_score_loss(labels, scores))


def test_calibration_fits_slices_and_scans_to_their_own_prevalence(make_predictions):
    table = make_predictions(patient_count=60)
    calibrated = Calibration.from_predictions(table).calibrate_predictions(table)
    assert calibrated["score"].mean() == pytest.approx(table["label"].mean(), abs=0.005)
    assert calibrated["scan_score"].mean() == pytest.approx(0.5, abs=0.02)


def test_calibration_with_scan_labels_only_uses_scan_scaling_for_slices(make_predictions):
    table = make_predictions()
    table = table.assign(label=np.where(table["scan"] % 2, 0, np.nan))
    calibration = Calibration.from_predictions(table)
    assert calibration.slice == calibration.scan


def test_calibration_with_single_class_is_none(make_predictions):
    assert Calibration.from_predictions(make_predictions().assign(label=0)) is None
