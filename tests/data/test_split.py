from collections import Counter

import pytest
from data.builders import SCANS, build_scans
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmaf_flwr.data.split import describe_missing_labels, describe_patients, draw_fold, draw_split
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.subtypes import SUBTYPES

EPIDURAL, SUBDURAL = ("epidural",), ("subdural",)
PATIENTS = describe_patients(SCANS)


def list_ids(*parts):
    return sorted(patient.id for part in parts for patient in part)


def test_describe_patients_stratum_is_commonest_subtype_with_ties_to_rarer():
    scans = build_scans([[EPIDURAL, EPIDURAL, SUBDURAL], [EPIDURAL, SUBDURAL], [EPIDURAL], [()]])
    strata = [patient.stratum for patient in describe_patients(scans)]
    assert strata == ["epidural", "subdural", "epidural", "none"]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(seed=st.integers(0, 2**64))
def test_draw_split_82_patients_gives_stratified_56_13_13_with_every_subtype(seed):
    split = draw_split(PATIENTS, seed)
    assert len(split.train) == 56
    assert len(split.validation) == len(split.test) == 13
    assert list_ids(split.train, split.validation, split.test) == list_ids(PATIENTS)
    for part in (split.train, split.test):
        assert {name for patient in part for name in patient.subtypes} == set(SUBTYPES)
    test_counts = Counter(patient.stratum for patient in split.test)
    for stratum, count in Counter(patient.stratum for patient in PATIENTS).items():
        assert abs(test_counts[stratum] - count * 13 / 82) < 1


def test_draw_split_depends_on_seed_and_not_on_order():
    assert draw_split(PATIENTS, 1) == draw_split(PATIENTS[::-1], 1)
    assert list_ids(draw_split(PATIENTS, 1).test) != list_ids(draw_split(PATIENTS, 2).test)


def test_draw_split_subtype_of_one_patient_goes_to_training_with_note():
    patients = describe_patients(build_scans([[SUBDURAL]] + [[EPIDURAL]] * 9 + [[()]] * 10))
    for seed in range(20):
        split = draw_split(patients, seed)
        assert "001" in list_ids(split.train)
        notes = describe_missing_labels(split)
        assert any(note.startswith("The test patients have no subdural") for note in notes)


@pytest.mark.parametrize(
    ("patient_count", "held_out_count"), [(1, 0), (3, 0), (4, 1), (12, 2), (164, 26)]
)
def test_draw_split_other_cohort_sizes_keep_fractions(patient_count, held_out_count):
    split = draw_split(describe_patients(build_scans([[()]] * patient_count)), 0)
    assert len(split.train) == patient_count - 2 * held_out_count
    assert len(split.test) == held_out_count
    assert ("There is no test patient." in describe_missing_labels(split)) == (held_out_count == 0)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(seed=st.integers(0, 2**32), folds=st.integers(2, 20))
def test_draw_fold_all_folds_test_each_patient_once(seed, folds):
    splits = [draw_fold(PATIENTS, seed, folds=folds, fold=fold) for fold in range(folds)]
    assert list_ids(*(split.test for split in splits)) == list_ids(PATIENTS)
    for split in splits:
        assert list_ids(split.train, split.validation, split.test) == list_ids(PATIENTS)
        assert len(split.validation) == 13
        assert abs(len(split.test) - 82 / folds) < 1
        assert abs(sum(patient.positive for patient in split.test) - 36 / folds) < 1


def test_draw_fold_more_folds_than_patients_raises():
    with pytest.raises(InputError, match=r"split\.folds=83"):
        draw_fold(PATIENTS, 0, folds=83, fold=0)
