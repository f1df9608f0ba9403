"""The range of image statistics that training saw, which defines `out_of_distribution`.

Each site computes its own range, and the model stores the range that covers them all.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, model_validator

Hounsfield = Annotated[float, Field(ge=-1000, le=1000)]

# Bounds are the wider of these quantiles and these margins around the median. The margins keep a
# site with few or very uniform scans from flagging ordinary variation.
_QUANTILES = (0.015, 0.5, 0.985)
_LEVEL_MARGIN_HU = 10.0
_NOISE_MARGIN_FACTOR = 2.5
_MIN_SCAN_COUNT = 3


class ImageRange(BaseModel):
    """Bounds on a scan's soft-tissue level and noise, both in Hounsfield units."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    level: tuple[Hounsfield, Hounsfield]
    noise: tuple[Hounsfield, Hounsfield]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.level[0] > self.level[1] or self.noise[0] > self.noise[1]:
            raise ValueError("each lower bound must not exceed its upper bound")
        return self

    @classmethod
    def from_statistics(cls, statistics: ArrayLike) -> Self | None:
        """Return the range of `statistics`, a (level, noise) row per scan. None if too few."""
        rows = np.reshape(statistics, (-1, 2))
        rows = rows[np.isfinite(rows).all(axis=1)]
        if len(rows) < _MIN_SCAN_COUNT:
            return None
        low, median, high = np.quantile(rows, _QUANTILES, axis=0)
        low = np.minimum(low, [median[0] - _LEVEL_MARGIN_HU, median[1] / _NOISE_MARGIN_FACTOR])
        high = np.maximum(high, [median[0] + _LEVEL_MARGIN_HU, median[1] * _NOISE_MARGIN_FACTOR])
        # Rounded outwards, so that a bound is not the measurement of a single scan.
        return cls(
            level=(math.floor(low[0]), math.ceil(high[0])),
            noise=(math.floor(2 * low[1]) / 2, math.ceil(2 * high[1]) / 2),
        )

    @classmethod
    def merge_ranges(cls, ranges: Sequence[ImageRange]) -> Self | None:
        """Return the smallest range that covers all `ranges`, or None if there are none."""
        if not ranges:
            return None
        levels = [bound for site in ranges for bound in site.level]
        noises = [bound for site in ranges for bound in site.noise]
        return cls(level=(min(levels), max(levels)), noise=(min(noises), max(noises)))

    def list_deviations(self, level: float, noise: float) -> list[str]:
        """Describe which of a scan's `level` and `noise` is out of range. NaN never is."""
        measurements = {"soft-tissue level": (level, self.level), "noise": (noise, self.noise)}
        return [
            f"its {name} is {value:.1f} HU, outside {low:g} to {high:g} HU"
            for name, (value, (low, high)) in measurements.items()
            if value < low or value > high
        ]


# For a model without a range of its own, such as a private model. It covers the training parts of
# three public cohorts: CT-ICH, RSNA 2019 and PHE-SICH-CT-IDS.
REFERENCE_RANGE = ImageRange(level=(18, 51), noise=(0.5, 7.5))
