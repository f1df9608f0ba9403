import pytest

from fedmaf_flwr.evaluation.thresholds import withhold_thresholds
from fedmaf_flwr.prediction.membership import record_membership
from fedmaf_flwr.scans.cohort import Scan, Slice
from fedmaf_flwr.site.dataset import read_dataset
from fedmaf_flwr.site.directory import SiteDirectory
from fedmaf_flwr.site.queries import suppress_small_cells


def build_scans(positive_count, negative_count):
    labels = [True] * positive_count + [False] * negative_count
    return [
        Scan(
            id=str(index),
            patient=str(index),
            age=None,
            sex=None,
            slices=[Slice(number=1, label=label, subtypes=(), has_mask=label)],
            digest=str(index),
        )
        for index, label in enumerate(labels)
    ]


def build_endpoints():
    classes = {"epidural": {"patients": 2, "f1": 1.0}, "subdural": {"patients": 3, "f1": 0.5}}
    endpoints = {name: {"value": 1.0} for name in ("stage1", "patient", "segmentation")}
    return endpoints | {"stage2": {"classes": classes}}


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected"),
    [
        (3, 3, {"stage1", "stage2", "patient", "segmentation"}),
        (3, 2, {"stage1", "stage2", "segmentation"}),
        (2, 9, {"stage1"}),
    ],
)
def test_suppress_small_cells_few_patients_removes_endpoints(
    positive_count, negative_count, expected
):
    endpoints = build_endpoints()
    suppress_small_cells(endpoints, build_scans(positive_count, negative_count), min_cell=3)
    assert {name for name, metrics in endpoints.items() if metrics} == expected


def test_suppress_small_cells_rare_subtype_blanks_its_row():
    endpoints = build_endpoints()
    suppress_small_cells(endpoints, build_scans(5, 5), min_cell=3)
    assert endpoints["stage2"]["classes"]["epidural"] == {"patients": None, "f1": None}
    assert endpoints["stage2"]["classes"]["subdural"] == {"patients": 3, "f1": 0.5}


@pytest.mark.parametrize(
    ("policy", "kind", "reason"),
    [
        ({"share_statistics": False}, "query.describe", "share_statistics"),
        ({"fewest_patients": 10}, "query.describe", "fewer training patients"),
        ({"share_test_metrics": False}, "query.evaluate", "share_test_metrics"),
        ({"fewest_validation_patients": 3}, "query.evaluate", "too few test patients"),
        ({"max_memory_gb": 0.5}, "query.evaluate", "max_memory_gb"),
    ],
)
def test_authorize_query_outside_policy_is_rejected(deployment, send_request, policy, kind, reason):
    deployment.set_policy("north", **policy)
    assert reason in send_request(kind)


def test_answer_query_model_saw_test_patient_is_rejected(deployment, send_request):
    deployment.set_policy("north", share_test_metrics=True, fewest_validation_patients=1)
    test_scans = read_dataset(SiteDirectory(deployment.root / "north")).parts["test"]
    record_membership("calibration", (), test_scans[:1])
    description = {"thresholds": withhold_thresholds().model_dump(), "run_ids": ["calibration"]}
    reason = send_request("query.evaluate", parameters={"model_description": description})
    assert "calibrated on some of its test patients" in reason
