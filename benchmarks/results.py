"""results.json, which holds every repetition so far, and its Markdown tables."""

import statistics
from typing import Any

from pydantic import BaseModel

from benchmarks.frameworks import FRAMEWORKS
from benchmarks.task import Timings
from fedmaf_flwr.report.markup import escape_markdown, format_markdown_table


class Repetition(BaseModel):
    framework: str
    total_seconds: float  # With start-up and warm-up.
    timings: Timings = {}
    failure: str = ""


class BenchmarkResults(BaseModel):
    setup: dict[str, Any]  # Repetitions are comparable only if this is equal.
    repetitions: list[Repetition] = []

    def list_successes(self, name: str) -> list[Repetition]:
        """Return the repetitions of the framework `name` that did not fail."""
        return [item for item in self.repetitions if item.framework == name and not item.failure]

    def list_values(self, name: str, key: str) -> list[float]:
        """Return the timing `key` of each successful repetition of the framework `name`."""
        return [item.timings[key] for item in self.list_successes(name) if key in item.timings]

    def compute_median_seconds(self, name: str) -> float:
        """Return the median duration of a round of the framework `name`."""
        return statistics.median(self.list_values(name, "seconds"))

    def find_fastest_peer(self) -> str | None:
        """Return the name of the peer with the shortest round, or None if none has succeeded."""
        peers = [name for name in FRAMEWORKS if FRAMEWORKS[name].is_peer]
        return min(
            filter(self.list_successes, peers), key=self.compute_median_seconds, default=None
        )


def format_results(results: BenchmarkResults) -> str:
    """Return the setup, the tables and the failures in `results`, as Markdown."""
    setup = results.setup
    last_repetitions = {item.framework: item for item in results.repetitions}.values()
    blocks = [
        escape_markdown(f"{setup['hardware']}. {setup['versions']}."),
        escape_markdown(f"{setup['workload']}. Settings: {setup['overrides']}"),
        _format_round_table(results),
        _format_overhead_table(results),
        "`python -m benchmarks.step` times each optimisation of the training step.",
        *(
            escape_markdown(f"{FRAMEWORKS[item.framework].label} failed: {item.failure}")
            for item in last_repetitions
            if item.failure
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _format_round_table(results: BenchmarkResults) -> str:
    rows = [
        ["Framework", "Seconds a round", "Range", "Repetitions", "ms a slice", "Ratio to FedMAF"]
    ]
    names = [name for name in FRAMEWORKS if results.list_values(name, "seconds")]
    medians = {name: results.compute_median_seconds(name) for name in names}
    for name in sorted(names, key=medians.__getitem__):
        rows.append(
            [
                FRAMEWORKS[name].label,
                *_format_statistics(results.list_values(name, "seconds"), 1),
                f"{1000 * medians[name] / results.setup['train_slices']:.1f}",
                f"{medians[name] / medians['ours']:.2f}" if "ours" in medians else "",
            ]
        )
    return format_markdown_table(rows)


def _format_overhead_table(results: BenchmarkResults) -> str:
    data, messages = "Data pipeline, ms a slice", "Messages, seconds a round"
    values = {
        (data, "DataLoader"): results.list_values("plain", "loader_ms"),
        (data, "FedMAF's batches"): results.list_values("plain", "batch_pipeline_ms"),
        (messages, "Stock Flower, no training"): results.list_values("flower", "message_seconds"),
        (messages, "FedMAF, a few 64 px slices"): results.list_values(
            "messages", "message_seconds"
        ),
    }
    for name in ("flower", "flower-tuned", "pfl", "pfl-bfloat16", "ours"):
        values["Scheduling: available ÷ used core seconds", FRAMEWORKS[name].label] = [
            results.setup["cores"] * item.timings["seconds"] / item.timings["core_seconds"]
            for item in results.list_successes(name)
        ]
    rows = [[*labels, *_format_statistics(samples, 2)] for labels, samples in values.items()]
    return format_markdown_table(
        [["Overhead", "Framework", "Median", "Range", "Repetitions"], *rows]
    )


def _format_statistics(values: list[float], decimal_places: int) -> list[str]:
    if not values:
        return ["not measured", "", "0"]
    low, median, high = (
        f"{value:.{decimal_places}f}"
        for value in (min(values), statistics.median(values), max(values))
    )
    return [median, f"{low}–{high}", str(len(values))]
