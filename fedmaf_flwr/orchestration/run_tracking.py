"""Forwarding a run's rounds and results to the user's experiment tracker."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedmaf_flwr.config.schema import flatten_settings
from fedmaf_flwr.orchestration.plan import RunPlan
from fedmaf_flwr.report.summary import RunSummary
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.server.history import RoundRow
from fedmaf_flwr.tracking.redaction import select_public_settings
from fedmaf_flwr.tracking.tracker import Tracker, open_tracker

_RESULT_KEYS = (
    "test",
    "validation",
    "test_by_site",
    "validation_by_site",
    "best_round",
    "rounds_run",
)


@dataclass
class TrackedRun:
    """An event listener that also logs each round once, when its validation metrics are known."""

    tracker: Tracker
    listener: EventListener
    _rows: tuple[RoundRow, ...] = ()
    _logged_count: int = 0

    def emit_event(self, event: Event) -> None:
        """Forward `event` to the listener, and log all its rounds but the unvalidated last."""
        self.listener(event)
        self._rows = event.rounds or self._rows
        self._log_rounds(len(self._rows) - 1)

    def log_results(self, summary: RunSummary) -> None:
        """Log the last round, and the metrics in `summary`."""
        self._log_rounds(len(self._rows))
        results = {key: value for key, value in summary.items() if key in _RESULT_KEYS}
        self.tracker.log_results(_select_numbers(flatten_settings(results)))

    def _log_rounds(self, count: int) -> None:
        for row in self._rows[self._logged_count : count]:
            self.tracker.log_round(row.round, _select_numbers(row.model_dump(exclude={"round"})))
            self._logged_count = row.round


@contextmanager
def track_run(
    run_directory: Path, plan: RunPlan, emit_event: EventListener
) -> Iterator[TrackedRun]:
    """Open the tracker that `plan` names, in `run_directory`. Its warnings go to `emit_event`."""
    with open_tracker(
        plan.config.tracking,
        run_directory,
        run_id=plan.id,
        settings=select_public_settings(plan.config),
        warn=lambda text: emit_event(Event(kind="warning", text=text)),
    ) as tracker:
        yield TrackedRun(tracker, emit_event)


def _select_numbers(values: Mapping[str, object]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
