"""What leaves a site under privacy, through the real ClientApp's handler."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toy import create_strategy

from clients import simulated
from clients.app import handle_message
from clients.release import ALLOWED_FIELDS, release_reply
from clients.site import Site
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import Mechanism
from fedmaf_flwr.data.assignment import SiteScans
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import Report, Request
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import Federation, SiteCounts
from fedmaf_flwr.orchestration.lifecycle import create_initial_checkpoint
from fedmaf_flwr.phantom.cohort import generate_phantom_cohort
from fedmaf_flwr.privacy.ledger import Account, Ledger
from fedmaf_flwr.training import private

COUNTS = SiteCounts(slices=8, metadata_slices=8, validation_slices=4, patients=2)


class SiteHarness:
    """A site with `unit` privacy, whose public counts stay fixed while its patients vary."""

    def __init__(self, unit, cache_directory):
        overrides = [f"privacy={unit}", "phantom.patients=4", "phantom.slices=4", "phantom.size=64"]
        config = load_config(overrides, demo=True)
        self.cohort, self.cache_directory = generate_phantom_cohort(config.phantom), cache_directory
        ScanCache(cache_directory, config.network).add_scans(self.cohort, self.cohort.scans)
        mechanism = Mechanism(unit=unit, sample_rate=1, steps=1, clip=1, sigma=2)
        recipe = config.site_recipe.model_copy(update={"privacy": mechanism})
        self.checkpoint = create_initial_checkpoint(config)
        layout = self.checkpoint.progress.layout
        self.federation = Federation({"a": COUNTS}, layout, recipe, 0, 1, 600)

    def build_message(self, strategy_name, round_number=2):
        round_input = RoundInput(round_number, self.federation, self.checkpoint.model, {})
        (outgoing,) = create_strategy(strategy_name).build_training_requests(
            round_input, validate_model=round_number > 1
        )
        return outgoing.build_message()

    def call_site(self, message, training_count=1, ledger=None):
        scans = SiteScans(
            train=self.cohort.scans[:training_count], validation=self.cohort.scans[3:]
        )
        site = Site(scans, COUNTS, self.cache_directory, torch.device("cpu"), "float32", 1, ledger)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(simulated, "find_site", lambda *_: site)
            return handle_message(message, SimpleNamespace(run_config={}, node_config={}))

    def read_release(self, message, training_count=1, ledger=None):
        """Return everything in the site's reply: its JSON fields, and each array's bytes."""
        reply = self.call_site(message, training_count, ledger)
        assert not reply.has_error(), reply.error
        arrays = {name: array.tobytes() for name, array in protocol.decode_arrays(reply).items()}
        return json.loads(protocol.get_json(reply)) | {"arrays": arrays}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return SiteHarness("patient", tmp_path_factory.mktemp("cache"))


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger.from_run_directory(tmp_path, "a")
    ledger.write_account(Account(unit="patient", epsilon=3.5, delta=1e-5))  # Two steps cost 3.2.
    return ledger


def check_only_noisy_gradient_depends_on_patient(harness, strategy_name, monkeypatch):
    clipped_norms = []

    def replace_noisy_mean(total, *_):
        clipped_norms.append(float(total.norm()))
        return torch.linspace(-1, 1, len(total))

    monkeypatch.setattr(private, "compute_noisy_mean", replace_noisy_mean)
    message = harness.build_message(strategy_name)
    release = harness.read_release(message, training_count=1)
    assert "model" in release["arrays"]
    assert harness.read_release(message, training_count=2) == release
    assert 0 < clipped_norms[0] != clipped_norms[1]


# One strategy for each client algorithm, and the one that asks for attention.
@pytest.mark.parametrize("strategy_name", ["fedavg", "fedprox", "scaffold", "fedmaf"])
def test_reply_patient_added_changes_only_through_gradient(harness, monkeypatch, strategy_name):
    check_only_noisy_gradient_depends_on_patient(harness, strategy_name, monkeypatch)


@pytest.mark.slow
def test_reply_slices_added_to_full_network_changes_only_through_gradient(tmp_path, monkeypatch):
    harness = SiteHarness("slice", tmp_path)
    check_only_noisy_gradient_depends_on_patient(harness, "fedmaf", monkeypatch)


def test_reply_repeated_request_without_ledger_has_new_noise(harness):
    first, second = (harness.read_release(harness.build_message("fedavg")) for _ in range(2))
    assert first["arrays"]["model"] != second["arrays"]["model"]


def test_allowed_fields_every_report_field_is_classified():
    withheld = {"seconds", "training", "accuracy", "validation_decisions", "image_range"}
    assert Report.model_fields.keys() - ALLOWED_FIELDS == withheld
    assert Report.model_fields.keys() >= ALLOWED_FIELDS


def test_release_reply_unknown_field_or_array_is_withheld(harness):
    class ExtendedReport(Report):
        clipped_count: int = 3

    request = Request.model_validate_json(protocol.get_json(harness.build_message("fedavg")))
    report = ExtendedReport(round=1, site="a", hardware="cpu", seconds=2, accuracy=0.5)
    content = release_reply(request, report, {"model": np.zeros(1), "norms": np.zeros(1)})
    assert json.loads(content["text"]["json"]).keys() == ALLOWED_FIELDS
    assert list(content["arrays"]) == ["model"]


def test_reply_with_ledger_repeat_is_free_and_excess_round_is_declined(harness, ledger):
    def read_round(round_number):
        return harness.read_release(harness.build_message("scaffold", round_number), ledger=ledger)

    assert read_round(1) == read_round(1)
    assert ledger.read_account().steps == 1
    assert list(read_round(2)["arrays"]) == ["model", "gradient"]
    declined = read_round(3)
    assert declined["budget_spent"]
    assert declined["arrays"] == {}
    assert ledger.read_account().steps == 2


def test_reply_crash_in_first_step_leaves_round_charged(harness, ledger, monkeypatch):
    charged_steps = []

    def crash_in_step(*_):
        charged_steps.append(ledger.read_account().steps)
        raise MemoryError

    monkeypatch.setattr(private, "compute_noisy_mean", crash_in_step)
    reply = harness.call_site(harness.build_message("fedavg"), ledger=ledger)
    assert reply.error.code == protocol.SITE_FAILED
    assert charged_steps == [1]
    assert ledger.read_account().steps == 1


def test_reply_request_without_privacy_to_site_with_ledger_is_rejected(harness, ledger):
    message = harness.build_message("fedavg")
    request = json.loads(protocol.get_json(message))
    request["recipe"]["privacy"] = None
    message.content["text"]["json"] = json.dumps(request)
    assert "model" in harness.read_release(message)["arrays"]

    error = harness.call_site(message, ledger=ledger).error
    assert error.code == protocol.SITE_REJECTED
    assert error.reason == "patient privacy"
