"""Masked simulations through the real ClientApp, against the same runs without masking."""

import json

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message
from simulator import Simulator

from clients import app
from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.server import round_loop
from fedmaf_flwr.server.checkpoint import read_checkpoint
from fedmaf_flwr.server.masked_inputs import get_encoding

pytestmark = pytest.mark.slow
LINEAR_HEAD = ("architecture=head", "strategy=fedavg", "sites=4", "alpha=inf", "score_test=false")
MASKED = "secure_aggregation=true"


def run_simulation(run_directory, *overrides):
    Simulator(run_directory)(*LINEAR_HEAD, *overrides)
    return read_checkpoint(run_directory)


def assert_equal_to_step(actual, expected, site_count):
    """Each site rounds by half a step, and each run rounds its result to float32."""
    step = get_encoding("parameters").step
    np.testing.assert_allclose(actual, expected, rtol=2**-22, atol=site_count * step)


def get_step_name(request):
    return (request["masking"] or {}).get("step") and request["masking"]["step"]["step"]


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("fedmaf_flwr.report.page.write_report", lambda *_: None)


@pytest.fixture
def intercept(monkeypatch):
    """Return a function that installs `handler(request, call_site)` in front of every site."""
    client_app = app.app

    def install_handler(handler):
        def handle_message(message, context):
            request = json.loads(protocol.get_json(message))
            reply = handler(request, lambda: client_app(message, context))
            return reply or Message(Error(protocol.SITE_FAILED), reply_to=message)

        monkeypatch.setattr(app, "app", handle_message)

    return install_handler


def test_masked_run_full_network_equals_plain_run_and_hides_updates(tmp_path, intercept):
    received, overrides = {}, ("architecture=full", "strategy=fedmaf", "sites=3")

    def record_arrays(request, call_site):
        reply = call_site()
        if request["site"] == "0":
            received.update(reply.content.array_records["arrays"])
            received[len(received)] = json.loads(protocol.get_json(reply)).get("validation")
        return reply

    intercept(record_arrays)
    overrides += ("missing_metadata=[1,2]",)  # One site alone trains the metadata branch.
    plain = run_simulation(tmp_path / "plain", *overrides)
    update = protocol.decode_array(received["model"])
    received.clear()
    masked = run_simulation(tmp_path / "masked", *overrides, MASKED)

    assert_equal_to_step(masked.model, plain.model, site_count=3)
    assert (
        masked.progress.closing.validation.stage1.total
        == plain.progress.closing.validation.stage1.total
    )
    assert masked.progress.closing.validation_by_site == {}
    assert {name for name, value in received.items() if value} == {
        "parameters",
        "statistics",
        "histograms",
    }
    parameters = masked.progress.layout.parameters
    masked_input = np.frombuffer(received["parameters"].data, "<i4")
    for secret in (update[parameters], (update - plain.model)[parameters]):
        assert abs(np.corrcoef(masked_input, secret)[0, 1]) < 5 / np.sqrt(len(secret))


@pytest.mark.parametrize(
    "overrides", [("strategy=scaffold",), ("strategy=fedadam", "site_fraction=0.75")]
)
def test_masked_run_stateful_method_follows_plain_run(tmp_path, overrides):
    overrides = (*overrides, "rounds=3", "train.optimiser=sgd", "train.learning_rate=0.05")
    plain = run_simulation(tmp_path / "plain", *overrides)
    masked = run_simulation(tmp_path / "masked", *overrides, MASKED)
    np.testing.assert_allclose(masked.model, plain.model, rtol=0, atol=1e-6)
    if "c" in plain.state:
        assert masked.state.keys() == {"c"}, "the server holds no site's control variate"
        np.testing.assert_allclose(masked.state["c"], plain.state["c"], rtol=0, atol=1e-6)
    assert [row.validation_auroc for row in masked.progress.round_rows] == pytest.approx(
        [row.validation_auroc for row in plain.progress.round_rows]
    )


def test_masked_run_site_drops_after_sharing_keys_equals_run_without_it(tmp_path, intercept):
    def drop_site(request, call_site):
        is_upload = get_step_name(request) == "mask_input" or (
            request["rule"] and not request["masking"]
        )
        return None if request["site"] == "1" and is_upload else call_site()

    intercept(drop_site)
    plain, masked = run_simulation(tmp_path / "plain"), run_simulation(tmp_path / "masked", MASKED)
    assert_equal_to_step(masked.model, plain.model, site_count=4)
    sites = pd.read_csv(tmp_path / "masked/sites.csv").query("round == 1")
    assert list(sites["status"]) == ["used", "refused", "used", "used"]
    assert sites["weight"].sum() == pytest.approx(1)


def test_masked_run_too_many_dropouts_repeats_round_with_new_keys(tmp_path, intercept):
    expected, mask_keys = run_simulation(tmp_path / "expected", MASKED), []

    def drop_two_sites_once(request, call_site):
        if request["site"] == "0" and get_step_name(request) == "share_keys":
            mask_keys.append(request["masking"]["step"]["advertisements"]["0"]["mask_key"])
        is_dropped = request["site"] in "12" and get_step_name(request) == "mask_input"
        return None if is_dropped and len(mask_keys) == 1 else call_site()

    intercept(drop_two_sites_once)
    assert np.array_equal(run_simulation(tmp_path / "repeated", MASKED).model, expected.model)
    assert len(set(mask_keys)) == len(mask_keys) == 3, "two attempts, then the last validation"


def test_masked_run_resumed_after_unmasking_sums_same_sites(tmp_path, intercept, monkeypatch):
    def raise_disk_error(*_):
        raise OSError("the disk is full")

    intercept(lambda request, call_site: None if request["site"] == "1" else call_site())
    with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):
        patch.setattr(round_loop, "write_checkpoint", raise_disk_error)
        run_simulation(tmp_path, MASKED)
    intercept(lambda request, call_site: call_site())
    checkpoint = run_simulation(tmp_path, MASKED, "rounds=2")
    # A sum with site 1, minus the earlier sum without it, would be site 1's update.
    assert [row.sites_used for row in checkpoint.progress.rounds] == [3, 4]


def test_masked_run_update_out_of_range_is_refused_by_its_site(tmp_path):
    attack = ("attack.type=sign_flip", "attack.sites=[1]", "attack.scale=1000")
    checkpoint = run_simulation(tmp_path, MASKED, *attack, "train.learning_rate=0.1")
    assert [row.site for row in checkpoint.progress.sites if row.status == "refused"] == ["1"]
    assert np.abs(checkpoint.model[checkpoint.progress.layout.parameters]).max() < 10


def test_masked_run_private_budget_spent_ends_normally(tmp_path):
    private = ("privacy.epsilon=8", "privacy.steps=1", "privacy.sample_rate=1", MASKED)
    run_simulation(tmp_path, *private)
    assert run_simulation(tmp_path, *private, "rounds=2").progress.closing.out_of_budget


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sites=2", "needs 3 sites"),
        ("site_fraction=0.5", "needs 3 sites"),
        ("strategy=trimmed_mean", "needs each site's update"),
    ],
)
def test_masked_run_impossible_plan_is_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        run_simulation(tmp_path / "run", MASKED, override)
