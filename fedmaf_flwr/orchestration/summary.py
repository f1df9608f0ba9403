"""Building, writing and reading summary.json: a run's status and its results."""

import hashlib
import statistics
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.orchestration.plan import RunPlan
from fedmaf_flwr.report.summary import (
    DataSummary,
    EvaluationResults,
    PrivacySummary,
    RunStatus,
    RunSummary,
)
from fedmaf_flwr.server.checkpoint import Checkpoint, Progress
from fedmaf_flwr.server.history import select_refused_rows
from fedmaf_flwr.storage.files import write_json
from fedmaf_flwr.storage.formats import StoredFormat, read_json
from fedmaf_flwr.versions import get_library_versions

SUMMARY_FORMAT = StoredFormat("summary")
SUMMARY_FILE = "summary.json"
_SUMMARY_VALIDATOR = TypeAdapter(RunSummary)


def read_summary(run_directory: Path) -> RunSummary | None:
    """Return the summary in `run_directory`, or None if it is absent, damaged or has no results."""
    document = _read_document(run_directory)
    try:
        _SUMMARY_VALIDATOR.validate_python(document)
    except ValidationError:
        return None
    return cast(RunSummary, document)


def write_run_status(
    run_directory: Path, plan: RunPlan, status: RunStatus, error: str = ""
) -> None:
    """Record `status` and `error` for `plan` in `run_directory`, and keep any earlier results."""
    document = {
        "format": SUMMARY_FORMAT.version,
        "config": plan.config.model_dump(mode="json"),
        **_read_document(run_directory),
        "status": status,
        "error": error,
        "privacy": _summarize_privacy(run_directory, plan),
    }
    write_json(run_directory / SUMMARY_FILE, document)


def build_summary(
    run_directory: Path, plan: RunPlan, checkpoint: Checkpoint, results: EvaluationResults
) -> RunSummary:
    """Summarize the run of `plan` from its complete `checkpoint` and its evaluation `results`.

    `run_directory` holds its privacy ledgers, if any.
    """
    progress, final = checkpoint.progress, checkpoint.progress.final_evaluation
    rounds = progress.rounds
    return {
        "format": SUMMARY_FORMAT.version,
        "status": "finished",
        "config": plan.config.model_dump(mode="json"),
        "versions": get_library_versions(),
        "data": cast(DataSummary, plan.data),
        "notes": [
            *plan.notes,
            *_describe_withheld_tensors(progress),
            *_describe_site_failures(progress),
        ],
        **plan.describe_sites(),
        "rounds_run": len(rounds),
        "best_round": final.best_round,
        "stopped_early": len(rounds) < plan.config.rounds,
        "budget_spent": final.out_of_budget,
        "seconds_per_round": statistics.median(row.seconds for row in rounds),
        "weights_sha256": hashlib.sha256(checkpoint.model.data).hexdigest(),
        "lineage": list(plan.lineage.weights_digests),
        "thresholds": final.thresholds.model_dump(mode="json"),
        "client_accuracy": final.client_accuracy,
        "communication": {
            "bytes_down": sum(row.bytes_down for row in rounds),
            "bytes_up": sum(row.bytes_up for row in rounds),
            "closing_bytes_down": final.bytes_down,
            "closing_bytes_up": final.bytes_up,
            "parameters": progress.layout.parameters.stop,
        },
        "refused_replies": len(select_refused_rows(progress.site_rows)),
        "privacy": _summarize_privacy(run_directory, plan),
        **results,
    }


def _read_document(run_directory: Path) -> dict[str, Any]:
    """A damaged summary counts as absent, since the checkpoint can regenerate it."""
    path = run_directory / SUMMARY_FILE
    try:
        document = read_json(path)
    except InputError:
        return {}
    is_versioned = isinstance(document, dict) and "format" in document
    return (
        SUMMARY_FORMAT.migrate_document(document, path, "Delete it, and run again.")
        if is_versioned
        else {}
    )


def _describe_withheld_tensors(progress: Progress) -> list[str]:
    if not progress.withholds_tensors:
        return []
    return [
        "The sites kept some tensors to themselves, so the global model has their initial values, "
        "and the last round was kept. Use each site's own model."
    ]


def _describe_site_failures(progress: Progress) -> list[str]:
    refusals: dict[str, list[str]] = {}
    for row in select_refused_rows(progress.site_rows):
        step = "the final evaluation" if row.round > len(progress.rounds) else f"round {row.round}"
        refusals.setdefault(row.site, []).append(step)
    used_sites = {row.site for row in progress.sites if row.status == "used"}
    spent_sites = dict.fromkeys(row.site for row in progress.sites if row.status == "budget spent")
    notes = [f"Site {site} spent its privacy budget before the last round." for site in spent_sites]
    for site, steps in refusals.items():
        consequence = "" if site in used_sites else " The model has learnt nothing from it."
        notes.append(f"Site {site} was refused at {format_truncated_list(steps, 4)}.{consequence}")
    return notes


def _summarize_privacy(run_directory: Path, plan: RunPlan) -> PrivacySummary:
    """Each patient is at one site, so the run's ε is the largest of its sites'."""
    spending = plan.read_privacy_spending(run_directory)
    if not (spending and plan.guarantee):
        return {"unit": "none", "epsilon": None, "epsilon_spent": None, "delta": None}
    epsilon_spent = max(site["epsilon_spent"] for site in spending.values())
    summary = plan.guarantee.to_flat_dict() | {"epsilon_spent": epsilon_spent, "sites": spending}
    return cast(PrivacySummary, summary)
