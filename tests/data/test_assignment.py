from pathlib import Path

import pytest
from data.builders import SCANS, build_config

from fedmaf_flwr.data.assignment import assign_scans, get_patient_ids
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.storage.files import write_json

CT_ICH_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data" / "ct-ich"
SHEET_WITH_PARTS = (
    "patient,site,part\n1,North,train\n2,north,val\n3,South,Train\n4,,test\n50,South,train\n"
)


def build_assignment(*overrides):
    return assign_scans(SCANS, build_config(*overrides))


def list_assigned_ids(assignment):
    return sorted(scan.id for scan in assignment.train + assignment.validation + assignment.test)


@pytest.fixture
def assign_with_file(tmp_path):
    def write_and_assign(key, text, *overrides):
        (path := tmp_path / key).write_text(text, encoding="utf-8")
        return build_assignment(f"{key}={path}", *overrides)

    return write_and_assign


@pytest.fixture(scope="module")
def ct_ich_scans():
    if not CT_ICH_DIRECTORY.is_dir():
        pytest.skip("CT-ICH is not at ../shared/data/ct-ich")
    return read_cohort(CT_ICH_DIRECTORY, build_config()).scans


@pytest.mark.slow
@pytest.mark.parametrize("alpha", ["0.1", "0.5", "inf"])
@pytest.mark.parametrize("seed", [0, 1, 12345])
def test_assign_scans_ct_ich_gives_56_13_13_with_every_subtype(ct_ich_scans, alpha, seed):
    assignment = assign_scans(ct_ich_scans, build_config(f"alpha={alpha}", f"split.seed={seed}"))
    assert len(assignment.train) == 56
    assert len(assignment.validation) == len(assignment.test) == 13
    assert list_assigned_ids(assignment) == [f"{number:03d}" for number in range(49, 131)]
    assert {name for scan in assignment.test for name in scan.subtypes} == set(SUBTYPES)
    assert not assignment.notes


def test_assign_scans_other_training_seed_or_partition_keeps_split():
    default, repartitioned = build_assignment(), build_assignment("alpha=0.1", "sites=3")
    assert build_assignment("seed=4") == default
    assert repartitioned.test == default.test
    assert repartitioned.validation == default.validation
    assert sorted(len(site.validation) for site in default.sites.values()) == [3, 3, 3, 4]


def test_assign_scans_forty_sites_repairs_partition_with_note():
    assignment = build_assignment("sites=40")
    assert list(assignment.sites) == [str(number) for number in range(40)]
    assert all(site.train for site in assignment.sites.values())
    assert list_assigned_ids(assignment) == [scan.id for scan in SCANS]
    assert "repaired by moving" in assignment.notes[0]
    assert assignment.notes[1].startswith("Sites with no positive training patient")


def test_assign_scans_repeat_scans_stay_with_their_patient():
    repeats = [scan.model_copy(update={"id": f"{scan.id}b"}) for scan in SCANS]
    assignment = assign_scans(SCANS + repeats, build_config())
    parts = [part for site in assignment.sites.values() for part in (site.train, site.validation)]
    assert len(list_assigned_ids(assignment)) == 164
    assert sum(len(get_patient_ids(part)) for part in [*parts, assignment.test]) == 82


def test_pool_sites_keeps_every_part():
    assignment = build_assignment()
    pooled = assignment.pool_sites()
    (site,) = pooled.sites.values()
    assert site.train == assignment.train
    assert site.validation == assignment.validation
    assert pooled.test == assignment.test


@pytest.mark.parametrize("overrides", [(), ("split.folds=5", "split.fold=3")])
def test_split_record_as_split_file_reproduces_assignment(tmp_path, overrides):
    original = build_assignment("split.seed=7", *overrides)
    write_json(path := tmp_path / "split.json", original.build_split_record())
    assert build_assignment("split.seed=7", f"split.file={path}") == original
    reseeded = build_assignment("split.seed=8", f"split.file={path}")
    assert reseeded.train == original.train
    assert reseeded.test == original.test
    assert reseeded.sites != original.sites


