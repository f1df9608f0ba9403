"""Assignment of a sheet's labels to scans and slices."""

import csv
import io

import numpy as np
import openpyxl
import pydicom
import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import write_dicom, write_dicom_export, write_nifti
from reader_helpers import find_shared_data, get_slice_labels, make_small_scan, read_data

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import count_positive_slices, count_slices
from fedmaf_flwr.scans.subtypes import SUBTYPES

HEAD, OTHER_HEAD = (make_small_scan([-50, -20, 10], seed) for seed in range(2))
LABELS = [False, False, True]


def format_slice_sheet(heading, slice_names):
    rows = (f"P1,{name},{label}\n" for name, label in zip(slice_names, "001", strict=True))
    return f"patient,{heading},label\n{''.join(rows)}"


def test_scan_label_positive_is_not_copied_to_slices(tmp_path):
    cohort = read_data(write_dicom_export(tmp_path, 3))
    assert get_slice_labels(cohort)["P001"] == [None] * 6
    assert get_slice_labels(cohort)["P003"] == [False] * 6
    assert "epidural" in cohort.scans[0].whole_subtypes


def test_scan_label_with_mask_gives_slice_labels(tmp_path):
    for name in "abc":
        write_nifti(tmp_path / f"{name}.nii", HEAD)
        write_nifti(tmp_path / f"{name}_mask.nii", HEAD, HEAD.mask & (name != "c"))
    cohort = read_data(tmp_path, "file,label,subtype\na.nii,1,SDH\nb.nii,0,\nc.nii,1,\n")
    assert get_slice_labels(cohort) == {"a": LABELS, "b": [False] * 3, "c": [None] * 3}
    assert cohort.scans[0].subtypes == ["subdural"]
    assert cohort.label_disagreements == 2


@pytest.mark.parametrize(
    ("heading", "slice_names", "instance_numbers"),
    [
        ("slice", "123", None),
        ("slice", "123", [1, 2, 3]),
        ("slice", "012", [1, 2, 3]),
        ("Slice from base", "123", [3, 2, 1]),
        ("InstanceNumber", "321", [3, 2, 1]),
        ("file_slice", "789", [7, 8, 9]),
    ],
)
def test_slice_numbering_follows_column_heading(tmp_path, heading, slice_names, instance_numbers):
    write_dicom(tmp_path, HEAD, numbers=instance_numbers)
    cohort = read_data(tmp_path, format_slice_sheet(heading, slice_names))
    assert get_slice_labels(cohort) == {"P1": LABELS}


def test_slice_label_matches_by_sop_instance_uid(tmp_path):
    uids = [pydicom.dcmread(path).SOPInstanceUID for path in write_dicom(tmp_path, HEAD)]
    cohort = read_data(tmp_path, format_slice_sheet("SOPInstanceUID", uids))
    assert get_slice_labels(cohort) == {"P1": LABELS}


def test_slice_numbering_ambiguous_is_rejected(tmp_path):
    write_dicom(tmp_path, HEAD, numbers=[3, 2, 1])
    with pytest.raises(InputError, match=r"labels\.csv', line 4: slice 3 is ambiguous"):
        read_data(tmp_path, format_slice_sheet("slice", "123"))


def test_slice_numbering_never_shifts_instance_numbers(tmp_path):
    write_dicom(tmp_path / "a", HEAD, numbers=[1, 2, 3])
    write_dicom(tmp_path / "b", OTHER_HEAD, "P2", numbers=[0, 1, 2])
    sheet = format_slice_sheet("instance", "123") + "P2,0,0\nP2,1,0\nP2,2,1\n"
    assert get_slice_labels(read_data(tmp_path, sheet)) == {"P1": LABELS, "P2": LABELS}


def test_matching_unlisted_slices_and_unmatched_rows_are_excluded(tmp_path):
    write_dicom(tmp_path / "a", HEAD)
    write_dicom(tmp_path / "b", OTHER_HEAD, "P2")
    cohort = read_data(tmp_path, format_slice_sheet("slice", "143") + "P9,1,0\n")
    assert get_slice_labels(cohort) == {"P1": [False, True]}
    assert len(cohort.loaders["P1"]().windows) == 2
    assert {exclusion.item: exclusion.kind for exclusion in cohort.excluded} == {
        "P1, slice 4 (line 3)": "row",
        "P1, slice 2": "slice",
        "P2": "scan",
        "'P9' (line 5)": "row",
    }


def test_matching_patient_with_two_scans_needs_row_per_scan(tmp_path):
    write_dicom(tmp_path / "x", HEAD, study="20200202", AccessionNumber="A7")
    write_dicom(tmp_path / "y", OTHER_HEAD, study="20200101")
    with pytest.raises(InputError, match="line 2: 'P1' could mean more than one scan"):
        read_data(tmp_path, "patient,label\nP1,0\n")
    scans = read_data(tmp_path, "scan,label\nA7,1\ny,0\n").scans
    assert {scan.id: scan.is_positive for scan in scans} == {"P1/1": False, "P1/2": True}
    assert {scan.patient for scan in scans} == {"P1"}


