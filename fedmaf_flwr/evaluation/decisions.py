"""The decision rule. Reports, studies, sites, `predict` and `evaluate` all apply this function."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict

from fedmaf_flwr.evaluation import scans
from fedmaf_flwr.evaluation.histogram import Histogram
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.scans.subtypes import SUBTYPES

if TYPE_CHECKING:
    import pandas as pd

SUBTYPE_DECISION_COLUMNS = [f"{name}_predicted" for name in SUBTYPES]
_PREDICTED_MASK_COLUMNS = ("outline_pixels", "overlap_pixels", "dice")


def apply_thresholds(predictions: pd.DataFrame, thresholds: Thresholds) -> pd.DataFrame:
    """Return `predictions`, which has a row per slice, with the decisions at `thresholds`.

    - `bleed`: the row's `scan_score` reaches its `scan_threshold`.
    - `suspect`: the scan is positive, and the slice reaches the slice threshold or is the scan's
      highest. Only suspect slices keep their predicted mask, so the others' Dice is 0.
    - `NAME_predicted`: the subtype's conditional score reaches its threshold. A subtype is
      reported only where the slice is also suspect.
    """
    scores, scan_scores = predictions["score"], scans.get_scan_scores(predictions)
    # The scan threshold is set for the highest of many slices, so it is too strict for one.
    scan_thresholds = scans.find_single_slice_scans(predictions).map(
        {True: thresholds.single_slice, False: thresholds.patient}
    )
    is_positive_scan = scan_scores >= scan_thresholds
    is_top_slice = scores == scores.groupby(predictions["scan"]).transform("max")
    is_suspect = is_positive_scan & ((scores >= thresholds.suspect_slice) | is_top_slice)
    return predictions.assign(
        scan_score=scan_scores,
        scan_threshold=scan_thresholds,
        bleed=is_positive_scan,
        suspect=is_suspect,
        **{
            f"{name}_predicted": predictions[f"{name}_score"] >= thresholds.subtypes[name]
            for name in SUBTYPES
        },
        **{
            column: predictions[column] * is_suspect
            for column in _PREDICTED_MASK_COLUMNS
            if column in predictions
        },
    )


def summarize_scans(decisions: pd.DataFrame) -> pd.DataFrame:
    """Return each scan's top row of `decisions`, the result of `apply_thresholds`.

    There, `NAME_predicted` says whether any suspect slice of the scan has that subtype.
    """
    reported = {
        column: (decisions[column] & decisions["suspect"])
        .groupby(decisions["scan"])
        .transform("any")
        for column in SUBTYPE_DECISION_COLUMNS
    }
    return scans.select_top_slices(decisions.assign(**reported))


def decide_patients(decisions: pd.DataFrame) -> pd.DataFrame:
    """Return each patient's `score`, `label` and `bleed`: whether any scan is positive.

    `decisions` is the result of `apply_thresholds`.
    """
    is_positive = decisions.groupby("patient")["bleed"].any()
    return scans.aggregate_by_patient(decisions).assign(bleed=is_positive)


class DecisionCounts(BaseModel):
    """Confusion matrices that sites can sum, as histograms of the decisions 0 and 1."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    stage1: Histogram
    patient: Histogram

    @classmethod
    def from_decisions(cls, decisions: pd.DataFrame) -> Self:
        """Count the slices and patients of `decisions`, the result of `apply_thresholds`."""
        slices, patients = scans.select_labelled_slices(decisions), decide_patients(decisions)
        return cls(
            stage1=Histogram.from_scores(slices["suspect"], slices["label"]),
            patient=Histogram.from_scores(patients["bleed"], patients["label"]),
        )

    @classmethod
    def merge_counts(cls, counts: Sequence[DecisionCounts]) -> Self:
        """Return the sum of the sites' `counts`."""
        return cls(
            stage1=Histogram.merge_histograms([site.stage1 for site in counts]),
            patient=Histogram.merge_histograms([site.patient for site in counts]),
        )
