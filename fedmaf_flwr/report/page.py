"""Writing report.html, a single file that needs no network and no scripts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import pandas as pd

from fedmaf_flwr.config.schema import flatten_settings
from fedmaf_flwr.evaluation.scans import aggregate_by_patient, select_labelled_slices
from fedmaf_flwr.report import charts, plotting, site_history
from fedmaf_flwr.report.headline import get_scored_part, list_site_results
from fedmaf_flwr.report.overlays import Overlay
from fedmaf_flwr.report.summary import EvaluationResults, RunSummary
from fedmaf_flwr.report.templating import render_summary
from fedmaf_flwr.storage.files import write_text

REPORT_FILE = "report.html"
_TEXT_COLUMNS = ("site", "status", "reason", "patient", "scan", "scan_subtypes")
_ESCAPED_FORMULA_PREFIXES = ("'=", "'+", "'-", "'@", "'\t", "'\r", "'\n")


def write_report(
    run_directory: Path,
    summary: RunSummary,
    overlays: Sequence[Overlay],
    cases: pd.DataFrame | None = None,
) -> Path:
    """Write the report of `summary`, `overlays` and the CSV files in `run_directory`.

    `cases` gives the labels and scores for the curves if there is no predictions.csv. A section
    without data is omitted. Returns the report's path.
    """
    rounds = read_table(run_directory / "rounds.csv")
    history = read_table(run_directory / "sites.csv")
    if cases is None:
        cases = _read_cases(run_directory, summary)
    page = _render_results(
        "report.html",
        summary,
        overlays,
        cases,
        training_charts=charts.plot_training_curves(rounds, summary["best_round"]),
        site_charts=site_history.plot_site_history(history),
        site_rows=site_history.summarize_sites(history, summary.get("client_accuracy") or {}),
        refusal_rows=site_history.group_rejected_replies(history),
        settings=_format_settings(summary["config"]),
    )
    write_text(run_directory / REPORT_FILE, page)
    return run_directory / REPORT_FILE


def write_evaluation_report(
    output_directory: Path, summary: Mapping[str, Any], overlays: Sequence[Overlay]
) -> Path:
    """Write the report of an evaluation's `summary` and `overlays` in `output_directory`."""
    results = cast(EvaluationResults, summary)
    cases, settings = _read_cases(output_directory, results), _format_settings(summary["model"])
    page = _render_results("evaluation.html", results, overlays, cases, settings=settings)
    write_text(output_directory / REPORT_FILE, page)
    return output_directory / REPORT_FILE


def write_shareable_report(path: Path, summary: Mapping[str, Any]) -> None:
    """Write the metrics of an evaluation's `summary` to `path`, with nothing about one patient.

    The page has no images, identifiers, data set name, file names, exclusions or notes.
    """
    keys = ("test", "thresholds", "versions", "model")
    results: dict[str, Any] = {key: summary[key] for key in keys}
    settings = _format_settings(summary["model"])
    page = _render_results(
        "shareable.html", cast(EvaluationResults, results), (), pd.DataFrame(), settings=settings
    )
    write_text(path, page)


def read_table(path: Path) -> pd.DataFrame:
    """Read the CSV file that a run wrote at `path`, or return an empty table if it is absent."""
    if not path.exists():
        return pd.DataFrame()
    # Text columns are not parsed: a site named "NA" is not missing, and "049" is not a number.
    converters = dict.fromkeys(_TEXT_COLUMNS, _unescape_cell)
    columns = pd.read_csv(path, nrows=0).columns
    na_values = {name: [""] for name in columns if name not in converters}
    return pd.read_csv(path, converters=converters, keep_default_na=False, na_values=na_values)


def _read_cases(directory: Path, summary: EvaluationResults) -> pd.DataFrame:
    """Return the labelled slices of predictions.csv, or its patients if it has no such slices."""
    part, table = get_scored_part(summary), read_table(directory / "predictions.csv")
    if part is None or table.empty:
        return pd.DataFrame()
    return select_labelled_slices(table) if summary[part]["stage1"] else aggregate_by_patient(table)


def _render_results(
    template_name: str,
    summary: EvaluationResults,
    overlays: Sequence[Overlay],
    cases: pd.DataFrame,
    **context: object,
) -> str:
    detection_charts = []
    if part := get_scored_part(summary):
        metrics = summary[part]["stage1"] or summary[part]["patient"]
        detection_charts = charts.plot_detection_curves(cases, metrics)
    return render_summary(
        template_name,
        summary,
        detection_charts=detection_charts,
        site_results=[
            (results, charts.plot_site_aurocs(results)) for results in list_site_results(summary)
        ],
        overlays=[(overlay.caption, plotting.draw_overlay(overlay)) for overlay in overlays],
        overlay_legend=(
            ("True mask", plotting.MASK_COLOUR),
            ("Predicted mask", plotting.PREDICTED_MASK_COLOUR),
        ),
        **context,
    )


def _unescape_cell(cell: str) -> str:
    """Remove the apostrophe that stops a spreadsheet from evaluating `cell` as a formula."""
    return cell[1:] if cell.startswith(_ESCAPED_FORMULA_PREFIXES) else cell


def _format_settings(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the (key, value) text of the overrides that would give `settings`."""
    return [
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for key, value in flatten_settings(dict(settings)).items()
        if key != "sha256"
    ]
