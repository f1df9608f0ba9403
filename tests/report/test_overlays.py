import base64
import io

import numpy as np
import pytest
from PIL import Image

from fedmaf_flwr.report.overlays import Overlay, select_overlay_rows
from fedmaf_flwr.report.plotting import draw_overlay


def select_rows_by_title(table, thresholds):
    rows = select_overlay_rows(table, thresholds)
    return {caption.split(":")[0]: table.iloc[index] for index, caption in rows}


def test_select_overlay_rows_shuffled_index_matches_each_caption(run):
    table = run.predictions.sample(frac=1, random_state=0)
    thresholds = run.thresholds.model_copy(update={"stage1": 0.5, "patient": 0.5})
    selected = select_rows_by_title(table, thresholds)
    positives, negatives = table[table["label"] == 1], table[table["label"] == 0]
    dice = positives["dice"][positives["score"] >= 0.5]
    assert selected["Best Dice"]["dice"] == dice.max()
    assert selected["Median Dice"]["dice"] == dice.quantile(0.5, interpolation="lower")
    assert selected["Worst Dice"]["dice"] == dice.min()
    assert selected["False negative, lowest score"]["score"] == positives["score"].min()
    assert selected["False positive, highest score"]["score"] == negatives["score"].max()
    patients = [row["patient"] for row in selected.values()]
    assert len(patients) == 8
    assert patients.count(selected["Another true positive"]["patient"]) == 1
    assert patients.count(selected["True negative"]["patient"]) == 1


def test_select_overlay_rows_perfect_model_has_no_error_example(run):
    table = run.predictions.assign(score=run.predictions["label"].astype(float))
    titles = " ".join(select_rows_by_title(table, run.thresholds)).lower()
    assert "best" in titles
    assert "false" not in titles


def test_select_overlay_rows_single_slice_is_shown_once(run):
    table = run.predictions.iloc[[16]].assign(score=0.99999, dice=0.5)
    caption = "Best Dice: patient 049, slice 16, score 0.9999900 (predicted positive), Dice 0.50"
    assert select_overlay_rows(table, run.thresholds) == [(0, caption)]
    ((_, caption),) = select_overlay_rows(table.assign(out_of_distribution=True), run.thresholds)
    assert caption.endswith("The scan is out of distribution")
    assert select_overlay_rows(table.head(0), run.thresholds) == []


def test_draw_overlay_draws_each_contour_around_its_mask():
    mask, predicted_mask = np.zeros((2, 128, 128), bool)
    mask[8:16, 8:16] = predicted_mask[40:48, 100:108] = True
    data_uri = draw_overlay(Overlay("", np.zeros((128, 128), np.uint8), mask, predicted_mask))
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(data_uri.split(",")[1]))), int)
    blue_minus_red = pixels[..., 2] - pixels[..., 0]
    assert np.argwhere(blue_minus_red > 100).mean(axis=0) / 4 == pytest.approx([12, 12], abs=0.5)
    assert np.argwhere(blue_minus_red < -100).mean(axis=0) / 4 == pytest.approx([44, 104], abs=0.5)
    assert pixels[48, 48].max() < 20
