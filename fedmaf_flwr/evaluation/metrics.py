"""Metric formulas on arrays of counts. Leading axes are kept, and undefined results are NaN."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]


def divide_or_nan(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Return `numerator / denominator`, with NaN where `denominator` is zero."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, np.nan)
    np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))
    return quotient


def convert_nan_to_none(value: float | FloatArray) -> float | None:
    """Return the scalar `value` as a float, or None if it is NaN, which JSON cannot hold."""
    return None if np.isnan(value) else float(value)


def count_at_or_above(counts: FloatArray) -> FloatArray:
    """Return the cases at or above each score level, given `counts` by ascending score."""
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]


def compute_auroc(positives: FloatArray, negatives: FloatArray) -> FloatArray:
    """Return the AUROC of the counts `positives` and `negatives`, by ascending score.

    A tie counts as half a correctly ordered pair.
    """
    negatives_below = np.cumsum(negatives, axis=-1) - negatives / 2
    pair_count = positives.sum(axis=-1) * negatives.sum(axis=-1)
    return divide_or_nan((positives * negatives_below).sum(axis=-1), pair_count)


def compute_average_precision(positives: FloatArray, negatives: FloatArray) -> FloatArray:
    """Return the average precision of `positives` and `negatives`, counts by ascending score."""
    # A level with no case at or above it has no positive, so it adds nothing to the sum.
    predicted_counts = np.maximum(count_at_or_above(positives + negatives), 1)
    precision = count_at_or_above(positives) / predicted_counts
    return divide_or_nan((positives * precision).sum(axis=-1), positives.sum(axis=-1))


def compute_f1(true_positives: FloatArray, actual: FloatArray, predicted: FloatArray) -> FloatArray:
    """Return F1 (Dice, for pixels) from the `true_positives`, `actual` and `predicted` counts.

    The result is NaN where `actual` is zero.
    """
    denominator = np.where(np.greater(actual, 0), np.add(actual, predicted), 0)
    return divide_or_nan(2 * true_positives, denominator)


def validate_probabilities(scores: ArrayLike) -> FloatArray:
    """Return `scores` as an array, or raise ValueError if any is outside [0, 1].

    NaN is rejected because it compares below every threshold, like a negative prediction.
    """
    values = np.asarray(scores, dtype=np.float64)
    invalid = values[~((values >= 0) & (values <= 1))]
    if invalid.size:
        raise ValueError(f"scores must be probabilities from 0 to 1, but include {invalid[0]}")
    return values
