import subprocess
import sys

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn.metrics import average_precision_score, roc_auc_score

from fedmaf_flwr.evaluation.histogram import BIN_COUNT, MAX_COUNT, Histogram, ValidationCounts


@pytest.mark.parametrize("seed", range(2))
def test_merge_counts_with_all_negative_site_matches_exact_metrics(make_predictions, seed):
    table = make_predictions(seed)
    sites = [rows for _, rows in table.groupby(table["patient"].astype(int) % 4)]
    assert sites[1]["label"].sum() == 0

    merged = ValidationCounts.merge_counts(map(ValidationCounts.from_predictions, sites))

    assert merged == ValidationCounts.from_predictions(table)
    labels, scores = table["label"], table["score"]
    assert merged.stage1.compute_auroc() == pytest.approx(roc_auc_score(labels, scores), abs=0.002)
    assert merged.stage1.compute_average_precision() == pytest.approx(
        average_precision_score(labels, scores), abs=0.002
    )


def test_histogram_of_scores_near_zero_keeps_their_order():
    generator = np.random.default_rng(0)
    labels = generator.random(500) < 0.2
    scores = np.exp(generator.normal(labels - 11.0, 1))
    actual = Histogram.from_scores(scores, labels).compute_auroc()
    assert actual == pytest.approx(roc_auc_score(labels, scores), abs=0.002)


def test_histogram_puts_out_of_range_scores_in_end_bins():
    histogram = Histogram.from_scores([0, 1e-30, 1], [0, 1, 1])
    assert histogram == Histogram(bins=(0, BIN_COUNT - 1), positives=(1, 1), negatives=(1, 0))


@pytest.mark.parametrize("score", [np.nan, -0.1, 1.5])
def test_histogram_rejects_invalid_probability(score):
    with pytest.raises(ValueError, match="probabilities"):
        Histogram.from_scores([0.5, score], [0, 1])


def test_counts_use_top_slice_for_patients_and_positives_for_subtypes(make_predictions):
    table = make_predictions()
    counts = ValidationCounts.from_predictions(table)
    patients = [rows for _, rows in table.groupby("patient")]
    assert counts.patient == Histogram.from_scores(
        [max(rows["score"]) for rows in patients], [any(rows["label"]) for rows in patients]
    )
    assert counts.subtypes["subdural"].total == table["label"].sum()
    assert sum(counts.subtypes["subdural"].positives) == table["subdural"].sum()


def test_histogram_metrics_with_missing_class_are_none(make_predictions):
    empty = ValidationCounts.merge_counts([])
    assert empty == ValidationCounts.from_predictions(make_predictions().head(0))
    assert empty.stage1.total == 0
    assert empty.stage1.compute_auroc() is None
    assert Histogram.from_scores([0.2], [0]).compute_average_precision() is None
    assert Histogram.from_scores([0.2], [1]).compute_auroc() is None


def test_counts_round_trip_through_json(make_predictions):
    counts = ValidationCounts.from_predictions(make_predictions())
    assert ValidationCounts.model_validate_json(counts.model_dump_json()) == counts


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"bins": [2, 1]},
        {"bins": [1, 1]},
        {"bins": [-1, 1]},
        {"bins": [1, BIN_COUNT]},
        {"bins": [1]},
        {"positives": [-1, 1]},
        {"positives": [MAX_COUNT + 1, 1]},
        {"positives": [1.0, 1]},
        {"positives": ["1", 1]},
        {"positives": [0, 1]},
        {"patients": ["049"]},
    ],
)
def test_histogram_rejects_malformed_fields(invalid_fields):
    valid_fields = {"bins": [1, 2], "positives": [1, 1], "negatives": [0, 3]}
    assert Histogram.model_validate(valid_fields).total == 5
    with pytest.raises(ValidationError):
        Histogram.model_validate(valid_fields | invalid_fields)


def test_counts_reject_missing_subtypes():
    with pytest.raises(ValidationError, match="exactly"):
        ValidationCounts(stage1=Histogram(), patient=Histogram(), subtypes={})


def test_merge_counts_accepts_largest_valid_replies():
    largest = Histogram(bins=(5,), positives=(MAX_COUNT,), negatives=(MAX_COUNT,))
    site = ValidationCounts.merge_counts([]).model_copy(update={"stage1": largest})
    assert ValidationCounts.merge_counts([site] * 40).stage1.compute_auroc() == 0.5


def test_protocol_types_import_no_heavy_library():
    code = (
        "import sys, fedmaf_flwr.evaluation.decisions, fedmaf_flwr.evaluation.distribution;"
        "print({'pandas', 'sklearn', 'scipy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
