import json

import numpy as np
import onnxruntime
import pytest
import torch
from hospital_files import write_dicom
from prediction.builders import make_head, read_csv
from training.tiny import build_recipe, copy_initial_network

from fedmaf_flwr import InputError, export, predict, preprocess
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.scans import SUBTYPE_SCORE_COLUMNS
from fedmaf_flwr.evaluation.thresholds import choose_thresholds
from fedmaf_flwr.model.flat_weights import describe_layout, get_weights
from fedmaf_flwr.model.saved import save_model

CALIBRATION = {
    "slice": {"slope": 2, "intercept": 0.3},
    "scan": {"slope": 1.5, "intercept": -0.4},
    "subtypes": {"subdural": {"slope": 3, "intercept": 0}},
}


def save_sensitive_model(directory, overrides, calibration):
    """Save an untrained model whose scores differ clearly between slices."""
    network, generator = copy_initial_network(*overrides), torch.Generator().manual_seed(0)
    for head in network.heads.values():
        torch.nn.init.normal_(head.weight, std=0.2, generator=generator)
    thresholds = choose_thresholds(ValidationCounts.merge_counts([]))
    weights, layout = get_weights(network), describe_layout(network)
    save_model(directory, weights, layout, build_recipe(*overrides).network, thresholds)
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calibration": calibration}))
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "calibration"),
    [
        (
            ("second_window=adaptive", "scoring.smoothing=1", "scoring.reference_slices=6"),
            CALIBRATION,
        ),
        (("architecture=head", "use_metadata=false"), None),
    ],
    ids=["full", "head"],
)
def test_export_in_onnxruntime_gives_scores_of_predict(tmp_path, overrides, calibration):
    model = save_sensitive_model(tmp_path / "model", overrides, calibration)
    path = export(model, out=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    for slice_count in (1, 5, 17):
        scan = tmp_path / f"scan{slice_count}"
        head = make_head(np.linspace(0, 70, slice_count))
        write_dicom(scan, head, PatientAge="045Y", PatientSex="M")
        result = predict(model, scan, out=tmp_path / f"out{slice_count}", precision="float32")
        (finding,) = result.findings
        expected = read_csv(result.folder / finding.folder / "slices.csv")
        scores, scan_score = session.run(["scores", "scan_score"], preprocess(model, scan))
        assert np.allclose(scores, expected[["score", *SUBTYPE_SCORE_COLUMNS]], rtol=0, atol=1e-4)
        assert scan_score == pytest.approx(finding.score, abs=1e-4)
    assert np.ptp(scores, axis=0).max() > 1e-2

    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["thresholds"])["patient"] == 0.5
    assert json.loads(metadata["preprocessing"])["image_size"] == 64
    assert b"site-packages" not in path.read_bytes()


def test_export_with_force_keeps_file_that_it_did_not_write(positive_model, tmp_path):
    (tmp_path / "own.onnx").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        export(positive_model, out=tmp_path / "own.onnx", force=True)
    assert (tmp_path / "own.onnx").read_text() == "mine"


def test_preprocess_on_several_scans_is_refused(positive_model, tmp_path):
    for name in "AB":
        write_dicom(tmp_path / name, make_head(), name)
    with pytest.raises(InputError, match="holds 2 scans"):
        preprocess(positive_model, tmp_path)