def test_matching_label_of_unusable_study_does_not_move_to_other_study(tmp_path):
    write_dicom(tmp_path / "x", HEAD, study="20200202", ImagePositionPatient=None)
    write_dicom(tmp_path / "y", HEAD)
    with pytest.raises(InputError, match="could mean more than one scan"):
        read_data(tmp_path, "patient,label\nP1,1\n")


@pytest.mark.parametrize(
    ("sheet", "expected"),
    [
        ("patient,series,slice,label\nP1,3,1,1\n", {}),
        (format_slice_sheet("instance", "234"), {}),
        ("patient,series,slice,label\nP1,3,1,1\nP1,2,1,0\n", {"P1": [False]}),
    ],
)
def test_matching_labels_of_another_series_are_not_used(tmp_path, sheet, expected):
    write_dicom(tmp_path / "a", HEAD, numbers=[1, 2, 3])
    write_dicom(tmp_path / "a", HEAD, series=3, ConvolutionKernel="BONE")
    assert get_slice_labels(read_data(tmp_path, sheet)) == expected


def test_matching_absent_patient_does_not_match_series_directory(tmp_path):
    write_dicom(tmp_path / "7/2", HEAD, "7")
    cohort = read_data(tmp_path, "patient,exam,label\n7,CT Head,0\n2,CT Head,1\n")
    assert get_slice_labels(cohort) == {"7": [False] * 3}
    assert len(cohort.excluded) == 1


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("patient,label\nP1,1\np1,no\n", "line 3: line 2 disagrees about its label"),
        ("patient,slice,label\nP1,1,1\nP1,01,0\n", "line 3: line 2 disagrees"),
        ("patient,slice,label,age\nP1,1,1,30\nP1,2,0,31\n", "line 3: .* about the age"),
        ("patient,scan,label\nP1,P2,1\n", "line 2: scan 'P2' is not one of patient 'P1'"),
    ],
)
def test_matching_contradictory_rows_are_rejected(tmp_path, sheet, message):
    for patient in ("P1", "P2"):
        write_dicom(tmp_path / patient, HEAD, patient)
    with pytest.raises(InputError, match=message):
        read_data(tmp_path, sheet)


def test_demographics_sheet_overrides_header(tmp_path):
    write_dicom(tmp_path, HEAD, PatientAge="045Y", PatientSex="M")
    (scan,) = read_data(tmp_path, "patient,label,age,sex\nP1,0,6 months,\n").scans
    assert scan.age == 0.5
    assert scan.sex == 1


def test_label_sheet_resaved_forms_give_same_cohort(tmp_path):
    release = write_ct_ich(tmp_path / "data", patients=3)
    text = (release / "hemorrhage_diagnosis.csv").read_text("utf-8-sig")
    header, *rows = csv.reader(io.StringIO(text))
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    worksheet = workbook.create_sheet()
    for row in (["Diagnoses"], [], header, *([float(cell) for cell in row] for row in rows)):
        worksheet.append([None, *row])
    workbook.save(tmp_path / "a.xlsx")
    lines = (
        f"{int(row[0]):04d}; {row[1]}.0 ;" + ";".join(map({"0": "No", "1": "YES"}.get, row[2:]))
        for row in rows
    )
    (tmp_path / "b.csv").write_text("\n\n".join(["Title", ";".join(header).upper(), *lines]))
    expected = read_data(release, label_source="sheet")
    for name in ("a.xlsx", "b.csv"):
        cohort = read_data(release, label_source="sheet", labels=tmp_path / name)
        assert cohort.scans == expected.scans
        assert not cohort.excluded


def test_long_table_labels_slices_of_flat_directory(tmp_path):
    paths = write_dicom(tmp_path / "stage_2_train", HEAD)
    rows = [
        f"{path.name}_{finding},{int(label and finding in ('subdural', 'any'))}"
        for finding in (*SUBTYPES, "any")
        for path, label in zip(paths, LABELS, strict=True)
    ]
    cohort = read_data(tmp_path, "\n".join(["ID,Label", *rows]))
    assert get_slice_labels(cohort) == {"P1": LABELS}
    assert cohort.scans[0].subtypes == ["subdural"]


def test_long_table_real_rsna_files_give_ten_slices():
    directory = find_shared_data("rsna-dicom")
    cohort = read_data(directory, labels=directory / "stage_2_train.csv")
    assert count_slices(cohort.scans) == 10
    assert count_positive_slices(cohort.scans) == 5
    assert not cohort.excluded


@pytest.mark.parametrize("patient_id", ["CQ500-CT-{}", ""])
def test_reader_votes_label_cq500_layout(tmp_path, patient_id):
    for number, scan in ((4, HEAD), (42, OTHER_HEAD)):
        study = tmp_path / f"CQ500CT{number} CQ500CT{number}" / "Unknown Study"
        write_dicom(study / "CT Plain", scan, str(number), PatientID=patient_id.format(number))
    sheet = "name,Category,R1:ICH,R2:ICH,R3:ICH\nCQ500-CT-42,B1,1,0,1\nCQ500-CT-4,B2,0,0,1\n"
    assert [scan.is_positive for scan in read_data(tmp_path, sheet).scans] == [False, True]