def test_assign_scans_split_file_excludes_unlisted_patients(assign_with_file):
    text = '\ufeff{"train": [2, "1", 50.0], "validation": ["003"], "test": []}'
    assignment = assign_with_file("split.file", text, "sites=1")
    assert get_patient_ids(assignment.train) == ["001", "002", "050"]
    assert not assignment.test
    assert len(assignment.excluded) == 78
    assert assignment.excluded[0].item == "patient 004"


def test_assign_scans_split_file_without_training_patient_raises(assign_with_file):
    with pytest.raises(InputError, match="no training patient"):
        assign_with_file("split.file", '{"train": [], "validation": [2], "test": [3]}')


def test_assign_scans_partition_file_replaces_partition_and_keeps_split(assign_with_file):
    rows = "".join(f"{number};{number % 3}.0\n" for number in range(1, 83))
    assignment = assign_with_file("partition.file", "Patient ID;Hospital\n" + rows)
    assert list(assignment.sites) == ["0", "1", "2"]
    for name, site in assignment.sites.items():
        assert {int(scan.id) % 3 for scan in site.train + site.validation} == {int(name)}
    assert assignment.test == build_assignment().test
    assert assignment.notes == ("The partition file has no part column, so the split was drawn.",)


def test_assign_scans_part_column_fixes_split(assign_with_file):
    assignment = assign_with_file("partition.file", SHEET_WITH_PARTS + "5,Abroad,test\n")
    assert assignment.build_split_record() == {
        "format": 1,
        "train": ["001", "003", "050"],
        "validation": ["002"],
        "test": ["004", "005"],
        "sites": {"North": ["001"], "South": ["003", "050"]},
    }
    assert get_patient_ids(assignment.sites["North"].validation) == ["002"]
    assert assignment.site_by_patient["005"] == "Abroad"
    assert "004" not in assignment.site_by_patient
    assert len(assignment.excluded) == 76
    assert assignment.notes[-1].endswith("do not train: Abroad.")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (SHEET_WITH_PARTS + "6,Nroth,validation\n", (), "'Nroth' has validation patients but none"),
        ("patient,site\n1,North\n", (), "no site for training patients"),
        (SHEET_WITH_PARTS, ("split.folds=5",), "part column, which fixes the split"),
        (SHEET_WITH_PARTS, ("missing_metadata=Suoth",), r"'Suoth'.*Did you mean 'South'"),
    ],
)
def test_assign_scans_inconsistent_partition_file_raises(
    assign_with_file, text, overrides, message
):
    with pytest.raises(InputError, match=message):
        assign_with_file("partition.file", text, *overrides)


def test_assign_scans_missing_metadata_affects_only_named_sites():
    assignment = build_assignment("missing_metadata=[0, 2]")
    assert assignment.build_split_record() == build_assignment().build_split_record()
    for name, site in assignment.sites.items():
        for scan in site.train + site.validation:
            assert (scan.age is None) == (scan.sex is None) == (name in ("0", "2"))
    assert all(scan.has_metadata for scan in assignment.test)


def test_assign_scans_only_site_keeps_all_test_patients():
    federation, alone = build_assignment(), build_assignment("only_site=2")
    assert alone.sites == {"2": federation.sites["2"]}
    assert alone.test == federation.test


def test_assign_scans_holdout_site_moves_its_patients_to_test():
    federation, assignment = build_assignment(), build_assignment("holdout_site=2")
    held_out_ids = get_patient_ids(federation.sites["2"].train + federation.sites["2"].validation)
    assert assignment.sites == {name: federation.sites[name] for name in ("0", "1", "3")}
    assert set(get_patient_ids(assignment.test)) == {
        *held_out_ids,
        *get_patient_ids(federation.test),
    }
    assert assignment.site_by_patient == dict.fromkeys(held_out_ids, "2")
    assert not federation.site_by_patient


def test_assign_scans_holdout_of_only_site_raises():
    with pytest.raises(InputError, match="'holdout_site=0' leaves no site to train"):
        build_assignment("sites=1", "holdout_site=0")
