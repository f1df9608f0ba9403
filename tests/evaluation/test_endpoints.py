import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from fedmaf_flwr.evaluation.bootstrap import draw_weights
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.scans.subtypes import SUBTYPES


def score_table(table, thresholds, draws=0):
    return score_endpoints(table, thresholds, draws=draws, seed=1)


def find_suspect_slices(table, thresholds):
    positive_scans = table["scan"][table["score"] >= thresholds.patient]
    return table["scan"].isin(positive_scans) & (table["score"] >= thresholds.stage1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("endpoint", ["stage1", "patient"])
def test_detection_with_tied_scores_matches_scikit_learn(
    make_predictions, thresholds, endpoint, seed
):
    table = make_predictions(seed).round({"score": 2})
    rows = table.assign(predicted=find_suspect_slices(table, thresholds))
    rows = rows if endpoint == "stage1" else rows.groupby("patient").max()
    labels, predicted = rows["label"], rows["predicted"]
    expected = {
        "auroc": metrics.roc_auc_score(labels, rows["score"]),
        "average_precision": metrics.average_precision_score(labels, rows["score"]),
        "sensitivity": metrics.recall_score(labels, predicted),
        "specificity": metrics.recall_score(labels, predicted, pos_label=0),
        "precision": metrics.precision_score(labels, predicted),
        "f1": metrics.f1_score(labels, predicted),
        "accuracy": metrics.accuracy_score(labels, predicted),
    }
    actual = score_table(table, thresholds)[endpoint]
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    cells = ["true_negatives", "false_positives", "false_negatives", "true_positives"]
    matrix = metrics.confusion_matrix(labels, predicted).ravel().tolist()
    assert actual["counts"] == dict(zip(cells, matrix, strict=True))


@pytest.mark.parametrize("endpoint", ["stage2", "six_categories"])
def test_multilabel_metrics_match_scikit_learn(make_predictions, thresholds, endpoint):
    table = make_predictions()
    labels = table[list(SUBTYPES)]
    predicted = pd.DataFrame(
        {name: table[f"{name}_score"] >= thresholds.subtypes[name] for name in SUBTYPES}
    )
    if endpoint == "stage2":
        labels, predicted = labels[table["label"] == 1], predicted[table["label"] == 1]
    else:
        is_negative = ~find_suspect_slices(table, thresholds)
        predicted.loc[is_negative] = False
        labels = labels.assign(no_bleed=1 - table["label"])
        predicted = predicted.assign(no_bleed=is_negative)

    actual = score_table(table, thresholds)[endpoint]

    expected = metrics.precision_recall_fscore_support(labels, predicted, average=None)
    for name, values in zip(["precision", "recall", "f1", "support"], expected, strict=True):
        assert [actual["classes"][column][name] for column in labels] == pytest.approx(values)
        if name != "support":
            assert actual[f"macro_{name}"] == pytest.approx(values.mean())
    assert actual["exact_match"] == pytest.approx(metrics.accuracy_score(labels, predicted))


def test_macro_metrics_skip_absent_class_but_count_unpredicted_class(make_predictions, thresholds):
    table = make_predictions().assign(epidural=0, subdural_score=0.0)
    stage2 = score_table(table, thresholds)["stage2"]
    assert stage2["classes"]["epidural"]["f1"] is None
    assert stage2["classes"]["subdural"]["precision"] is None
    others = sum(stage2["classes"][name]["precision"] for name in SUBTYPES[2:])
    assert stage2["macro_precision"] == pytest.approx(others / 4)


def test_segmentation_counts_only_masks_of_suspect_slices(make_predictions, thresholds):
    # A true positive, a false negative, no true mask, a false positive and a true negative.
    table = make_predictions().head(5)
    table = table.assign(
        scan=0,
        label=[1, 1, 1, 0, 0],
        score=[0.99, 0.1, 0.9, 0.9, 0.1],
        has_mask=[1, 1, 0, 0, 0],
        mask_pixels=[10, 20, 0, 0, 0],
        outline_pixels=[10, 20, 500, 8, 300],
        overlap_pixels=[5, 20, 0, 0, 0],
        dice=[0.5, 1.0, np.nan, np.nan, np.nan],
    )
    segmentation = score_table(table, thresholds)["segmentation"]
    assert segmentation["dice"] == (0.5 + 0) / 2
    assert segmentation["pooled_dice"] == pytest.approx(2 * 5 / (30 + 18))


def test_intervals_match_explicit_resampling_of_patients(make_predictions, thresholds):
    table = make_predictions(patient_count=4)
    gated = table.assign(dice=table["dice"] * find_suspect_slices(table, thresholds))
    patients = [rows[["label", "score", "dice"]] for _, rows in gated.groupby("patient")]
    aurocs, dices = [], []
    for weights in next(draw_weights(4, draws=60, seed=1, block_size=60)):
        sample = pd.concat([patients[index] for index in np.repeat(range(4), weights.astype(int))])
        if sample["label"].any():
            aurocs.append(metrics.roc_auc_score(sample["label"], sample["score"]))
            dices.append(sample["dice"].mean())
    assert len(aurocs) < 60

    endpoints = score_table(table, thresholds, draws=60)

    for actual, values in [
        (endpoints["stage1"]["auroc_interval"], aurocs),
        (endpoints["segmentation"]["dice_interval"], dices),
    ]:
        low, high = np.percentile(values, [2.5, 97.5])
        expected = {"low": low, "high": high, "undefined_draws": 60 - len(values)}
        assert actual == pytest.approx(expected)


def test_class_of_single_patient_has_value_but_no_interval(make_predictions, thresholds):
    table = make_predictions()
    table.loc[table["patient"] != "000", "subdural"] = 0
    stage2 = score_table(table, thresholds, draws=200)["stage2"]

    subdural = stage2["classes"]["subdural"]
    for name in ("precision", "recall", "f1"):
        assert subdural[name] is not None
        assert subdural[f"{name}_interval"] is None
    assert stage2["classes"]["epidural"]["f1_interval"] is not None
    assert stage2["macro_f1_interval"] is None


def test_macro_metrics_on_draw_without_a_class_are_undefined(make_predictions, thresholds):
    table = make_predictions()
    table.loc[~table["patient"].isin(["000", "002"]), "subdural"] = 0
    interval = score_table(table, thresholds, draws=200)["stage2"]["macro_f1_interval"]
    weights = next(draw_weights(13, draws=200, seed=1, block_size=200))
    assert interval["undefined_draws"] == np.sum(weights[:, 0] + weights[:, 2] == 0) > 0


@pytest.mark.parametrize("patients", [[], ["001"], ["000"], ["001", "003"]])
def test_score_endpoints_on_degenerate_table_gives_none(make_predictions, thresholds, patients):
    table = make_predictions()
    endpoints = score_table(table[table["patient"].isin(patients)], thresholds, draws=20)
    assert json.loads(json.dumps(endpoints, allow_nan=False)) == endpoints
    assert endpoints["patient"]["auroc"] is None
    assert endpoints["stage1"]["sensitivity_interval"] is None


def test_intervals_do_not_depend_on_row_order(make_predictions, thresholds):
    table = make_predictions()
    expected = score_table(table, thresholds, 50)["stage1"]
    assert score_table(table[::-1], thresholds, 50)["stage1"] == expected


def test_scan_labels_count_for_patients_and_not_for_slices(make_predictions, thresholds):
    table = make_predictions()
    is_weak = table["patient"].isin(["000", "002"])
    mixed = score_table(table.assign(label=table["label"].mask(is_weak)), thresholds, 100)
    slice_labelled = score_table(table[~is_weak], thresholds)
    assert mixed["patient"] == score_table(table, thresholds, 100)["patient"]
    assert mixed["stage1"]["counts"] == slice_labelled["stage1"]["counts"]
    assert mixed["stage1"]["auroc"] == pytest.approx(slice_labelled["stage1"]["auroc"])


def test_stage2_excludes_positive_slices_without_subtype(make_predictions, thresholds):
    table = make_predictions()
    lacks_subtype = table["patient"] == "000"
    table.loc[lacks_subtype, list(SUBTYPES)] = 0
    expected = score_table(table[~lacks_subtype], thresholds)["stage2"]["macro_f1"]
    assert score_table(table, thresholds)["stage2"]["macro_f1"] == pytest.approx(expected)
