import gzip
import json
import os
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pydicom
import pytest
from ct_ich_layout import write_ct_ich
from hospital_files import write_dicom, write_nifti
from prediction.builders import make_head, read_csv, read_files

from fedmaf_flwr import InputError, predict
from fedmaf_flwr.cli.main import main
from fedmaf_flwr.evaluation.thresholds import withhold_thresholds
from fedmaf_flwr.prediction import predict as predict_module

HEAD = make_head()


@pytest.fixture
def head_path(tmp_path):
    return write_nifti(tmp_path / "in/a.nii", HEAD)


@pytest.mark.slow
def test_predict_on_test_patients_matches_run_report(trained_run, tmp_path):
    run = trained_run.result
    findings = predict(run.model, trained_run.list_scan_paths("test"), out=tmp_path).findings
    assert [finding.scan for finding in findings] == trained_run.split["test"]
    predictions, suspect_count = read_csv(run.folder / "predictions.csv"), 0
    for finding in findings:
        expected = predictions[predictions["scan"] == finding.scan]
        slices = read_csv(tmp_path / finding.scan / "slices.csv")
        columns = ["slice", "score", "epidural_score", "suspect"]
        assert np.allclose(slices[columns], expected[columns], atol=1e-6)
        assert (slices["outline_pixels"].fillna(0) > 0).tolist() == (
            expected["outline_pixels"] > 0
        ).tolist()
        assert finding.top_slice == expected["slice"][expected["score"].idxmax()]
        assert bool(finding.bleed) == (finding.score >= run.summary["thresholds"]["patient"])
        assert finding.metadata_source == "CT-ICH demographics"
        suspect_count += slices["suspect"].sum()
    counts = run.summary["test"]["stage1"]["counts"]
    assert suspect_count == counts["true_positives"] + counts["false_positives"]


def test_predict_with_unusable_scans_scores_the_rest(positive_model, tmp_path, capsys):
    write_dicom(tmp_path / "mr", HEAD, Modality="MR")
    write_dicom(tmp_path / "good", HEAD, PatientAge="045Y", PatientSex="M")
    write_nifti(tmp_path / "=scaled.nii", HEAD, HEAD.hounsfield / 1000)
    paths = [str(tmp_path / name) for name in ("mr", "absent", "good", "=scaled.nii")]
    with pytest.raises(SystemExit) as exit_info:
        main(["predict", str(positive_model), *paths, "--out", str(tmp_path / "out")])
    assert exit_info.value.code == 2
    assert "3 of 4 scans" in capsys.readouterr().err
    rows = read_csv(tmp_path / "out/findings.csv").set_index("scan")
    assert list(rows.index) == ["mr", "absent", "good", "'=scaled"]
    assert list(rows["score"].isna()) == list(rows["reason"].notna()) == [True, True, False, True]
    expected = {"bleed": 1, "subtypes": "subdural", "age": 45, "metadata_source": "DICOM headers"}
    assert rows.loc["good", list(expected)].to_dict() == expected
    mask = nibabel.load(tmp_path / "out/good/mask.nii.gz").get_fdata()
    assert rows["volume_ml"]["good"] == pytest.approx(mask.sum() * 3.5 * 3.5 * 35 / 1000)
    assert mask.sum() == pydicom.dcmread(tmp_path / "out/good/mask.dcm").pixel_array.sum() > 0


def test_predict_on_complete_negative_scan_gives_verdict_and_empty_mask(
    negative_model, head_path, tmp_path
):
    (finding,) = predict(negative_model, head_path, out=tmp_path / "out").findings
    assert finding.verdict.startswith("No bleed found")
    assert finding.volume_ml == 0
    assert not nibabel.load(tmp_path / "out/a/mask.nii.gz").get_fdata().any()


@pytest.mark.parametrize("heights", [[0], range(-70, 1, 10), range(0, 71, 10)], ids=str)
def test_predict_on_incomplete_scan_gives_no_negative_verdict_or_volume(
    negative_model, positive_model, tmp_path, heights
):
    write_dicom(tmp_path / "a", make_head(heights), SliceThickness=5)
    (negative,) = predict(negative_model, tmp_path / "a", out=tmp_path / "negative").findings
    (positive,) = predict(positive_model, tmp_path / "a", out=tmp_path / "positive").findings
    assert negative.score == positive.score > 0
    assert negative.verdict.startswith("No verdict")
    assert (
        read_csv(tmp_path / "negative/findings.csv")[["bleed", "volume_ml"]].isna().all(axis=None)
    )
    assert not list((tmp_path / "negative/a").glob("mask*"))
    assert positive.bleed
    assert positive.volume_ml is None


