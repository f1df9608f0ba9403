"""Decision thresholds, chosen from validation counts alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedmaf_flwr.evaluation.histogram import (
    Histogram,
    ValidationCounts,
    convert_bin_to_probability,
    require_every_subtype,
)
from fedmaf_flwr.evaluation.metrics import FloatArray, compute_f1, count_at_or_above
from fedmaf_flwr.scans.subtypes import SUBTYPES

DEFAULT_THRESHOLD = 0.5
# A few validation patients can put a subtype's best threshold near 0, which predicts it always.
MIN_SUBTYPE_THRESHOLD = 0.2

Probability = Annotated[float, Field(ge=0, le=1)]
# Scores each candidate threshold by its true and false positives. The first predicts every case.
Criterion = Callable[[FloatArray, FloatArray], FloatArray]


class Thresholds(BaseModel):
    """A score at or above its threshold is positive. `decisions` has the full rule."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    stage1: Probability
    patient: Probability
    """For the score of a scan of several slices."""
    subtypes: dict[str, Probability]
    defaulted: tuple[str, ...] = ()
    """Which of "stage1", "patient" and the subtypes are DEFAULT_THRESHOLD for lack of data."""
    withheld: bool = False
    """Whether the defaults replace thresholds that a privacy guarantee would not cover."""
    inherited: tuple[str, ...] = ()
    """Which of them a calibration kept from the original model for lack of data."""
    target_sensitivity: Probability | None = None
    """None if the thresholds maximise Youden's index and F1."""

    @model_validator(mode="after")
    def _check_subtypes(self) -> Self:
        require_every_subtype(self.subtypes)
        return self

    @property
    def values_by_decision(self) -> dict[str, float]:
        """Every threshold, by the names that `defaulted` uses."""
        return {"stage1": self.stage1, "patient": self.patient, **self.subtypes}

    @property
    def single_slice(self) -> float:
        """The threshold for a scan that has only one slice."""
        return self.patient if "stage1" in self.defaulted else self.stage1

    @property
    def suspect_slice(self) -> float:
        """The threshold for a slice of a positive scan."""
        return min(self.single_slice, self.patient)


def choose_thresholds(
    counts: ValidationCounts, target_sensitivity: float | None = None
) -> Thresholds:
    """Choose every threshold from the validation `counts`.

    Slice and scan thresholds aim at `target_sensitivity`, and a subtype is predicted no more
    often than it is labelled. If it is None, they maximise Youden's index and F1.
    """
    if target_sensitivity is None:
        chosen = {
            "stage1": find_best_threshold(counts.stage1, compute_youden_index),
            "patient": find_best_threshold(counts.scan_histogram, compute_youden_index),
        } | {
            name: find_best_threshold(counts.subtypes[name], compute_f1_criterion)
            for name in SUBTYPES
        }
    else:
        chosen = {
            # The slices of a patient are correlated, so the sample size is that of the patients.
            "stage1": _find_sensitive_threshold(counts.stage1, counts.patient, target_sensitivity),
            "patient": _find_sensitive_threshold(
                counts.scan_histogram, counts.scan_histogram, target_sensitivity
            ),
        } | {name: _find_subtype_threshold(counts.subtypes[name]) for name in SUBTYPES}
    values = {name: DEFAULT_THRESHOLD if value is None else value for name, value in chosen.items()}
    return Thresholds(
        stage1=values["stage1"],
        patient=values["patient"],
        subtypes={name: values[name] for name in SUBTYPES},
        defaulted=tuple(name for name, value in chosen.items() if value is None),
        target_sensitivity=target_sensitivity,
    )


def withhold_thresholds() -> Thresholds:
    """Return the thresholds of a private model, which must not depend on validation patients."""
    return choose_thresholds(ValidationCounts.merge_counts([])).model_copy(
        update={"withheld": True}
    )


def find_best_threshold(histogram: Histogram, criterion: Criterion) -> float | None:
    """Return the threshold that maximises `criterion`, or None if `histogram` lacks a class.

    It lies midway, in logits, across the gap below the lowest bin that it predicts positive: at
    that bin's edge, a new case scored slightly lower would be missed. Ties go to the lowest.
    """
    positives, negatives = histogram.get_counts()
    if not (positives.any() and negatives.any()):
        return None
    best = int(np.argmax(criterion(count_at_or_above(positives), count_at_or_above(negatives))))
    gap_end = histogram.bins[best]
    if gap_end == 0:  # The lowest bin also holds every score below the histogram's range.
        return 0.0
    gap_start = histogram.bins[best - 1] + 1 if best else 0
    return convert_bin_to_probability((gap_start + gap_end) / 2)


def compute_required_sensitivity(target_sensitivity: float, patient_count: int) -> float:
    """Return the sensitivity to require of `patient_count` positive validation patients.

    It is one standard error above `target_sensitivity` (Wilson's bound, which stays below 1).
    """
    variance = target_sensitivity * (1 - target_sensitivity) * patient_count + 1 / 4
    return (target_sensitivity * patient_count + 1 / 2 + math.sqrt(variance)) / (patient_count + 1)


def compute_youden_index(true_positives: FloatArray, false_positives: FloatArray) -> FloatArray:
    """Return sensitivity + specificity − 1 from `true_positives` and `false_positives`.

    The index is scaled to integers, so that ties are exact.
    """
    positive_count, negative_count = float(true_positives[0]), float(false_positives[0])
    return true_positives * negative_count - false_positives * positive_count


def compute_f1_criterion(true_positives: FloatArray, false_positives: FloatArray) -> FloatArray:
    """Return F1 from `true_positives` and `false_positives`."""
    return compute_f1(true_positives, true_positives[0], true_positives + false_positives)


def _find_sensitive_threshold(
    histogram: Histogram, patients: Histogram, target_sensitivity: float
) -> float | None:
    required = compute_required_sensitivity(target_sensitivity, sum(patients.positives))
    return find_best_threshold(histogram, partial(_compute_constrained_youden_index, required))


def _compute_constrained_youden_index(
    min_sensitivity: float, true_positives: FloatArray, false_positives: FloatArray
) -> FloatArray:
    is_allowed = true_positives >= min(min_sensitivity, 1) * true_positives[0]
    return np.where(is_allowed, compute_youden_index(true_positives, false_positives), -np.inf)


def _find_subtype_threshold(histogram: Histogram) -> float | None:
    threshold = find_best_threshold(histogram, _compute_constrained_f1)
    return None if threshold is None else max(threshold, MIN_SUBTYPE_THRESHOLD)


def _compute_constrained_f1(true_positives: FloatArray, false_positives: FloatArray) -> FloatArray:
    """Return F1, or a negative score where more cases are predicted than are positive."""
    excess = true_positives + false_positives - true_positives[0]
    return np.where(excess > 0, -excess, compute_f1_criterion(true_positives, false_positives))
