import numpy as np
import pytest
from pydantic import ValidationError
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import f1_score, precision_recall_curve, roc_curve

from fedmaf_flwr.evaluation.histogram import Histogram, ValidationCounts
from fedmaf_flwr.evaluation.thresholds import (
    Thresholds,
    choose_thresholds,
    compute_f1_criterion,
    compute_required_sensitivity,
    compute_youden_index,
    find_best_threshold,
)
from fedmaf_flwr.scans.subtypes import SUBTYPES


def build_counts(scores, labels):
    histogram = Histogram.from_scores(scores, labels)
    subtypes = dict.fromkeys(SUBTYPES, histogram)
    return ValidationCounts(stage1=histogram, patient=histogram, subtypes=subtypes)


@pytest.mark.parametrize("seed", range(3))
def test_choose_thresholds_without_target_maximises_youden_and_f1(make_predictions, seed):
    table = make_predictions(seed, patient_count=8, slice_count=12)
    chosen = choose_thresholds(ValidationCounts.from_predictions(table))

    patients = table.groupby("patient")[["score", "label"]].max()
    for rows, threshold in [(table, chosen.stage1), (patients, chosen.patient)]:
        labels, predicted = rows["label"] == 1, rows["score"] >= threshold
        false_positive_rate, true_positive_rate, _ = roc_curve(labels, rows["score"])
        youden_index = predicted[labels].mean() - predicted[~labels].mean()
        assert youden_index == pytest.approx(max(true_positive_rate - false_positive_rate))

    positives = table[table["label"] == 1]
    for name in SUBTYPES:
        labels, scores = positives[name] == 1, positives[f"{name}_score"]
        precision, recall, _ = precision_recall_curve(labels, scores)
        best_f1 = max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
        assert f1_score(labels, scores >= chosen.subtypes[name]) == pytest.approx(best_f1)


@pytest.mark.parametrize("patient_count", [1, 6, 40, 1000])
def test_required_sensitivity_is_wilson_bound_at_one_standard_error(patient_count):
    required = compute_required_sensitivity(0.85, patient_count)
    assert 0.85 < required < 1
    assert required - np.sqrt(required * (1 - required) / patient_count) == pytest.approx(0.85)


@pytest.mark.parametrize("patient_count", [12, 200])
def test_choose_thresholds_with_target_reaches_it_on_new_patients(patient_count):
    generator, labels = np.random.default_rng(0), np.tile([0, 1], patient_count)
    sensitivities = {0.85: [], None: []}
    for _ in range(60):
        counts = build_counts(expit(generator.normal(1.5 * labels)), labels)
        for target, values in sensitivities.items():
            values.append(stats.norm.sf(logit(choose_thresholds(counts, target).patient), 1.5))
    assert np.mean(np.greater_equal(sensitivities[0.85], 0.85)) > 0.75
    assert np.mean(sensitivities[0.85]) < 0.95
    assert np.mean(sensitivities[None]) < 0.82


def test_scan_threshold_ignores_single_slice_scans(make_predictions):
    volumes = ValidationCounts.from_predictions(make_predictions())
    table = make_predictions(1, patient_count=400, slice_count=1)
    single_slices = ValidationCounts.from_predictions(table)
    merged = ValidationCounts.merge_counts([volumes, single_slices])
    assert choose_thresholds(merged, 0.85).patient == choose_thresholds(volumes, 0.85).patient
    assert "patient" in choose_thresholds(single_slices, 0.85).defaulted


def test_subtype_threshold_with_uninformative_scores_does_not_overpredict():
    generator = np.random.default_rng(0)
    scores, labels = generator.random(200), generator.random(200) < 0.3
    counts = build_counts(scores, labels)
    assert np.sum(scores >= choose_thresholds(counts).subtypes["subdural"]) > 2 * labels.sum()
    assert np.sum(scores >= choose_thresholds(counts, 0.85).subtypes["subdural"]) <= labels.sum()


def test_subtype_threshold_with_scores_near_zero_has_lower_bound():
    counts = build_counts([0.001, 0.002, 0.01], [0, 0, 1])
    assert choose_thresholds(counts, 0.85).subtypes["epidural"] == 0.2


def test_find_best_threshold_is_midway_in_logits():
    histogram = Histogram.from_scores(expit([-6.0, -1.0, 5.0, 7.0]), [0, 0, 1, 1])
    assert logit(find_best_threshold(histogram, compute_youden_index)) == pytest.approx(2, abs=1e-3)


def test_find_best_threshold_on_tie_prefers_sensitivity():
    histogram = Histogram.from_scores([0.1, 0.3, 0.6, 0.9], [0, 1, 0, 1])
    assert 0.1 < find_best_threshold(histogram, compute_youden_index) < 0.3


@pytest.mark.parametrize("lowest_score", [0.0, 1e-12, 0.2])
def test_find_best_threshold_predicting_every_case_includes_lowest_score(lowest_score):
    histogram = Histogram.from_scores([lowest_score, 0.5, 0.9], [1, 0, 1])
    assert find_best_threshold(histogram, compute_f1_criterion) <= lowest_score


def test_choose_thresholds_with_absent_subtype_flags_its_default(make_predictions):
    table = make_predictions().assign(subdural=0)
    chosen = choose_thresholds(ValidationCounts.from_predictions(table))
    assert chosen.subtypes["subdural"] == 0.5
    assert chosen.defaulted == ("subdural",)


@pytest.mark.parametrize("target_sensitivity", [None, 0.85])
def test_choose_thresholds_without_validation_flags_every_default(target_sensitivity):
    chosen = choose_thresholds(ValidationCounts.merge_counts([]), target_sensitivity)
    assert chosen.defaulted == ("stage1", "patient", *SUBTYPES)
    assert {chosen.stage1, chosen.patient, *chosen.subtypes.values()} == {0.5}


@pytest.mark.parametrize("invalid_fields", [{"stage1": 1.5}, {"patient": np.nan}, {"subtypes": {}}])
def test_thresholds_reject_malformed_fields(thresholds, invalid_fields):
    with pytest.raises(ValidationError):
        Thresholds.model_validate(thresholds.model_dump() | invalid_fields)
