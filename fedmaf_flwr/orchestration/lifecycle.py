"""The sequence of every run, simulated or deployed: plan, resume or start, train, report."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.errors import RunError
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import withhold_thresholds
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.orchestration.initial_model import inherit_patient_records, load_initial_network
from fedmaf_flwr.orchestration.plan import LOG_DIRECTORY, RunPlan
from fedmaf_flwr.orchestration.resume import (
    adopt_stored_plan,
    read_finished_summary,
    read_stored_plan,
    read_stored_progress,
)
from fedmaf_flwr.orchestration.run_description import describe_run
from fedmaf_flwr.orchestration.run_directory import (
    PREVIOUS_RUN_DIRECTORY,
    begin_run_writes,
    check_run_replaceable,
    has_previous_run,
    lock_run_directory,
)
from fedmaf_flwr.orchestration.run_tracking import track_run
from fedmaf_flwr.orchestration.strategy_loading import extend_import_path, load_strategy
from fedmaf_flwr.orchestration.summary import SUMMARY_FILE, build_summary, write_run_status
from fedmaf_flwr.report.summary import EvaluationResults, RunSummary
from fedmaf_flwr.server.checkpoint import (
    Checkpoint,
    Progress,
    read_checkpoint,
    write_checkpoint,
)
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.server.history import write_history
from fedmaf_flwr.server.masked_round import select_masked_strategy
from fedmaf_flwr.storage.files import write_json, write_text

if TYPE_CHECKING:
    import pandas as pd

    from fedmaf_flwr.report.overlays import Overlay

_UNPROTECTED_MODEL_WARNING = (
    "Release 0.1 wrote this run's model/ with thresholds and metrics that the privacy guarantee "
    "does not cover. Before you release it, delete model/ and repeat this command."
)


@dataclass(frozen=True)
class RunEvaluation:
    """The saved model's metrics, and what the report plots for them."""

    results: EvaluationResults = field(default_factory=EvaluationResults)
    overlays: list[Overlay] = field(default_factory=list)
    cases: pd.DataFrame | None = None  # Labels and scores, where there is no predictions.csv.
    notes: list[str] = field(default_factory=list)


class RunBackend[Plan: RunPlan](ABC):
    """The steps in which simulated and real sites differ, in the order in which they run."""

    plan_type: type[Plan]
    run_directory: Path

    @abstractmethod
    def create_plan(self, stored_plan: Plan | None, emit_event: EventListener) -> Plan:
        """Plan the requested run, given the `stored_plan` that it would resume. Writes nothing.

        Progress is reported to `emit_event`.
        """

    def prepare_inputs(self, plan: Plan, is_complete: bool, emit_event: EventListener) -> Plan:
        """Do the slow work that can still refuse `plan`, and return the plan to store.

        `is_complete` is true if only the evaluation and the report are left. Progress is reported
        to `emit_event`.
        """
        return plan

    def write_inputs(self, plan: Plan, is_new: bool) -> None:  # noqa: B027
        """Write the files that accompany `plan`. `is_new` is false for a resumed run."""

    @abstractmethod
    def run_rounds(self, plan: Plan, emit_event: EventListener) -> None:
        """Run the ServerApp on `plan` until the checkpoint is complete.

        Progress is reported to `emit_event`.
        """

    def reload_plan(self, plan: Plan) -> Plan:
        """Return `plan` as the rounds have left it, since sites may have joined."""
        return plan

    @abstractmethod
    def evaluate_model(self, plan: Plan, progress: Progress) -> RunEvaluation:
        """Evaluate the saved model of `plan`, whose complete checkpoint has `progress`."""


def execute_run[Plan: RunPlan](
    backend: RunBackend[Plan], emit_event: EventListener, *, force: bool
) -> RunSummary:
    """Start, resume or extend the run of `backend`, and return its summary.

    Progress goes to `emit_event`. With `force`, a stored run is replaced instead of resumed.
    """
    run_directory = backend.run_directory
    with lock_run_directory(run_directory):
        if force:
            check_run_replaceable(run_directory)
        stored_plan = None if force else read_stored_plan(run_directory, backend.plan_type)
        plan, progress = backend.create_plan(stored_plan, emit_event), None
        if stored_plan:
            plan = adopt_stored_plan(run_directory, stored_plan, plan)
            if summary := read_finished_summary(run_directory, plan):
                emit_event(Event(kind="info", text="This run has already finished."))
                if _has_unprotected_thresholds(plan, summary["thresholds"].get("withheld", False)):
                    emit_event(Event(kind="warning", text=_UNPROTECTED_MODEL_WARNING))
                return summary
            progress = read_stored_progress(run_directory, plan)
        is_complete = progress is not None and progress.is_complete(plan.config.rounds)
        with _translate_os_errors(run_directory):
            plan = _prepare_run_directory(backend, plan, progress, is_complete, emit_event, force)
        for line in describe_run(plan, progress):
            emit_event(Event(kind="info", text=line))
        with _record_status(run_directory, plan), track_run(run_directory, plan, emit_event) as run:
            rows = progress.round_rows if progress else ()
            run.emit_event(Event(kind="rounds", rounds=rows, planned=plan.config.rounds))
            if not is_complete:
                backend.run_rounds(plan, run.emit_event)
            run.emit_event(Event(kind="stage", text="Scoring the model"))
            summary = _finalize_run(backend, backend.reload_plan(plan))
            run.log_results(summary)
        return summary


