import hashlib
import json
import threading

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import average_precision_score, roc_auc_score

from clients import client
from fedmaf_flwr.errors import RunError
from fedmaf_flwr.model.flat_weights import get_weights
from fedmaf_flwr.model.saved import load_model
from fedmaf_flwr.orchestration.summary import read_summary
from fedmaf_flwr.server.checkpoint import read_checkpoint
from fedmaf_flwr.simulation.plan import SimulationPlan

pytestmark = pytest.mark.slow


def test_summary_finished_run_agrees_with_other_files(reference_run):
    directory = reference_run.run_directory
    summary = read_summary(directory)
    assert summary == json.loads((directory / "summary.json").read_text())
    table = pd.read_csv(directory / "predictions.csv", dtype={"patient": str})
    stage1 = summary["test"]["stage1"]
    assert stage1["auroc"] == pytest.approx(roc_auc_score(table.label, table.score))
    expected_precision = average_precision_score(table.label, table.score)
    assert stage1["average_precision"] == pytest.approx(expected_precision)
    assert reference_run.result.test_auroc == stage1["auroc"]
    assert set(table.patient) == set(json.loads((directory / "split.json").read_text())["test"])

    checkpoint = read_checkpoint(directory)
    assert summary["weights_sha256"] == hashlib.sha256(checkpoint.model.tobytes()).hexdigest()
    saved = get_weights(load_model(directory / "model").network)
    assert (saved == checkpoint.get_model(summary["best_round"])).all()
    assert summary["communication"]["bytes_up"] == pytest.approx(4 * saved.nbytes, rel=0.001)
    assert summary["status"] == "finished"
    assert summary["data"]["synthetic"]


@pytest.mark.parametrize("text", ["", "[1]", "[" * 100_000, '{"format": 1, "status": "finished"}'])
def test_read_summary_damaged_file_returns_none(tmp_path, text):
    (tmp_path / "summary.json").write_text(text)
    assert read_summary(tmp_path) is None


def test_simulate_score_test_false_leaves_test_scans_unread(simulate, tmp_path):
    overrides = (f"cache_dir={tmp_path / 'cache'}", "train.epochs=2", "missing_metadata=[1]")
    unscored = simulate(*overrides, "score_test=false")
    assignment = SimulationPlan.from_run_directory(simulate.run_directory).assignment
    cached = {path.stem for path in (tmp_path / "cache").rglob("*.safetensors")}
    assert cached == {scan.digest for scan in (*assignment.train, *assignment.validation)}
    assert "test" not in unscored.summary
    assert unscored.summary["validation"]["stage1"]["auroc"] is not None
    rounds = pd.read_csv(simulate.run_directory / "rounds.csv")
    assert rounds.train_slices[0] == 2 * 4 * len(assignment.train)

    scored = simulate(*overrides, "score_test=true")
    assert simulate.grid.requests == []
    assert scored.weights_sha256 == unscored.weights_sha256
    assert set(pd.read_csv(simulate.run_directory / "predictions.csv").part) == {"test"}


def test_simulate_no_validation_patients_keeps_last_round(simulate, tmp_path, reference_run):
    split = json.loads((reference_run.run_directory / "split.json").read_text())
    (tmp_path / "split.json").write_text(json.dumps(split | {"validation": []}))
    result = simulate(f"split.file={tmp_path / 'split.json'}", "rounds=2", "strategy=centralized")
    assert result.best_round == 2
    assert "stage1" in result.summary["thresholds"]["defaulted"]
    assert list(result.summary["client_accuracy"]) == ["0"]
    assert len(result.summary["data"]["excluded"]) == 2


def test_simulate_site_error_is_reported_and_its_text_stays_in_log(simulate, monkeypatch):
    def fail_at_one_site(self, parameters, config, fit=client.SiteClient.fit):
        if self.request.site == "1":
            raise OSError("cannot read /secret/patient-49")
        return fit(self, parameters, config)

    monkeypatch.setattr(client.SiteClient, "fit", fail_at_one_site)
    result = simulate()
    assert result.summary["refused_replies"] == 1
    note = "Site 1 was refused at round 1. The model has learnt nothing"
    assert note in result.report.read_text()
    paths = simulate.read_modification_times()
    assert [path.name for path in paths if b"/secret/" in path.read_bytes()] == ["sites.log"]


def test_simulate_hung_site_times_out(simulate, monkeypatch):
    monkeypatch.setattr(client.SiteClient, "fit", lambda *_: threading.Event().wait(30))
    with pytest.raises(RunError, match="0 usable replies"):
        simulate("site_timeout=0.3")
    directory = simulate.run_directory
    assert set(pd.read_csv(directory / "sites.csv").reason.str[:9]) == {"timed out"}
    assert json.loads((directory / "summary.json").read_text())["status"] == "failed"


def test_track_run_logs_each_round_once_with_validation(copied_run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    copied_run("tracking=tensorboard", "rounds=2")
    result = copied_run("tracking=tensorboard", "rounds=3")
    (file,) = (copied_run.run_directory / "tracking").rglob("*tfevents*")
    logged = events.EventAccumulator(str(file)).Reload()
    aurocs = [point.value for point in logged.Scalars("validation_auroc")]
    expected = pd.read_csv(copied_run.run_directory / "rounds.csv").validation_auroc
    assert_allclose(aurocs, expected, atol=1e-6)
    assert logged.Scalars("test.stage1.auroc")[-1].value == pytest.approx(result.test_auroc)
    copied_run(force=True)
    assert not file.exists()
