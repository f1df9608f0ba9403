"""The patient bootstrap. A draw is a row of weights: how often each patient was sampled."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fedmaf_flwr.evaluation.metrics import FloatArray, convert_nan_to_none

PERCENTILES = (2.5, 97.5)
# Draws are evaluated in blocks of about this many (draw, case) pairs, which bounds the memory.
_MAX_BLOCK_CELLS = 500_000


@dataclass(frozen=True)
class Statistic:
    """A metric as a function of the patient weights."""

    evaluate: Callable[[FloatArray], FloatArray]
    """Maps (draws, patients) weights to a value per draw, NaN where the metric is undefined."""
    patient_count: int
    """The number of patients in the smallest class that the metric depends on."""
    is_two_class: bool = False


class PatientIndex:
    """Maps each case (a slice, a scan or a patient) to its index in the sorted `patients`."""

    def __init__(self, patient_ids: ArrayLike) -> None:
        self.patients, self.indices = np.unique(np.asarray(patient_ids, str), return_inverse=True)

    def index_cases(self, patient_ids: ArrayLike) -> Self:
        """Index other cases of the same patients by `patient_ids`, so that they share draws."""
        index = copy.copy(self)
        index.indices = np.searchsorted(self.patients, np.asarray(patient_ids, str))
        return index

    def sum_by_patient(self, values: ArrayLike) -> FloatArray:
        """Return each patient's sum of `values`, which has an element per case."""
        sums = np.bincount(self.indices, np.asarray(values, float), minlength=len(self.patients))
        return sums.astype(np.float64)


def draw_weights(
    patient_count: int, *, draws: int, seed: int, block_size: int
) -> Iterator[FloatArray]:
    """Yield `draws` rows of weights for `patient_count` patients, `block_size` rows at a time.

    The rows depend only on `seed` and `patient_count`, so models that are scored on the same
    patients are paired draw by draw.
    """
    generator = np.random.default_rng(seed)
    for start in range(0, draws, block_size):
        weights = np.empty((min(block_size, draws - start), patient_count))
        for row in weights:
            sample = generator.integers(patient_count, size=patient_count)
            row[:] = np.bincount(sample, minlength=patient_count)
        yield weights


def resample_statistics(
    statistics: list[Statistic], cases: PatientIndex, *, draws: int, seed: int
) -> FloatArray:
    """Evaluate `statistics` on `draws` resamples of the patients of `cases`, drawn from `seed`.

    The result has the shape (statistics, draws).
    """
    block_size = max(1, _MAX_BLOCK_CELLS // max(1, len(cases.indices)))
    blocks = [
        np.array([statistic.evaluate(weights) for statistic in statistics])
        for weights in draw_weights(
            len(cases.patients), draws=draws, seed=seed, block_size=block_size
        )
    ]
    return np.hstack([np.empty((len(statistics), 0)), *blocks])


def compute_interval(values: FloatArray) -> dict[str, float] | None:
    """Return the 95% percentile interval of the defined `values`, and the count of NaNs."""
    defined = values[~np.isnan(values)]
    if not defined.size:
        return None
    low, high = np.percentile(defined, PERCENTILES).tolist()
    return {"low": low, "high": high, "undefined_draws": values.size - defined.size}


def estimate_statistics(
    tree: Mapping[str, Any], cases: PatientIndex, *, draws: int, seed: int
) -> dict[str, Any]:
    """Copy the nested `tree`, replacing each Statistic with `NAME` and `NAME_interval`.

    The intervals come from `draws` resamples of the patients of `cases`, drawn from `seed`.
    """
    # Resampling a class of one patient has no variance, which would look like certainty.
    eligible = [statistic for statistic in _iterate_statistics(tree) if statistic.patient_count > 1]
    samples = resample_statistics(eligible, cases, draws=draws, seed=seed) if eligible else ()
    intervals = dict(zip(eligible, map(compute_interval, samples), strict=True))
    unit_weights = np.ones((1, len(cases.patients)))

    def evaluate_branch(branch: Mapping[str, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, node in branch.items():
            if isinstance(node, Statistic):
                result[name] = convert_nan_to_none(node.evaluate(unit_weights)[0])
                result[f"{name}_interval"] = intervals.get(node)
            else:
                result[name] = evaluate_branch(node) if isinstance(node, Mapping) else node
        return result

    return evaluate_branch(tree)


def _iterate_statistics(tree: Mapping[str, Any]) -> Iterator[Statistic]:
    for node in tree.values():
        if isinstance(node, Statistic):
            yield node
        elif isinstance(node, Mapping):
            yield from _iterate_statistics(node)
