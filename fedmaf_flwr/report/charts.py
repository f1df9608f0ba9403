"""The report's charts of training by round, of the scored cases, and of the metrics by site."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedmaf_flwr.evaluation.histogram import Histogram
from fedmaf_flwr.evaluation.metrics import FloatArray, count_at_or_above
from fedmaf_flwr.report.headline import SiteResults
from fedmaf_flwr.report.plotting import (
    BLUE,
    GREY,
    PALETTE,
    RED,
    Chart,
    ForestRow,
    create_axes,
    create_round_axes,
    plot_forest,
    render_chart,
)
from fedmaf_flwr.report.summary import Metrics

# Chart titles to the columns of rounds.csv, with their names in the legend.
_TRAINING_CHARTS = {
    "Validation": {
        "validation_auroc": "AUROC",
        "validation_average_precision": "Average precision",
    },
    "Training loss": {"train_loss": "Mean over the sites"},
}
_DETECTION_LEGEND = (("Model", BLUE), ("At the threshold", RED), ("Chance", GREY))


def plot_training_curves(rounds: pd.DataFrame, best_round: int) -> list[Chart]:
    """Plot the columns of `rounds` that have at least two values, and mark `best_round`."""
    charts = []
    for title, names in _TRAINING_CHARTS.items():
        columns = [column for column in names if column in rounds and rounds[column].count() > 1]
        if not columns:
            continue
        axes, legend = create_round_axes(), []
        for column, colour in zip(columns, PALETTE, strict=False):
            axes.plot(rounds["round"], rounds[column], color=colour, marker="o", markersize=2.5)
            legend.append((names[column], colour))
        axes.axvline(best_round, color=GREY, linestyle="--", linewidth=1)
        charts.append(render_chart(axes, title, (*legend, (f"Round {best_round}, kept", GREY))))
    return charts


def count_detections(cases: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return the true and the false positives among `cases` at each threshold, lowest first."""
    positives, negatives = Histogram.from_scores(cases["score"], cases["label"]).get_counts()
    return count_at_or_above(positives), count_at_or_above(negatives)


def plot_detection_curves(cases: pd.DataFrame, metrics: Metrics) -> list[Chart]:
    """Plot the ROC and precision-recall curves of `cases`, with the operating point of `metrics`.

    Returns [] unless both classes are present.
    """
    if cases.empty or cases["label"].nunique() < 2:
        return []
    true_positives, false_positives = count_detections(cases)
    recall = np.append(true_positives / true_positives[0], 0)
    precision = true_positives / (true_positives + false_positives)

    roc_axes = _create_unit_axes("1 − specificity", "Sensitivity")
    roc_axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    roc_axes.plot(np.append(false_positives / false_positives[0], 0), recall, color=BLUE)
    roc_axes.plot(1 - metrics["specificity"], metrics["sensitivity"], "o", color=RED)

    precision_axes = _create_unit_axes("Sensitivity (recall)", "Precision")
    precision_axes.axhline(precision[0], color=GREY, linestyle="--", linewidth=1)
    precision_axes.step(recall, np.append(precision, precision[-1]), where="post", color=BLUE)
    if metrics["precision"] is not None:
        precision_axes.plot(metrics["sensitivity"], metrics["precision"], "o", color=RED)
    return [
        render_chart(roc_axes, "ROC curve", _DETECTION_LEGEND),
        render_chart(precision_axes, "Precision and recall", _DETECTION_LEGEND),
    ]


def plot_site_aurocs(results: SiteResults) -> list[Chart]:
    """Plot the slice and the patient AUROC in `results`, each if at least two sites have it."""
    charts = []
    for title, is_by_slice in (("Slice AUROC", True), ("Patient AUROC", False)):
        rows = []
        for site, endpoints in results.endpoints.items():
            metrics = endpoints["stage1"] if is_by_slice else endpoints["patient"]
            if metrics.get("auroc") is not None:
                interval = metrics.get("auroc_interval")
                bounds = (interval["low"], interval["high"]) if interval else None
                rows.append(ForestRow(site, metrics["auroc"], bounds))
        if len(rows) > 1:
            charts.append(plot_forest(rows, f"{title} by site", title))
    return charts


def _create_unit_axes(xlabel: str, ylabel: str) -> Axes:
    axes = create_axes(xlabel, ylabel, size=(5.2, 3.9))
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return axes
