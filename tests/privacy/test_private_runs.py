import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from simulator import Simulator

from clients import client
from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.evaluation.distribution import REFERENCE_RANGE
from fedmaf_flwr.server.checkpoint import read_checkpoint
from fedmaf_flwr.simulation.plan import SimulationPlan

# Without subsampling, the accountant has a closed form and is fast.
PATIENT_PRIVACY = ("privacy.epsilon=8", "privacy.steps=2", "privacy.sample_rate=1")


@pytest.fixture
def simulate(tmp_path):
    return Simulator(tmp_path / "run")


def count_charged_steps(result):
    return {site: entry["steps"] for site, entry in result.summary["privacy"]["sites"].items()}


def raise_disk_error(*_, **__):
    raise OSError("the disk is full")


@pytest.mark.slow
def test_private_run_finished_states_guarantee_and_never_repeats(simulate, tmp_path):
    result = simulate(*PATIENT_PRIVACY, "rounds=2")
    privacy = result.summary["privacy"]
    assert {"unit": "patient", "epsilon": 8, "delta": 1e-5}.items() <= privacy.items()
    assert 7.999 < privacy["epsilon_spent"] <= 8
    model_card = (result.model / "model_card.md").read_text()
    for text in (model_card, result.report.read_text()):
        assert "ε = 8.00 spent of 8.00 planned, at δ = 1e-05" in text
    assert result.summary["data"]["fingerprint"] not in model_card
    assert "Metadata only" not in model_card
    assert result.summary["client_accuracy"] == {}
    description = json.loads((result.model / "model.json").read_text())
    assert len(description["thresholds"]["defaulted"]) == 7
    assert description["image_range"] == REFERENCE_RANGE.model_dump(mode="json")
    sites = pd.read_csv(simulate.run_directory / "sites.csv")
    assert sites[["train_loss", "seconds"]].isna().all(axis=None)
    first = read_checkpoint(simulate.run_directory)
    assert first.progress.best is None, "validation patients must not select the model"

    repetition = Simulator(tmp_path / "other")
    assert repetition(*PATIENT_PRIVACY, "rounds=2").weights_sha256 != result.weights_sha256
    frozen = slice(first.progress.layout.parameters.stop, None)
    assert (first.model[frozen] == read_checkpoint(repetition.run_directory).model[frozen]).all()


@pytest.mark.slow
def test_private_run_slice_unit_gives_patient_epsilon_and_attention(simulate):
    result = simulate("privacy=slice", "privacy.steps=1", "privacy.sample_rate=0.05", "rounds=2")
    privacy = result.summary["privacy"]
    assert privacy["patient_epsilon"] > privacy["epsilon"] == privacy["epsilon_spent"]
    assert "For a patient with 4 slices" in (result.model / "model_card.md").read_text()
    sites = pd.read_csv(simulate.run_directory / "sites.csv")
    assert (sites.query("round == 2")["divergence"] > 0).all()


@pytest.mark.slow
def test_private_run_extended_gets_no_more_budget(simulate):
    first = simulate(*PATIENT_PRIVACY)
    extended = simulate(*PATIENT_PRIVACY, "rounds=5")
    assert extended.summary["privacy"] == first.summary["privacy"]
    assert extended.weights_sha256 == first.weights_sha256
    assert extended.summary["budget_spent"]
    assert "spent its privacy budget after 1 round" in extended.report.read_text()


@pytest.mark.slow
def test_private_run_lost_work_stays_charged_and_cached_reply_is_free(simulate, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="the disk is full"):
        patch.setattr("fedmaf_flwr.server.round_loop.write_checkpoint", raise_disk_error)
        simulate(*PATIENT_PRIVACY, "rounds=3")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Round 2 got 0 usable"):
        patch.setattr(client, "train_with_dp_sgd", raise_disk_error)
        simulate(*PATIENT_PRIVACY, "rounds=3")
    result = simulate(*PATIENT_PRIVACY, "rounds=3")
    assert result.rounds_run == 2
    assert count_charged_steps(result) == {"0": 6, "1": 6}
    assert result.summary["privacy"]["epsilon_spent"] <= 8


@pytest.mark.slow
def test_private_run_older_or_missing_ledger_resumes_only_with_force(simulate):
    simulate(*PATIENT_PRIVACY)
    plan = SimulationPlan.from_run_directory(simulate.run_directory)
    path = plan.get_ledgers(simulate.run_directory)["1"].path
    path.write_text(json.dumps(json.loads(path.read_text()) | {"charges": []}))
    with pytest.raises(InputError, match="lacks round 1"):
        simulate(*PATIENT_PRIVACY, "rounds=2")
    path.unlink()
    with pytest.raises(InputError, match="the ε spent is unknown"):
        simulate(*PATIENT_PRIVACY, "rounds=2")
    assert count_charged_steps(simulate(*PATIENT_PRIVACY, force=True)) == {"0": 2, "1": 2}


@pytest.mark.slow
def test_private_run_without_noise_claims_nothing(simulate):
    result = simulate("privacy.epsilon=inf", "privacy.steps=2", "use_metadata=false")
    assert result.summary["privacy"]["unit"] == "none"
    assert "No noise was added" in (result.model / "model_card.md").read_text()
    checkpoint = read_checkpoint(simulate.run_directory)
    spans = {tensor.name: span for tensor, span in checkpoint.progress.layout.spans()}
    weights = checkpoint.model[spans["heads.bleed.weight"]]
    assert weights[:-3].all()
    assert not weights[-3:].any(), "the metadata inputs are unused"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy.epsilon=0"], "'privacy.epsilon=0' cannot be used"),
        (["privacy.epsilon=nan"], "'privacy.epsilon=nan' cannot be used"),
        (["privacy.sigma=0"], "'privacy.sigma=0' cannot be used"),
        (["privacy.delta=1"], "'privacy.delta=1' cannot be used"),
        (["privacy.delta=0.1"], "'privacy.delta=0.1' is too large for 10 training patients"),
        (["privacy.epsilon=1", "privacy.sigma=1"], "and not both"),
        (["privacy.epsilon=1e-4", "privacy.sample_rate=1"], "cannot be reached"),
        (["privacy=slice", "train.epochs=2"], "Set privacy.steps instead"),
        (["privacy=none", "privacy.epsilon=1"], "Use privacy=patient"),
    ],
)
def test_private_run_invalid_plan_is_refused(simulate, overrides, message):
    with pytest.raises(InputError, match=message):
        simulate(*overrides)
    assert not simulate.run_directory.exists()


@pytest.mark.slow
def test_private_run_from_initial_model_tunes_classifier_and_keeps_decoder(simulate, tmp_path):
    public = Simulator(tmp_path / "public")("phantom.seed=1", "score_test=false")
    result = simulate(*PATIENT_PRIVACY, f"initial_model={public.model}", "strategy=scaffold")
    assert result.summary["privacy"]["epsilon_spent"] <= 8
    before, after = (load_file(run.model / "weights.safetensors") for run in (public, result))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"heads.bleed.weight", "heads.bleed.bias"}
    assert any(name.startswith("decoder.") for name in after)
    assert result.summary["thresholds"] == public.summary["thresholds"]
