"""The round loop. One request a round has a site validate the incoming model and then train it."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.errors import RunError
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.federation.aggregation import Aggregate
from fedmaf_flwr.federation.protocol import OutgoingRequest
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.federation.strategy import FederatedStrategy
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.privacy.secure_aggregation.messages import MIN_SITES, ProtocolError
from fedmaf_flwr.server.checkpoint import Checkpoint, write_checkpoint
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.server.final_evaluation import FinalEvaluator, Results
from fedmaf_flwr.server.history import (
    RoundRow,
    SiteRow,
    build_site_rows,
    select_refused_rows,
    write_history,
)
from fedmaf_flwr.server.masked_round import MaskedRound, select_masked_strategy
from fedmaf_flwr.server.model_selection import RoundValidation, should_stop_early
from fedmaf_flwr.server.reply_validation import (
    describe_quorum_failure,
    validate_reply,
)
from fedmaf_flwr.server.transport import Transport

POOLED_SITES = "*"  # The key of counts that are known only as a sum over the sites.
_MAX_MASKING_ATTEMPTS = 3


@dataclass
class RoundLoop:
    strategy: FederatedStrategy
    federation: Federation
    transport: Transport
    config: Config
    run_directory: Path
    checkpoint: Checkpoint
    emit_event: EventListener
    # False for real sites: few may share metrics, and one that has left would block the model.
    evaluation_needs_quorum: bool = True
    # Returns the federation for a round number, if sites can join during the run.
    update_federation: Callable[[int], Federation] | None = None

    def run_rounds(self) -> None:
        """Continue from the checkpoint until the last round, an early stop or a spent budget."""
        if self.federation.secure_aggregation:
            self.strategy = select_masked_strategy(self.strategy)
        self.strategy.summary()
        self._round_start_time = time.monotonic()
        self._emit_history()
        while not self.checkpoint.progress.is_complete(self.config.rounds):
            self._commit_checkpoint(self._run_round(len(self.checkpoint.progress.rounds) + 1))

    def _run_round(self, number: int) -> Checkpoint:
        """Run round `number`. The round after the last only evaluates."""
        if self.update_federation:
            self.federation = self.update_federation(number)
        checkpoint, best = self.checkpoint, self.checkpoint.progress.best
        site_states = checkpoint.progress.find_site_states(best.round if best else 0)
        round_input = RoundInput(
            number, self.federation, checkpoint.model, checkpoint.state, site_states
        )
        is_training = number <= self.config.rounds
        if not is_training:
            self.emit_event(Event(kind="stage", text="Validating the last round"))
        masked_round = None
        if self.federation.secure_aggregation:
            masked_round, counts = self._run_masked_round(round_input, is_training)
            results: Results = list(masked_round.results.values())
        else:
            results = self._collect_replies(self._build_requests(round_input, is_training))
            counts = {
                result.site: result.report.validation
                for result in results
                if result.report and result.report.validation
            }
        previous = RoundValidation(round=number - 1, counts=counts)
        # Under privacy, selecting a round would make the model depend on validation patients.
        selects_round = self.config.keep == "best" and not self.federation.recipe.privacy
        # A global model with untrained tensors says nothing about the sites' own models.
        selects_round &= not checkpoint.progress.withholds_tensors
        if selects_round and previous.is_better_than(best):
            best = previous
        # Validation lags by one round, so an early stop discards this round's training.
        stops_early = should_stop_early(best, previous.round, self.config.patience)
        if is_training and not (stops_early or self._is_budget_spent(results)):
            replies = [result.reply for result in results if result.reply and result.has_trained]
            model, aggregate = (
                masked_round.build_model()
                if masked_round
                else self.strategy.aggregate_replies(round_input, replies)
            )
            return self._build_checkpoint(number, model, aggregate, results, previous, best)
        return self._run_final_evaluation(results, previous, best)

    def _run_masked_round(
        self, round_input: RoundInput, is_training: bool
    ) -> tuple[MaskedRound, dict[str, ValidationCounts]]:
        """Return the round's sum and its pooled counts. Repeat it after too many dropouts."""
        for attempt in itertools.count(1):
            results = self._collect_replies(self._build_requests(round_input, is_training))
            by_site = {result.site: result for result in results}
            masked = MaskedRound(self.strategy, round_input, self.transport, by_site)
            with_update = is_training and not self._is_budget_spent(results)
            try:
                validation = masked.sum_inputs(with_update=with_update)
            except ProtocolError as error:
                text = f"Round {round_input.number} cannot be summed: {error}." + "".join(
                    f"\n  Site {site}: {reason}." for site, reason in masked.failures.items()
                )
                if masked.has_dropouts and attempt < _MAX_MASKING_ATTEMPTS:
                    self.emit_event(Event(kind="warning", text=f"{text}\nRepeating the round."))
                    continue
                if with_update:
                    raise RunError(text) from None
                self.emit_event(Event(kind="warning", text=text))  # The model does not need it.
                return masked, {}
            self._check_replies(list(masked.results.values()), masked.failures)
            break
        return masked, {POOLED_SITES: validation} if validation else {}

    def _build_requests(
        self, round_input: RoundInput, is_training: bool
    ) -> Iterator[OutgoingRequest]:
        validate_model, idle_sites = round_input.number > 1, list(self.federation.sites)
        if is_training:
            for outgoing in self.strategy.build_training_requests(
                round_input, validate_model=validate_model
            ):
                idle_sites.remove(outgoing.request.site)
                yield outgoing
        if validate_model:
            yield from round_input.build_validation_requests(idle_sites)

    def _collect_replies(self, requests: Iterable[OutgoingRequest]) -> Results:
        """Send `requests`, and return their results by site. Raises RunError below the quorum."""
        exchanges = self.transport.send_requests(requests)
        results = [validate_reply(exchange, self.federation) for exchange in exchanges]
        results.sort(key=lambda result: result.site)
        self._check_replies(results, self.federation.sites)
        return results

    def _check_replies(self, results: Results, warned_sites: Collection[str]) -> None:
        """Warn of each failure among `warned_sites`, and raise RunError below the quorum."""
        refused_rows = select_refused_rows(map(SiteRow.from_result, results))
        for row in refused_rows:
            if row.site in warned_sites:
                self.emit_event(Event(kind="warning", text=row.refusal_message))
        counted: Results = [result for result in results if result.request.rule]
        if not counted and self.evaluation_needs_quorum:
            counted = results
        usable_count = sum(result.reply is not None for result in counted)
        if failure := describe_quorum_failure(self.config.quorum, usable_count, len(counted)):
            progress = self.checkpoint.progress
            write_history(self.run_directory, progress.round_rows, (*progress.sites, *refused_rows))
            raise RunError(
                f"Round {refused_rows[0].round} got {usable_count} usable replies from "
                f"{len(counted)} sites, and {failure}. sites.csv has the reasons."
            )

    def _is_budget_spent(self, results: Results) -> bool:
        """Return whether the sites with privacy budget left are too few for a quorum or a sum."""
        sampled = [result for result in results if result.request.rule]
        trained_count = sum(result.has_trained for result in sampled)
        is_any_spent = any(result.report and result.report.budget_spent for result in sampled)
        if self.federation.secure_aggregation and is_any_spent and trained_count < MIN_SITES:
            return True
        return bool(describe_quorum_failure(self.config.quorum, trained_count, len(sampled)))

    def _build_checkpoint(
        self,
        number: int,
        model: FlatWeights,
        aggregate: Aggregate,
        results: Results,
        previous: RoundValidation,
        best: RoundValidation | None,
    ) -> Checkpoint:
        start_time, self._round_start_time = self._round_start_time, time.monotonic()
        row = RoundRow.from_results(number, self._round_start_time - start_time, results)
        site_rows = build_site_rows(results, aggregate, self.federation)
        progress = self.checkpoint.progress.append_round(row, site_rows, previous, best)
        used_requests = [result.request for result in results if result.has_trained]
        return Checkpoint(
            progress=progress.record_site_states(used_requests),
            model=model,
            best_model=self.checkpoint.get_model(best.round) if best else None,
            state=aggregate.state,
        )

    def _run_final_evaluation(
        self, results: Results, last: RoundValidation, best: RoundValidation | None
    ) -> Checkpoint:
        progress = self.checkpoint.progress
        if not progress.rounds:
            raise RunError(
                "Retries spent the privacy budget before any round ended. Start over with --force."
            )
        evaluator = FinalEvaluator(
            self.federation, self.config, self.checkpoint, self._collect_replies, self.emit_event
        )
        final = evaluator.evaluate_run(results, last, best, self._is_budget_spent(results))
        return replace(self.checkpoint, progress=progress.model_copy(update={"closing": final}))

    def _commit_checkpoint(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self.run_directory, checkpoint)
        self.checkpoint, progress = checkpoint, checkpoint.progress
        write_history(self.run_directory, progress.round_rows, progress.site_rows)
        self._emit_history()

    def _emit_history(self) -> None:
        rows = self.checkpoint.progress.round_rows
        self.emit_event(Event(kind="rounds", rounds=rows, planned=self.config.rounds))
