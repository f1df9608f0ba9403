import numpy as np
import pandas as pd
import pytest

from fedmaf_flwr.evaluation.decisions import (
    DecisionCounts,
    apply_thresholds,
    decide_patients,
    summarize_scans,
)
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.pooled import score_pooled_endpoints
from fedmaf_flwr.scans.subtypes import SUBTYPES


def build_table(**scores_by_scan):
    rows = [(scan, score) for scan, scores in scores_by_scan.items() for score in scores]
    table = pd.DataFrame(rows, columns=["scan", "score"])
    return table.assign(patient="p", label=0, **{f"{name}_score": 0.0 for name in SUBTYPES})


def test_apply_thresholds_marks_slices_only_in_positive_scans(thresholds):
    decisions = apply_thresholds(build_table(a=[0.5, 0.6, 0.97], b=[0.9, 0.96]), thresholds)
    assert decisions["bleed"].tolist() == [True, True, True, False, False]
    assert decisions["suspect"].tolist() == [False, True, True, False, False]


def test_apply_thresholds_on_single_slice_uses_slice_threshold(thresholds):
    decisions = apply_thresholds(build_table(a=[0.7], b=[0.5]), thresholds)
    assert decisions["scan_threshold"].tolist() == [0.6, 0.6]
    assert decisions["suspect"].tolist() == [True, False]


def test_apply_thresholds_with_defaulted_slice_threshold_uses_scan_threshold(thresholds):
    thresholds = thresholds.model_copy(update={"defaulted": ("stage1",)})
    decisions = apply_thresholds(build_table(a=[0.7, 0.98, 0.99], b=[0.7]), thresholds)
    assert decisions["suspect"].tolist() == [False, True, True, False]


def test_apply_thresholds_on_positive_scan_marks_at_least_top_slice(thresholds):
    table = build_table(a=[0.1, 0.2]).assign(scan_score=0.99)
    assert apply_thresholds(table, thresholds)["suspect"].tolist() == [False, True]


def test_summarize_scans_reports_subtypes_of_suspect_slices_only(thresholds):
    table = build_table(a=[0.1, 0.7, 0.99]).assign(
        epidural_score=[1.0, 0, 0], subdural_score=[0, 1.0, 0]
    )
    (scan,) = summarize_scans(apply_thresholds(table, thresholds)).to_dict("records")
    assert [name for name in SUBTYPES if scan[f"{name}_predicted"]] == ["subdural"]
    assert scan["score"] == 0.99


def test_decide_patients_is_positive_if_any_scan_is(thresholds):
    decisions = apply_thresholds(build_table(a=[0.9, 0.9], b=[0.7]), thresholds)
    assert decide_patients(decisions).to_dict("records") == [
        {"score": 0.9, "label": 0, "bleed": True}
    ]


@pytest.mark.parametrize("endpoint", ["stage1", "patient"])
def test_pooled_endpoints_match_endpoints_of_all_rows(make_predictions, thresholds, endpoint):
    table = make_predictions()
    sites = [rows for _, rows in table.groupby(table["scan"] % 3)]
    counts = ValidationCounts.merge_counts(map(ValidationCounts.from_predictions, sites))
    decisions = DecisionCounts.merge_counts(
        [DecisionCounts.from_decisions(apply_thresholds(rows, thresholds)) for rows in sites]
    )
    actual = score_pooled_endpoints(counts, thresholds, decisions)[endpoint]
    expected = score_endpoints(table, thresholds, draws=0, seed=0)[endpoint]
    assert actual["counts"] == expected["counts"]
    assert np.isclose(actual["auroc"], expected["auroc"], atol=0.002)
