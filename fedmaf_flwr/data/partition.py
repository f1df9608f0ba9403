"""The Dirichlet partition of training patients among simulated sites (equation 1)."""

import math
from collections.abc import Sequence

import numpy as np

from fedmaf_flwr.data.split import Patient, partition_stratified, shuffle_strata
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.seeding import create_generator

MIN_PATIENTS_PER_SITE = 5
MAX_PARTITION_DRAWS = 1000
# Treated as infinite: not far above it, numpy's Dirichlet sampler overflows and returns zeros.
_MIN_INFINITE_ALPHA = 1e300

Partition = list[list[Patient]]


def draw_partition(
    patients: Sequence[Patient], *, sites: int, alpha: float, seed: int
) -> tuple[Partition, int]:
    """Partition each stratum of `patients` among `sites` sites in Dirichlet(`alpha`) proportions.

    A draw is accepted if every site has `MIN_PATIENTS_PER_SITE` patients and a positive one, as
    far as `patients` allows. If no draw from `seed` is accepted, the best one is repaired.

    Returns each site's patients, and the number of patients that the repair moved.
    """
    if sites > len(patients):
        raise InputError(
            f"'sites={sites}' is more than the {len(patients)} training patients. "
            f"Use at most sites={len(patients)}."
        )
    rng = create_generator(seed, "partition")
    if alpha >= _MIN_INFINITE_ALPHA:
        return partition_stratified(patients, sites, rng), 0

    strata = shuffle_strata(patients, rng)
    min_size = min(MIN_PATIENTS_PER_SITE, len(patients) // sites)
    min_deficit = max(0, sites - _count_positives(patients))
    best_partition, best_deficit = Partition(), math.inf
    for _ in range(MAX_PARTITION_DRAWS):
        partition = _sample_partition(strata, sites, alpha, rng)
        deficit = sum(
            max(0, min_size - len(site)) + (_count_positives(site) == 0) for site in partition
        )
        if deficit == min_deficit:
            return partition, 0
        if deficit < best_deficit:
            best_partition, best_deficit = partition, deficit
    return best_partition, _repair_partition(best_partition, min_size)


def _sample_partition(
    strata: Sequence[Sequence[Patient]], site_count: int, alpha: float, rng: np.random.Generator
) -> Partition:
    partition: Partition = [[] for _ in range(site_count)]
    for stratum in strata:
        # The random offset makes rounding unbiased, even in a stratum of one or two patients.
        ends = np.cumsum(rng.dirichlet([alpha] * site_count))[:-1] * len(stratum) + rng.random()
        boundaries = [0, *ends.astype(int), len(stratum)]
        for site, start, stop in zip(partition, boundaries, boundaries[1:], strict=False):
            site.extend(stratum[start:stop])
    return partition


def _count_positives(patients: Sequence[Patient]) -> int:
    return sum(patient.positive for patient in patients)


def _repair_partition(partition: Partition, min_size: int) -> int:
    """Move patients to the sites that have no positive, or fewer than `min_size` patients.

    Returns the number of patients moved.
    """
    moved = set()

    def move_patient(source: list[Patient], target: list[Patient], *, positive: bool) -> None:
        patient = max(reversed(source), key=lambda patient: patient.positive == positive)
        source.remove(patient)
        target.append(patient)
        moved.add(patient)

    for site in partition:
        source = max(partition, key=_count_positives)
        if not _count_positives(site) and _count_positives(source) > 1:
            move_patient(source, site, positive=True)
    for site in partition:
        while len(site) < min_size:
            move_patient(max(partition, key=len), site, positive=False)
    return len(moved)
