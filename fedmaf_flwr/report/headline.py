"""The tables that summarize a model's metrics: overall beside the baselines, and by site."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fedmaf_flwr.report.formatting import (
    format_count,
    format_label,
    format_number,
    format_with_interval,
)
from fedmaf_flwr.report.summary import Endpoints, EvaluationResults, Metrics
from fedmaf_flwr.scans.subtypes import SUBTYPES

ScoredPart = Literal["test", "validation"]
TextTable = list[tuple[str, ...]]  # The first row holds the headings.
# Titles to paths in the endpoints. The last key of a path names the metric.
MetricPaths = Mapping[str, tuple[str, ...]]

SLICE_METRICS: MetricPaths = {
    "Slice AUROC": ("stage1", "auroc"),
    "Average precision": ("stage1", "average_precision"),
    "Sensitivity": ("stage1", "sensitivity"),
    "Specificity": ("stage1", "specificity"),
    "Accuracy": ("stage1", "accuracy"),
    "Patient AUROC": ("patient", "auroc"),
    "Subtype macro F1": ("stage2", "macro_f1"),
    "Dice on bleeds": ("segmentation", "dice"),
}
PATIENT_METRICS: MetricPaths = {
    "Patient AUROC": ("patient", "auroc"),
    "Patient average precision": ("patient", "average_precision"),
    "Patient sensitivity": ("patient", "sensitivity"),
    "Patient specificity": ("patient", "specificity"),
    "Subtype macro F1, by scan": ("scan_subtypes", "macro_f1"),
}
MAIN_METRICS: MetricPaths = {**SLICE_METRICS, **PATIENT_METRICS}
ALL_METRICS: MetricPaths = {
    **MAIN_METRICS,
    "Slice precision": ("stage1", "precision"),
    "Slice F1": ("stage1", "f1"),
    **{f"{format_label(name)} F1": ("stage2", "classes", name, "f1") for name in SUBTYPES},
    "Six-category macro F1": ("six_categories", "macro_f1"),
    "Pooled Dice": ("segmentation", "pooled_dice"),
}
BASELINES = {"metadata_only": "Metadata only", "always_no": "Always “no”"}


@dataclass(frozen=True)
class SiteResults:
    """The endpoints of each site's patients in `part`, from the worst site to the best."""

    part: ScoredPart
    endpoints: dict[str, Endpoints]

    @property
    def title(self) -> str:
        return f"{self.part.capitalize()} patients by site, worst first"


def get_scored_part(summary: EvaluationResults) -> ScoredPart | None:
    """Return the patients that the overall metrics of `summary` describe, if it has any."""
    return "test" if summary.get("test") else "validation" if summary.get("validation") else None


def get_baseline(endpoints: Endpoints, name: str) -> Metrics:
    """Return the stage 1 metrics of the baseline `name` in `endpoints`, or {} if it has none."""
    return dict(endpoints.get("baselines", {}).get(name, {}))


def get_metric_group(endpoints: Endpoints, path: tuple[str, ...]) -> Metrics:
    """Return the group in `endpoints` that holds the metric at `path`, or {} if it is absent."""
    group: Any = endpoints
    for key in path[:-1]:
        group = group.get(key) or {}
    return dict(group)


def count_cases(metrics: Metrics) -> tuple[int, int]:
    """Return the number of cases, and of positive cases, behind the detection `metrics`."""
    counts = metrics["counts"]
    return sum(counts.values()), counts["true_positives"] + counts["false_negatives"]


def build_headline_table(summary: EvaluationResults) -> TextTable:
    """Return the main metrics of `summary` beside its baselines, or [] if it has no scores."""
    part = get_scored_part(summary)
    if part is None:
        return []
    endpoints = summary[part]
    baselines = {
        title: metrics
        for name, title in BASELINES.items()
        if (metrics := get_baseline(endpoints, name))
    }
    model_heading = "Model (95% interval)" if has_intervals(endpoints) else "Model"
    rows: TextTable = [("Metric", model_heading, *baselines)]
    for title, path in (SLICE_METRICS if endpoints["stage1"] else PATIENT_METRICS).items():
        if metrics := get_metric_group(endpoints, path):
            baseline_cells = (
                format_number(baseline[path[-1]] if path[0] == "stage1" else None)
                for baseline in baselines.values()
            )
            rows.append((title, format_with_interval(metrics, path[-1]), *baseline_cells))
    return rows


def has_intervals(endpoints: Endpoints) -> bool:
    """Return whether `endpoints` were bootstrapped, which takes the scores of each patient."""
    return any(key.endswith("_interval") and value for key, value in endpoints["patient"].items())


def list_site_results(summary: EvaluationResults) -> list[SiteResults]:
    """Return the results by site in `summary`: those of test patients, then of validation ones."""
    by_part: dict[ScoredPart, dict[str, Endpoints] | None] = {
        "test": summary.get("test_by_site"),
        "validation": summary.get("validation_by_site"),
    }
    return [
        SiteResults(part, dict(sorted(by_site.items(), key=lambda item: _rank_site(item[1]))))
        for part, by_site in by_part.items()
        if by_site
    ]


def list_personalized_results(summary: EvaluationResults) -> list[tuple[str, dict[str, Endpoints]]]:
    """Return each site in `summary` that has its own model, worst first, with two columns.

    They hold the endpoints of that model and of the global model, on the same patients.
    """
    part = get_scored_part(summary)
    if part == "test":
        own, shared = summary.get("personalized_test_by_site"), summary.get("test_by_site")
    else:
        own = summary.get("personalized_validation_by_site")
        shared = summary.get("validation_by_site")
    results = []
    for site, endpoints in sorted((own or {}).items(), key=lambda item: _rank_site(item[1])):
        columns = {f"{site}: own model": endpoints}
        if part:  # Without results by site, every model was scored on all the patients.
            columns[f"{site}: global model"] = (shared or {}).get(site, summary[part])
        results.append((site, columns))
    return results


def build_site_table(endpoints_by_site: Mapping[str, Endpoints], paths: MetricPaths) -> TextTable:
    """Return a column per site in `endpoints_by_site`: its counts, then each defined metric.

    `paths` lists the metrics.
    """
    rows: TextTable = [("Metric", *endpoints_by_site)]
    for title, key in (("Patients", "patient"), ("Slices", "stage1")):
        groups = [get_metric_group(site, (key, "counts")) for site in endpoints_by_site.values()]
        if any(groups):
            cells = (
                "{:,} ({:,})".format(*count_cases(group)) if group else format_number(None)
                for group in groups
            )
            rows.append((f"{title} (positive)", *cells))
    flagged_counts = [
        endpoints["patient"].get("out_of_distribution_scans") or 0
        for endpoints in endpoints_by_site.values()
    ]
    if any(flagged_counts):
        rows.append(("Scans out of distribution", *map(format_count, flagged_counts)))
    for title, path in paths.items():
        groups = [get_metric_group(endpoints, path) for endpoints in endpoints_by_site.values()]
        if any(group.get(path[-1]) is not None for group in groups):
            rows.append((title, *(format_with_interval(group, path[-1]) for group in groups)))
    return rows


def _rank_site(endpoints: Endpoints) -> float:
    """The slice AUROC, or else the patient AUROC. A site with neither sorts last."""
    values = (endpoints["stage1"].get("auroc"), endpoints["patient"].get("auroc"))
    return next((value for value in values if value is not None), math.inf)
