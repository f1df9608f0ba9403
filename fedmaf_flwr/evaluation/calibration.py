"""Platt scaling of a model's scores, and the calibration error that measures it."""

from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field
from scipy.optimize import minimize
from scipy.special import expit, logit

from fedmaf_flwr.evaluation import scans
from fedmaf_flwr.evaluation.metrics import FloatArray
from fedmaf_flwr.scans.subtypes import SUBTYPES

RELIABILITY_BIN_COUNT = 10
# A positive slope preserves the ranking, and so the AUROC.
_SLOPE_BOUNDS = (0.05, 20.0)
_MAX_LOGIT = 36.0  # float64 rounds a probability to 1 above it.


class PlattScaling(BaseModel):
    """An affine map of logits."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    slope: Annotated[float, Field(gt=0)]
    intercept: float

    @classmethod
    def from_scores(cls, scores: ArrayLike, labels: ArrayLike) -> Self | None:
        """Fit the probabilities `scores` to the binary `labels`. None if a class is absent."""
        logits, is_positive = _compute_logits(scores), np.asarray(labels, bool)
        positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
        if not (positive_count and negative_count):
            return None
        # Platt's smoothed targets keep the slope finite when few cases separate perfectly.
        targets = np.where(is_positive, 1 - 1 / (positive_count + 2), 1 / (negative_count + 2))
        centre = logits.mean()
        features = np.column_stack([logits - centre, np.ones_like(logits)])

        def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
            outputs = features @ parameters
            loss = np.sum(np.logaddexp(0, outputs) - targets * outputs)
            return float(loss), (expit(outputs) - targets) @ features

        slope, offset = minimize(
            compute_loss, [1, 0], jac=True, bounds=[_SLOPE_BOUNDS, (None,) * 2]
        ).x
        return cls(slope=slope, intercept=offset - slope * centre)

    def scale_scores(self, scores: ArrayLike) -> FloatArray:
        """Return the calibrated probabilities of the network's `scores`."""
        return np.asarray(expit(self.slope * _compute_logits(scores) + self.intercept))

    def unscale_score(self, score: float) -> float:
        """Return the network's score for the calibrated probability `score`."""
        return float(expit((logit(score) - self.intercept) / self.slope))


IDENTITY_SCALING = PlattScaling(slope=1, intercept=0)


class Calibration(BaseModel):
    """A scaling for each score. A subtype that is absent keeps the network's score."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    slice: PlattScaling
    scan: PlattScaling
    subtypes: dict[str, PlattScaling] = {}

    @classmethod
    def from_predictions(cls, predictions: pd.DataFrame) -> Self | None:
        """Fit the uncalibrated `predictions`. None unless they hold both classes.

        If only slices or only scans have both classes, their scaling serves for both.
        """
        slices = scans.select_labelled_slices(predictions)
        volumes = scans.aggregate_by_scan(predictions[~scans.find_single_slice_scans(predictions)])
        slice_scaling = PlattScaling.from_scores(slices["score"], slices["label"])
        scan_scaling = PlattScaling.from_scores(volumes["score"], volumes["label"])
        if (fallback := slice_scaling or scan_scaling) is None:
            return None
        subtyped = scans.select_subtyped_examples(predictions)
        subtypes = {
            name: scaling
            for name in SUBTYPES
            if (scaling := PlattScaling.from_scores(subtyped[f"{name}_score"], subtyped[name]))
        }
        return cls(slice=fallback, scan=scan_scaling or fallback, subtypes=subtypes)

    def calibrate_predictions(self, predictions: pd.DataFrame) -> pd.DataFrame:
        """Return the uncalibrated `predictions` with every score scaled."""
        scores = self.slice.scale_scores(predictions["score"])
        scan_scores = self.scan.scale_scores(scans.get_scan_scores(predictions))
        return predictions.assign(
            score=scores,
            scan_score=np.where(scans.find_single_slice_scans(predictions), scores, scan_scores),
            **{
                f"{name}_score": scaling.scale_scores(predictions[f"{name}_score"])
                for name, scaling in self.subtypes.items()
                if name in SUBTYPES
            },
        )


def get_scaling(calibration: Calibration | None, decision: str) -> PlattScaling:
    """Return how `calibration` scales the score of `decision`: stage1, patient or a subtype."""
    if calibration is None:
        return IDENTITY_SCALING
    scalings = {"stage1": calibration.slice, "patient": calibration.scan, **calibration.subtypes}
    return scalings.get(decision, IDENTITY_SCALING)


def measure_calibration(scores: ArrayLike, labels: ArrayLike) -> dict[str, Any]:
    """Compare the probabilities `scores` with the binary `labels`.

    Return the expected calibration error over equal-width bins, the Brier score, and each
    occupied bin's mean score, positive fraction and size.
    """
    cases = pd.DataFrame({"score": np.asarray(scores, float), "label": np.asarray(labels, float)})
    indices = (cases["score"] * RELIABILITY_BIN_COUNT).astype(int)
    bins = cases.groupby(indices.clip(upper=RELIABILITY_BIN_COUNT - 1)).agg(
        mean_score=("score", "mean"), positive_fraction=("label", "mean"), cases=("label", "size")
    )
    errors = (bins["mean_score"] - bins["positive_fraction"]).abs()
    return {
        "calibration_error": float(np.average(errors, weights=bins["cases"])),
        "brier_score": float(((cases["score"] - cases["label"]) ** 2).mean()),
        "bins": bins.to_dict("records"),
    }


def _compute_logits(scores: ArrayLike) -> FloatArray:
    return np.asarray(logit(np.asarray(scores, float)).clip(-_MAX_LOGIT, _MAX_LOGIT))
