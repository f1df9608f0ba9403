"""Sparse histograms of logits, which is all that a site reports about its validation patients.

Their sum over the sites gives the pooled AUROC and the thresholds, and no row leaves a site.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedmaf_flwr.evaluation import metrics, scans
from fedmaf_flwr.scans.subtypes import SUBTYPES

if TYPE_CHECKING:
    import pandas as pd

# The bins are uniform in logits: a confident model's probabilities would share the two end bins.
BIN_COUNT = 65_536
LOGIT_LIMIT = 16.0
BIN_WIDTH = 2 * LOGIT_LIMIT / BIN_COUNT
MAX_COUNT = 10**9

Bin = Annotated[int, Field(strict=True, ge=0, lt=BIN_COUNT)]
Count = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]


class Histogram(BaseModel):
    """The number of positive and of negative cases in each occupied logit bin."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bins: tuple[Bin, ...] = Field(default=(), max_length=BIN_COUNT)
    positives: tuple[Count, ...] = Field(default=(), max_length=BIN_COUNT)
    negatives: tuple[Count, ...] = Field(default=(), max_length=BIN_COUNT)

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if not len(self.bins) == len(self.positives) == len(self.negatives):
            raise ValueError("bins, positives and negatives must have the same length")
        if any(lower >= upper for lower, upper in pairwise(self.bins)):
            raise ValueError("bins must be sorted and unique")
        if (0, 0) in zip(self.positives, self.negatives, strict=True):
            raise ValueError("empty bins must be omitted")
        return self

    @classmethod
    def from_scores(cls, scores: ArrayLike, labels: ArrayLike) -> Self:
        """Count the probabilities `scores` by their binary `labels`."""
        is_positive = np.asarray(labels, dtype=bool)
        return cls._sum_by_bin(_compute_bins(scores), is_positive, ~is_positive)

    @classmethod
    def merge_histograms(cls, histograms: Sequence[Histogram]) -> Self:
        """Return the histogram of the cases of all `histograms`."""
        return cls._sum_by_bin(
            [index for histogram in histograms for index in histogram.bins],
            [count for histogram in histograms for count in histogram.positives],
            [count for histogram in histograms for count in histogram.negatives],
        )

    @classmethod
    def _sum_by_bin(cls, bins: ArrayLike, positives: ArrayLike, negatives: ArrayLike) -> Self:
        occupied, indices = np.unique(np.asarray(bins, dtype=np.int64), return_inverse=True)

        def sum_counts(counts: ArrayLike) -> tuple[int, ...]:
            return tuple(np.bincount(indices, weights=np.asarray(counts)).astype(np.int64).tolist())

        # Not validated: MAX_COUNT bounds a single site's reply, and a sum may exceed it.
        histogram = cls.model_construct(
            bins=tuple(occupied.tolist()),
            positives=sum_counts(positives),
            negatives=sum_counts(negatives),
        )
        return cast(Self, histogram)  # pydantic's mypy plugin drops the Self return type.

    @property
    def total(self) -> int:
        """The number of cases."""
        return sum(self.positives) + sum(self.negatives)

    def get_counts(self) -> tuple[metrics.FloatArray, metrics.FloatArray]:
        """Return the counts of positives and of negatives, by ascending score."""
        return np.array(self.positives, dtype=float), np.array(self.negatives, dtype=float)

    def compute_auroc(self) -> float | None:
        """Return the area under the ROC curve, or None unless both classes are present."""
        return metrics.convert_nan_to_none(metrics.compute_auroc(*self.get_counts()))

    def compute_average_precision(self) -> float | None:
        """Return the average precision, or None if there is no positive case."""
        return metrics.convert_nan_to_none(metrics.compute_average_precision(*self.get_counts()))


class ValidationCounts(BaseModel):
    """A histogram for each decision that needs a threshold."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    stage1: Histogram
    patient: Histogram
    subtypes: dict[str, Histogram] = Field(max_length=len(SUBTYPES))
    volumes: Histogram | None = None
    """Patients by their scans of several slices. None if that is the same as `patient`."""

    @model_validator(mode="after")
    def _check_subtypes(self) -> Self:
        require_every_subtype(self.subtypes)
        return self

    @classmethod
    def from_predictions(cls, predictions: pd.DataFrame) -> Self:
        """Count the slices, patients and labelled subtypes of `predictions`."""
        slices = scans.select_labelled_slices(predictions)
        subtyped = scans.select_subtyped_examples(predictions)
        is_single = scans.find_single_slice_scans(predictions)
        return cls(
            stage1=Histogram.from_scores(slices["score"], slices["label"]),
            patient=_count_patients(predictions),
            subtypes={
                name: Histogram.from_scores(subtyped[f"{name}_score"], subtyped[name])
                for name in SUBTYPES
            },
            volumes=_count_patients(predictions[~is_single]) if is_single.any() else None,
        )

    @classmethod
    def merge_counts(cls, counts: Iterable[ValidationCounts]) -> Self:
        """Return the sum of the sites' `counts`."""
        sites, merge = list(counts), Histogram.merge_histograms
        has_single_slices = any(site.volumes is not None for site in sites)
        return cls(
            stage1=merge([site.stage1 for site in sites]),
            patient=merge([site.patient for site in sites]),
            subtypes={name: merge([site.subtypes[name] for site in sites]) for name in SUBTYPES},
            volumes=merge([site.scan_histogram for site in sites]) if has_single_slices else None,
        )

    @property
    def scan_histogram(self) -> Histogram:
        """The cases that determine the scan threshold, which single slices do not use."""
        return self.patient if self.volumes is None else self.volumes


def require_every_subtype(names: Iterable[str]) -> None:
    """Raise ValueError if `names` lacks a subtype or has an unknown one."""
    if set(names) != set(SUBTYPES):
        raise ValueError(f"subtypes must be exactly {', '.join(SUBTYPES)}")


def convert_bin_to_probability(position: float) -> float:
    """Return the probability at `position` on the bin axis, where bin b spans b to b + 1."""
    return float(1 / (1 + np.exp(LOGIT_LIMIT - position * BIN_WIDTH)))


def _count_patients(predictions: pd.DataFrame) -> Histogram:
    patients = scans.aggregate_by_patient(predictions)
    return Histogram.from_scores(patients["score"], patients["label"])


def _compute_bins(scores: ArrayLike) -> metrics.FloatArray:
    probabilities = metrics.validate_probabilities(scores)
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) - np.log1p(-probabilities)
    bins: metrics.FloatArray = np.floor((logits + LOGIT_LIMIT) / BIN_WIDTH)
    return bins.clip(0, BIN_COUNT - 1)
