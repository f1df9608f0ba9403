"""The interface of a tracking tool's adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

PROJECT_NAME = "fedmaf"

RunOutcome = Literal["finished", "failed", "interrupted"]
Metrics = dict[str, float]


@dataclass(frozen=True)
class RunDescription:
    directory: Path  # Reserved for the tool. It may hold the files of earlier launches.
    run_id: str
    name: str
    settings: dict[str, object]


class Backend(Protocol):
    """Receives every round on every launch, and records each once. It runs in its own process."""

    def log_round(self, round_number: int, metrics: Metrics) -> None:
        """Record the `metrics` of `round_number`, unless an earlier launch did."""

    def log_results(self, last_round: int, metrics: Metrics) -> None:
        """Record the run's final `metrics` at the step `last_round`."""

    def finish_run(self, outcome: RunOutcome) -> None:
        """Flush the records, and end the tool's run with `outcome`."""
