"""Metrics as functions of patient weights, so that an estimate and its draws share their code."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedmaf_flwr.evaluation.bootstrap import PatientIndex, Statistic
from fedmaf_flwr.evaluation.metrics import BoolArray, FloatArray, compute_f1, divide_or_nan


def build_mean_statistic(cases: PatientIndex, values: ArrayLike, where: BoolArray) -> Statistic:
    """Return the mean of `values` over the `cases` that `where` selects."""
    sums, counts = cases.sum_by_patient(np.where(where, values, 0)), cases.sum_by_patient(where)
    return Statistic(
        lambda weights: divide_or_nan(weights @ sums, weights @ counts),
        count_patients(cases, where),
    )


def build_accuracy_statistic(cases: PatientIndex, correct: BoolArray) -> Statistic:
    """Return the fraction of `cases` that are `correct`."""
    return build_mean_statistic(cases, correct, np.ones_like(correct))


def build_precision_statistic(
    cases: PatientIndex, labels: BoolArray, predicted: BoolArray
) -> Statistic:
    """Return the fraction of `predicted` `cases` whose `labels` are positive."""
    mean = build_mean_statistic(cases, labels, predicted)
    return Statistic(mean.evaluate, min(mean.patient_count, count_patients(cases, labels)))


def build_f1_statistic(
    cases: PatientIndex, true_positives: ArrayLike, actual: ArrayLike, predicted: ArrayLike
) -> Statistic:
    """Return F1 if `true_positives`, `actual` and `predicted` are flags of the `cases`.

    If they are pixel counts, the result is the pooled Dice.
    """
    sums = np.stack([cases.sum_by_patient(part) for part in (true_positives, actual, predicted)])
    return Statistic(lambda weights: compute_f1(*(sums @ weights.T)), count_patients(cases, actual))


def build_ranking_statistic(
    cases: PatientIndex,
    labels: BoolArray,
    scores: FloatArray,
    metric: Callable[[FloatArray, FloatArray], FloatArray],
) -> Statistic:
    """Return a metric of how `scores` rank the `cases` with positive `labels`.

    `metric` takes the counts of positives and of negatives by ascending score.
    """
    # Only the rank among the positives matters, so negatives between two positives share a level.
    steps = np.unique(scores[labels])
    levels = np.searchsorted(steps, scores, "left") + np.searchsorted(steps, scores, "right")
    order = np.argsort(levels, kind="stable")
    level_starts = np.unique(levels[order], return_index=True)[1]
    patient_indices, is_positive = cases.indices[order], labels[order]

    def evaluate_draws(weights: FloatArray) -> FloatArray:
        case_weights = weights.take(patient_indices, axis=1)
        totals = np.add.reduceat(case_weights, level_starts, axis=1)
        positives = np.add.reduceat(case_weights * is_positive, level_starts, axis=1)
        return metric(positives, totals - positives)

    patient_count = min(count_patients(cases, labels), count_patients(cases, ~labels))
    return Statistic(evaluate_draws, patient_count, is_two_class=True)


def build_macro_statistic(
    class_statistics: Sequence[Statistic], recalls: Sequence[Statistic]
) -> Statistic:
    """Return the unweighted mean of `class_statistics`, given the same classes' `recalls`.

    A draw that lacks a class is undefined, because the mean of the others is a different metric.
    A class that is present but never predicted counts as 0, so omitting it earns nothing.
    """
    if not class_statistics:
        return Statistic(lambda weights: np.full(len(weights), np.nan), 0)

    def evaluate_draws(weights: FloatArray) -> FloatArray:
        values = np.nan_to_num([statistic.evaluate(weights) for statistic in class_statistics])
        recall_values = np.array([recall.evaluate(weights) for recall in recalls])
        lacks_class = np.isnan(recall_values).any(axis=0)
        means: FloatArray = values.mean(axis=0)
        means[lacks_class] = np.nan
        return means

    return Statistic(evaluate_draws, min(recall.patient_count for recall in recalls))


def count_patients(cases: PatientIndex, where: ArrayLike) -> int:
    """Return the number of patients with at least one of the `cases` that `where` selects."""
    return int(np.count_nonzero(cases.sum_by_patient(where)))