def create_initial_checkpoint(config: Config) -> Checkpoint:
    """Build the network of `config`, and return the checkpoint that precedes round 1."""
    from fedmaf_flwr.model.flat_weights import describe_layout, get_weights
    from fedmaf_flwr.model.initialization import initialize_network

    network = (
        load_initial_network(config.initial_model, config)
        if config.initial_model
        else initialize_network(config.network, pretrained=config.pretrained, seed=config.seed)
    )
    return Checkpoint(Progress(layout=describe_layout(network)), get_weights(network), None, {})


def describe_write_failure(run_directory: Path, error: OSError) -> str:
    """Return the message for an `error` on the files in `run_directory`."""
    return (
        f"The run in '{run_directory}' could not use its files ({error}). "
        "Check the disk's free space."
    )


def _prepare_run_directory[Plan: RunPlan](
    backend: RunBackend[Plan],
    plan: Plan,
    progress: Progress | None,
    is_complete: bool,
    emit_event: EventListener,
    force: bool,
) -> Plan:
    """An earlier run is moved aside only after every step that can refuse the new one."""
    run_directory = backend.run_directory
    emit_event(Event(kind="stage", text="Building the network"))
    initial_checkpoint = None if progress else create_initial_checkpoint(plan.config)
    if plan.config.initial_model:
        inherit_patient_records(plan.config.initial_model, plan.id, plan.lineage)
    if initial_checkpoint:
        _check_client_algorithm(plan, initial_checkpoint)
    plan = backend.prepare_inputs(plan, is_complete, emit_event)
    begin_run_writes(run_directory, is_new_run=progress is None, force=force)
    if has_previous_run(run_directory):
        text = (
            f"The run that --force replaces stays in '{run_directory / PREVIOUS_RUN_DIRECTORY}' "
            "until the new run has finished."
        )
        emit_event(Event(kind="info", text=text))
    plan.write_file(run_directory)
    (run_directory / LOG_DIRECTORY).mkdir(exist_ok=True)
    backend.write_inputs(plan, initial_checkpoint is not None)
    if initial_checkpoint:
        write_checkpoint(run_directory, initial_checkpoint)
    return plan


def _check_client_algorithm(plan: RunPlan, checkpoint: Checkpoint) -> None:
    """Build round 1's first request, which raises InputError if the method cannot be used."""
    config, federation = plan.config, plan.build_federation(checkpoint.progress.layout)
    with extend_import_path(plan.config_dir):
        strategy = load_strategy(config.strategy, plan.config_dir).strategy
        if config.secure_aggregation:
            strategy = select_masked_strategy(strategy)
        round_input = RoundInput(1, federation, checkpoint.model, checkpoint.state)
        next(strategy.build_training_requests(round_input, validate_model=False))


def _finalize_run[Plan: RunPlan](backend: RunBackend[Plan], plan: Plan) -> RunSummary:
    """Save the best round's model, evaluate it, and write the report and the summary."""
    # Imported here, so that the ServerApp's process loads neither torch nor matplotlib.
    from fedmaf_flwr.model.saved import save_model
    from fedmaf_flwr.report.model_card import render_model_card
    from fedmaf_flwr.report.page import write_report

    run_directory, model_directory = backend.run_directory, backend.run_directory / "model"
    checkpoint = read_checkpoint(run_directory)
    if _has_unprotected_thresholds(plan, checkpoint.progress.final_evaluation.thresholds.withheld):
        checkpoint = _discard_validation_choices(checkpoint)
    progress, final = checkpoint.progress, checkpoint.progress.final_evaluation
    write_history(run_directory, progress.round_rows, progress.site_rows)
    weights = checkpoint.get_model(final.best_round)
    save_model(
        model_directory,
        weights,
        progress.layout,
        plan.config.network,
        final.thresholds,
        image_range=final.image_range,
        run_ids=(*plan.lineage.run_ids, plan.id),
        lineage=plan.lineage.weights_digests,
    )
    evaluation = backend.evaluate_model(plan, progress)
    summary = build_summary(run_directory, plan, checkpoint, evaluation.results)
    summary["notes"] += evaluation.notes
    write_text(model_directory / "model_card.md", render_model_card(summary))
    write_report(run_directory, summary, evaluation.overlays, evaluation.cases)
    write_json(run_directory / SUMMARY_FILE, summary)  # Last, since it marks the run as finished.
    return summary


def _has_unprotected_thresholds(plan: RunPlan, are_withheld: bool) -> bool:
    """Only release 0.1 wrote these. An initial model's thresholds are from other patients."""
    return plan.guarantee is not None and not are_withheld and plan.config.initial_model is None


def _discard_validation_choices(checkpoint: Checkpoint) -> Checkpoint:
    """Release 0.1 chose a private model's round and thresholds on validation patients."""
    progress, final = checkpoint.progress, checkpoint.progress.final_evaluation
    changes: dict[str, object] = {"thresholds": withhold_thresholds()}
    if final.best_round != len(progress.rounds):  # Its histograms are of another round's model.
        changes["best_round"] = len(progress.rounds)
        changes["validation"] = ValidationCounts.merge_counts([])
    closing = final.model_copy(update=changes)
    return replace(checkpoint, progress=progress.model_copy(update={"closing": closing}))


@contextmanager
def _translate_os_errors(run_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(describe_write_failure(run_directory, error)) from error


@contextmanager
def _record_status(run_directory: Path, plan: RunPlan) -> Iterator[None]:
    try:
        with _translate_os_errors(run_directory):
            write_run_status(run_directory, plan, "running")
            yield
    except BaseException as error:
        with suppress(OSError):  # The failure may be a full disk.
            is_failure = isinstance(error, Exception)
            write_run_status(
                run_directory, plan, "failed" if is_failure else "interrupted", str(error)
            )
        raise
