import re
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import write_ct_ich_nifti
from PIL import Image
from reader_helpers import find_shared_data, read_data

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.cohort_reader import require_scans
from fedmaf_flwr.phantom import render_head, sample_subjects
from fedmaf_flwr.scans.cohort import compute_fingerprint, count_positive_slices, count_slices
from fedmaf_flwr.scans.subtypes import SUBTYPES

PATIENT_COUNT = 5
MASK_PATH = "Patients_CT/049/brain/3_HGE_Seg.jpg"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_ct_ich(tmp_path_factory.mktemp("ct-ich"), patients=PATIENT_COUNT)


@pytest.fixture
def release(original, tmp_path):
    """A copy to modify. Patient 049 has an epidural haemorrhage on slice 3, and 051 is negative."""
    return shutil.copytree(original, tmp_path / "ct ich")


def delete_rows(sheet_path, prefixes):
    lines = sheet_path.read_bytes().splitlines(keepends=True)
    sheet_path.write_bytes(b"".join(line for line in lines if not line.startswith(prefixes)))


@pytest.mark.slow
def test_ct_ich_real_release_matches_published_counts_and_sheet():
    directory = find_shared_data("ct-ich")
    cohort = read_data(directory)
    scans = cohort.scans
    assert len({scan.patient for scan in scans}) == 82
    assert count_slices(scans) == 2500
    assert count_positive_slices(scans) == 318
    assert cohort.label_disagreements == 0
    assert {item.item: item.reason for item in cohort.excluded} == {
        "084, slice 36": "no bone/36.jpg"
    }
    subtype_counts = Counter(name for scan in scans for name in scan.subtypes)
    assert [subtype_counts[name] for name in SUBTYPES] == [173, 56, 18, 73, 24]
    assert sum(scan.sex for scan in scans) == 46
    assert np.mean([scan.age for scan in scans]) == pytest.approx(27.84, abs=0.01)
    sheet = pd.read_csv(directory / "hemorrhage_diagnosis.csv", index_col=[0, 1]).drop((84, 36))
    actual = {(int(scan.id), item.number): item.label for scan in scans for item in scan.slices}
    assert actual == (sheet["No_Hemorrhage"] == 0).to_dict()


def test_ct_ich_phantoms_round_trip(original):
    cohort = read_data(original)
    assert not cohort.excluded
    assert not cohort.notes
    assert not cohort.synthetic
    for scan, subject in zip(cohort.scans, sample_subjects(PATIENT_COUNT, seed=0), strict=True):
        head, pixels = render_head(subject, slices=6, size=64), cohort.loaders[scan.id]()
        assert scan.age == subject.age
        assert scan.sex == subject.male
        assert [set(scan_slice.subtypes) for scan_slice in scan.slices] == [
            {SUBTYPES[code - 1] for code in np.unique(plane) if code} for plane in head.lesion_codes
        ]
        assert np.array_equal(pixels.masks, head.lesion_codes > 0)
        for channel, hu_range in enumerate([(-20, 100), (-900, 2300)]):
            expected = np.interp(head.hounsfield, hu_range, (0, 255))
            assert np.abs(pixels.windows[:, channel] - expected).mean() < 4


def test_ct_ich_nifti_release_matches_jpeg_release(original, tmp_path):
    volumes = read_data(write_ct_ich_nifti(tmp_path, PATIENT_COUNT))
    jpegs = read_data(original)
    assert volumes.name == "CT-ICH 1.3.1"
    assert not volumes.excluded
    assert volumes.label_disagreements == 0
    for actual, expected in zip(volumes.scans, jpegs.scans, strict=True):
        assert actual.model_dump(exclude={"digest"}) == expected.model_dump(exclude={"digest"})
        volume, jpeg = volumes.loaders[actual.id](), jpegs.loaders[actual.id]()
        assert np.array_equal(volume.masks, jpeg.masks)
        assert np.abs(volume.windows.astype(int) - jpeg.windows).mean() < 4


def test_ct_ich_unpadded_slice_numbers_sort_numerically(tmp_path):
    (scan,) = read_data(write_ct_ich(tmp_path, patients=1, slices=11)).scans
    assert [scan_slice.number for scan_slice in scan.slices] == list(range(1, 12))


@pytest.mark.parametrize(
    ("label_source", "has_blank_mask", "expected"),
    [("mask", True, False), ("mask", False, True), ("sheet", True, True), ("sheet", False, True)],
)
def test_label_source_positive_row_turns_negative_only_by_existing_mask(
    release, label_source, has_blank_mask, expected
):
    (release / MASK_PATH).unlink()
    if has_blank_mask:
        Image.new("L", (64, 64), 100).save(release / MASK_PATH)
    cohort = read_data(release, label_source=label_source)
    scan_slice = cohort.scans[0].slices[2]
    assert scan_slice.label is expected
    assert ("epidural" in scan_slice.subtypes) is expected
    assert not scan_slice.has_mask
    assert cohort.label_disagreements == 1
    assert "049/3" in cohort.notes[0]


