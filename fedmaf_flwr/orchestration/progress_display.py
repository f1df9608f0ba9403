"""The display of a run's progress: a live bar on a terminal, and plain lines elsewhere."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fedmaf_flwr.report.console import print_headline_metrics
from fedmaf_flwr.report.statements import describe_privacy_guarantee, describe_rounds, list_caveats
from fedmaf_flwr.report.summary import RunSummary
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.server.history import RoundRow
from fedmaf_flwr.terminal import create_console
from fedmaf_flwr.text import escape_text


class PlainProgressDisplay:
    """An event listener that prints one line for each message and each finished round."""

    def __init__(self) -> None:
        self.console = create_console()
        self._round_count: int | None = None

    def __call__(self, event: Event) -> None:
        if event.kind == "info":
            self.console.print(event.text)
        elif event.kind == "warning":
            self.console.print(f"Warning: {event.text}", style="yellow")
        elif event.kind == "rounds":
            # The first such event holds the rounds of earlier launches.
            if self._round_count is not None and len(event.rounds) > self._round_count:
                self.console.print(self._format_round(event))
            self._round_count = len(event.rounds)

    def _format_round(self, event: Event) -> str:
        row = event.rounds[-1]
        return _join_fields(
            f"Round {row.round}/{event.planned}",
            "" if row.train_loss is None else f"loss {row.train_loss:.3f}",
            _format_validation(event.rounds),
            f"{row.seconds:.1f} s",
            _estimate_remaining_time(event),
        )


class LiveProgressDisplay(PlainProgressDisplay):
    """An event listener that also shows the current stage and round in a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress(
            SpinnerColumn("line" if self.console.options.ascii_only else "dots"),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[metrics]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
        )
        self._task_id = self.progress.add_task("Starting", total=None, metrics="")

    def __call__(self, event: Event) -> None:
        if event.kind == "stage":
            self.progress.update(self._task_id, description=escape_text(event.text))
        elif event.kind == "rounds":
            self.progress.update(
                self._task_id,
                description=f"Round {min(len(event.rounds) + 1, event.planned)}/{event.planned}",
                completed=len(event.rounds),
                total=event.planned + 0.01,  # The spinner must continue during the evaluation.
                metrics=_join_fields(
                    _format_validation(event.rounds), _estimate_remaining_time(event)
                ),
            )
        super().__call__(event)

    def _format_round(self, event: Event) -> str:
        return super()._format_round(event).removesuffix(f"  {_estimate_remaining_time(event)}")


@contextmanager
def open_progress_display() -> Iterator[EventListener]:
    """Yield the event listener that suits standard output."""
    if not create_console().is_terminal:
        yield PlainProgressDisplay()
        return
    display = LiveProgressDisplay()
    with display.progress:
        yield display


def print_result(summary: RunSummary, report_path: Path) -> None:
    """Print the headline metrics and caveats of `summary`, and `report_path`."""
    console = create_console()
    console.print(f"\n{describe_rounds(summary)}")
    print_headline_metrics(summary)
    for claim, consequence in list_caveats(summary):
        console.print(f"{claim} {consequence}", style="yellow")
    if summary["privacy"]["unit"] != "none":
        console.print(describe_privacy_guarantee(summary))
    console.print(f"Report: {report_path}")


def format_remaining_time(seconds: float) -> str:
    """Return `seconds` as text such as "12 min left"."""
    if seconds < 90:
        return f"{seconds:.0f} s left"
    return f"{seconds / 60:.0f} min left" if seconds < 5400 else f"{seconds / 3600:.1f} h left"


def _join_fields(*fields: str) -> str:
    return "  ".join(filter(None, fields))


def _format_validation(rounds: Sequence[RoundRow]) -> str:
    for row in reversed(rounds):
        if row.validation_auroc is not None:
            return f"validation AUROC {row.validation_auroc:.3f} (round {row.round})"
    return ""


def _estimate_remaining_time(event: Event) -> str:
    """Assumes no early stop. The first round is excluded, since it includes start-up."""
    remaining_rounds = event.planned - len(event.rounds)
    if len(event.rounds) < 2 or not remaining_rounds:
        return ""
    round_seconds = statistics.median(row.seconds for row in event.rounds[1:][-5:])
    return format_remaining_time(remaining_rounds * round_seconds)
