"""Selecting the example slices of the report, which show errors as well as correct predictions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedmaf_flwr.evaluation.decisions import apply_thresholds
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.report.formatting import format_number, format_probability


@dataclass(frozen=True)
class Overlay:
    """A greyscale slice with its true and predicted masks, all of shape (height, width)."""

    caption: str
    image: NDArray[np.uint8]
    mask: NDArray[np.bool_]
    predicted_mask: NDArray[np.bool_]


def select_overlay_rows(predictions: pd.DataFrame, thresholds: Thresholds) -> list[tuple[int, str]]:
    """Return up to eight distinct (row index, caption) pairs of `predictions` at `thresholds`."""
    table = apply_thresholds(predictions.reset_index(drop=True), thresholds)
    scores, is_predicted = table["score"], table["suspect"]
    dice = table["dice"][is_predicted].dropna()  # A missed slice has no predicted mask.
    is_positive, is_negative = table["label"] == 1, table["label"] == 0
    # For each title, the distance of every eligible slice from the ideal example.
    distances = {
        "Best Dice": -dice,
        "Median Dice": (dice - dice.quantile(0.5, interpolation="lower")).abs(),
        "Worst Dice": dice,
        "False negative, lowest score": scores[is_positive & ~is_predicted],
        "False positive, highest score": -scores[is_negative & is_predicted],
        "Another true positive": 0 * scores[is_positive & is_predicted],
        "Another false negative": 0 * scores[is_positive & ~is_predicted],
        "True negative": 0 * scores[is_negative & ~is_predicted],
    }
    captions: dict[int, str] = {}
    for title, distance in distances.items():
        # If the best example is already shown, the title is dropped: no other slice fits it.
        candidates = distance.index[distance == distance.min()].difference(list(captions))
        if len(candidates):
            index = _select_diverse_row(table.loc[candidates], table.loc[list(captions), "patient"])
            captions[index] = _format_caption(title, table.iloc[index])
    return list(captions.items())


def _select_diverse_row(candidates: pd.DataFrame, shown_patients: pd.Series) -> int:
    """Prefer the patient who is shown least often, and then the most central slice."""
    sort_keys = pd.DataFrame(
        {
            "shown_count": candidates["patient"].map(shown_patients.value_counts()).fillna(0),
            "distance_from_centre": (candidates["position"] - 0.5).abs(),
        }
    )
    return int(sort_keys.sort_values(list(sort_keys.columns)).index[0])


def _format_caption(title: str, row: pd.Series) -> str:
    prediction = "predicted positive" if row["suspect"] else "predicted negative"
    dice = "" if pd.isna(row["dice"]) else f", Dice {format_number(row['dice'], '.2f')}"
    flag = ". The scan is out of distribution" if row.get("out_of_distribution") == 1 else ""
    return (
        f"{title}: patient {row['patient']}, slice {row['slice']}, "
        f"score {format_probability(row['score'])} ({prediction}){dice}{flag}"
    )
