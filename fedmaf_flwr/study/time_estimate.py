"""Estimating the time that a study has left, from the rounds and runs timed so far."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class RunTiming:
    """The progress of one run in this launch. Times are seconds on one monotonic clock."""

    configuration: str  # Runs with the same value have rounds of the same duration.
    round_cost: float  # Proportional to the computation in one round.
    planned_rounds: int
    start_time: float | None = None
    end_time: float | None = None
    resumed_rounds: int | None = None  # The rounds that earlier launches ran.
    round_seconds: list[float] = field(default_factory=list)
    last_round_time: float | None = None

    def record_rounds(self, round_seconds: Sequence[float], now: float) -> None:
        """Record `round_seconds`, the durations of all rounds finished by the time `now`.

        The first call holds only the resumed rounds.
        """
        if self.resumed_rounds is None:
            self.resumed_rounds = len(round_seconds)
        new_round_seconds = list(round_seconds[self.resumed_rounds :])
        if len(new_round_seconds) > len(self.round_seconds):
            self.round_seconds, self.last_round_time = new_round_seconds, now

    @property
    def remaining_rounds(self) -> int:
        return self.planned_rounds - (self.resumed_rounds or 0) - len(self.round_seconds)

    @property
    def steady_round_seconds(self) -> float | None:
        """The median round, without the first, which also starts the workers."""
        if len(self.round_seconds) > 1:
            return statistics.median(self.round_seconds[1:])
        return self.round_seconds[0] if self.round_seconds and self.end_time is not None else None


def estimate_remaining_seconds(
    timings: Sequence[RunTiming], slot_count: int, now: float
) -> float | None:
    """Return the seconds from `now` until all `timings` end, with `slot_count` runs at a time.

    Every planned round is assumed to run. Returns None until a round's duration is known.
    """
    rates: dict[str, list[float]] = {}
    startup_times, shutdown_times = [], []
    for timing in timings:
        round_seconds = timing.steady_round_seconds
        if round_seconds is None or timing.start_time is None or timing.last_round_time is None:
            continue
        rates.setdefault(timing.configuration, []).append(round_seconds / timing.round_cost)
        training_seconds = round_seconds * len(timing.round_seconds)
        startup_times.append(max(0, timing.last_round_time - timing.start_time - training_seconds))
        if timing.end_time is not None:
            shutdown_times.append(timing.end_time - timing.last_round_time)
    if not rates:
        return None
    rate_by_configuration = {name: statistics.median(values) for name, values in rates.items()}
    default_rate = statistics.median(rate_by_configuration.values())
    # The first run also decodes the scans, so the lower median is nearer to the later runs.
    startup_seconds = statistics.median_low(startup_times)
    # Until a run has ended, its final evaluation and report are assumed to cost a start-up.
    shutdown_seconds = statistics.median(shutdown_times) if shutdown_times else startup_seconds

    slot_end_times = [0.0] * slot_count
    for timing in timings:
        if timing.end_time is not None:
            continue
        rate = rate_by_configuration.get(timing.configuration, default_rate)
        seconds = timing.remaining_rounds * timing.round_cost * rate + shutdown_seconds
        if timing.last_round_time is not None:
            seconds -= now - timing.last_round_time
        else:
            seconds += startup_seconds - (
                0 if timing.start_time is None else now - timing.start_time
            )
        heapq.heapreplace(slot_end_times, slot_end_times[0] + max(0, seconds))
    return max(slot_end_times)