def test_predict_with_uncalibrated_private_model_gives_no_negative_verdict(
    negative_model, head_path, tmp_path
):
    path = shutil.copytree(negative_model, tmp_path / "model") / "model.json"
    thresholds = withhold_thresholds().model_dump() | {"patient": 1}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"thresholds": thresholds}))
    (finding,) = predict(path.parent, head_path, out=tmp_path / "out").findings
    assert finding.verdict.startswith("No verdict")
    assert "fedmaf calibrate" in finding.notes[-1]


@pytest.mark.parametrize(("offset", "noise"), [(30, 0), (-30, 0), (0, 25)])
def test_predict_on_shifted_or_noisy_scan_flags_it_in_every_output(
    positive_model, tmp_path, offset, noise
):
    head = make_head(shape=(128, 128), pixel=(1.8, 1.8))
    changes = np.random.default_rng(0).normal(offset, noise, head.mask.shape)
    write_dicom(tmp_path / "in/a", head, "A")
    head.hounsfield[:] = head.hounsfield + changes
    write_dicom(tmp_path / "in/b", head, "B")
    original, changed = predict(positive_model, tmp_path / "in", out=tmp_path / "out").findings
    assert read_csv(tmp_path / "out/findings.csv")["out_of_distribution"].tolist() == [0, 1]
    assert changed.bleed
    assert "out of distribution" in changed.verdict
    assert "out of distribution" not in original.verdict
    assert read_csv(tmp_path / "out/B/slices.csv")["out_of_distribution"].all()
    assert "OUT OF DISTRIBUTION" in pydicom.dcmread(tmp_path / "out/B/mask.dcm").SeriesDescription
    assert b"OUT OF" in nibabel.load(tmp_path / "out/B/mask.nii.gz").header["descrip"].item()


def test_predict_outputs_say_research_only_and_hold_no_patient_name(positive_model, tmp_path):
    write_dicom(tmp_path / "MARKER_Zebedee_1970", HEAD)
    write_dicom(tmp_path / "Marker MR", HEAD, "P2", Modality="MR")
    write_dicom(tmp_path / "ZebedeeMarker", HEAD, "")
    (tmp_path / "ZebedeeMarker/MARKER.CT.0.dcm").touch()
    result = predict(positive_model, sorted(tmp_path.iterdir()), out=tmp_path / "out")
    assert [finding.scan for finding in result.findings] == ["P1", "P2", "xx"]
    for path, content in read_files(result.folder).items():
        text = (gzip.decompress(content) if path.suffix == ".gz" else content).lower()
        assert (b"marker" in text) == (path.suffix == ".dcm"), path
        assert b"quentin" not in text, path
        assert b"research use only" in text or path.name == "preview.png"


def test_predict_takes_age_and_sex_from_sheet_then_headers_then_ct_ich(positive_model, tmp_path):
    for name in "ab":
        write_dicom(tmp_path / name, HEAD, name.upper() * 2, PatientAge="045Y", PatientSex="M")
    patients = sorted((write_ct_ich(tmp_path / "ich", patients=2) / "Patients_CT").iterdir())
    sheet = tmp_path / "people.csv"
    sheet.write_text("Scan;Age;Sex\na;7,5;f\n50;80;F\n")
    scans = [tmp_path / "a", tmp_path / "b", *patients, write_nifti(tmp_path / "n.nii", HEAD)]
    findings = predict(positive_model, scans, metadata=sheet, out=tmp_path / "out").findings
    expected_sources = ["sheet", "DICOM headers", "CT-ICH demographics", "sheet", "none"]
    assert [finding.metadata_source for finding in findings] == expected_sources
    assert [finding.age for finding in findings[:2]] == [7.5, 45]
    assert findings[0].score != findings[1].score
    assert findings[2].volume_ml is None
    assert (tmp_path / "out/049/mask-1.png").exists()


def test_predict_on_scans_with_same_name_keeps_both_results(positive_model, tmp_path):
    scans = [write_nifti(tmp_path / name / "ct.nii", HEAD) for name in "ab"]
    findings = predict(positive_model, scans, out=tmp_path / "out").findings
    assert {finding.scan: finding.folder for finding in findings} == {
        "a/ct": "a_ct",
        "b/ct": "b_ct",
    }


def test_predict_on_non_utf8_file_name_escapes_it(positive_model, tmp_path):
    path = write_nifti(tmp_path / os.fsdecode(b"caf\xe9\x1b.nii"), HEAD)
    (finding,) = predict(positive_model, path, out=tmp_path / "out").findings
    assert finding.scan == r"caf\xe9\x1b"
    assert finding.bleed


