import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmaf_flwr.data import partition as partition_module
from fedmaf_flwr.data.partition import draw_partition
from fedmaf_flwr.data.split import Patient
from fedmaf_flwr.errors import InputError


def build_patients(positive_count, negative_count):
    strata = [("epidural", "subdural")[index % 2] for index in range(positive_count)]
    strata += ["none"] * negative_count
    return [
        Patient(str(index), stratum != "none", frozenset(), stratum)
        for index, stratum in enumerate(strata)
    ]


def count_positive_sites(partition):
    return sum(any(patient.positive for patient in site) for site in partition)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    positive_count=st.integers(0, 25),
    negative_count=st.integers(1, 30),
    site_count=st.integers(1, 12),
    alpha=st.sampled_from([1e-300, 0.01, 0.1, 0.5, 10, 1e308, math.inf]),
    seed=st.integers(0, 2**32),
)
def test_draw_partition_any_cohort_meets_site_minimums(
    positive_count, negative_count, site_count, alpha, seed
):
    patients = build_patients(positive_count, negative_count)
    site_count = min(site_count, len(patients))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition_module, "MAX_PARTITION_DRAWS", 50)
        partition, _ = draw_partition(patients, sites=site_count, alpha=alpha, seed=seed)
    assert len(partition) == site_count
    assert Counter(patient for site in partition for patient in site) == Counter(patients)
    assert min(map(len, partition)) >= min(5, len(patients) // site_count)
    assert count_positive_sites(partition) == min(site_count, positive_count)


@pytest.mark.parametrize("alpha", [0.5, 5])
def test_draw_partition_proportions_have_dirichlet_moments(alpha):
    # With two sites and a hundred strata, rejection is too rare to bias the distribution.
    patients = [Patient(f"{index}", True, frozenset(), f"{index % 100}") for index in range(10_000)]
    proportions = []
    for seed in range(4):
        partition, _ = draw_partition(patients, sites=2, alpha=alpha, seed=seed)
        counts = Counter(patient.stratum for patient in partition[0])
        proportions += [counts[f"{stratum}"] / 100 for stratum in range(100)]
    assert np.mean(proportions) == pytest.approx(0.5, abs=0.05)
    assert np.var(proportions) == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.2)


@pytest.mark.parametrize("alpha", [1e308, math.inf])
def test_draw_partition_infinite_alpha_gives_equal_strata(alpha):
    partition, moved_count = draw_partition(build_patients(24, 32), sites=4, alpha=alpha, seed=0)
    counts = [Counter(patient.stratum for patient in site) for site in partition]
    assert counts == [{"epidural": 3, "subdural": 3, "none": 8}] * 4
    assert moved_count == 0


def test_draw_partition_repairs_only_if_no_draw_is_accepted():
    patients = build_patients(24, 32)
    assert draw_partition(patients, sites=4, alpha=0.5, seed=0)[1] == 0
    partition, moved_count = draw_partition(patients, sites=20, alpha=0.1, seed=0)
    assert 0 < moved_count < 40
    assert min(map(len, partition)) >= 2
    assert count_positive_sites(partition) == 20


def test_draw_partition_more_sites_than_patients_raises():
    with pytest.raises(InputError, match=r"'sites=57'.*at most sites=56"):
        draw_partition(build_patients(24, 32), sites=57, alpha=0.5, seed=0)
