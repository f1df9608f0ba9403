import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedmaf_flwr.evaluation.baselines import score_baselines


def score_baseline(name, train, test):
    return score_baselines(train, test, draws=20, seed=0)[name]


def label_by_position(table, min_position):
    return table.assign(label=(table["position"] > min_position).astype(int))


def test_always_no_accuracy_equals_negative_fraction(make_predictions):
    test = make_predictions(1)
    metrics = score_baseline("always_no", make_predictions(0), test)
    assert metrics["auroc"] == 0.5
    assert metrics["sensitivity"] == 0
    assert metrics["precision"] is None
    assert metrics["accuracy"] == pytest.approx(1 - test["label"].mean())
    assert metrics["average_precision"] == pytest.approx(test["label"].mean())


def test_metadata_only_takes_threshold_from_training_patients(make_predictions):
    train = label_by_position(make_predictions(0), 0.8)
    metrics = score_baseline("metadata_only", train, label_by_position(make_predictions(1), 0.4))
    assert metrics["auroc"] > 0.99
    assert metrics["sensitivity"] == pytest.approx(1 / 3, abs=0.06)


def test_metadata_only_without_age_and_sex_uses_position(make_predictions):
    train = label_by_position(make_predictions(0), 0.8).assign(age=np.nan, sex=np.nan)
    test = make_predictions(1)
    test.loc[test["patient"] == "000", "age"] = np.nan
    expected = roc_auc_score(test["label"], test["position"])
    assert score_baseline("metadata_only", train, test)["auroc"] == pytest.approx(expected)


@pytest.mark.parametrize("label", [0, 1])
def test_metadata_only_trained_on_single_class_predicts_that_class(make_predictions, label):
    train = make_predictions(0).assign(label=label)
    metrics = score_baseline("metadata_only", train, make_predictions(1))
    assert metrics["auroc"] == 0.5
    assert metrics["sensitivity"] == label
