"""The rows of rounds.csv and sites.csv."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.federation.aggregation import Aggregate, normalize_weights
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.server.reply_validation import ReplyValidationResult
from fedmaf_flwr.storage.files import write_csv

ROUNDS_FILE, SITES_FILE = "rounds.csv", "sites.csv"


class RoundRow(FrozenModel):
    round: int
    seconds: float
    train_slices: int | None  # Under privacy, sites release neither this nor the loss.
    train_loss: float | None
    bytes_down: int
    bytes_up: int
    sites_used: int
    validation_auroc: float | None = None
    validation_average_precision: float | None = None

    @classmethod
    def from_results(
        cls, number: int, seconds: float, results: Sequence[ReplyValidationResult]
    ) -> Self:
        """Summarize round `number`, which took `seconds`, from its sites' `results`."""
        reports = [result.report for result in results if result.report]
        metrics = [report.training for report in reports if report.training]
        loss_sum = sum(site.loss * site.slices for site in metrics)
        return cls(
            round=number,
            seconds=round(seconds, 3),
            train_slices=sum(site.slices_seen for site in metrics) if metrics else None,
            train_loss=loss_sum / sum(site.slices for site in metrics) if metrics else None,
            bytes_down=sum(result.bytes_down for result in results),
            bytes_up=sum(result.bytes_up for result in results),
            sites_used=sum(result.has_trained for result in results),
        )


class SiteRow(FrozenModel):
    round: int
    site: str
    status: Literal["used", "scored only", "budget spent", "refused"]
    reason: str = ""
    slices: int | None = None
    share: float | None = None  # p_k
    weight: float | None = None
    divergence: float | None = None
    train_loss: float | None = None
    seconds: float | None = None
    bytes_down: int
    bytes_up: int
    hardware: str = ""
    epsilon_spent: float | None = None  # In this run so far.

    @classmethod
    def from_result(cls, result: ReplyValidationResult) -> Self:
        """Describe one site's `result`, without the columns that aggregation fills."""
        row = cls(
            round=result.request.round,
            site=result.site,
            status="refused",
            reason=result.reason,
            bytes_down=result.bytes_down,
            bytes_up=result.bytes_up,
        )
        if not (report := result.report):
            return row
        untrained_status = "budget spent" if report.budget_spent else "scored only"
        columns = {
            "status": "used" if result.has_trained else untrained_status,
            "seconds": report.seconds,
            "hardware": report.hardware,
            "epsilon_spent": report.epsilon_spent,
            "train_loss": report.training.loss if report.training else None,
        }
        return row.model_copy(update=columns)

    @property
    def refusal_message(self) -> str:
        return f"Round {self.round}: site {self.site} was refused ({self.reason})."


def build_site_rows(
    results: Sequence[ReplyValidationResult], aggregate: Aggregate, federation: Federation
) -> tuple[SiteRow, ...]:
    """Describe a round's `results` with their weights in `aggregate`, in `federation` order."""
    rows = {result.site: SiteRow.from_result(result) for result in results}
    used_sites = sorted(result.site for result in results if result.has_trained)
    slice_counts = [federation.sites[site].slices for site in used_sites]
    columns = {
        "share": normalize_weights(slice_counts),
        "weight": aggregate.weights,
        "divergence": aggregate.divergences,
    }
    for index, site in enumerate(used_sites):
        cells = {name: float(cells[index]) for name, cells in columns.items() if cells is not None}
        rows[site] = rows[site].model_copy(update={"slices": slice_counts[index], **cells})
    return order_site_rows(rows.values(), federation)


def order_site_rows(rows: Iterable[SiteRow], federation: Federation) -> tuple[SiteRow, ...]:
    """Return each site's last row among `rows`, in the order in which `federation` lists them."""
    rows_by_site = {row.site: row for row in rows}
    return tuple(rows_by_site[site] for site in federation.sites if site in rows_by_site)


def select_refused_rows(rows: Iterable[SiteRow]) -> list[SiteRow]:
    """Return the `rows` whose reply was refused."""
    return [row for row in rows if row.status == "refused"]


def write_history(
    run_directory: Path, round_rows: Iterable[RoundRow], site_rows: Iterable[SiteRow]
) -> None:
    """Write `round_rows` and `site_rows` to the two CSV files in `run_directory`."""
    write_csv(run_directory / SITES_FILE, list(SiteRow.model_fields), map(dict, site_rows))
    write_csv(run_directory / ROUNDS_FILE, list(RoundRow.model_fields), map(dict, round_rows))
