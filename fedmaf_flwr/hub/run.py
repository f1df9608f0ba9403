"""One run on a hub: query the sites, train, and report the metrics that they release."""

import pkgutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import cast, override

from flwr.app import Context, RecordDict

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.evaluation.decisions import DecisionCounts
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.pooled import expand_histogram, score_pooled_endpoints
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.site_info import AvailableLabels
from fedmaf_flwr.hub.enrolment import add_site_info, enrol_initial_sites
from fedmaf_flwr.hub.plan import HubPlan
from fedmaf_flwr.hub.queries import SiteQuery
from fedmaf_flwr.networking.grid import HubGrid
from fedmaf_flwr.orchestration.initial_model import read_lineage
from fedmaf_flwr.orchestration.lifecycle import (
    RunBackend,
    RunEvaluation,
    execute_run,
)
from fedmaf_flwr.orchestration.plan import compute_file_digests
from fedmaf_flwr.orchestration.strategy_loading import load_strategy
from fedmaf_flwr.privacy.guarantee import TYPICAL_SLICE_COUNT, check_delta, plan_guarantee
from fedmaf_flwr.report.summary import Endpoints, EvaluationResults
from fedmaf_flwr.server.checkpoint import FinalEvaluation, Progress
from fedmaf_flwr.server.events import Event, EventListener


def run_on_hub(
    run_directory: Path,
    config: Config,
    config_dir: Path | None,
    sites: tuple[str, ...],
    grid: HubGrid,
    *,
    force: bool,
) -> None:
    """Run or resume `config` in `run_directory`, on the `sites` of `grid` or, if empty, on all.

    `config_dir` may hold the strategy. With `force`, a stored run is replaced.
    """
    backend = HubBackend(run_directory, config, config_dir, sites, grid)
    execute_run(backend, grid.emit_event, force=force)


@dataclass
class HubBackend(RunBackend[HubPlan]):
    """Real sites that are connected to a hub."""

    plan_type = HubPlan

    run_directory: Path
    config: Config
    config_dir: Path | None
    sites: tuple[str, ...]
    grid: HubGrid

    @override
    def create_plan(self, stored_plan: HubPlan | None, emit_event: EventListener) -> HubPlan:
        config, guarantee = self.config, stored_plan.guarantee if stored_plan else None
        if stored_plan is None and config.privacy.unit != "none":
            guarantee = plan_guarantee(config.privacy, config.rounds, TYPICAL_SLICE_COUNT)
        code_digest = load_strategy(config.strategy, self.config_dir).code_digest
        plan = HubPlan(
            id=uuid.uuid4().hex,
            config=config,
            config_dir=self.config_dir,
            file_digests=compute_file_digests(config, code_digest),
            data={},
            notes=(),
            guarantee=guarantee,
            lineage=read_lineage(config, self.run_directory),
            asked=self.sites,
            offers={},
        )
        if stored_plan:
            plan = plan.model_copy(update={"late_sites": stored_plan.late_sites})
            return _restrict_to_labels(add_site_info(plan, stored_plan.offers))
        emit_event(Event(kind="stage", text="Querying the sites"))
        return _restrict_to_labels(enrol_initial_sites(plan, self.grid))

    @override
    def run_rounds(self, plan: HubPlan, emit_event: EventListener) -> None:
        self.grid.emit_event = emit_event
        run_config = {"out": str(self.run_directory)}
        context = Context(self.grid.run.run_id, 0, {}, RecordDict(), {**run_config})
        pkgutil.resolve_name(protocol.SERVER_APP)(self.grid, context)  # By name, as Flower does.

    @override
    def reload_plan(self, plan: HubPlan) -> HubPlan:
        return HubPlan.from_run_directory(self.run_directory)

    @override
    def evaluate_model(self, plan: HubPlan, progress: Progress) -> RunEvaluation:
        final, results, cases = progress.final_evaluation, EvaluationResults(), None
        if (counts := final.validation).patient.total:
            results["validation"] = _score_counts(counts, final.validation_decisions, final)
            cases = expand_histogram(
                counts.stage1 if results["validation"]["stage1"] else counts.patient
            )
        if final.validation_by_site:
            results["validation_by_site"] = {
                site: _score_counts(site_counts, final.decisions_by_site.get(site), final)
                for site, site_counts in final.validation_by_site.items()
            }
        if not plan.config.score_test:
            return RunEvaluation(results, cases=cases)
        query = SiteQuery(self.grid, tuple(plan.offers), plan.config)
        test_metrics = query.collect_test_metrics(self.run_directory / "model")
        if test_metrics.answers:
            results["test_by_site"] = test_metrics.answers
        return RunEvaluation(results, cases=cases, notes=test_metrics.notes)


def _score_counts(
    counts: ValidationCounts, decisions: DecisionCounts | None, final: FinalEvaluation
) -> Endpoints:
    return cast(Endpoints, score_pooled_endpoints(counts, final.thresholds, decisions))


def _restrict_to_labels(plan: HubPlan) -> HubPlan:
    """The network is fixed at the start, so a late site's labels add nothing to it."""
    labels = AvailableLabels.from_sites(
        info.teaches for site, info in plan.offers.items() if site not in plan.late_sites
    )
    config, notes = labels.restrict_config(plan.config)
    if config.privacy.unit != "none":
        unit_count = plan.data["patients" if config.privacy.unit == "patient" else "slices"]
        check_delta(config.privacy, unit_count)
    return plan.model_copy(update={"config": config, "notes": (*plan.notes, *notes)})
