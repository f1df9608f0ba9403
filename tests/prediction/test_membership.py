import json

import pytest

from fedmaf_flwr import InputError
from fedmaf_flwr.prediction.membership import (
    find_seen_patients,
    inherit_membership,
    record_membership,
)
from fedmaf_flwr.scans.cohort import Cohort, Scan


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def build_scan(patient, digest, age=None):
    return Scan(id=digest, patient=patient, age=age, sex=1, slices=(), digest=digest)


TRAIN = [build_scan("north/MRN1", "a"), build_scan("south/MRN2", "b", age=41.5)]
VALIDATION = [build_scan("north/MRN3", "c")]


def find_members(directory, *scans, run_ids=("run",), site_directory=None):
    return find_seen_patients(directory / "model", run_ids, Cohort("", scans, {}), site_directory)


@pytest.mark.parametrize(
    ("scans", "expected"),
    [
        ([("renamed", "a"), ("new", "x")], {"renamed": "train"}),
        ([("MRN1", "a"), ("MRN3", "follow-up")], {"MRN1": "train", "MRN3": "validation"}),
        ([("MRN1", "a"), ("MRN2", "other hospital")], {"MRN1": "train"}),
        ([("MRN2", "re-encoded", 41.5)], {"MRN2": "train"}),
        ([("merged", "c"), ("merged", "a")], {"merged": "train"}),
    ],
)
def test_find_seen_patients_matches_pixels_demographics_and_verified_ids(tmp_path, scans, expected):
    record_membership("run", TRAIN, VALIDATION)
    assert find_members(tmp_path, *(build_scan(*scan) for scan in scans)).parts == expected


def test_find_seen_patients_with_same_id_alone_reports_ambiguity(tmp_path):
    record_membership("run", TRAIN, VALIDATION)
    seen = find_members(tmp_path, build_scan("MRN1", "x"))
    assert seen.parts == {}
    assert seen.ambiguous == {"MRN1"}


def test_find_seen_patients_ignores_other_runs(tmp_path):
    record_membership("other", TRAIN, VALIDATION)
    seen = find_members(tmp_path, *TRAIN)
    assert seen.parts == {}
    assert not seen.has_record


def test_find_seen_patients_from_another_account_uses_site_directory(tmp_path, monkeypatch):
    record_membership("run", TRAIN, VALIDATION, tmp_path / "site")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    seen = find_members(tmp_path, build_scan("MRN1", "x"), site_directory=tmp_path / "site")
    assert seen.parts == {"MRN1": "train"}


def test_find_seen_patients_for_model_without_run_ids_uses_site_split(tmp_path):
    scans = (build_scan("049", "x"), build_scan("050", "y"))
    with pytest.raises(InputError, match="Name the site's directory"):
        find_members(tmp_path, *scans, run_ids=(), site_directory=tmp_path)
    (tmp_path / "split.json").write_text(json.dumps({"train": ["49"], "validation": []}))
    assert find_members(tmp_path, *scans, run_ids=(), site_directory=tmp_path).parts == {
        "049": "train"
    }


def test_find_seen_patients_for_model_without_run_ids_uses_run_file(tmp_path):
    site = {"train": [TRAIN[0].model_dump()], "validation": []}
    (tmp_path / "run.json").write_text(
        json.dumps({"id": "old", "assignment": {"sites": {"1": site}}})
    )
    assert find_members(tmp_path, *TRAIN, run_ids=()).parts == {"north/MRN1": "train"}


def test_record_membership_is_private_and_holds_no_patient_id(state_directory):
    record_membership("run", TRAIN, VALIDATION)
    (path,) = state_directory.rglob("*.json")
    assert "mrn" not in path.read_text().lower()
    assert path.parents[1].stat().st_mode & 0o077 == 0


def test_record_membership_without_writable_state_directory_writes_site_copy(
    state_directory, tmp_path
):
    state_directory.touch()
    record_membership("run", TRAIN, VALIDATION, tmp_path / "site")
    assert len(list((tmp_path / "site").rglob("*.json"))) == 1


def test_inherit_membership_copied_model_is_found_by_last_run_id(tmp_path):
    record_membership("first", TRAIN, VALIDATION)
    inherit_membership("run", tmp_path / "model", ["first"])
    assert find_members(tmp_path, build_scan("renamed", "a")).parts == {"renamed": "train"}