@pytest.mark.parametrize(("label_source", "expected"), [("mask", True), ("sheet", False)])
def test_label_source_mask_on_negative_row_follows_setting(release, label_source, expected):
    shutil.copy(release / MASK_PATH, release / "Patients_CT/051/brain")
    cohort = read_data(release, label_source=label_source)
    assert cohort.scans[2].slices[2].label is expected
    assert cohort.scans[2].slices[2].has_mask is expected
    assert cohort.label_disagreements == 1
    assert (
        any("051 are positive with no stated subtype" in note for note in cohort.notes) is expected
    )


def test_ct_ich_without_any_mask_keeps_sheet_labels_or_is_unlabelled(release, original):
    for path in release.rglob("*_HGE_Seg.jpg"):
        path.unlink()
    expected = count_positive_slices(read_data(original).scans)
    assert count_positive_slices(read_data(release).scans) == expected > 0
    assert not read_data(release / "Patients_CT").labelled


def test_ct_ich_unusable_items_are_all_listed(release):
    patients = release / "Patients_CT"
    (patients / "049/bone/6.jpg").unlink()
    (patients / "049/brain/Thumbs.db").touch()
    (patients / "049/brain/._1.jpg").touch()
    (patients / "061.zip").touch()
    shutil.rmtree(patients / "052")
    delete_rows(release / "hemorrhage_diagnosis.csv", (b"50,1,", b"53,"))
    cohort = read_data(release)
    assert {exclusion.item: exclusion.reason for exclusion in cohort.excluded} == {
        "049, slice 6": "no bone/6.jpg",
        "049/brain/Thumbs.db": "not a slice or a mask",
        "061.zip": "not a patient directory",
        "050, slice 1": "it has no row in the label sheet",
        "'52' (line 19)": "no usable scan has that name",
        "053": "it has no row in the label sheet",
    }
    assert count_slices(cohort.scans) == (PATIENT_COUNT - 2) * 6 - 2


def test_ct_ich_patient_without_demographics_is_kept_and_noted(release):
    delete_rows(release / "patient_demographics.csv", b"50,")
    (release / "patient_demographics.csv").rename(release / "Patient_demographics.csv")
    cohort = read_data(release)
    assert [scan.id for scan in cohort.scans if not scan.has_metadata] == ["050"]
    assert cohort.notes == ("No age or no sex for scans 050.",)


def test_fingerprint_depends_on_content_and_not_on_location(release, original):
    before = read_data(original).scans
    assert compute_fingerprint(read_data(release).scans) == compute_fingerprint(before)
    shutil.copy(release / "Patients_CT/050/brain/3_HGE_Seg.jpg", release / MASK_PATH)
    after = read_data(release).scans
    assert compute_fingerprint(after) != compute_fingerprint(before)
    changed = [new.id for new, old in zip(after, before, strict=True) if new.digest != old.digest]
    assert changed == ["049"]


CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "bytes lost before the end marker": lambda path: path.write_bytes(
        path.read_bytes()[:-40] + b"\xff\xd9"
    ),
    "png": lambda path: Image.new("L", (64, 64), 1).save(path, "PNG"),
    "other size": lambda path: Image.new("L", (32, 64), 255).save(path),
}


@pytest.mark.parametrize("name", ["brain/2.jpg", "bone/2.jpg", "brain/3_HGE_Seg.jpg"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_ct_ich_corrupt_image_is_named(release, name, corruption):
    CORRUPTIONS[corruption](release / "Patients_CT/049" / name)
    cohort = read_data(release / "Patients_CT/049")
    with pytest.raises(InputError, match=re.escape(f"049/{name}")):
        require_scans(cohort, release).loaders["049"]()


@pytest.mark.parametrize(("name", "alias"), [("049/bone/2.jpg", "049/bone/02.jpg"), ("049", "49")])
def test_ct_ich_two_names_for_one_item_are_rejected(release, name, alias):
    (release / "Patients_CT" / alias).symlink_to(release / "Patients_CT" / name)
    with pytest.raises(InputError, match="name the same"):
        read_data(release)


@pytest.mark.parametrize(
    ("subpath", "message"),
    [
        ("nowhere", "nowhere' does not exist"),
        ("hemorrhage_diagnosis.csv", "neither DICOM nor NIfTI"),
        ("Patients_CT/049/bone", "no usable scan"),
    ],
)
def test_ct_ich_wrong_path_is_rejected_with_cause(original, subpath, message):
    with pytest.raises(InputError, match=message):
        require_scans(read_data(original / subpath), original / subpath)


def test_ct_ich_sheet_without_rows_is_rejected(release):
    delete_rows(release / "hemorrhage_diagnosis.csv", (b"4", b"5", b"6"))
    with pytest.raises(InputError, match="no rows below its header"):
        read_data(release)
