import json
import os

import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import write_dicom, write_nifti
from reader_helpers import make_small_scan, read_data

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.directories import MAX_DEPTH, list_files
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.scans.cohort import describe_cohort
from fedmaf_flwr.storage.output_directory import OutputKind, stage_output_directory

HEAD = make_small_scan([0, 5])
UNPRINTABLE_NAME, ESCAPED_NAME = os.fsdecode(b"caf\xe9\x1b[2J"), r"caf\xe9\x1b[2J"


def test_list_files_follows_links_once_and_never_upward(tmp_path):
    root, store = tmp_path / "project/data", tmp_path / "store"
    for path in (root / "a", store / "b", tmp_path / "project/unrelated"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    links = {"cycle": root, "linked": store, "linked2": store, "up": "..", "x": "x", "y": "absent"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "z")
    excluded = []
    assert list_files(root, excluded) == [root / "a", root / "linked/b"]
    assert [exclusion.item for exclusion in excluded] == ["up", "x", "y", "z"]


def test_list_files_deep_nesting_is_rejected(tmp_path):
    tmp_path.joinpath(*"d" * (MAX_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(InputError, match="nested over 64 deep"):
        list_files(tmp_path, [])


def write_ct_ich_patient(root, name):
    patients = write_ct_ich(root, patients=1) / "Patients_CT"
    (root / "hemorrhage_diagnosis.csv").unlink()
    (patients / "049").rename(patients / name)
    (patients / name / name).touch()


WRITERS = {
    "nifti": lambda root, name: write_nifti(root / f"{name}.nii.gz", HEAD),
    "dicom": lambda root, name: write_dicom(root / name, HEAD, ""),
    "ct-ich": write_ct_ich_patient,
}


@pytest.mark.parametrize("layout", WRITERS)
def test_read_directory_unprintable_names_are_escaped(tmp_path, layout):
    WRITERS[layout](tmp_path, UNPRINTABLE_NAME)
    (tmp_path / f"{UNPRINTABLE_NAME}.dcm").write_text("not DICOM")
    cohort = read_data(tmp_path)
    assert [scan.id for scan in cohort.scans] == [ESCAPED_NAME]
    assert len(cohort.loaders[ESCAPED_NAME]().windows) > 1
    assert cohort.excluded
    text = json.dumps([describe_cohort(cohort), cohort.notes, cohort.warnings])
    assert r"\u001b" not in text
    assert r"\udce9" not in text


def test_read_directory_escaped_name_matches_sheet(tmp_path):
    write_nifti(tmp_path / f"{UNPRINTABLE_NAME}.nii", HEAD)
    assert read_data(tmp_path, f"scan,label\n{ESCAPED_NAME},1\n").scans[0].is_positive


def test_find_scans_predicted_mask_is_a_label_only_once_edited(tmp_path):
    mask = HEAD.hounsfield > 0
    with stage_output_directory(tmp_path / "masks", OutputKind("prediction"), force=False) as out:
        for name in ("edited", "unedited"):
            write_nifti(tmp_path / f"images/{name}.nii.gz", HEAD)
            write_nifti(out / name / "mask.nii.gz", HEAD, mask)
    write_nifti(tmp_path / "masks/edited/mask.nii.gz", HEAD, ~mask)
    discovered = find_scans(tmp_path)
    mask_counts = {source.id: len(source.mask_files) for source in discovered.sources}
    assert mask_counts == {"edited": 1, "unedited": 0}
    assert [exclusion.item for exclusion in discovered.excluded] == ["masks"]
