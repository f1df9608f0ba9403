import json
import shutil

import pytest
from hospital_files import write_dicom_export
from prediction.builders import read_csv, read_files
from simulator import Simulator

from fedmaf_flwr import InputError, evaluate, predict

pytestmark = pytest.mark.slow


def run_evaluation(model, data, output_directory, **settings):
    return evaluate(model, data, out=output_directory, bootstrap_draws=100, **settings)


def list_scored_patients(evaluation):
    return sorted(set(read_csv(evaluation.folder / "predictions.csv")["patient"]))


def test_evaluate_on_training_data_repeats_test_metrics_of_run(trained_run, tmp_path):
    run, split = trained_run.result, trained_run.split
    evaluation = run_evaluation(run.folder, trained_run.data, tmp_path)
    expected = run.summary["test"] | {"baselines": None}
    assert evaluation.summary["test"] | {"baselines": None} == expected
    assert expected["segmentation"]["slices"] > 0
    assert json.loads((tmp_path / "summary.json").read_text()) == evaluation.summary
    page = evaluation.report.read_text()
    assert (
        f"Left out {len(split['train'])} training patients and {len(split['validation'])} v" in page
    )
    assert "Metadata only" not in page


def test_evaluate_with_released_model_leaves_out_seen_patients(trained_run, tmp_path):
    model = shutil.copytree(trained_run.result.model, tmp_path / "released")
    evaluation = run_evaluation(model, trained_run.data, tmp_path / "out")
    assert list_scored_patients(evaluation) == sorted(trained_run.split["test"])
    assert len(json.loads((model / "model.json").read_text())["run_ids"]) == 1


def test_evaluate_without_record_says_so_and_follows_split_file(trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-account"))
    model = shutil.copytree(trained_run.result.model, tmp_path / "released")
    overrides = {"split.file": trained_run.result.folder / "split.json"}
    evaluation = run_evaluation(model, trained_run.data, tmp_path / "out", overrides=overrides)
    assert list_scored_patients(evaluation) == sorted(trained_run.split["test"])
    assert (
        "no record of the model's training patients" in evaluation.summary["seen_patient_notes"][0]
    )


def test_evaluate_with_only_seen_patients_fails_and_keeps_earlier_results(trained_run, tmp_path):
    expected = read_files(
        run_evaluation(trained_run.result.model, trained_run.data, tmp_path / "out").folder
    )
    split_file = tmp_path / "split.json"
    split_file.write_text(
        json.dumps({"train": [], "validation": [], "test": trained_run.split["train"]})
    )
    for data, overrides, message in [
        (trained_run.data, {"split.file": split_file}, "has seen every patient"),
        (tmp_path / "typo", {}, "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            run_evaluation(
                trained_run.result.model, data, tmp_path / "out", overrides=overrides, force=True
            )
    assert read_files(tmp_path / "out") == expected


def test_evaluate_shareable_output_has_metrics_and_no_identifier(positive_model, tmp_path):
    data = write_dicom_export(tmp_path / "SECRET-ward", 4, prefix="SECRET", slices=4)
    (data / "SECRET-letter.txt").write_text("not a scan")
    evaluation = run_evaluation(positive_model, data, tmp_path / "out")
    assert "SECRET" in evaluation.report.read_text()
    files = read_files(evaluation.shareable_directory)
    assert sorted(path.name for path in files) == ["report.html", "summary.json"]
    for content in files.values():
        assert b"secret" not in content.lower()
        assert b"image/jpeg" not in content
        assert evaluation.summary["data"]["fingerprint"].encode() not in content
    shared = json.loads(files[evaluation.shareable_directory / "summary.json"])
    assert shared["test"] == evaluation.summary["test"]


def test_model_trained_on_scan_labels_is_scored_by_patient_and_has_no_mask(tmp_path):
    data = write_dicom_export(tmp_path / "export", 14, slices=4)
    run = Simulator(tmp_path / "run")(data=data)
    assert run.summary["thresholds"]["defaulted"][0] == "stage1"
    assert read_csv(run.folder / "rounds.csv")["validation_auroc"].notna().all()
    labels = read_csv(run.folder / "predictions.csv")["label"]
    assert labels.isna().any()
    assert labels.max() == 0

    endpoints = run_evaluation(run.model, data, tmp_path / "own").summary["test"]
    assert [name for name in endpoints if endpoints[name]] == ["patient", "scan_subtypes"]
    (finding,) = predict(run.model, data / "P001", out=tmp_path / "new").findings
    assert finding.volume_ml is None
    assert {path.name for path in (tmp_path / "new/P001").iterdir()} == {
        "slices.csv",
        "preview.png",
    }
    with pytest.raises(InputError, match="privacy=slice cannot train on labels by scan"):
        Simulator(tmp_path / "private")("privacy=slice", data=data)
