"""The charts of a study's report."""

import numpy as np
import pandas as pd

from fedmaf_flwr.evaluation.scans import select_labelled_slices
from fedmaf_flwr.report.charts import count_detections
from fedmaf_flwr.report.page import read_table
from fedmaf_flwr.report.plotting import (
    PALETTE,
    Chart,
    ForestRow,
    create_axes,
    create_round_axes,
    plot_forest,
    render_chart,
)
from fedmaf_flwr.study.manifest import Table
from fedmaf_flwr.study.result_table import NumericCell, ResultTable, TableRow
from fedmaf_flwr.study.results import StudyResults
from fedmaf_flwr.study.tables import BASELINE_PREFIX

_MAX_FOREST_COLUMNS = 2


def plot_forests(table: ResultTable) -> list[Chart]:
    """Plot the first columns of `table` that have intervals, or its first metric at each site."""
    rows_by_site: dict[str, list[TableRow]] = {}
    for row in table.rows:
        rows_by_site.setdefault(str(row.get("Site", "")), []).append(row)
    charts = []
    for site, rows in rows_by_site.items():
        forests = {heading: _build_forest_rows(rows, heading) for heading in table.headings}
        headings = [
            heading
            for heading, forest in forests.items()
            if len(forest) > 1 and (site or any(item.interval for item in forest))
        ]
        for heading in headings[: 1 if site else _MAX_FOREST_COLUMNS]:
            title = f"{heading} at site {site}" if site else heading
            reference = 0 if heading == "Difference" else None
            charts.append(plot_forest(forests[heading], title, heading, reference))
    return charts


def _build_forest_rows(rows: list[TableRow], heading: str) -> list[ForestRow]:
    forest_rows = []
    for row in rows:
        if isinstance(cell := row.get(heading), NumericCell):
            name = str(row["Method"]) + (f" − {row['Against']}" if "Against" in row else "")
            name = ", ".join([name, *(str(row[k]) for k in ("Subtype", "Measure") if k in row)])
            is_baseline = name.startswith(BASELINE_PREFIX)
            forest_rows.append(ForestRow(name, cell.mean, cell.interval, is_baseline))
    return forest_rows


def plot_curves(table: Table, results: StudyResults) -> list[Chart]:
    """Plot the ROC curve and the validation AUROC of the first seed of each row of `table`.

    The predictions and the rounds are read from `results`.
    """
    first_pools = {
        row.name: pools[0]
        for row in table.rows
        if row.is_compared and len(pools := next(iter(results.get_pools(row).values()), [])) == 1
    }
    roc_axes = create_axes("1 − specificity", "Sensitivity")
    round_axes = create_round_axes("Validation AUROC")
    legend = []
    for (name, pool), colour in zip(first_pools.items(), PALETTE, strict=False):
        slices = select_labelled_slices(pool.predictions)
        if slices["label"].nunique() == 2:
            true_positive_rate, false_positive_rate = (
                np.append(counts / counts[0], 0) for counts in count_detections(slices)
            )
            roc_axes.plot(false_positive_rate, true_positive_rate, color=colour, linewidth=1.2)
        history = pd.concat(read_table(run.directory / "rounds.csv") for run in pool.runs)
        if not history.empty:
            auroc = history.groupby("round")["validation_auroc"].mean()
            round_axes.plot(auroc.index, auroc, "o-", color=colour, linewidth=1.2, markersize=2)
        legend.append((name, colour))
    titles = {"ROC curve, first seed": roc_axes, "Validation by round, first seed": round_axes}
    return [
        render_chart(axes, title, tuple(legend)) for title, axes in titles.items() if axes.lines
    ]
