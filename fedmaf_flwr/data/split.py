"""Stratified sampling of patients into the training, validation and test parts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.seeding import create_generator

PARTS = ("train", "validation", "test")
# The paper holds out 13 of 82 patients for validation, and as many for the test.
HELD_OUT_FRACTION = 13 / 82
MAX_SPLIT_DRAWS = 2000


@dataclass(frozen=True)
class Patient:
    """The labels of one patient that the split and the partition depend on."""

    id: str
    positive: bool
    subtypes: frozenset[str]
    stratum: str


@dataclass(frozen=True)
class Split:
    """Three disjoint lists of patients."""

    train: list[Patient]
    validation: list[Patient]
    test: list[Patient]


def describe_patients(scans: Sequence[Scan]) -> list[Patient]:
    """Return the patients of `scans`, sorted by id.

    A patient's stratum is the subtype with the most slices. A tie goes to the subtype that is
    rarer in `scans`.
    """
    subtype_counts: dict[str, Counter[str]] = defaultdict(Counter)
    positive_ids = {scan.patient for scan in scans if scan.is_positive}
    for scan in scans:
        subtype_counts[scan.patient].update(scan.subtypes)
    total_counts = sum(subtype_counts.values(), Counter[str]())

    def describe_patient(patient_id: str) -> Patient:
        counts, is_positive = subtype_counts[patient_id], patient_id in positive_ids
        stratum = "bleed" if is_positive else "none"
        if counts:
            stratum = max(SUBTYPES, key=lambda name: (counts[name], -total_counts[name]))
        return Patient(patient_id, is_positive, frozenset(counts), stratum)

    return list(map(describe_patient, sorted(subtype_counts, key=make_natural_sort_key)))


def draw_split(patients: Sequence[Patient], seed: int) -> Split:
    """Split `patients` at random, as a function of `seed` and not of their order.

    The draw is repeated until the training and test parts have every subtype and the validation
    part has a positive patient. After `MAX_SPLIT_DRAWS`, the best draw is returned.
    """
    rng = create_generator(seed, "split")
    held_out_count = round(len(patients) * HELD_OUT_FRACTION)
    max_coverage = _compute_max_coverage(patients)
    best_split, best_coverage = Split([], [], []), (-1, -1, -1)
    for _ in range(MAX_SPLIT_DRAWS):
        test, remaining = sample_stratified(patients, held_out_count, rng)
        validation, train = sample_stratified(remaining, held_out_count, rng)
        coverage = (
            len(_collect_subtypes(train)),
            len(_collect_subtypes(test)),
            int(_has_positive(validation)),
        )
        if coverage > best_coverage:
            best_split, best_coverage = Split(train, validation, test), coverage
        if best_coverage >= max_coverage:
            break
    return best_split


def draw_fold(patients: Sequence[Patient], seed: int, *, folds: int, fold: int) -> Split:
    """Return split number `fold` of a stratified `folds`-fold cross-validation of `patients`.

    At one `seed`, every patient is in the test part of exactly one fold.
    """
    if folds > len(patients):
        raise InputError(
            f"'split.folds={folds}' is more than the {len(patients)} patients. Use fewer folds."
        )
    test = partition_stratified(patients, folds, create_generator(seed, "folds"))[fold]
    remaining = list(set(patients) - set(test))
    validation_count = min(round(len(patients) * HELD_OUT_FRACTION), len(remaining) - 1)
    rng = create_generator(seed, "fold", fold)
    validation, train = sample_stratified(remaining, validation_count, rng)
    return Split(train, validation, test)


def describe_missing_labels(split: Split) -> list[str]:
    """Return a note for each label that a part of `split` lacks, leaving a metric undefined."""
    notes = []
    for part_name, patients in (("training", split.train), ("test", split.test)):
        present = _collect_subtypes(patients)
        if patients and (missing := [name for name in SUBTYPES if name not in present]):
            notes.append(f"The {part_name} patients have no {' or '.join(missing)} haemorrhage.")
    if not split.test:
        notes.append("There is no test patient.")
    if not _has_positive(split.validation):
        notes.append(
            "No validation patient is positive, so the last round is the model "
            "and the thresholds are defaults."
        )
    return notes


def shuffle_strata(patients: Iterable[Patient], rng: np.random.Generator) -> list[list[Patient]]:
    """Group `patients` by stratum, positive strata first, and shuffle each group with `rng`.

    The result does not depend on the order of `patients`.
    """
    strata: dict[tuple[bool, str], list[Patient]] = defaultdict(list)
    for patient in sorted(patients, key=lambda patient: patient.id):
        strata[not patient.positive, patient.stratum].append(patient)
    return [
        [members[index] for index in rng.permutation(len(members))]
        for _, members in sorted(strata.items())
    ]


def partition_stratified(
    patients: Iterable[Patient], partition_count: int, rng: np.random.Generator
) -> list[list[Patient]]:
    """Split `patients` into `partition_count` lists with near-equal counts per stratum.

    `rng` shuffles the patients within each stratum.
    """
    ordered = [patient for stratum in shuffle_strata(patients, rng) for patient in stratum]
    return [ordered[index::partition_count] for index in range(partition_count)]


def sample_stratified(
    patients: Sequence[Patient], count: int, rng: np.random.Generator
) -> tuple[list[Patient], list[Patient]]:
    """Return a stratified sample of `count` of `patients`, and the remaining patients.

    This is systematic sampling along the strata, which also works for a stratum of one patient. All
    randomness comes from `rng`.
    """
    ordered = [patient for stratum in shuffle_strata(patients, rng) for patient in stratum]
    offset = rng.random()
    selected = {int((step + offset) * len(ordered) / count) for step in range(count)}
    return (
        [patient for index, patient in enumerate(ordered) if index in selected],
        [patient for index, patient in enumerate(ordered) if index not in selected],
    )


def _collect_subtypes(patients: Sequence[Patient]) -> set[str]:
    return {name for patient in patients for name in patient.subtypes}


def _has_positive(patients: Sequence[Patient]) -> bool:
    return any(patient.positive for patient in patients)


def _compute_max_coverage(patients: Sequence[Patient]) -> tuple[int, int, int]:
    """Return an upper bound on the coverage that `draw_split` can reach for `patients`."""
    counts = [sum(name in patient.subtypes for patient in patients) for name in SUBTYPES]
    in_train, in_test = sum(count >= 1 for count in counts), sum(count >= 2 for count in counts)
    return in_train, in_test, int(_has_positive(patients))
