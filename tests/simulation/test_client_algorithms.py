"""Client algorithms on the real network, through the real ClientApp."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from toy import create_strategy

from clients import app, simulated
from clients.client import SiteClient
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.aggregation import Instruction
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.model.saved import load_model
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.server.checkpoint import read_checkpoint
from fedmaf_flwr.simulation.plan import SimulationPlan

pytestmark = pytest.mark.slow


@pytest.fixture
def round_input(copied_run):
    directory = copied_run.run_directory
    plan, checkpoint = SimulationPlan.from_run_directory(directory), read_checkpoint(directory)
    federation = Federation(
        plan.get_site_counts(), checkpoint.progress.layout, plan.recipe, 0, 1, 600
    )
    return RoundInput(3, federation, checkpoint.model, {})


@pytest.fixture
def send_request(copied_run):
    context = Context(1, 1, {}, RecordDict(), {"out": str(copied_run.run_directory)})
    return lambda outgoing: app.app(outgoing.build_message(), context)


@pytest.mark.parametrize(("name", "has_attention"), [("fedavg", False), ("fedmaf", True)])
def test_site_releases_attention_only_if_strategy_uses_it(
    round_input, send_request, name, has_attention
):
    requests = create_strategy(name).build_training_requests(round_input, validate_model=False)
    reply = send_request(next(requests))
    assert bool(json.loads(protocol.get_json(reply))["attention"]) == has_attention
    assert list(protocol.decode_arrays(reply)) == ["model"]


def test_moon_loss_term_changes_real_training(round_input, send_request):
    def train_site(round_input, instruction):
        reply = send_request(round_input.build_training_request("0", instruction))
        return protocol.parse_reply(reply).arrays["model"]

    moon = Instruction("moon", mu=1, temperature=0.5)
    train_site(round_input, moon)
    states = {"0": protocol.StateReference(last_round=3)}
    round_input = replace(round_input, number=4, site_states=states)
    assert (train_site(round_input, moon) != train_site(round_input, Instruction())).any()


def test_site_client_unlisted_algorithm_is_rejected_before_import(copied_run, round_input):
    site = replace(
        simulated._load_sites(copied_run.run_directory)["0"], allowed_algorithms=["plain"]
    )
    request = round_input.build_request("0", rule="absent_module.Algorithm").request
    with pytest.raises(RequestRejectedError) as caught:
        SiteClient(site, request).build_reply({"model": round_input.model})
    assert caught.value.error.reason == "algorithm"


@pytest.mark.parametrize(("name", "reason"), [("moon", "loss term"), ("ditto", "second model")])
def test_simulate_private_run_refuses_algorithm_with_reason(simulate, name, reason):
    with pytest.raises(InputError, match=f"would void the privacy guarantee.*{reason}"):
        simulate(f"strategy={name}", "privacy=slice", "privacy.epsilon=inf")
    assert not simulate.run_directory.exists()


def test_simulate_personalized_method_saves_and_scores_each_sites_model(simulate):
    summary, directory = simulate("strategy=fedbn", "rounds=2").summary, simulate.run_directory
    table = pd.read_csv(directory / "personalized_predictions.csv", dtype={"site": str})
    global_tensors = load_file(directory / "model" / "weights.safetensors")
    assert list(summary["personalized_test_by_site"]) == ["0", "1"]
    for site, endpoints in summary["personalized_test_by_site"].items():
        rows = table[table.site == site]
        assert endpoints["stage1"]["auroc"] == pytest.approx(roc_auc_score(rows.label, rows.score))
        model_directory = directory / "site_models" / f"site-{site}"
        load_model(model_directory)
        tensors = load_file(model_directory / "weights.safetensors")
        changed = {name for name in tensors if (tensors[name] != global_tensors[name]).any()}
        assert "encoder.backbone.bn1.running_mean" in changed
        assert "heads.bleed.weight" not in changed

    simulate("strategy=fedavg", force=True)
    assert not list(directory.rglob("site-*/*"))
    assert not (directory / "personalized_predictions.csv").exists()
