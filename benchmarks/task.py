"""The workload that every framework gets, and the journal in which a peer records its work.

A peer's first round is a warm-up on one scan per site, and its second is timed. Later rounds only
transfer the weights. A round lasts from its first journal entry to the first of the next round.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedmaf_flwr.config.schema import Config, FrozenModel, Precision, Recipe
from fedmaf_flwr.data.assignment import Assignment
from fedmaf_flwr.scans.cohort import Scan, count_slices

TASK_VARIABLE = "FEDMAF_BENCH_TASK"
WARM_UP_ROUND, TIMED_ROUND = 1, 2

Part = Literal["train", "validation"]
Timings = dict[str, float]


class BenchmarkError(Exception):
    """A framework failed, or did not process the slices that it was given."""


class JournalEntry(BaseModel):
    round: int
    part: Part
    start_time: float
    seconds: float = 0
    slice_count: int = 0


class Task(FrozenModel):
    data: Path | None
    overrides: tuple[str, ...]
    config: Config
    cache_directory: Path
    assignment: Assignment
    core_count: int
    thread_count: int  # Of each worker of a peer.
    timeout_seconds: float
    # The rest is set for each repetition.
    directory: Path = Path()
    log_path: Path = Path()
    round_count: int = TIMED_ROUND + 1
    uses_fedmaf_step: bool = False
    peer_precision: Precision = "float32"

    @property
    def recipe(self) -> Recipe:
        return self.config.site_recipe

    @property
    def site_count(self) -> int:
        return len(self.assignment.sites)

    @property
    def worker_count(self) -> int:
        return max(1, min(self.site_count, self.core_count // self.thread_count))

    def get_scans(self, site_index: int, part: Part, round_number: int) -> tuple[Scan, ...]:
        """Return the scans of `part` that the site at `site_index` processes in `round_number`."""
        scans: tuple[Scan, ...] = getattr(list(self.assignment.sites.values())[site_index], part)
        return {WARM_UP_ROUND: scans[:1], TIMED_ROUND: scans}.get(round_number, ())

    def count_site_slices(self, site_index: int) -> int:
        """Return the number of training slices of the site at `site_index`."""
        return count_slices(self.get_scans(site_index, "train", TIMED_ROUND))

    def count_round_slices(self, part: Part) -> int:
        """Return the number of slices of `part` that all sites process in the timed round."""
        epoch_count = self.config.train.epochs if part == "train" else 1
        return epoch_count * count_slices(getattr(self.assignment, part))

    def check_slice_count(self, part: Part, actual: int) -> None:
        """Raise BenchmarkError unless `actual` is the expected number of slices of `part`."""
        if actual != (expected := self.count_round_slices(part)):
            raise BenchmarkError(f"it processed {actual} {part} slices, not {expected}")

    @contextmanager
    def record_entry(self, round_number: int, part: Part) -> Iterator[JournalEntry]:
        """Time the block, and append it to the journal under `round_number` and `part`."""
        entry = JournalEntry(round=round_number, part=part, start_time=time.time())
        yield entry
        entry.seconds = time.time() - entry.start_time
        with (self.directory / "journal.jsonl").open("a") as journal:
            journal.write(entry.model_dump_json() + "\n")

    def read_entries(self, round_number: int) -> list[JournalEntry]:
        """Return the complete journal entries of `round_number`."""
        path = self.directory / "journal.jsonl"
        complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = map(JournalEntry.model_validate_json, complete_lines)
        return [entry for entry in entries if entry.round == round_number]

    def read_round_seconds(self, round_number: int) -> float:
        """Return the duration of `round_number`. The next round must have started."""
        start_time, end_time = (
            min(entry.start_time for entry in self.read_entries(number))
            for number in (round_number, round_number + 1)
        )
        return end_time - start_time


@cache
def load_task() -> Task:
    """Return the task of this process, which `benchmarks.frameworks` started."""
    return Task.model_validate_json(Path(os.environ[TASK_VARIABLE]).read_bytes())
