import json
import subprocess
import sys

import psutil
import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.tracking import tracker
from fedmaf_flwr.tracking.tracker import check_backend_installed, open_tracker

# Records the arguments of init() and finish() in its own directory.
RECORDING_WANDB = """
import json, os, pathlib, types

class Run:
    resumed, config, summary = False, types.SimpleNamespace(update=lambda *_, **__: None), {}
    def __init__(self, **arguments): self.record = arguments
    def log(self, *_, **__): pass
    def finish(self, exit_code):
        self.record |= {"exit_code": exit_code, "environment": dict(os.environ)}
        pathlib.Path(__file__).with_name("record.json").write_text(json.dumps(self.record))

init, Settings = Run, dict
"""


def track_rounds(backend_name, run_directory, round_count=5000):
    """Log `round_count` rounds, by default more than a pipe buffers, and return the warnings."""
    warnings, earlier_children = [], psutil.Process().children(recursive=True)
    with open_tracker(
        backend_name, run_directory, run_id="ab" * 16, settings={}, warn=warnings.append
    ) as run:
        for number in range(1, round_count + 1):
            run.log_round(number, {"loss": 1.0})
        run.log_results({"test.stage1.auroc": 0.5})
    assert set(psutil.Process().children(recursive=True)) <= set(earlier_children)
    return warnings


@pytest.fixture
def write_fake_wandb(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "wandb.py").write_text


def test_open_tracker_none_writes_nothing(run_directory):
    check_backend_installed("none")
    assert track_rounds("none", run_directory) == []
    assert not run_directory.exists()


def test_check_backend_installed_unknown_name_suggests_the_closest():
    with pytest.raises(InputError, match="Did you mean 'wandb'"):
        check_backend_installed("wanb")


def test_check_backend_installed_log_directory_is_not_the_library(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(InputError, match=r"pip install '\.\[wandb\]'"):
        check_backend_installed("wandb")


def test_check_backend_installed_imports_no_heavy_library(write_fake_wandb, tmp_path):
    write_fake_wandb("")
    script = (
        "import sys; from fedmaf_flwr.tracking.tracker import check_backend_installed;"
        "check_backend_installed('wandb');"
        "assert not {'wandb', 'mlflow', 'tensorboard', 'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_open_tracker_finished_run_is_offline_with_a_printable_name(write_fake_wandb, tmp_path):
    write_fake_wandb(RECORDING_WANDB)
    assert track_rounds("wandb", tmp_path / "caf\udce9\x1b", round_count=1) == []
    record = json.loads((tmp_path / "record.json").read_text())
    assert record["name"] == r"caf\xe9\x1b"
    assert record["exit_code"] == 0
    assert record["settings"]["host"] == "fedmaf"
    assert record["environment"]["WANDB_MODE"] == "offline"
    assert record["environment"]["WANDB_ERROR_REPORTING"] == "false"


def test_open_tracker_backend_raises_warns_once(write_fake_wandb, run_directory):
    write_fake_wandb("raise RuntimeError('no\\nlicence')")
    (warning,) = track_rounds("wandb", run_directory)
    assert "RuntimeError: no licence" in warning


def test_open_tracker_backend_hangs_warns_once(write_fake_wandb, run_directory, monkeypatch):
    write_fake_wandb("import time; time.sleep(60)")
    monkeypatch.setitem(tracker.FLUSH_TIMEOUT_SECONDS, "finished", 0.2)
    (warning,) = track_rounds("wandb", run_directory)
    assert "had not finished after 0.2 s" in warning


def test_open_tracker_unwritable_directory_warns_once(run_directory):
    run_directory.write_text("")
    assert len(track_rounds("tensorboard", run_directory)) == 1
