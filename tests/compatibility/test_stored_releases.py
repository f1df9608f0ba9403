"""What each release stored must open in this one. Each subdirectory is a release's snapshot."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pandas as pd
import pytest
import stored_releases as releases
from processes import wait_until
from simulator import Simulator

import fedmaf_flwr
from fedmaf_flwr.cli.main import main

SNAPSHOTS = sorted(path.parent for path in releases.SNAPSHOT_DIRECTORY.glob("*/expected.json"))


@pytest.fixture(params=SNAPSHOTS, ids=lambda path: path.name)
def root(request, tmp_path):
    releases.restore_snapshot(request.param, tmp_path)
    return tmp_path


def run_command(*arguments, expected_status=0):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert (exit_info.value.code or 0) == expected_status


def read_json(path):
    return json.loads(path.read_bytes())


def read_files(directory, pattern):
    contents = {path: path.read_bytes() for path in directory.glob(pattern)}
    assert contents, f"No file matches {pattern}"
    return contents


def run_simulation(run_directory, *overrides):
    return Simulator(run_directory, overrides)(data=run_directory.parent / "scans")


def test_predict_stored_model_gives_the_recorded_scores(root, monkeypatch):
    # The recorded scores are float32, and `predict` would select bfloat16 on some CPUs.
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    fedmaf_flwr.predict(root / "model", [root / "scans/north"], out=root / "findings", device="cpu")
    for scan, expected in read_json(root / "expected.json")["slice_scores"].items():
        actual = pd.read_csv(root / "findings" / scan / "slices.csv")["score"]
        assert actual.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("run", (*releases.RUN_OVERRIDES, "rounds=1")),
        ("private_run", releases.PRIVATE_RUN_OVERRIDES),
    ],
)
def test_simulate_stored_finished_run_trains_nothing(root, name, overrides):
    arrays = read_files(root / name, "**/*.safetensors")
    expected_digest = read_json(root / name / "summary.json")["weights_sha256"]
    assert run_simulation(root / name, *overrides).weights_sha256 == expected_digest
    assert read_files(root / name, "**/*.safetensors") == arrays


def test_simulate_stored_run_resumes_with_the_recorded_loss(root):
    run_simulation(root / "run", *releases.RUN_OVERRIDES, "rounds=2")
    expected = read_json(root / "expected.json")["resumed_train_losses"]
    actual = pd.read_csv(root / "run/rounds.csv")["train_loss"]
    assert actual.tolist() == pytest.approx(expected, rel=0.005)


def test_simulate_stored_private_run_keeps_its_spent_epsilon(root):
    summary_file = root / "private_run/summary.json"
    expected = read_json(summary_file)["privacy"]["epsilon_spent"]
    summary_file.unlink()
    result = run_simulation(root / "private_run", *releases.PRIVATE_RUN_OVERRIDES)
    assert result.summary["privacy"]["epsilon_spent"] == pytest.approx(expected)


def test_simulate_stored_private_run_regenerates_model_without_validation_choices(root):
    shutil.rmtree(root / "private_run/model")
    result = run_simulation(root / "private_run", *releases.PRIVATE_RUN_OVERRIDES)
    thresholds = read_json(result.model / "model.json")["thresholds"]
    assert thresholds["withheld"]
    assert thresholds["stage1"] == thresholds["patient"] == 0.5
    assert result.best_round == result.rounds_run


def test_study_run_stored_study_trains_nothing(root):
    study = root / "study"
    arrays = read_files(study, "runs/**/*.safetensors")
    expected_aurocs = pd.read_csv(study / "tables/one.csv")["AUROC"]
    data = ("--data", root / "scans", f"cache_dir={root / 'cache'}")
    run_command("study", "run", "one", "--out", study, *data, *releases.STUDY_OVERRIDES)
    assert read_files(study, "runs/**/*.safetensors") == arrays
    assert pd.read_csv(study / "tables/one.csv")["AUROC"].equals(expected_aurocs)


@pytest.mark.launch
def test_hub_run_stored_hub_and_sites_resume_with_their_ledgers(root, capsys):
    releases.restore_credentials(root, run_command)
    for name in releases.SITE_NAMES:  # The upgrade step for a run that release 0.1 began.
        policy_file = root / name / "policy.toml"
        policy_file.write_text(policy_file.read_text() + "allow_unmasked = true\n")
    (stored_charge,) = read_json(root / "south/ledger.json")["charges"]
    hub_run = ("hub", "run", root / "hub", "--out")
    with ExitStack() as stack:
        for kind, name in (("hub", "hub"), *(("site", name) for name in releases.SITE_NAMES)):
            program = "from fedmaf_flwr.cli.main import main; main()"
            command = [sys.executable, "-c", program, kind, "start", root / name]
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        wait_until_online(root, capsys)

        run_command(*hub_run, root / "hub/runs/plain", *releases.HUB_RUN_OVERRIDES, "rounds=2")
        site_rows = pd.read_csv(root / "hub/runs/plain/sites.csv").query("round == 2")
        statuses = dict(zip(site_rows["site"], site_rows["status"], strict=True))
        assert statuses == {"north": "used", "south": "refused"}, "south now requires privacy"

        # ε = 5.5 fits south's total of 6 only if the stored run's ε = 4 were forgotten.
        second_run = (root / "hub/runs/second", *releases.PRIVATE_HUB_RUN_OVERRIDES)
        overrides = ("privacy.epsilon=5.5", "secure_aggregation=false")
        run_command(*hub_run, *second_run, *overrides, expected_status=2)
        assert "total ε" in capsys.readouterr().err
    (actual,) = read_json(root / "south/ledger.json")["charges"]
    assert actual.items() >= stored_charge.items()


def wait_until_online(root, capsys):
    def are_sites_online():
        capsys.readouterr()
        run_command("hub", "status", root / "hub", "--json")
        sites = json.loads(capsys.readouterr().out)["sites"]
        return all(sites[name]["online"] for name in releases.SITE_NAMES)

    wait_until(are_sites_online)
