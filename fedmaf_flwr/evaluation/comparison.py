"""Estimates averaged over seeds, and paired tests between them on shared bootstrap draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from fedmaf_flwr.evaluation.bootstrap import PatientIndex, Statistic, compute_interval
from fedmaf_flwr.evaluation.metrics import FloatArray

SIGNIFICANCE_LEVEL = 0.05
_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Estimate:
    """A metric's value on a set of patients, with its bootstrap draws."""

    value: float
    draws: FloatArray  # NaN where the metric is undefined.
    patients: tuple[str, ...]
    smallest_class_size: int  # In patients.
    degrees_of_freedom: int

    @classmethod
    def from_statistic(
        cls, statistic: Statistic, cases: PatientIndex, draws: FloatArray, fingerprint: str = ""
    ) -> Self | None:
        """Evaluate `statistic` on `cases` and attach its `draws`. None if it is undefined.

        `fingerprint` distinguishes two cohorts that use the same patient ids.
        """
        value = float(statistic.evaluate(np.ones((1, len(cases.patients))))[0])
        if np.isnan(value):
            return None
        class_size = statistic.patient_count
        degrees_of_freedom = (
            min(len(cases.patients) - 1, 2 * class_size)
            if statistic.is_two_class
            else class_size - 1
        )
        patients = (fingerprint, *cases.patients.tolist())
        return cls(value, draws, patients, class_size, degrees_of_freedom)

    @classmethod
    def average_estimates(cls, estimates: Sequence[Self]) -> Self:
        """Average `estimates` draw by draw, because more seeds do not add patients."""
        (patients,) = {estimate.patients for estimate in estimates}
        return cls(
            float(np.mean([estimate.value for estimate in estimates])),
            np.mean([estimate.draws for estimate in estimates], axis=0),
            patients,
            min(estimate.smallest_class_size for estimate in estimates),
            min(estimate.degrees_of_freedom for estimate in estimates),
        )

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% percentile interval. None if a class has a single patient."""
        bounds = compute_interval(self.draws) if self.smallest_class_size > 1 else None
        return (bounds["low"], bounds["high"]) if bounds else None


@dataclass(frozen=True)
class Difference:
    """The result of a paired test."""

    value: float
    interval: tuple[float, float]
    p: float


def run_paired_test(first: Estimate, second: Estimate) -> Difference | None:
    """Test `first` − `second` by Student's t, with the bootstrap's standard error.

    With a dozen patients, a percentile test rejects nearly twice as often as its level allows.
    Return None if the patients differ or a class has fewer than two.
    """
    class_size = min(first.smallest_class_size, second.smallest_class_size)
    if first.patients != second.patients or class_size < 2:
        return None
    difference = first.value - second.value
    standard_error = float(np.nanstd(first.draws - second.draws, ddof=1))
    degrees_of_freedom = min(first.degrees_of_freedom, second.degrees_of_freedom)
    margin = standard_error * float(stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, degrees_of_freedom))
    t_value = abs(difference) / max(standard_error, _ROUNDING_ERROR)
    p_value = 2 * stats.t.sf(t_value, degrees_of_freedom)
    return Difference(
        difference,
        (difference - margin, difference + margin),
        1.0 if abs(difference) < _ROUNDING_ERROR else float(p_value),
    )


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` with Holm's correction for multiple comparisons."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [float(min(1, p_value)) for p_value in adjusted[np.argsort(order)]]
