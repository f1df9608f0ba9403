import importlib.util
import json
import os

import pytest

from fedmaf_flwr.tracking.worker import forward_messages

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("mlflow"), reason="needs mlflow"),
    pytest.mark.slow,
]


def forward_run(tracking_directory, round_count, outcome):
    """Call the backend in this process, since importing MLflow takes most of a launch."""
    settings = {"rounds": round_count, "strategy.beta": 0.5}
    messages = [
        {"run_id": "ab" * 16, "name": "my run", "settings": settings},
        *({"round": n, "metrics": {"loss": 1 / n, "x": None}} for n in range(1, round_count + 1)),
        {"metrics": {"test_by_site.St Mary's (A).auroc": round_count / 8}},
        {"outcome": outcome},
    ]
    forward_messages("mlflow", tracking_directory, map(json.dumps, messages))


def test_mlflow_backend_resumed_after_failure_continues_the_same_run(
    tmp_path, monkeypatch, home_directory
):
    monkeypatch.setattr(os, "environ", {**os.environ, "MLFLOW_CONFIGURE_LOGGING": "false"})
    store = tmp_path / "mlflow"
    store.mkdir()
    (store / "new.db").write_text("left by a launch that was killed while it created the tables")
    forward_run(tmp_path, 2, "failed")

    from mlflow import MlflowClient

    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    client = MlflowClient("sqlite:///mlflow.db")
    experiment_ids = [client.get_experiment_by_name("fedmaf").experiment_id]
    assert [run.info.status for run in client.search_runs(experiment_ids)] == ["FAILED"]

    forward_run(tmp_path, 4, "finished")

    (run,) = client.search_runs(experiment_ids)
    assert run.info.run_name == "my run"
    assert run.info.status == "FINISHED"
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((item.step, item.value) for item in history) == [(n, 1 / n) for n in range(1, 5)]
    assert run.data.metrics == {"loss": 0.25, "test_by_site.St Mary_s _A_.auroc": 0.5}
    assert run.data.params == {"rounds": "2", "strategy.beta": "0.5"}
    assert run.data.tags == {
        "fedmaf.run_id": "ab" * 16,
        "mlflow.runName": "my run",
        "latest.rounds": "4",
    }
    assert (store / "mlflow.db").exists()
    assert list(home_directory.iterdir()) == []
