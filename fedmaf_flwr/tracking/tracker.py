"""Sending a run's metrics to a tracking tool.

The tool runs in a separate process. These libraries set environment variables, add log handlers,
keep a global current run and block on servers, and none of that may affect the caller.
"""

import importlib.util
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.text import escape_text
from fedmaf_flwr.tracking.backend import RunOutcome

BACKEND_CLASSES = {
    "tensorboard": "fedmaf_flwr.tracking.tensorboard_backend:TensorboardBackend",
    "wandb": "fedmaf_flwr.tracking.wandb_backend:WandbBackend",
    "mlflow": "fedmaf_flwr.tracking.mlflow_backend:MlflowBackend",
}
# How long the tool may take to flush, by the run's outcome. Ctrl-C must stay responsive.
FLUSH_TIMEOUT_SECONDS = {"finished": 60.0, "failed": 30.0, "interrupted": 5.0}
_MAX_ERROR_LENGTH = 300


def check_backend_installed(backend_name: str) -> None:
    """Raise an InputError if `backend_name` is unknown or not installed, without importing it."""
    if backend_name == "none":
        return
    if backend_name not in BACKEND_CLASSES:
        names = ["none", *BACKEND_CLASSES]
        raise InputError(
            f"tracking is '{backend_name}', and must be one of {', '.join(names)}."
            + suggest_closest_match(backend_name, names)
        )
    spec = importlib.util.find_spec(backend_name)
    # A log directory named `wandb` in the working directory is also found, but has no origin.
    if spec is None or spec.origin is None:
        raise InputError(
            f"tracking={backend_name} needs {backend_name}, which is not installed. "
            f"Run pip install '.[{backend_name}]' in the project directory."
        )


class Tracker:
    """Accepts a run's metrics. Logging never blocks on the tool or raises its errors."""

    def __init__(self, send_message: Callable[[Mapping[str, object]], None]) -> None:
        self._send_message = send_message

    def log_round(self, round_number: int, metrics: Mapping[str, float]) -> None:
        """Record the `metrics` of `round_number`. Every launch logs all rounds, in order from 1."""
        self._send_message({"round": round_number, "metrics": dict(metrics)})

    def log_results(self, metrics: Mapping[str, float]) -> None:
        """Record the final `metrics`, which have dotted names such as `test.stage1.auroc`."""
        self._send_message({"metrics": dict(metrics)})


@contextmanager
def open_tracker(
    backend_name: str,
    run_directory: Path,
    *,
    run_id: str,
    settings: Mapping[str, object],
    warn: Callable[[str], None],
) -> Iterator[Tracker]:
    """Create or resume the run `run_id` in the tool `backend_name`, and log its `settings`.

    The tool writes under `run_directory`/tracking. If it fails, `warn` is called once and the
    block continues without tracking.
    """
    if backend_name == "none":
        yield Tracker(lambda _: None)
        return
    run_directory = Path(os.path.abspath(run_directory))  # noqa: PTH100 (keeps a symlink's name)
    worker = _WorkerProcess(backend_name, run_directory / "tracking", warn)
    outcome: RunOutcome = "failed"
    try:
        worker.start_process()
        printable_settings = {
            key: escape_text(value) if isinstance(value, str) else value
            for key, value in settings.items()
        }
        name = escape_text(run_directory.name)
        worker.send_message({"run_id": run_id, "name": name, "settings": printable_settings})
        yield Tracker(worker.send_message)
        outcome = "finished"
    except KeyboardInterrupt:
        outcome = "interrupted"
        raise
    finally:
        worker.stop_process(outcome)


def kill_descendants(pid: int) -> None:
    """Kill every descendant of the process `pid`. wandb's service leaves its process group."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


class _WorkerProcess:
    """The parent's side of `worker.py`, which reads one JSON message per line."""

    def __init__(self, backend_name: str, directory: Path, warn: Callable[[str], None]) -> None:
        self._backend_name = backend_name
        self._directory = directory
        self._log_path = directory / f"{backend_name}.log"
        self._warn = warn
        self._has_failed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._pending_lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # A stalled tool fills the pipe, which must block this thread and not the training.
        self._writer = threading.Thread(target=self._write_lines, name="tracking", daemon=True)

    def start_process(self) -> None:
        command = [sys.executable, "-P", "-m", "fedmaf_flwr.tracking.worker"]
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with self._log_path.open("wb") as log_file:
                self._process = subprocess.Popen(
                    [*command, self._backend_name, str(self._directory), str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=log_file,
                    stderr=log_file,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    # Ctrl-C must not reach it, so that it can record the run's outcome.
                    start_new_session=True,
                )
        except OSError as error:
            self._report_failure(str(error))
        else:
            self._writer.start()

    def send_message(self, message: Mapping[str, object]) -> None:
        if self._has_failed or self._process is None:
            return
        if self._process.poll():
            self._report_failure(self._read_last_log_line())
            return
        try:
            self._pending_lines.put(json.dumps(message, default=float).encode() + b"\n")
        except (TypeError, ValueError) as error:
            self._report_failure(str(error))

    def stop_process(self, outcome: RunOutcome) -> None:
        if self._process is None:
            return
        self._pending_lines.put(json.dumps({"outcome": outcome}).encode() + b"\n")
        self._pending_lines.put(b"")
        try:
            if self._process.wait(FLUSH_TIMEOUT_SECONDS[outcome]):
                self._report_failure(self._read_last_log_line())
        except subprocess.TimeoutExpired as error:
            self._report_failure(f"it had not finished after {error.timeout:g} s")
        finally:
            if self._process.poll() is None:
                kill_descendants(self._process.pid)
                self._process.kill()
            self._process.wait()
            self._writer.join(1)

    def _write_lines(self) -> None:
        assert self._process is not None and self._process.stdin is not None
        # A broken pipe means that the worker has exited, which its exit status reports.
        with suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._pending_lines.get, b""):
                pipe.write(line)
                pipe.flush()

    def _read_last_log_line(self) -> str:
        with suppress(OSError, IndexError):
            lines = self._log_path.read_text("utf-8", errors="replace").strip().splitlines()
            return lines[-1][:_MAX_ERROR_LENGTH]
        return "its process exited without an error message"

    def _report_failure(self, cause: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._warn(
                f"Tracking with {self._backend_name} stopped: {cause.rstrip('.')}. The run is not "
                f"affected, and its metrics are in rounds.csv. See '{self._log_path}'."
            )
