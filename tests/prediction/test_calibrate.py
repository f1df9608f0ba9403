import json

import numpy as np
import pytest
from hospital_files import write_dicom_export
from prediction.builders import read_csv, read_files
from scipy.special import expit, logit

from fedmaf_flwr import InputError, calibrate, evaluate, predict
from fedmaf_flwr.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def calibrated(trained_run, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("calibrated")
    return calibrate(trained_run.result.model, trained_run.data, out=output_directory)


def test_calibrate_leaves_out_training_patients_and_copies_weights(trained_run, calibrated):
    assert calibrated.summary["patients"] == 20 - len(trained_run.split["train"])
    assert calibrated.summary["seen_patients"] == {"train": len(trained_run.split["train"])}
    weights = [
        model / "weights.safetensors" for model in (trained_run.result.model, calibrated.model)
    ]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert "Reliability, by slice" in calibrated.report.read_text()
    assert "# Model card" in (calibrated.model / "model_card.md").read_text()


def test_predict_with_calibrated_model_gives_scaled_scores(trained_run, calibrated, tmp_path):
    path, scores = trained_run.list_scan_paths("test")[0], {}
    for name, model in (("before", trained_run.result.model), ("after", calibrated.model)):
        (finding,) = predict(model, path, out=tmp_path / name).findings
        scores[name] = read_csv(tmp_path / name / finding.folder / "slices.csv")["score"]
    scaling = calibrated.summary["calibration"]["slice"]
    expected = expit(scaling["slope"] * logit(scores["before"]) + scaling["intercept"])
    assert np.allclose(scores["after"], expected)
    assert not np.allclose(scores["after"], scores["before"], atol=0.01)
    assert finding.threshold == calibrated.summary["thresholds"]["patient"]


def test_evaluate_after_calibrate_leaves_out_calibration_patients(positive_model, tmp_path):
    data = write_dicom_export(tmp_path / "export", 8, prefix="SECRET", slices=4)
    with pytest.raises(SystemExit) as exit_info:
        main(["calibrate", str(positive_model), str(data), "--out", str(tmp_path / "model")])
    assert exit_info.value.code == 0
    summary = json.loads((tmp_path / "model/summary.json").read_text())
    assert list(summary["after"]) == ["scan"]
    assert "stage1" in summary["thresholds"]["inherited"]
    assert summary["thresholds"]["stage1"] < summary["thresholds"]["patient"]
    assert summary["before"]["scan"]["specificity"] == 0
    assert all(b"SECRET" not in content for content in read_files(tmp_path / "model").values())
    with pytest.raises(InputError, match="has seen every patient in the data: 8 validation"):
        evaluate(tmp_path / "model", data, out=tmp_path / "out")


def test_calibrate_with_too_few_patients_writes_nothing(positive_model, tmp_path):
    data = write_dicom_export(tmp_path / "export", 3, slices=4)
    with pytest.raises(InputError, match="at least 2 patients with a positive scan"):
        calibrate(positive_model, data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_calibrate_with_force_never_replaces_its_input_model(trained_run, calibrated):
    expected = read_files(calibrated.model)
    with pytest.raises(InputError, match="would remove the input"):
        calibrate(calibrated.model, trained_run.data, out=calibrated.model, force=True)
    assert read_files(calibrated.model) == expected
