import json
import shutil

import pytest
from deployment_fixture import run_command
from hospital_files import generate_phantom_scans, write_windowed_image

from fedmaf_flwr.data.assignment import get_patient_ids
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.site.dataset import read_dataset


@pytest.fixture
def site(deployment):
    """Nine patients, whose parts the site draws itself."""
    return deployment.create_site("drawn")


def read_parts(site):
    return {part: set(get_patient_ids(scans)) for part, scans in read_dataset(site).parts.items()}


def add_other_hospitals(deployment):
    data = deployment.get_data_directory("north")
    for name in ("south", "west"):
        shutil.copytree(deployment.get_data_directory(name), data, dirs_exist_ok=True)
    shutil.copy(deployment.root / "scans/labels.csv", data)


def withdraw_patient(deployment, patient):
    data = deployment.get_data_directory("north")
    for path in data.glob(f"{patient}*"):
        path.unlink()
    rows = (data / "labels.csv").read_text().splitlines()
    (data / "labels.csv").write_text("\n".join(row for row in rows if patient not in row))


def test_read_dataset_patients_added_keeps_earlier_parts(deployment, site):
    before = read_parts(site)
    add_other_hospitals(deployment)
    after = read_parts(site)
    assert list(map(len, before.values())) == [7, 1, 1]
    assert list(map(len, after.values())) == [16, 4, 4]
    stored = json.loads(site.split_file.read_text())
    for part, patients in after.items():
        assert before[part] < patients
        assert set(stored[part]) == patients


def test_read_dataset_split_without_test_part_draws_only_new_patients(deployment, site):
    parts = read_parts(site)
    old_split = {"train": [*parts["train"], *parts["test"]], "validation": [*parts["validation"]]}
    site.split_file.write_text(json.dumps({"format": 1, **old_split}))
    assert read_parts(site)["test"] == set()
    add_other_hospitals(deployment)
    test_patients = read_parts(site)["test"]
    assert len(test_patients) == 4
    assert test_patients.isdisjoint(set().union(*parts.values()))


def test_read_dataset_split_deleted_warns_and_keeps_used_parts(deployment, site, send_request):
    send_request("query", site="drawn")
    before = read_parts(site)
    add_other_hospitals(deployment)
    site.split_file.unlink()
    output = run_command("site", "check", site.path, status=None)
    assert "was missing and has been rebuilt. 9 patients keep" in output
    for part, patients in read_parts(site).items():
        assert before[part] < patients


def test_read_dataset_split_deleted_and_version_1_scan_changed_raises(site):
    (site.path / "runs").mkdir()
    record = {"format": 1, "train": ["fingerprint of a relabelled scan"], "validation": []}
    (site.path / "runs" / f"{'0' * 32}.json").write_text(json.dumps(record))
    site.split_file.unlink()
    with pytest.raises(InputError, match="its training patients are unknown"):
        read_dataset(site)


def test_read_dataset_trained_patient_moved_to_test_is_left_out(deployment, send_request):
    site, partition = deployment.get_site("north"), deployment.root / "partition.csv"
    send_request("query")
    test_patients = read_parts(site)["test"]
    partition.write_text(partition.read_text().replace("north,train", "north,test", 1))
    assert read_parts(site)["test"] == test_patients
    assert "1 test patients were training" in read_dataset(site).warnings[-1]


def test_read_dataset_patient_withdrawn_evicts_cache_entries(deployment, site, send_request):
    send_request(site="drawn")
    withdrawn, kept = read_dataset(site).parts["train"][:2]
    assert len(list(site.path.rglob(f"{withdrawn.digest}*"))) == 2, "its pixels and its features"
    withdraw_patient(deployment, withdrawn.patient)
    read_dataset(site)
    assert list(site.path.rglob(f"{withdrawn.digest}*")) == []
    assert len(list(site.path.rglob(f"{kept.digest}*"))) == 2


def test_read_dataset_image_cohort_trains_and_has_three_parts(deployment, send_request, tmp_path):
    rows = ["file,patient,any,window_level,window_width"]
    for index, (_, scan) in enumerate(generate_phantom_scans(8, slices=4)):
        write_windowed_image(tmp_path / "images" / f"{index}.png", scan.hounsfield[2])
        rows.append(f"{index}.png,{index},{index % 2},40,80")
    (tmp_path / "images/labels.csv").write_text("\n".join(rows))
    site = deployment.create_site("imaging", data=tmp_path / "images")
    assert list(map(len, read_parts(site).values())) == [6, 1, 1]
    assert send_request(site="imaging", mechanism=None)["training"]["slices"] == 6


def test_site_duplicate_scan_shows_warning_and_shares_part(deployment, site, send_request, caplog):
    data = deployment.get_data_directory("north")
    first_row = (data / "labels.csv").read_text().splitlines()[1]
    original = first_row.split(",")[0]
    for suffix in (".nii", "_mask.nii"):
        shutil.copy(data / f"{original}{suffix}", data / f"copy{suffix}")
    with (data / "labels.csv").open("a") as sheet:
        sheet.write("\n" + first_row.replace(original, "copy"))

    dataset = read_dataset(site)
    parts = {scan.id: part for part, scans in dataset.parts.items() for scan in scans}
    assert parts["copy"] == parts[original]
    warning = next(warning for warning in dataset.warnings if "copy" in warning)
    assert warning in run_command("site", "check", site.path, status=None)
    send_request("query", site="drawn")
    assert warning in caplog.text
