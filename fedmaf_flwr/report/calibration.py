"""The report and the model card of a calibrated model."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from fedmaf_flwr.report.formatting import format_number
from fedmaf_flwr.report.headline import TextTable
from fedmaf_flwr.report.plotting import BLUE, GREY, RED, Chart, create_axes, render_chart
from fedmaf_flwr.report.templating import render_page

_METRICS = {
    "calibration_error": "Expected calibration error",
    "brier_score": "Brier score",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
_STAGE_COLOURS = {"before": RED, "after": BLUE}


def build_calibration_table(summary: Mapping[str, Any]) -> TextTable:
    """Return the metrics of a calibration's `summary` before and after it, headings first."""
    rows: TextTable = [("Metric", "Before", "After")]
    for level in summary["after"]:
        for key, name in _METRICS.items():
            values = (format_number(summary[stage][level][key]) for stage in _STAGE_COLOURS)
            rows.append((f"{name}, by {level}", *values))
    return rows


def render_calibration_report(summary: Mapping[str, Any]) -> str:
    """Return the HTML report of a calibration's `summary`."""
    charts = [_plot_reliability(summary, level) for level in summary["after"]]
    table = build_calibration_table(summary)
    return render_page("calibration.html", summary=summary, table=table, charts=charts)


def render_calibrated_model_card(summary: Mapping[str, Any], original_card: str) -> str:
    """Return the Markdown of a calibration's `summary`, followed by `original_card`."""
    return render_page(
        "calibrated_model_card.md",
        summary=summary,
        table=build_calibration_table(summary),
        original_card=Markup(original_card),
    )


def _plot_reliability(summary: Mapping[str, Any], level: str) -> Chart:
    axes = create_axes("Mean score", "Fraction with haemorrhage", size=(5.2, 3.9))
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    for stage, colour in _STAGE_COLOURS.items():
        bins = summary[stage][level]["bins"]
        scores, fractions, counts = (
            [entry[key] for entry in bins] for key in ("mean_score", "positive_fraction", "cases")
        )
        axes.plot(scores, fractions, color=colour, linewidth=1)
        areas = [8 + 250 * count / sum(counts) for count in counts]
        axes.scatter(scores, fractions, areas, color=colour, alpha=0.8, zorder=3)
    legend = (("Before", RED), ("After", BLUE), ("Perfect calibration", GREY))
    return render_chart(axes, f"Reliability, by {level}", legend)
