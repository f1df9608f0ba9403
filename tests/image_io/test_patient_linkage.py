import shutil
from dataclasses import replace

import numpy as np
import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import (
    generate_phantom_scans,
    make_ellipsoid_scan,
    write_dicom,
    write_nifti,
    write_windowed_image,
)
from PIL import Image
from reader_helpers import make_small_scan, read_data

(_, HEAD), (_, OTHER_HEAD) = generate_phantom_scans(2, slices=4, size=128)


def write_images(directory, suffix, **save_options):
    for number, plane in enumerate(HEAD.hounsfield, start=1):
        write_windowed_image(directory / f"{number}{suffix}", plane, **save_options)
    (directory.parent / "window.csv").write_text("window_level,window_width\n40,80\n")


def write_resized_images(directory):
    write_images(directory, ".png")
    for path in directory.iterdir():
        with Image.open(path) as image:
            image.resize((163, 163)).save(path)


COPY_WRITERS = {
    "identical": lambda path: write_nifti(path.with_suffix(".nii"), HEAD),
    "other axis order": lambda path: write_nifti(
        path.with_suffix(".nii.gz"), HEAD, order=((0, 2, 1), (-1, 1, -1))
    ),
    "dicom": lambda path: write_dicom(path, HEAD, path.name),
    "other padding": lambda path: write_nifti(
        path.with_suffix(".nii"), HEAD, HEAD.hounsfield.clip(-1000, 900)
    ),
    "half of the slices": lambda path: write_dicom(
        path, replace(HEAD, hounsfield=HEAD.hounsfield[1:3], origins=HEAD.origins[1:3]), path.name
    ),
    "png": lambda path: write_images(path, ".png"),
    "jpeg": lambda path: write_images(path, ".jpg", quality=75),
    "resized": write_resized_images,
}


@pytest.mark.parametrize("form", COPY_WRITERS)
def test_link_patients_copy_of_scan_is_same_patient(tmp_path, form):
    write_nifti(tmp_path / "a.nii", HEAD)
    write_nifti(tmp_path / "b.nii", OTHER_HEAD)
    COPY_WRITERS[form](tmp_path / "c")
    cohort = read_data(tmp_path, "patient,label\na,1\nb,1\nc,1\n")
    assert {scan.id: scan.patient for scan in cohort.scans} == {"a": "a", "b": "b", "c": "a"}
    assert "a, c have the same images" in cohort.warnings[0]


def test_link_patients_recompressed_ct_ich_patient_is_same_patient(tmp_path):
    patients = write_ct_ich(tmp_path, patients=4) / "Patients_CT"
    shutil.copytree(patients / "051", patients / "052", dirs_exist_ok=True)
    for path in (patients / "052/brain").iterdir():
        with Image.open(path) as image:
            image.save(path, quality=80)
    assert [scan.patient for scan in read_data(tmp_path).scans] == ["049", "050", "051", "051"]


def test_link_patients_lossless_copy_of_vertex_slice_is_same_patient(tmp_path):
    vertex = make_ellipsoid_scan([77])
    write_nifti(tmp_path / "a.nii", vertex)
    write_windowed_image(tmp_path / "b.png", vertex.hounsfield[0])
    (tmp_path / "window.csv").write_text("window_level,window_width\n40,80\n")
    assert [scan.patient for scan in read_data(tmp_path).scans] == ["a", "a"]


def test_link_patients_same_anatomy_with_other_noise_stays_separate(tmp_path):
    for seed in range(4):
        write_nifti(tmp_path / f"{seed}.nii", make_ellipsoid_scan([0, 10, 20], seed=seed))
    assert len({scan.patient for scan in read_data(tmp_path).scans}) == 4


def test_link_patients_distinct_phantoms_stay_separate(tmp_path):
    for subject, scan in generate_phantom_scans(24, slices=4):
        write_nifti(tmp_path / f"{subject.id}.nii", scan)
    assert len({scan.patient for scan in read_data(tmp_path).scans}) == 24


def test_link_patients_sheet_spellings_of_one_id_are_same_patient(tmp_path):
    rows = ["scan,patient,label"]
    for index in range(6):
        write_nifti(tmp_path / f"s{index}.nii", make_small_scan([0, 5], seed=index))
        rows.append(f"s{index},{'0' * (index % 3)}{index // 3},{index % 2}")
    scans = read_data(tmp_path, "\n".join(rows)).scans
    _, groups = np.unique([scan.patient for scan in scans], return_inverse=True)
    assert groups.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("patient_id", "patient_count"), [("P1", 1), ("Anonymous", 2)])
def test_link_patients_pseudonyms_do_not_split_patient_id(tmp_path, patient_id, patient_count):
    for number in (1, 2):
        scan, tags = make_small_scan([0, 5], seed=number), {"AccessionNumber": f"A{number}"}
        write_dicom(tmp_path / "all", scan, patient_id, f"2020010{number}", number, **tags)
    scans = read_data(tmp_path, "subject,accession,label\nS1,A1,1\nS2,A2,0\n").scans
    assert len({scan.patient for scan in scans}) == patient_count
