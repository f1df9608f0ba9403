import json
import shutil
import time
import uuid

import pytest
import torch
from deployment_fixture import SLICE_COUNT, TRAINING_COUNTS

from clients import deployed
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import choose_thresholds
from fedmaf_flwr.federation.protocol import Masking
from fedmaf_flwr.federation.site_info import SiteCounts
from fedmaf_flwr.prediction.membership import find_seen_patients
from fedmaf_flwr.site.dataset import load_dataset
from fedmaf_flwr.site.directory import SiteDirectory
from fedmaf_flwr.site.run_records import read_run_record, write_run_record

THRESHOLDS = choose_thresholds(ValidationCounts.merge_counts([]))
PRIVATE = {"privacy": "patient", "epsilon": 5.0}


def edit_recipe(section, **values):
    def edit_content(content):
        request = json.loads(content["text"]["json"])
        request["recipe"][section] |= values
        content["text"]["json"] = json.dumps(request)

    return edit_content


def change_version(content):
    content["terms"]["version"] = "9.9"


@pytest.mark.parametrize(
    ("policy", "arguments", "reason"),
    [
        (PRIVATE, {"mechanism": None}, "requires privacy=patient"),
        (PRIVATE, {"mechanism": {"sigma": 0}}, "requires privacy=patient"),
        (PRIVATE, {"parameters": {"budget": None}}, "requires privacy=patient"),
        (PRIVATE, {"kind": "evaluate", "thresholds": THRESHOLDS}, "requires privacy=patient"),
        (PRIVATE, {"edit": edit_recipe("train", negative_share=0.5)}, "malformed"),
        (PRIVATE | {"privacy": "slice"}, {}, "requires privacy=slice"),
        ({"share_validation": False}, {"validate_model": True}, "no validation metrics"),
        (
            {"share_validation": False},
            {"mechanism": None, "thresholds": THRESHOLDS},
            "no validation metrics",
        ),
        ({"fewest_validation_patients": 3}, {"validate_model": True}, "no validation metrics"),
        ({"fewest_patients": 6}, {"kind": "query"}, "fewer training patients"),
        ({"privacy": "off"}, {}, "cannot be read"),
        ({"share_validation": "no"}, {}, "cannot be read"),
        ({}, {"parameters": {"run": "../../escape"}}, "malformed"),
        ({}, {"parameters": {"model": "another"}}, "builds another model"),
        ({}, {"parameters": {"declared": SiteCounts(1, 1, 1)}}, "changed since the run began"),
        ({"allow_unmasked": False}, {"kind": "query"}, "allow_unmasked = true"),
        ({"allow_unmasked": False}, {"parameters": {"masked_site_count": 3}}, "allow_unmasked"),
        ({}, {"kind": "query", "parameters": {"masked_site_count": 2}}, "min_sites"),
        ({}, {"kind": "query", "parameters": {"masked_site_count": 3}}, "fedmaf site pin"),
        ({"client_algorithms": ["proximal"]}, {}, "client_algorithms"),
        ({}, {"edit": edit_recipe("network", backbone="convnext_xxlarge")}, "backbones in its"),
        ({}, {"edit": change_version}, "it has fedmaf-flwr 0."),
        ({}, {"edit": edit_recipe("train", batch_size=100_000)}, "max_memory_gb"),
        ({}, {"mechanism": None, "edit": edit_recipe("train", epochs=10**6)}, "max_epochs"),
        ({}, {"mechanism": {"steps": 100_000}}, "max_epochs"),
        ({"max_cache_gb": 1e-6}, {"kind": "query"}, "max_cache_gb"),
    ],
)
def test_authorize_request_outside_policy_is_rejected(
    deployment, send_request, policy, arguments, reason
):
    deployment.set_policy("north", **policy)
    assert reason in send_request(**arguments)


def test_find_site_past_max_request_hours_times_out(deployment, send_request, monkeypatch):
    deployment.set_policy("north", max_request_hours=0.05 / 3600)
    monkeypatch.setattr(deployed, "_compute_network_digest", lambda *_: time.sleep(60))
    assert send_request("query") == "timed out"


def test_site_info_validation_not_shared_declares_none(deployment, send_request):
    assert send_request("query")["declared"]["validation_slices"] == 2 * SLICE_COUNT
    deployment.set_policy("north", share_validation=False)
    counts = send_request("query")["declared"]
    assert counts["validation_slices"] == 0
    assert not counts["gives_accuracy"]


def test_authorize_request_records_patients_that_evaluate_leaves_out(deployment, send_request):
    run_id = uuid.uuid4().hex
    send_request("query", parameters={"run": run_id})
    dataset = load_dataset(SiteDirectory(deployment.root / "north"))
    expected = {
        scan.patient: part for part in ("train", "validation") for scan in dataset.parts[part]
    }
    assert find_seen_patients(deployment.root / "model", [run_id], dataset.cohort).parts == expected


def test_run_data_changes_keeps_added_scans_out_and_rejects_withdrawal(deployment, send_request):
    run = {"run": uuid.uuid4().hex}
    counts = SiteCounts(**send_request("query", parameters=run)["declared"])
    data, partition = deployment.get_data_directory("north"), deployment.root / "partition.csv"
    shutil.copytree(deployment.get_data_directory("west"), data, dirs_exist_ok=True)
    shutil.copy(deployment.root / "scans/labels.csv", data)
    rows = partition.read_text().replace("west", "north").splitlines()
    partition.write_text("\n".join(rows))
    load_dataset.cache_clear()
    assert send_request("evaluate", parameters=run | {"declared": counts})["round"] == 1

    rows.remove(next(row for row in rows if row.endswith("north,train")))
    partition.write_text("\n".join(rows))
    expected_count = TRAINING_COUNTS["north"] + TRAINING_COUNTS["west"] - 1
    assert send_request("query")["declared"]["patients"] == expected_count
    assert "has changed" in send_request("evaluate", parameters=run)


def test_authorize_request_unmasked_with_run_id_from_release_0_1_is_rejected(
    deployment, send_request
):
    site, run_id = deployment.get_site("north"), uuid.uuid4().hex
    send_request("query", parameters={"run": run_id})
    migrated_fields = {"identifiers": None, "releases": frozenset({("train", "none")})}
    write_run_record(site, run_id, read_run_record(site, run_id).model_copy(update=migrated_fields))
    deployment.set_policy("north", allow_unmasked=False)
    assert "allow_unmasked = true" in send_request(parameters={"run": run_id})


def test_mask_input_repeated_with_other_network_is_rejected(deployment, send_request, head_config):
    """Another layout would apply the same key stream to other values, which reveals both."""
    deployment.set_policy("north", min_sites=1)
    run = {"run": uuid.uuid4().hex, "masked_site_count": 1}

    def send_step(step, parameters=run, edit=None):
        masking = Masking.model_validate_json(json.dumps({"step": step}))
        return send_request("evaluate", parameters=parameters, edit=edit, masking=masking)

    advertisement = send_request(parameters=run, masking=Masking())["advertisement"]
    weights = {group: {"north": 1.0} for group in advertisement["groups"]}
    view = {"advertisements": {"north": advertisement}, "weights": weights, "count_bits": 32}
    send_step({"step": "share_keys", **view})
    step = {"step": "mask_input", "ciphertexts": {}}
    assert send_step(step) == {}

    network = head_config[0].site_recipe.network.model_copy(update={"use_metadata": False})
    digest = deployed._compute_network_digest(network, torch.device("cpu"))
    reply = send_step(step, run | {"model": digest}, edit_recipe("network", use_metadata=False))
    assert "the state that it saved" in reply
    assert send_step(step) == {}
