import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

from fedmaf_flwr.evaluation import metrics, statistics
from fedmaf_flwr.evaluation.bootstrap import PatientIndex, draw_weights
from fedmaf_flwr.evaluation.comparison import Estimate, adjust_p_values, run_paired_test


def draw_all_weights(patient_count, draws):
    return next(draw_weights(patient_count, draws=draws, seed=0, block_size=draws))


def simulate_models(generator, patient_count, gain=0.0):
    """Return two models whose errors are partly shared, and correlated within a patient."""
    patients = np.repeat(np.arange(patient_count), 20)
    is_positive = np.arange(patient_count) < 0.45 * patient_count
    positive_fractions = np.where(is_positive, generator.uniform(0.1, 0.6, patient_count), 0)
    labels = np.tile(np.arange(20), patient_count) < 20 * positive_fractions[patients]

    def draw_errors():
        patient_errors = generator.normal(size=patient_count)[patients]
        return 0.6 * patient_errors + 0.6 * generator.normal(size=len(patients))

    shared = 1.8 * labels + draw_errors()
    return patients, labels, (shared + draw_errors() + gain * labels, shared + draw_errors())


def estimate_aurocs(patients, labels, models, weights):
    cases = PatientIndex(patients + 100)  # Ids sort as text.
    aurocs = (
        statistics.build_ranking_statistic(cases, labels, scores, metrics.compute_auroc)
        for scores in models
    )
    return [Estimate.from_statistic(auroc, cases, auroc.evaluate(weights)) for auroc in aurocs]


def measure_rejection_rate(patient_count, trial_count, gain=0.0):
    generator, weights = np.random.default_rng(0), draw_all_weights(patient_count, 100)
    differences = (
        run_paired_test(*estimate_aurocs(*simulate_models(generator, patient_count, gain), weights))
        for _ in range(trial_count)
    )
    return np.mean([difference.p < 0.05 for difference in differences])


@settings(derandomize=True, database=None, deadline=None, max_examples=5)
@given(st.lists(st.floats(0, 1), min_size=4, max_size=20))
def test_adjust_p_values_matches_statsmodels(p_values):
    assert adjust_p_values(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("patient_count", [13, 40])
def test_paired_test_without_true_difference_rejects_at_its_level(patient_count):
    assert 0.025 <= measure_rejection_rate(patient_count, 400) <= 0.075


def test_paired_test_with_true_difference_rejects():
    assert measure_rejection_rate(40, 40, gain=1.5) > 0.8


def test_paired_test_on_mean_over_six_patients_rejects_at_its_level():
    generator, weights = np.random.default_rng(0), draw_all_weights(13, 200)
    patients = np.repeat(np.arange(13), 8)
    cases, rejections = PatientIndex(patients), []
    for _ in range(600):
        dice = generator.normal(size=(2, 13))[:, patients] + generator.normal(size=(2, 104))
        means = (statistics.build_mean_statistic(cases, values, patients < 6) for values in dice)
        estimates = (Estimate.from_statistic(mean, cases, mean.evaluate(weights)) for mean in means)
        rejections.append(run_paired_test(*estimates).p < 0.05)
    assert 0.025 <= np.mean(rejections) <= 0.08


def test_paired_test_on_same_model_ties_and_on_other_patients_is_none():
    patients, labels, models = simulate_models(np.random.default_rng(0), 13)
    estimate, _ = estimate_aurocs(patients, labels, models, draw_all_weights(13, 50))
    other, _ = estimate_aurocs(patients + 1, labels, models, draw_all_weights(13, 50))
    assert run_paired_test(estimate, estimate).p == 1
    assert run_paired_test(estimate, other) is None


def test_average_estimates_interval_matches_scipy():
    patients, labels, models = simulate_models(np.random.default_rng(1), 30)
    rows_by_patient = np.arange(len(patients)).reshape(30, -1)

    def compute_mean_auroc(samples, axis):
        rows = rows_by_patient[samples].reshape(*samples.shape[:-1], -1)
        is_positive = labels[rows]
        positives, negatives = is_positive.sum(-1), (~is_positive).sum(-1)
        ranks = sum(stats.rankdata(scores[rows], axis=-1) for scores in models) / len(models)
        return ((ranks * is_positive).sum(-1) - positives * (positives + 1) / 2) / (
            positives * negatives
        )

    expected = stats.bootstrap(
        (np.arange(30),), compute_mean_auroc, n_resamples=4000, method="percentile", rng=1
    )
    estimates = estimate_aurocs(patients, labels, models, draw_all_weights(30, 4000))
    actual = Estimate.average_estimates(estimates)
    aurocs = [roc_auc_score(labels, scores) for scores in models]
    assert actual.value == pytest.approx(np.mean(aurocs))
    assert actual.interval == pytest.approx(expected.confidence_interval, abs=0.005)
