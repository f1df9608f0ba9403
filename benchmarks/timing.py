"""Timing a function."""

import statistics
import timeit
from collections.abc import Callable


def measure_median_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median duration of `repeat_count` calls of `function`."""
    return statistics.median(timeit.repeat(function, "gc.enable()", repeat=repeat_count, number=1))
