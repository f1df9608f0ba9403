"""MLflow: a SQLite store in the run directory, unless MLFLOW_TRACKING_URI names another store."""

import os
import time
from functools import cache
from pathlib import Path

from fedmaf_flwr.tracking.backend import PROJECT_NAME, Metrics, RunDescription, RunOutcome

_STATUS_BY_OUTCOME = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_RUN_ID_TAG = "fedmaf.run_id"


class MlflowBackend:
    def __init__(self, run: RunDescription) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        from mlflow import MlflowClient  # It reads the environment on import.
        from mlflow.entities import Param, RunTag

        uri = os.environ.get("MLFLOW_TRACKING_URI") or _create_local_store(run.directory)
        self._client = MlflowClient(uri)
        experiment_id = self._get_or_create_experiment()
        # MLflow assigns its own run ids, so `run_id` is a tag.
        matches = self._client.search_runs(
            [experiment_id], f"tags.`{_RUN_ID_TAG}` = '{run.run_id}'"
        )
        stored_run = (
            matches[0]
            if matches
            else self._client.create_run(experiment_id, None, {_RUN_ID_TAG: run.run_id}, run.name)
        )
        self._run_id = stored_run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        self._get_initial_history = cache(self._read_history)

        # Parameters are immutable, so a later launch's value goes in a tag.
        stored, parameters, tags = stored_run.data, [], []
        for key, value in run.settings.items():
            if key not in stored.params:
                parameters.append(Param(key, str(value)))
            elif stored.params[key] != str(value) or f"latest.{key}" in stored.tags:
                tags.append(RunTag(f"latest.{key}", str(value)))
        self._client.log_batch(self._run_id, params=parameters, tags=tags, synchronous=True)

    def log_round(self, round_number: int, metrics: Metrics) -> None:
        """Record the `metrics` of `round_number`."""
        new_metrics = {
            name: value
            for name, value in metrics.items()
            if round_number not in self._get_initial_history(name)
        }
        self._log_metrics(round_number, new_metrics)

    def log_results(self, last_round: int, metrics: Metrics) -> None:
        """Record the run's final `metrics` at the step `last_round`."""
        changed_metrics = {
            name: value
            for name, value in metrics.items()
            if self._read_history(name).get(last_round) != value
        }
        self._log_metrics(last_round, changed_metrics)

    def finish_run(self, outcome: RunOutcome) -> None:
        """Flush the records, and end the tool's run with `outcome`."""
        self._client.set_terminated(self._run_id, _STATUS_BY_OUTCOME[outcome])

    def _get_or_create_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT_NAME
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                # A concurrent run may have created it.
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(experiment.experiment_id)

    def _read_history(self, metric_name: str) -> dict[int, float]:
        history = self._client.get_metric_history(self._run_id, metric_name)
        return {metric.step: metric.value for metric in history}

    def _log_metrics(self, step: int, metrics: Metrics) -> None:
        from mlflow.entities import Metric

        timestamp = int(time.time() * 1000)
        batch = [Metric(name, value, timestamp, step) for name, value in metrics.items()]
        self._client.log_batch(self._run_id, metrics=batch, synchronous=True)


def _create_local_store(directory: Path) -> str:
    """Create mlflow.db in `directory` if it is absent, and return its URI."""
    from mlflow import MlflowClient

    # MLflow puts artifacts under the working directory, and a relative URI needs no escaping.
    os.chdir(directory)
    if not Path("mlflow.db").exists():
        # A store that was killed during its schema migration cannot be opened again.
        for incomplete_file in directory.glob("new.db*"):
            incomplete_file.unlink()
        MlflowClient("sqlite:///new.db").search_experiments()
        Path("new.db").rename("mlflow.db")
    return "sqlite:///mlflow.db"
