"""The methods with a client side, against their papers' equations in plain NumPy."""

import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from toy import CURVATURES, LAYOUT, SLICE_COUNTS, TARGETS, ToyRun, create_strategy, load_toy_config

import clients
from clients.fedbn import FedBNClient
from clients.moon import MoonClient
from clients.site_state import read_site_state
from fedmaf_flwr.federation import toy_federation
from fedmaf_flwr.federation.aggregation import Instruction, Round, Update
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.federation.protocol import StateReference
from fedmaf_flwr.federation.toy_federation import SITES, ToyFederation, ToyNetwork
from fedmaf_flwr.model.flat_weights import describe_layout
from fedmaf_flwr.model.initialization import build_network
from fedmaf_flwr.networking.rejection import RequestRejectedError
from strategies.fedbn import FedBN


def run_sgd(site, start, anchor=0, mu=0):
    """The toy site's ten steps on F(w) + μ‖w − anchor‖²/2."""
    weights = np.array(start, float)
    for _ in range(10):
        weights -= 0.05 * (CURVATURES[site] * (weights - TARGETS[site]) + mu * (weights - anchor))
    return weights


def average_models(models):
    return np.average(list(models.values()), axis=0, weights=list(SLICE_COUNTS.values()))


def read_personal_model(run, checkpoint, site, round_number):
    state = read_site_state(run.get_site(site), StateReference(last_round=round_number))
    return state.build_personal_model(checkpoint.get_model(round_number), LAYOUT)


def test_ditto_three_rounds_match_algorithm_1(tmp_path):
    model, personal = np.zeros(3), dict.fromkeys(TARGETS, np.zeros(3))
    for _ in range(3):
        personal = {site: run_sgd(site, personal[site], model, mu=0.7) for site in TARGETS}
        model = average_models({site: run_sgd(site, model) for site in TARGETS})

    run = ToyRun(tmp_path)
    checkpoint = run.run_rounds("strategy=ditto", "strategy.mu=0.7", "rounds=3")
    assert_allclose(checkpoint.model[:3], model, atol=1e-6)
    for site, expected in personal.items():
        assert_allclose(read_personal_model(run, checkpoint, site, 3)[:3], expected, atol=1e-6)


def test_fedamp_three_rounds_match_algorithm_1(tmp_path):
    alpha, sigma, regularization = 1.2, 4.0, 0.6
    personal = dict.fromkeys(TARGETS, np.zeros(3))
    for _ in range(3):
        anchors = {}
        for site, own in personal.items():  # u = w − α∇A(W), for A(d) = 1 − exp(−d/σ).
            differences = [own - other for other in personal.values()]
            gradient = sum(np.exp(-(gap @ gap) / sigma) / sigma * gap for gap in differences)
            anchors[site] = own - alpha * gradient
        mu = regularization / alpha
        personal = {site: run_sgd(site, anchor, anchor, mu) for site, anchor in anchors.items()}

    run = ToyRun(tmp_path)
    options = (f"strategy.step={alpha / sigma}", f"strategy.sigma={sigma}", f"strategy.mu={mu}")
    checkpoint = run.run_rounds("strategy=fedamp", "rounds=3", *options)
    assert_allclose(checkpoint.model[:3], average_models(personal), atol=1e-6)
    for site, expected in personal.items():
        assert_allclose(read_personal_model(run, checkpoint, site, 3)[:3], expected, atol=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-3, 1e3])
def test_fedamp_default_sigma_gives_convex_weights_at_any_scale(scale):
    models = scale * np.random.default_rng(0).normal(size=(9, 3))
    updates = [
        Update(site=str(index), parameters=model, slices=1, metadata_slices=0)
        for index, model in enumerate(models)
    ]
    current = Round(1, np.zeros(3), LAYOUT, {}, {update.site: 1 for update in updates}, 0)
    attention = create_strategy("fedamp").aggregate(current, updates).state["xi"]
    assert_allclose(attention.sum(axis=1), 1)
    assert attention.min() > -1e-12
    assert (attention.diagonal() < 0.9).all()


def test_fedbn_real_network_selects_exactly_batch_norm_tensors():
    network = build_network(load_toy_config().network)
    expected = {
        f"{prefix}.{name}"
        for prefix, module in network.named_modules()
        if isinstance(module, torch.nn.BatchNorm2d)
        for name in module.state_dict()
    }
    client = FedBNClient(share_normalization=True)
    assert expected
    assert client.select_local_tensors(describe_layout(network)) == expected


def test_fedbn_site_keeps_own_normalization_whether_or_not_it_is_shared():
    shared = ToyFederation(create_strategy("fedbn"))
    withheld = ToyFederation(create_strategy("fedbn", "strategy.share_normalization=false"))
    layout, rounds = shared.layout, [list(SITES)] * 3

    def select_normalization(model):
        return layout.select_values(model, lambda tensor: ".bn." in tensor.name)

    shared_model, withheld_model = shared.run_rounds(rounds), withheld.run_rounds(rounds)
    initial = select_normalization(shared.initial_model)
    assert_allclose(select_normalization(withheld_model), initial)
    assert_array_equal(
        select_normalization(withheld.train_site("a")[0].arrays["model"]),
        select_normalization(withheld_model),
    )
    assert not np.allclose(select_normalization(shared_model), initial)
    personal = {}
    for site in SITES:
        personal[site] = shared.site_states[site].build_personal_model(shared_model, layout)
        expected = withheld.site_states[site].build_personal_model(withheld_model, layout)
        assert_array_equal(personal[site], expected)
    differing = {
        tensor.name
        for tensor, span in layout.spans()
        if (personal["a"][span] != personal["b"][span]).any()
    }
    names = ("weight", "bias", "running_mean", "running_var")
    assert differing == {f"encoder.bn.{name}" for name in names}


