import os

import pytest

from fedmaf_flwr.tracking.tracker import open_tracker


@pytest.fixture(autouse=True)
def home_directory(monkeypatch, tmp_path):
    """Keep a developer's own servers out of the tests, and expose any file written elsewhere."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "XDG_")):
            monkeypatch.delenv(name)
    directory = tmp_path / "home"
    directory.mkdir()
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "my run"


@pytest.fixture
def launch_run(run_directory, home_directory, capfd):
    """Return a function that tracks a run whose loss is 1 / round and AUROC is round_count / 8."""

    def launch_run(backend_name, round_count, error=None):
        warnings, environment = [], dict(os.environ)
        settings = {"rounds": round_count, "strategy.beta": 0.5}
        try:
            with open_tracker(
                backend_name,
                run_directory,
                run_id="ab" * 16,
                settings=settings,
                warn=warnings.append,
            ) as tracker:
                for number in range(1, round_count + 1):
                    tracker.log_round(number, {"loss": 1 / number, "undefined": float("nan")})
                tracker.log_results({"test.stage1.auroc": round_count / 8})
                if error:
                    raise error
        finally:
            assert warnings == []
            assert dict(os.environ) == environment
            assert capfd.readouterr() == ("", "")
            assert list(home_directory.iterdir()) == []
            assert [path.name for path in run_directory.iterdir()] == ["tracking"]

    return launch_run
