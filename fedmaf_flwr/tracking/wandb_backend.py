"""Weights & Biases: offline, unless WANDB_MODE says otherwise."""

import os
import shutil

from fedmaf_flwr.tracking.backend import PROJECT_NAME, Metrics, RunDescription, RunOutcome

# These would attach this run to the calling program's own service, run or sweep.
_CALLER_VARIABLES = (
    "WANDB_SERVICE",
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_CONFIG_PATHS",
    "WANDB_LAUNCH",
)
_EXIT_CODE_BY_OUTCOME = {"finished": 0, "failed": 1, "interrupted": 255}


class WandbBackend:
    def __init__(self, run: RunDescription) -> None:
        for variable in _CALLER_VARIABLES:
            os.environ.pop(variable, None)
        mode = os.environ.get("WANDB_MODE") or "offline"
        os.environ.update(
            WANDB_MODE=mode,
            WANDB_ERROR_REPORTING="false",
            WANDB_DIR=str(run.directory.parent),
            WANDB_CACHE_DIR=str(run.directory / "cache"),
            WANDB_DATA_DIR=str(run.directory / "data"),
        )
        import wandb  # It reads the environment on import.

        # An offline run cannot be reopened, so the replay writes a new copy with the same id.
        for offline_run in run.directory.glob("offline-run-*"):
            shutil.rmtree(offline_run)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT_NAME,
            id=run.run_id,
            name=run.name,
            resume=None if mode == "offline" else "allow",
            settings=wandb.Settings(
                host=PROJECT_NAME,  # The default is the machine's host name.
                console="off",
                save_code=False,
                disable_code=True,
                disable_git=True,
                disable_job_creation=True,
                sagemaker_disable=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        self._run.config.update(run.settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        self._first_new_round = self._run.step if self._run.resumed else 0

    def log_round(self, round_number: int, metrics: Metrics) -> None:
        """Record the `metrics` of `round_number`."""
        if round_number >= self._first_new_round:
            self._run.log(metrics, step=round_number, commit=True)

    def log_results(self, last_round: int, metrics: Metrics) -> None:
        """Record the run's final `metrics` at the step `last_round`."""
        self._run.summary.update(metrics)

    def finish_run(self, outcome: RunOutcome) -> None:
        """Flush the records, and end the tool's run with `outcome`."""
        self._run.finish(exit_code=_EXIT_CODE_BY_OUTCOME[outcome])