def test_moon_loss_term_matches_equation_3():
    torch.manual_seed(0)
    global_network, previous_network, network = (ToyNetwork().eval() for _ in range(3))
    batch = toy_federation._draw_batch(np.random.default_rng(0), SITES["a"])
    outputs = [
        model(batch.images, batch.metadata, batch.has_metadata)
        for model in (network, global_network, previous_network)
    ]
    embeddings = np.array([output.image_embedding.tolist() for output in outputs])
    current, positive, negative = embeddings / np.linalg.norm(embeddings, axis=2, keepdims=True)
    attraction, repulsion = (np.exp((current * z).sum(axis=1) / 0.4) for z in (positive, negative))
    expected = -2 * np.log(attraction / (attraction + repulsion)).mean()

    client = MoonClient(mu=2, temperature=0.4)
    state = client.get_state(previous_network)
    client.start_round(global_network, state)
    assert client.compute_loss_term(network, batch, outputs[0]).item() == pytest.approx(
        expected, abs=1e-5
    )


def test_moon_differs_from_fedavg_only_after_round_1_and_with_positive_mu():
    def train_model(round_count, *overrides):
        return ToyFederation(create_strategy(*overrides)).run_rounds([["a", "b"]] * round_count)

    assert_array_equal(train_model(1, "moon"), train_model(1, "fedavg"))
    assert_array_equal(train_model(2, "moon", "strategy.mu=0"), train_model(2, "fedavg"))
    assert (train_model(2, "moon") != train_model(2, "fedavg")).any()


def test_site_state_repeated_round_starts_from_same_state(tmp_path):
    expected_run, run = ToyRun(tmp_path / "expected"), ToyRun(tmp_path / "run")
    expected = expected_run.run_rounds("strategy=ditto", "rounds=3")
    run.run_rounds("strategy=ditto", "rounds=2")
    shutil.copy(run.run_directory / "checkpoint.safetensors", tmp_path)
    run.run_rounds("strategy=ditto", "rounds=3")
    # As if the server was killed after the sites had saved round 3.
    shutil.copy(tmp_path / "checkpoint.safetensors", run.run_directory)
    actual = run.run_rounds("strategy=ditto", "rounds=3")
    assert_array_equal(
        read_personal_model(run, actual, "a", 3),
        read_personal_model(expected_run, expected, "a", 3),
    )


def test_site_state_refused_reply_is_not_built_on(tmp_path):
    def corrupt_reply(request, reply):
        if (request.round, request.site) == (2, "b"):
            reply.arrays["model"] = np.float32([np.nan] * 4)

    run = ToyRun(tmp_path, fault=corrupt_reply)
    run.run_rounds("strategy=ditto", "rounds=3")
    requests = [request for request in run.grid.requests if request.rule and request.round == 3]
    assert {request.site: request.state.last_round for request in requests} == {
        "a": 2,
        "b": 1,
        "c": 2,
    }


def test_site_state_keeps_only_best_and_last_two_rounds(tmp_path):
    run = ToyRun(tmp_path, {2: 0})
    run.run_rounds("strategy=ditto", "rounds=6")
    names = {path.stem for path in run.get_site("a").state_directory.iterdir()}
    assert names == {"round-2", "round-5", "round-6"}


def test_final_evaluation_personalized_method_saves_state_of_best_round(tmp_path):
    run = ToyRun(tmp_path, {2: 0})
    final = run.run_rounds("strategy=ditto", "rounds=4").progress.final_evaluation
    requests = [request for request in run.grid.requests if request.personal_model]
    assert {request.site: request.state.last_round for request in requests} == dict.fromkeys(
        "abc", 2
    )
    assert final.personalized_sites == ("a", "b", "c")


def test_final_evaluation_stateful_method_without_personal_model_saves_none(tmp_path):
    run = ToyRun(tmp_path)
    assert not run.run_rounds("strategy=moon", "rounds=1").progress.is_personalized
    assert not any(request.personal_model for request in run.grid.requests)


class KeepsHeads(ClientAlgorithm):
    def select_local_tensors(self, layout):
        return {"heads.weight"}


def test_round_loop_withheld_tensors_keeps_last_round(tmp_path, monkeypatch):
    monkeypatch.setitem(clients.ALGORITHMS, "fedbn", f"{__name__}:KeepsHeads")
    monkeypatch.setattr(FedBN, "instruct", lambda *_: Instruction("fedbn"))
    run = ToyRun(tmp_path, {1: 0})
    checkpoint = run.run_rounds("strategy=fedbn", "rounds=3", "patience=1")
    assert checkpoint.progress.final_evaluation.best_round == 3
    assert not checkpoint.model[:3].any()
    expected = run_sgd("a", run_sgd("a", run_sgd("a", np.zeros(3))))
    assert_allclose(read_personal_model(run, checkpoint, "a", 3)[:3], expected, atol=1e-6)


def test_site_state_deleted_file_rejects_request(tmp_path):
    run = ToyRun(tmp_path)
    run.run_rounds("strategy=ditto", "rounds=1")
    shutil.rmtree(run.get_site("a").state_directory)
    with pytest.raises(RequestRejectedError) as caught:
        run.run_rounds("strategy=ditto", "rounds=2")
    assert caught.value.error.reason == "state"