def test_predict_on_directory_reports_every_possible_scan(positive_model, tmp_path):
    write_dicom(tmp_path / "in/a", HEAD)
    for path in write_dicom(tmp_path / "in/b", HEAD, "P2"):
        path.write_bytes(path.read_bytes()[:300])
    (tmp_path / "in/c.zip").write_bytes(b"PK" * 100)
    write_nifti(tmp_path / "in/GT_004.nii", HEAD)
    result = predict(positive_model, tmp_path / "in", out=tmp_path / "out")
    assert sorted(finding.scan for finding in result.refused) == ["GT_004.nii", "b", "c.zip"]


def test_predict_replaces_earlier_results_only_with_force(positive_model, head_path, tmp_path):
    second_path, output_directory = write_nifti(tmp_path / "b.nii", HEAD), tmp_path / "out"
    predict(positive_model, head_path, out=output_directory)
    with pytest.raises(InputError, match="--force"):
        predict(positive_model, second_path, out=output_directory)
    predict(positive_model, second_path, out=output_directory, force=True)
    assert {path.name for path in output_directory.glob("[!.]*")} == {"b", "findings.csv"}
    assert output_directory.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("has_results", [False, True])
def test_predict_with_force_keeps_users_own_masks(positive_model, head_path, tmp_path, has_results):
    if has_results:
        predict(positive_model, head_path, out=tmp_path / "masks")
    write_nifti(tmp_path / "masks/a/mask.nii.gz", HEAD, HEAD.mask)
    expected = read_files(tmp_path / "masks")
    with pytest.raises(InputError, match=r"did not write|not a prediction directory"):
        predict(positive_model, head_path, out=tmp_path / "masks", force=True)
    assert read_files(tmp_path / "masks") == expected


@pytest.mark.parametrize("names", [["in/typo.nii"], ["in/a.nii", "in/typo.nii"], ["in/scaled.nii"]])
def test_predict_with_force_and_wrong_input_keeps_earlier_results(
    positive_model, head_path, tmp_path, names
):
    write_nifti(tmp_path / "in/scaled.nii", HEAD, HEAD.hounsfield / 1000)
    expected = read_files(predict(positive_model, head_path, out=tmp_path / "out").folder)
    with pytest.raises(InputError, match="earlier results were kept"):
        predict(
            positive_model, [tmp_path / name for name in names], out=tmp_path / "out", force=True
        )
    assert read_files(tmp_path / "out") == expected


def test_predict_interrupted_keeps_earlier_results_or_else_partial_ones(
    positive_model, head_path, tmp_path, monkeypatch
):
    paths = [head_path, write_nifti(tmp_path / "in/b.nii", HEAD)]
    expected = read_files(predict(positive_model, paths, out=tmp_path / "old").folder)

    def interrupt_second_scan(path, analysis):
        if analysis.finding.scan == "b":
            raise KeyboardInterrupt

    monkeypatch.setattr(predict_module, "write_preview", interrupt_second_scan)
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            predict(positive_model, paths, out=tmp_path / name, force=True)
    assert read_files(tmp_path / "old") == expected
    assert read_csv(tmp_path / "new/findings.csv")["reason"].fillna("").tolist() == [
        "",
        "Not reached.",
    ]


def test_predict_into_directory_in_use_is_refused(positive_model, head_path, tmp_path, monkeypatch):
    def start_second_prediction(path, analysis):
        with pytest.raises(InputError, match="Another command is using"):
            predict(positive_model, head_path, out=tmp_path / "out", force=True)
        path.touch()

    monkeypatch.setattr(predict_module, "write_preview", start_second_prediction)
    predict(positive_model, head_path, out=tmp_path / "out")
    assert (tmp_path / "out/a/preview.png").exists()


def test_predict_with_force_replaces_results_without_manifest(positive_model, head_path, tmp_path):
    predict(positive_model, head_path, out=tmp_path / "out")
    (tmp_path / "out/.fedmaf-manifest.json").unlink()
    predict(positive_model, write_nifti(tmp_path / "b.nii", HEAD), out=tmp_path / "out", force=True)
    assert not (tmp_path / "out/a").exists()


def test_predict_with_missing_or_damaged_model_names_it(positive_model, tmp_path):
    with pytest.raises(InputError, match=r"has no model\.json"):
        predict(tmp_path, "a.nii", out=tmp_path / "out")
    shutil.copytree(positive_model, tmp_path / "model")
    (tmp_path / "model/weights.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="damaged"):
        predict(tmp_path, "a.nii", out=tmp_path / "out")


@pytest.mark.slow
def test_predict_imports_neither_flower_nor_ray():
    code = "import sys, fedmaf_flwr; fedmaf_flwr.predict; print({'flwr', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
