import importlib.util
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb"),
    pytest.mark.slow,
]

UNFINISHED_RUN = """
import pathlib, sys, time
from fedmaf_flwr.tracking.tracker import open_tracker

directory = pathlib.Path(sys.argv[1])
with open_tracker("wandb", directory, run_id="ab" * 16, settings={}, warn=print) as tracker:
    tracker.log_round(1, {"loss": 1.0})
    time.sleep(60)
"""


def query_offline_run(run_directory, *command):
    arguments = [sys.executable, "-m", "wandb", "leet", *command, run_directory / "tracking/wandb"]
    environment = os.environ | {"WANDB_ERROR_REPORTING": "false", "HOME": str(run_directory.parent)}
    return json.loads(subprocess.check_output(arguments, env=environment))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_wandb_backend_killed_then_failed_run_is_one_private_run(
    launch_run, run_directory, monkeypatch
):
    run_files = "tracking/wandb/offline-run-*/*.wandb"
    with subprocess.Popen([sys.executable, "-c", UNFINISHED_RUN, run_directory]) as caller:
        try:
            wait_until(lambda: any(run_directory.glob(run_files)))
            descendants = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    assert len(descendants) >= 2
    wait_until(lambda: all(map(has_exited, descendants)))

    # The calling program's own run must not be the one that fails.
    monkeypatch.setenv("WANDB_RUN_ID", "callers-run")
    monkeypatch.setenv("WANDB_SERVICE", "callers-service")
    with pytest.raises(ZeroDivisionError):
        launch_run("wandb", 4, ZeroDivisionError())

    rows = query_offline_run(run_directory, "history", "--keys", "loss")["rows"]
    assert [(row["_step"], row["loss"]) for row in rows] == [(n, 1 / n) for n in range(1, 5)]
    run = query_offline_run(run_directory, "summary")
    assert run["run_id"] == "ab" * 16
    assert run["name"] == "my run"
    assert run["state"] == "failed"
    assert run["config"] == {"rounds": 4, "strategy.beta": 0.5}
    assert run["summary"]["test.stage1.auroc"] == 0.5
    assert run["console"] == []
    assert list(run_directory.glob("tracking/wandb/offline-run-*/files/*")) == []
    (run_file,) = run_directory.glob(run_files)  # What `wandb sync` uploads.
    for private_text in (run_directory.parent.name, sys.prefix, socket.gethostname()):
        if len(private_text) > 6:  # A shorter one could match by chance.
            assert private_text.encode() not in run_file.read_bytes()
