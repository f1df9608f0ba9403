"""Executing a study's runs, as many at a time as the machine's cores, memory and GPUs allow."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from fedmaf_flwr.config.overrides import format_overrides
from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.orchestration.progress_display import format_remaining_time
from fedmaf_flwr.report.formatting import format_quantity
from fedmaf_flwr.scans.cohort import count_slices
from fedmaf_flwr.server.events import Event
from fedmaf_flwr.simulation.plan import SimulationJob
from fedmaf_flwr.simulation.resources import count_concurrent_runs, detect_local_capacity
from fedmaf_flwr.simulation.run import RoundRunner, run_simulation
from fedmaf_flwr.study.configurations import ConfigurationLoader
from fedmaf_flwr.study.planning import Overrides, PlannedRun
from fedmaf_flwr.study.time_estimate import RunTiming, estimate_remaining_seconds
from fedmaf_flwr.training.device import resolve_device

_PROGRESS_INTERVAL_SECONDS = 60


class _RunCancelled(BaseException):
    """Not an Exception, so that the run's status becomes "interrupted" and not "failed"."""


def allocate_slots(runs: Sequence[PlannedRun]) -> list[Overrides]:
    """Return the overrides of each slot in which one of `runs` can execute concurrently."""
    largest = max(
        (run.config for run in runs),
        key=lambda config: config.train.batch_size * config.image_size**2,
    )
    if largest.ray.address:  # Flower uses the entire cluster for the sites of one run.
        return [{}]
    resolve_device(largest.device)
    capacity = detect_local_capacity(largest.device, largest.ray.gpus)
    slot_count = min(len(runs), count_concurrent_runs(capacity, largest))
    if capacity.gpu_memory and capacity.gpus > 1 and slot_count > 1:
        return [{"device": f"cuda:{index}"} for index in range(slot_count)]
    return [{}] * slot_count


class Scheduler:
    """Executes `runs` in `runs_directory`, one per slot at a time. A failure stops no other run."""

    def __init__(
        self,
        loader: ConfigurationLoader,
        runs_directory: Path,
        runs: Sequence[PlannedRun],
        slots: Sequence[Overrides],
        print_line: Callable[[str], None],
        run_rounds: RoundRunner,
    ) -> None:
        self._loader, self._runs_directory, self._runs = loader, runs_directory, runs
        self._print_line, self._run_rounds = print_line, run_rounds
        self._slot_count, self._free_slots = len(slots), queue.SimpleQueue[Overrides]()
        for slot in slots:
            self._free_slots.put(slot)
        # torch's generators are global, so only the training, in other processes, may overlap.
        self._process_lock = threading.Lock()
        self._cancelled = threading.Event()
        self._timings = {
            run.name: RunTiming(run.digest, self._estimate_round_cost(run), run.config.rounds)
            for run in runs
        }
        self._printed_messages: set[str] = set()
        self._last_progress_time = time.monotonic()
        self._failures: list[str] = []

    def execute_runs(self) -> list[str]:
        """Execute every run, and return the labels of those that failed."""
        earlier_children = set(psutil.Process().children())
        with ThreadPoolExecutor(self._slot_count) as pool:
            try:
                list(pool.map(self._execute_run, self._runs))
            except BaseException:
                self._cancelled.set()
                for child in set(psutil.Process().children()) - earlier_children:
                    with suppress(psutil.Error):
                        child.terminate()
                raise
        return self._failures

    def _execute_run(self, run: PlannedRun) -> None:
        slot, timing = self._free_slots.get(), self._timings[run.name]
        job = SimulationJob(
            data=self._loader.data_paths,
            run_directory=self._runs_directory / run.name,
            overrides=tuple(format_overrides(run.overrides | slot)),
            config_dir=self._loader.config_dir,
            force=False,
            concurrent_run_count=self._slot_count,
        )
        try:
            with self._process_lock:
                timing.start_time = time.monotonic()
                if self._loader.recompute_digest(run.overrides) != run.digest:
                    raise InputError(
                        "A conf, code or split file has changed since the study started. "
                        "Repeat the command to plan the study again."
                    )
                result = run_simulation(
                    job,
                    partial(self._handle_event, run),
                    self._run_rounds_unlocked,
                    self._loader.read_cohort,
                )
            if run.config.score_test and "test" not in result.summary:
                raise InputError("It has no test patient. List some, or add score_test=false.")
            outcome = f"finished after {format_quantity(result.rounds_run, 'round')}"
        except Exception as error:
            is_expected = isinstance(error, InputError | RunError)
            outcome = f"FAILED. {error if is_expected else f'{type(error).__name__}: {error}'}"
            self._failures.append(run.label)
        finally:
            self._free_slots.put(slot)
        timing.end_time = time.monotonic()
        self._print_progress(f"{run.label}: {outcome}")

    def _run_rounds_unlocked(self, *arguments: Any) -> None:
        self._process_lock.release()
        try:
            self._run_rounds(*arguments)
        finally:
            self._process_lock.acquire()

    def _handle_event(self, run: PlannedRun, event: Event) -> None:
        if self._cancelled.is_set():
            raise _RunCancelled
        if event.kind == "warning":
            self._print_line(f"Warning: {run.label}: {event.text}")
        elif event.kind == "info" and event.text not in self._printed_messages:
            self._printed_messages.add(event.text)
            self._print_line(f"{run.label}: {event.text}")
        elif event.kind == "rounds":
            now = time.monotonic()
            self._timings[run.name].record_rounds([row.seconds for row in event.rounds], now)
            if now - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS:
                self._print_progress(f"{run.label}: round {len(event.rounds)} of {event.planned}")

    def _print_progress(self, message: str) -> None:
        timings = list(self._timings.values())
        self._last_progress_time = now = time.monotonic()
        if seconds := estimate_remaining_seconds(timings, self._slot_count, now):
            bound = "at most " if any(run.config.patience for run in self._runs) else ""
            message += f" ({bound}{format_remaining_time(seconds)})"
        ended_count = sum(timing.end_time is not None for timing in timings)
        self._print_line(f"[{ended_count}/{len(timings)}] {message}")

    def _estimate_round_cost(self, run: PlannedRun) -> float:
        """Return the number of training pixels in a round of `run`."""
        slice_count = 1
        with suppress(InputError):  # The run will report it.
            slice_count = count_slices(self._loader.assign_scans(run.config).train)
        return slice_count * run.config.train.epochs * run.config.image_size**2
