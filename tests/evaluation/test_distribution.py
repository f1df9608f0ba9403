import math

import numpy as np
import pytest
from pydantic import ValidationError

from fedmaf_flwr.evaluation.distribution import ImageRange


def generate_statistics(seed, count, level, level_deviation):
    generator = np.random.default_rng(seed)
    levels = generator.normal(level, level_deviation, count)
    return np.column_stack([levels, generator.lognormal(1, 0.3, count)])


def measure_flagged_fraction(image_range, statistics):
    return np.mean([bool(image_range.list_deviations(*row)) for row in statistics])


@pytest.mark.parametrize(("level", "level_deviation"), [(26, 2), (35, 6)])
def test_merged_range_accepts_each_site_and_flags_shifted_copies(level, level_deviation):
    sites = [generate_statistics(0, 8, 26, 2), generate_statistics(1, 2000, 35, 6)]
    merged = ImageRange.merge_ranges([ImageRange.from_statistics(site) for site in sites])
    new_scans = generate_statistics(2, 1000, level, level_deviation)
    assert measure_flagged_fraction(merged, new_scans) <= 0.05
    for shift in ([30, 0], [-30, 0], [0, 10]):
        assert measure_flagged_fraction(merged, new_scans + shift) >= 0.9


def test_image_range_from_too_few_measurable_scans_is_none():
    assert ImageRange.from_statistics([(30, 2), (31, 2), (math.nan, math.nan)]) is None
    assert ImageRange.merge_ranges([]) is None


def test_list_deviations_names_value_and_ignores_nan():
    image_range = ImageRange(level=(20, 45), noise=(1, 6))
    assert image_range.list_deviations(30, 12) == ["its noise is 12.0 HU, outside 1 to 6 HU"]
    assert image_range.list_deviations(math.nan, math.nan) == []


@pytest.mark.parametrize("level", [(45, 20), (math.nan, 20), (0, math.inf)])
def test_image_range_rejects_invalid_bounds(level):
    with pytest.raises(ValidationError):
        ImageRange(level=level, noise=(1, 6))
