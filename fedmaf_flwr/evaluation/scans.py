"""Views of a prediction table, which has a row per slice, by slice, by scan and by patient.

A slice's `label` is NaN if its scan is positive and has no slice labels.
"""

from typing import TYPE_CHECKING

from fedmaf_flwr.scans.subtypes import SUBTYPES

if TYPE_CHECKING:  # Workers import this module before they need pandas.
    import pandas as pd

SUBTYPE_SCORE_COLUMNS = [f"{name}_score" for name in SUBTYPES]


def select_labelled_slices(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `predictions` that have a slice label."""
    return predictions[predictions["label"].notna()]


def select_top_slices(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the row of `predictions` with the highest `score` in each scan."""
    return predictions.loc[predictions.groupby("scan", sort=False)["score"].idxmax()]


def get_scan_scores(predictions: pd.DataFrame) -> pd.Series:
    """Return the score of each row's scan.

    `predictions` from release 0.1 have no `scan_score`; there it is the highest slice score.
    """
    if "scan_score" in predictions:
        return predictions["scan_score"]
    return predictions.groupby("scan")["score"].transform("max")


def find_single_slice_scans(predictions: pd.DataFrame) -> pd.Series:
    """Return whether each row of `predictions` is the only slice of its scan."""
    return ~predictions["scan"].duplicated(keep=False)


def aggregate_by_scan(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return each scan's `score` and `label`, from `predictions`."""
    return _aggregate_scan_scores(predictions, "scan")


def aggregate_by_patient(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return each patient's highest scan `score` and their `label`, from `predictions`."""
    return _aggregate_scan_scores(predictions, "patient")


def _aggregate_scan_scores(predictions: pd.DataFrame, key: str) -> pd.DataFrame:
    rows = predictions[[key, "label"]].fillna({"label": 1})
    return rows.assign(score=get_scan_scores(predictions)).groupby(key)[["score", "label"]].max()


def select_examples(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the labelled slices of `predictions`, and the top slice of each other scan.

    A top slice takes the label and subtypes of its scan.
    """
    is_unlabelled = predictions["label"].isna()
    if not is_unlabelled.any():
        return predictions
    top_slices = select_top_slices(predictions[is_unlabelled])
    is_example = ~is_unlabelled | predictions.index.isin(top_slices.index)
    examples = predictions.loc[is_example].fillna({"label": 1})
    examples.update(parse_scan_subtypes(top_slices).astype(int))
    return examples


def select_subtyped_examples(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the positive examples of `predictions` that have subtype labels and scores."""
    examples = select_examples(predictions).dropna(subset=SUBTYPE_SCORE_COLUMNS)
    return examples[(examples["label"] == 1) & examples[list(SUBTYPES)].any(axis=1)]


def parse_scan_subtypes(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return a boolean column per subtype, from the `scan_subtypes` text in `predictions`."""
    text = predictions["scan_subtypes"].fillna("").astype(str)
    return predictions[[]].assign(**{name: text.str.contains(name) for name in SUBTYPES})
