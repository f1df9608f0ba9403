"""Whether a launch may continue the run that its directory already holds."""

from pathlib import Path

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.orchestration.plan import PLAN_FILE, REPORTING_KEYS, RunPlan
from fedmaf_flwr.orchestration.summary import read_summary
from fedmaf_flwr.report.summary import RunSummary
from fedmaf_flwr.server.checkpoint import CHECKPOINT_FILE, Progress, read_progress
from fedmaf_flwr.server.history import ROUNDS_FILE, SITES_FILE

_RESULT_FILES = (
    "report.html",
    "model/weights.safetensors",
    "model/model.json",
    "model/model_card.md",
)
# Each is written after the first checkpoint, so any one of them shows that training began.
_TRAINING_FILES = (CHECKPOINT_FILE, ROUNDS_FILE, SITES_FILE, "predictions.csv", *_RESULT_FILES)


def has_stored_run(run_directory: Path) -> bool:
    """Return whether `run_directory` holds anything that starting over would lose."""
    return any((run_directory / name).exists() for name in _TRAINING_FILES) or (
        read_summary(run_directory) is not None
    )


def read_stored_plan[Plan: RunPlan](run_directory: Path, plan_type: type[Plan]) -> Plan | None:
    """Return the plan, of `plan_type`, of the run in `run_directory`, if there is a run."""
    if (run_directory / PLAN_FILE).exists() and has_stored_run(run_directory):
        return plan_type.from_run_directory(run_directory)
    return None


def adopt_stored_plan[Plan: RunPlan](run_directory: Path, stored: Plan, requested: Plan) -> Plan:
    """Return the `requested` plan with the fields that the `stored` one fixed.

    Raises InputError if the two describe different runs in `run_directory`.
    """
    if differences := stored.list_differences(requested):
        lines = "".join(f"\n  {line}" for line in differences)
        raise InputError(
            f"'{run_directory}' holds another run:{lines}\nTo resume it, undo the change. "
            "Otherwise choose another --out, or add --force to replace it."
        )
    fixed_fields = {name: getattr(stored, name) for name in stored.fixed_at_start}
    return requested.model_copy(update=fixed_fields)


def read_finished_summary(run_directory: Path, plan: RunPlan) -> RunSummary | None:
    """Return the summary in `run_directory` if `plan` leaves nothing to do. Needs no checkpoint."""
    summary = read_summary(run_directory)
    is_finished = (
        summary is not None
        and summary["status"] == "finished"
        and all(summary["config"][key] == getattr(plan.config, key) for key in REPORTING_KEYS)
        and all((run_directory / name).exists() for name in _RESULT_FILES)
    )
    return summary if is_finished else None


def read_stored_progress(run_directory: Path, plan: RunPlan) -> Progress:
    """Return the progress in `run_directory`. Raises InputError if `plan` cannot continue it."""
    if not (run_directory / CHECKPOINT_FILE).exists():
        raise InputError(
            f"'{run_directory}' holds a run's results but no {CHECKPOINT_FILE}, so that run "
            "cannot be extended or reported again. Restore the checkpoint, choose another --out, "
            "or add --force to replace the run."
        )
    progress = read_progress(run_directory)
    if len(progress.rounds) > plan.config.rounds:
        raise InputError(
            f"'rounds={plan.config.rounds}' is fewer than the {len(progress.rounds)} that "
            f"'{run_directory}' has run. Ask for at least that many, choose another --out, "
            "or add --force to replace the run."
        )
    plan.check_resumable(run_directory, progress)
    return progress
