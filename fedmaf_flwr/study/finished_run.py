"""The files of a finished run, as a study reads them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedmaf_flwr.evaluation.decisions import SUBTYPE_DECISION_COLUMNS, apply_thresholds
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.orchestration.summary import read_summary
from fedmaf_flwr.report.page import read_table
from fedmaf_flwr.report.summary import RunSummary


@dataclass(frozen=True)
class FinishedRun:
    directory: Path
    summary: RunSummary

    @cached_property
    def site_rounds(self) -> pd.DataFrame:
        """The rows of sites.csv in which a site's update was aggregated."""
        sites = read_table(self.directory / "sites.csv")
        return sites[sites["status"] == "used"]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """predictions.csv, with the decisions at this run's thresholds."""
        table = read_table(self.directory / "predictions.csv")
        if "site" not in table:  # Release 0.1 wrote neither the site nor the decisions.
            table["site"] = ""
        return apply_thresholds(table, Thresholds(**self.summary["thresholds"]))

    @cached_property
    def personalized_predictions(self) -> dict[str, pd.DataFrame]:
        """By site, the predictions of its own model, with the decisions at its own thresholds."""
        table = read_table(self.directory / "personalized_predictions.csv")
        if table.empty:
            return {}
        table = table.astype(dict.fromkeys(("bleed", "suspect", *SUBTYPE_DECISION_COLUMNS), bool))
        return {str(site): rows for site, rows in table.groupby("site")}


def read_finished_run(directory: Path, part: str) -> FinishedRun | None:
    """Return the run in `directory`, or None unless it has finished and scored `part`."""
    summary = read_summary(directory)
    if summary is None or summary["status"] != "finished" or not summary.get(part):
        return None
    return FinishedRun(directory, summary) if (directory / "predictions.csv").exists() else None
