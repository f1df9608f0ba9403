import json
import shutil

import pandas as pd
import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import write_dicom, write_dicom_export
from reader_helpers import find_shared_data, make_small_scan

from fedmaf_flwr.cli.main import main

SCAN = make_small_scan([0, 5])


@pytest.fixture
def run_check(capsys):
    def run_command(*arguments, status=0):
        """Return the JSON summary, or the error message if there is no summary."""
        with pytest.raises(SystemExit) as exit_info:
            main(["check", "--json", *map(str, arguments)])
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return json.loads(output.out) if output.out else output.err

    return run_command


def test_check_real_ct_ich_reports_flipped_labels_and_misaligned_windows(run_check, tmp_path):
    release = find_shared_data("ct-ich")
    (tmp_path / "Patients_CT").mkdir()
    for patient in ("049", "081", "084"):
        (tmp_path / "Patients_CT" / patient).symlink_to(release / "Patients_CT" / patient)
    sheet = pd.read_csv(release / "hemorrhage_diagnosis.csv").query("PatientNumber in (49, 81, 84)")
    positive_count = (sheet["No_Hemorrhage"] == 0).sum()
    flipped = sheet.index[sheet["No_Hemorrhage"] == 1][:5]
    sheet.loc[flipped, ["No_Hemorrhage", "Epidural"]] = 0, 1
    sheet.sample(frac=1, random_state=0).to_excel(tmp_path / "flipped.xlsx")
    summary = run_check(tmp_path, "--labels", tmp_path / "flipped.xlsx")
    assert summary["slices"] == len(sheet) - 1
    assert summary["positive_slices"] == positive_count + 5
    assert summary["label_disagreements"] == 5
    assert [exclusion["item"] for exclusion in summary["excluded"]] == ["084, slice 36"]
    (warning,) = summary["warnings"]
    assert warning.startswith("Scan 081: Its windows are misaligned: brain n matches bone n + 2")


def test_check_used_and_excluded_counts_sum_to_files(run_check, tmp_path):
    export = write_dicom_export(tmp_path, 3)
    write_dicom(export / "P001/bone", SCAN, "P001", series=3, ConvolutionKernel="BONE")
    write_dicom(export / "unlisted", SCAN, "P8")
    write_dicom(export / "mr", SCAN, "P9", Modality="MR")
    summary = run_check(export)
    assert summary["found"] == {"scans": 5, "slices": len(list(export.rglob("IM*")))}
    assert summary["used"] == {"scans": 3, "slices": 18}
    assert summary["left_out"] == {"scans": 2, "slices": 6}
    assert all(exclusion["reason"] and exclusion["remedy"] for exclusion in summary["excluded"])


def test_check_reports_misaligned_windows_and_corrupt_images(run_check, tmp_path):
    patients = write_ct_ich(tmp_path, patients=3) / "Patients_CT"
    for number in range(6, 1, -1):
        shutil.copy(patients / f"050/bone/{number - 1}.jpg", patients / f"050/bone/{number}.jpg")
    (patients / "051/bone/2.jpg").write_text("no image")
    misaligned, corrupt = run_check(tmp_path)["warnings"]
    assert "050: Its windows are misaligned: brain n matches bone n + 1" in misaligned
    assert "051/bone/2.jpg' cannot be decoded" in corrupt


def test_check_thumbnails_show_slices_and_escape_text(run_check, tmp_path):
    page_path = tmp_path / "page.html"
    write_dicom(tmp_path / "data", SCAN, "<script>", SeriesDescription="<b>")
    for _ in range(2):
        assert run_check(tmp_path / "data", "--thumbnails", page_path)["labelled"] is False
    page = page_path.read_text()
    assert page.count("<img") == 2
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page_path.stat().st_mode & 0o077 == 0


def test_check_thumbnails_do_not_replace_other_file(run_check, tmp_path):
    (page_path := tmp_path / "page.html").write_text("Notes on the FedMAF data check")
    assert "Name a new file" in run_check(tmp_path, "--thumbnails", page_path, status=2)
    assert page_path.read_text() == "Notes on the FedMAF data check"


def test_check_empty_directory_exits_2(run_check, tmp_path):
    assert run_check(tmp_path, status=2)["patients"] == 0


def test_check_unrelated_setting_exits_2(run_check, tmp_path):
    assert "no effect on check" in run_check(tmp_path, "rounds=3", status=2)
