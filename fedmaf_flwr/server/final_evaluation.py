"""The steps after the last round: thresholds, each site's accuracy, and personalized models."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.evaluation.decisions import DecisionCounts
from fedmaf_flwr.evaluation.distribution import REFERENCE_RANGE, ImageRange
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import Thresholds, choose_thresholds, withhold_thresholds
from fedmaf_flwr.federation.protocol import OutgoingRequest, PersonalModelSettings, StateReference
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.server.checkpoint import Checkpoint, FinalEvaluation
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.server.history import SiteRow, order_site_rows, select_refused_rows
from fedmaf_flwr.server.model_selection import RoundValidation, should_stop_early
from fedmaf_flwr.server.reply_validation import ReplyValidationResult

Results = Sequence[ReplyValidationResult]


@dataclass(frozen=True)
class FinalEvaluator:
    """Evaluates the model that a `checkpoint` selects, through `collect_replies`."""

    federation: Federation
    config: Config
    checkpoint: Checkpoint
    collect_replies: Callable[[Iterable[OutgoingRequest]], Results]
    emit_event: EventListener

    def evaluate_run(
        self,
        results: Results,
        last: RoundValidation,
        best: RoundValidation | None,
        is_budget_spent: bool,
    ) -> FinalEvaluation:
        """Evaluate the `best` round, or else the `last`, whose validation came with `results`.

        `is_budget_spent` says whether the privacy budget ended the run.
        """
        federation, selected = self.federation, best or last
        model = self.checkpoint.get_model(selected.round)
        round_input = RoundInput(last.round + 1, federation, model, {})
        pooled = ValidationCounts.merge_counts(selected.counts.values())
        if federation.recipe.privacy:
            thresholds = self._read_initial_thresholds() or withhold_thresholds()
        else:
            thresholds = choose_thresholds(pooled, self.config.target_sensitivity)

        accuracy_results = self._collect_accuracy(round_input, thresholds)
        reports = {result.site: result.report for result in accuracy_results if result.report}
        decisions = {
            site: report.validation_decisions
            for site, report in reports.items()
            if report.validation_decisions
        }
        # A site that reports no range is assumed to lie within that of the public cohorts.
        image_range = ImageRange.merge_ranges(
            [
                (reports[site].image_range if site in reports else None) or REFERENCE_RANGE
                for site in federation.sites
            ]
        )
        settings = PersonalModelSettings(
            thresholds=thresholds,
            target_sensitivity=self.config.target_sensitivity,
            image_range=image_range,
        )
        personal_results = self._save_personal_models(round_input, selected.round, settings)

        all_results = (*personal_results, *accuracy_results, *results)
        rows = [SiteRow.from_result(result) for result in all_results]
        return FinalEvaluation(
            last_row=last.add_metrics(self.checkpoint.progress.rounds[-1]),
            refused=order_site_rows(select_refused_rows(rows), federation),
            best_round=selected.round,
            out_of_patience=should_stop_early(best, last.round, self.config.patience),
            out_of_budget=is_budget_spent,
            validation=pooled,
            validation_by_site={} if federation.secure_aggregation else selected.counts,
            decisions_by_site=decisions,
            thresholds=thresholds,
            validation_decisions=DecisionCounts.merge_counts(list(decisions.values())),
            image_range=image_range,
            client_accuracy={
                site: report.accuracy
                for site, report in reports.items()
                if report.accuracy is not None
            },
            personalized_sites=tuple(result.site for result in personal_results if result.reply),
            epsilon_spent={row.site: row.epsilon_spent for row in rows if row.epsilon_spent},
            bytes_down=sum(row.bytes_down for row in rows),
            bytes_up=sum(row.bytes_up for row in rows),
        )

    def _read_initial_thresholds(self) -> Thresholds | None:
        """A calibrated initial model's thresholds apply to other scores than its network's."""
        if self.config.initial_model is None:
            return None
        from fedmaf_flwr.model.saved import read_model_description  # It imports torch.

        description = read_model_description(self.config.initial_model)
        return None if description.calibration else description.thresholds

    def _collect_accuracy(self, round_input: RoundInput, thresholds: Thresholds) -> Results:
        if self.federation.recipe.privacy:  # Accuracy is measured on training slices.
            return []
        self.emit_event(Event(kind="stage", text="Measuring each site's accuracy"))
        sites = self.federation.sites
        return self.collect_replies(
            round_input.build_request(
                site, thresholds=thresholds, validate_model=bool(sites[site].validation_slices)
            )
            for site in sorted(sites, key=lambda site: -sites[site].slices)
            if sites[site].gives_accuracy
        )

    def _save_personal_models(
        self, round_input: RoundInput, best_round: int, settings: PersonalModelSettings
    ) -> Results:
        """A site that had not trained by `best_round` has no model of its own."""
        progress = self.checkpoint.progress
        if not progress.is_personalized:
            return []
        self.emit_event(Event(kind="stage", text="Saving each site's own model"))
        return self.collect_replies(
            round_input.build_request(
                site, personal_model=settings, state=StateReference(last_round=states.best_round)
            )
            for site, states in progress.find_site_states(best_round).items()
            if states.best_round
        )
