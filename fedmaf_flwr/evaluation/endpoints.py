"""The endpoints, from a prediction table with a row per slice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedmaf_flwr.evaluation import metrics, scans, statistics
from fedmaf_flwr.evaluation.bootstrap import PatientIndex, estimate_statistics
from fedmaf_flwr.evaluation.decisions import (
    SUBTYPE_DECISION_COLUMNS,
    apply_thresholds,
    decide_patients,
    summarize_scans,
)
from fedmaf_flwr.evaluation.metrics import BoolArray, FloatArray
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.scans.subtypes import SUBTYPES

NEGATIVE_CATEGORY = "no_bleed"
ENDPOINTS = ("stage1", "stage2", "six_categories", "patient", "segmentation")


def score_endpoints(
    predictions: pd.DataFrame, thresholds: Thresholds, *, draws: int, seed: int
) -> dict[str, Any]:
    """Return every endpoint of `predictions` at `thresholds`, as JSON values.

    Each has a 95% interval from `draws` patient-bootstrap resamples, drawn from `seed`.
    """
    decisions = apply_thresholds(predictions, thresholds)
    patients = PatientIndex(decisions["patient"])
    endpoints = build_endpoint_statistics(decisions)
    if scan_subtypes := _build_scan_subtype_statistics(patients, decisions):
        endpoints["scan_subtypes"] = scan_subtypes
    if "out_of_distribution" in decisions:
        is_flagged = decisions.groupby("scan")["out_of_distribution"].any()
        endpoints["patient"]["out_of_distribution_scans"] = int(is_flagged.sum())
    return estimate_statistics(endpoints, patients, draws=draws, seed=seed)


def build_endpoint_statistics(decisions: pd.DataFrame) -> dict[str, Any]:
    """Return the unevaluated endpoints, so that two models can be paired draw by draw.

    `decisions` is a result of `apply_thresholds`, or several of them concatenated. An endpoint
    that the labels or the model do not allow is empty.
    """
    endpoints: dict[str, Any] = {name: {} for name in ENDPOINTS}
    endpoints["patient"] = _build_patient_statistics(decisions)
    slices = scans.select_labelled_slices(decisions)
    labels, is_suspect = slices["label"].to_numpy(bool), slices["suspect"].to_numpy(bool)
    if len(slices) < len(decisions) and not labels.any():  # Every positive is labelled by scan.
        return endpoints

    cases = PatientIndex(decisions["patient"]).index_cases(slices["patient"])
    scores = metrics.validate_probabilities(slices["score"])
    endpoints["stage1"] = build_detection_statistics(cases, labels, scores, is_suspect)
    if "dice" in slices:
        endpoints["segmentation"] = _build_segmentation_statistics(cases, slices)
    if decisions[scans.SUBTYPE_SCORE_COLUMNS].isna().to_numpy().all():
        return endpoints

    metrics.validate_probabilities(slices[scans.SUBTYPE_SCORE_COLUMNS])
    subtype_labels = slices[list(SUBTYPES)].to_numpy(bool) & labels[:, None]
    predicted = slices[SUBTYPE_DECISION_COLUMNS].to_numpy(bool)
    has_subtype = subtype_labels.any(axis=1)
    if has_subtype.any() or not labels.any():
        endpoints["stage2"] = build_multilabel_statistics(
            cases, SUBTYPES, subtype_labels, predicted, where=has_subtype
        )
        endpoints["six_categories"] = build_multilabel_statistics(
            cases,
            (NEGATIVE_CATEGORY, *SUBTYPES),
            np.column_stack([~labels, subtype_labels]),
            np.column_stack([~is_suspect, predicted & is_suspect[:, None]]),
            where=has_subtype | ~labels,
        )
    return endpoints


def build_detection_statistics(
    cases: PatientIndex, labels: BoolArray, scores: FloatArray, predicted: BoolArray
) -> dict[str, Any]:
    """Return the statistics of a binary decision on `cases`.

    The ranking metrics compare `scores` with `labels`, and the others compare `predicted`.
    """
    return {
        "auroc": statistics.build_ranking_statistic(cases, labels, scores, metrics.compute_auroc),
        "average_precision": statistics.build_ranking_statistic(
            cases, labels, scores, metrics.compute_average_precision
        ),
        "sensitivity": statistics.build_mean_statistic(cases, predicted, labels),
        "specificity": statistics.build_mean_statistic(cases, ~predicted, ~labels),
        "precision": statistics.build_precision_statistic(cases, labels, predicted),
        "f1": statistics.build_f1_statistic(cases, labels & predicted, labels, predicted),
        "accuracy": statistics.build_accuracy_statistic(cases, labels == predicted),
        "counts": {
            "true_positives": int(np.sum(labels & predicted)),
            "false_positives": int(np.sum(~labels & predicted)),
            "false_negatives": int(np.sum(labels & ~predicted)),
            "true_negatives": int(np.sum(~labels & ~predicted)),
        },
    }


def build_multilabel_statistics(
    cases: PatientIndex,
    class_names: Sequence[str],
    labels: BoolArray,
    predicted: BoolArray,
    *,
    where: BoolArray,
) -> dict[str, Any]:
    """Compare `predicted` with `labels` on the `cases` that `where` selects.

    Both have a column for each of `class_names`, and a case can be in several classes.
    """
    classes = {
        name: _build_class_statistics(cases, labels[:, index] & where, predicted[:, index] & where)
        for index, name in enumerate(class_names)
    }
    present = [entry for entry in classes.values() if entry["support"]]
    recalls = [entry["recall"] for entry in present]
    is_exact_match = np.all(labels == predicted, axis=1)
    return {
        **{
            f"macro_{name}": statistics.build_macro_statistic(
                [entry[name] for entry in present], recalls
            )
            for name in ("precision", "recall", "f1")
        },
        "exact_match": statistics.build_mean_statistic(cases, is_exact_match, where),
        "slices": int(where.sum()),
        "classes": classes,
    }


def _build_class_statistics(
    cases: PatientIndex, labels: BoolArray, predicted: BoolArray
) -> dict[str, Any]:
    return {
        "precision": statistics.build_precision_statistic(cases, labels, predicted),
        "recall": statistics.build_mean_statistic(cases, predicted, labels),
        "f1": statistics.build_f1_statistic(cases, labels & predicted, labels, predicted),
        "support": int(labels.sum()),
        "patients": statistics.count_patients(cases, labels),
    }


def _build_patient_statistics(decisions: pd.DataFrame) -> dict[str, Any]:
    patients = decide_patients(decisions)
    return build_detection_statistics(
        PatientIndex(patients.index),
        patients["label"].to_numpy(bool),
        patients["score"].to_numpy(float),
        patients["bleed"].to_numpy(bool),
    )


def _build_scan_subtype_statistics(
    patients: PatientIndex, decisions: pd.DataFrame
) -> dict[str, Any]:
    """Score the subtypes that `predict` reports, on negative scans and those of known subtype."""
    is_positive = decisions["label"] != 0
    lacks_subtype = is_positive & ~decisions[list(SUBTYPES)].any(axis=1)
    if not lacks_subtype.any() or decisions[scans.SUBTYPE_SCORE_COLUMNS].isna().to_numpy().all():
        return {}  # Stage 2 covers every positive slice, or the model has no subtype head.
    top_slices = summarize_scans(decisions)
    labels = scans.parse_scan_subtypes(top_slices).to_numpy(bool)
    if not labels.any():
        return {}
    is_negative = ~top_slices["scan"].isin(decisions["scan"][is_positive]).to_numpy()
    return build_multilabel_statistics(
        patients.index_cases(top_slices["patient"]),
        SUBTYPES,
        labels,
        top_slices[SUBTYPE_DECISION_COLUMNS].to_numpy(bool),
        where=is_negative | labels.any(axis=1),
    )


def _build_segmentation_statistics(cases: PatientIndex, slices: pd.DataFrame) -> dict[str, Any]:
    has_mask = slices["has_mask"].to_numpy(bool)
    # A positive slice without a mask has no ground truth to compare the predicted mask with.
    has_ground_truth = has_mask | ~slices["label"].to_numpy(bool)
    return {
        "dice": statistics.build_mean_statistic(cases, slices["dice"].to_numpy(float), has_mask),
        "pooled_dice": statistics.build_f1_statistic(
            cases,
            true_positives=slices["overlap_pixels"].where(has_mask, 0),
            actual=slices["mask_pixels"].where(has_mask, 0),
            predicted=slices["outline_pixels"].where(has_ground_truth, 0),
        ),
        "slices": int(has_mask.sum()),
    }
