"""Two classifiers that ignore the image. A useful model must outperform both."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedmaf_flwr.evaluation.bootstrap import PatientIndex, estimate_statistics
from fedmaf_flwr.evaluation.endpoints import build_detection_statistics
from fedmaf_flwr.evaluation.histogram import Histogram
from fedmaf_flwr.evaluation.metrics import FloatArray
from fedmaf_flwr.evaluation.scans import select_labelled_slices
from fedmaf_flwr.evaluation.thresholds import (
    DEFAULT_THRESHOLD,
    compute_youden_index,
    find_best_threshold,
)

METADATA_COLUMNS = ["age", "sex", "position"]


def score_baselines(
    train: pd.DataFrame | None, test: pd.DataFrame, *, draws: int, seed: int
) -> dict[str, Any]:
    """Return the stage 1 metrics of `always_no` and `metadata_only` on the slices of `test`.

    `metadata_only` is fitted on `train`, and omitted if that is None. The intervals come from
    `draws` resamples, drawn from `seed`.
    """
    patients, test = PatientIndex(test["patient"]), select_labelled_slices(test)
    if train is not None:
        test = test.assign(**compute_metadata_scores(select_labelled_slices(train), test))
    baselines = build_baseline_statistics(patients, test)
    return estimate_statistics(baselines, patients, draws=draws, seed=seed)


def build_baseline_statistics(patients: PatientIndex, test: pd.DataFrame) -> dict[str, Any]:
    """Return the unevaluated baselines on `test`, the labelled slices of `patients`.

    `metadata_only` is included if `test` has the columns of `compute_metadata_scores`.
    """
    cases, labels = patients.index_cases(test["patient"]), test["label"].to_numpy(bool)
    zeros = np.zeros(len(test))
    baselines = {"always_no": build_detection_statistics(cases, labels, zeros, zeros > 0)}
    if "metadata_score" in test and test["metadata_score"].notna().all():
        scores = test["metadata_score"].to_numpy(float)
        predicted = scores >= test["metadata_threshold"].to_numpy(float)
        baselines["metadata_only"] = build_detection_statistics(cases, labels, scores, predicted)
    return baselines


def compute_metadata_scores(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Any]:
    """Return new columns for `test`: the score and Youden threshold of a model fit on `train`."""
    if train.empty or test.empty:
        return {}
    predict_scores = _fit_metadata_model(train)
    histogram = Histogram.from_scores(predict_scores(train), train["label"])
    threshold = find_best_threshold(histogram, compute_youden_index)
    return {
        "metadata_score": predict_scores(test),
        "metadata_threshold": DEFAULT_THRESHOLD if threshold is None else threshold,
    }


def _fit_metadata_model(train: pd.DataFrame) -> Callable[[pd.DataFrame], FloatArray]:
    """Fit a logistic regression that imputes missing values with the mean of `train`."""
    labels = train["label"].to_numpy(bool)
    if labels.all() or not labels.any():
        return lambda table: np.full(len(table), float(labels.any()))
    model = make_pipeline(
        SimpleImputer(keep_empty_features=True), StandardScaler(), LogisticRegression()
    ).fit(train[METADATA_COLUMNS].to_numpy(float), labels)
    return lambda table: model.predict_proba(table[METADATA_COLUMNS].to_numpy(float))[:, 1]
