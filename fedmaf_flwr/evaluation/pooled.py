"""The endpoints that the sites' summed counts allow. Without patient ids there are no intervals."""

from typing import Any

import numpy as np
import pandas as pd

from fedmaf_flwr.evaluation.bootstrap import PatientIndex, estimate_statistics
from fedmaf_flwr.evaluation.decisions import DecisionCounts
from fedmaf_flwr.evaluation.endpoints import (
    ENDPOINTS,
    build_detection_statistics,
    build_multilabel_statistics,
)
from fedmaf_flwr.evaluation.histogram import (
    Histogram,
    ValidationCounts,
    convert_bin_to_probability,
)
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.scans.subtypes import SUBTYPES


def expand_histogram(histogram: Histogram) -> pd.DataFrame:
    """Return a row per case of `histogram`, with its `label` and the `score` of its bin centre."""
    scores = [convert_bin_to_probability(index + 0.5) for index in histogram.bins]
    counts = np.array([*histogram.positives, *histogram.negatives], int)
    labels = np.repeat([True, False], len(scores))
    return pd.DataFrame({"label": labels.repeat(counts), "score": np.repeat(scores * 2, counts)})


def score_pooled_endpoints(
    counts: ValidationCounts, thresholds: Thresholds, decisions: DecisionCounts | None = None
) -> dict[str, Any]:
    """Return the endpoints of the sites' validation `counts` at `thresholds`.

    A slice's decision depends on its scan, which a histogram does not record, so the sites count
    the `decisions` themselves. Without them each score is compared with its threshold, which is
    exact when the slice threshold is not below the scan threshold, as in a private run.
    """
    if decisions and not decisions.patient.total:
        decisions = None
    endpoints: dict[str, Any] = {name: {} for name in ENDPOINTS}
    endpoints["patient"] = _score_detection(
        counts.patient, thresholds.patient, decisions.patient if decisions else None
    )
    if any(counts.stage1.positives) or not any(counts.patient.positives):
        endpoints["stage1"] = _score_detection(
            counts.stage1, thresholds.suspect_slice, decisions.stage1 if decisions else None
        )
    if counts.subtypes[SUBTYPES[0]].total:
        endpoints["stage2"] = _score_subtypes(counts, thresholds)
    return endpoints


def _score_detection(
    scores: Histogram, threshold: float, decisions: Histogram | None
) -> dict[str, Any]:
    table = expand_histogram(scores if decisions is None else decisions)
    predicted = table["score"].to_numpy() >= (threshold if decisions is None else 0.5)
    cases = _index_anonymous_cases(len(table))
    statistics = build_detection_statistics(
        cases, table["label"].to_numpy(), table["score"].to_numpy(), predicted
    )
    return estimate_statistics(statistics, cases, draws=0, seed=0) | {
        "auroc": scores.compute_auroc(),
        "average_precision": scores.compute_average_precision(),
    }


def _score_subtypes(counts: ValidationCounts, thresholds: Thresholds) -> dict[str, Any]:
    tables = {name: expand_histogram(counts.subtypes[name]) for name in SUBTYPES}
    labels = np.column_stack([table["label"] for table in tables.values()])
    predicted = np.column_stack(
        [table["score"] >= thresholds.subtypes[name] for name, table in tables.items()]
    )
    cases = _index_anonymous_cases(len(labels))
    statistics = build_multilabel_statistics(
        cases, SUBTYPES, labels, predicted, where=np.ones(len(labels), bool)
    )
    statistics["exact_match"] = None  # Each histogram orders the slices differently.
    for class_statistics in statistics["classes"].values():
        class_statistics["patients"] = None
    return estimate_statistics(statistics, cases, draws=0, seed=0)


def _index_anonymous_cases(case_count: int) -> PatientIndex:
    return PatientIndex(np.zeros(case_count))
