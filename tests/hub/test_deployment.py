"""A hub and three sites as real processes over TLS. Each test gets them idle and online."""

import filecmp
import subprocess

import pandas as pd
import psutil
import pytest
from deployment_fixture import (
    MARKER,
    SITES,
    SLICE_COUNT,
    TRAINING_COUNTS,
    DeploymentFixture,
    run_command,
)
from processes import ManagedProcess, create_offline_environment, wait_until
from simulator import Simulator

pytestmark = pytest.mark.launch
ENDLESS_EPOCHS = 100_000
WEST_ALONE = ("secure_aggregation=false", "score_test=false", "--site", "west")


@pytest.fixture(scope="module")
def shared_deployment(tmp_path_factory):
    with DeploymentFixture(tmp_path_factory.mktemp("deployment")) as deployment:
        yield deployment


@pytest.fixture
def deployment(shared_deployment):
    shared_deployment.start_missing_processes()
    yield shared_deployment
    run_command("hub", "cancel", shared_deployment.hub)
    for name in SITES:
        shared_deployment.set_policy(name)


def start_endless_run(deployment, name, *arguments):
    for site in SITES:
        deployment.set_policy(site, max_epochs=ENDLESS_EPOCHS)
    deployment.submit_run(name, f"train.epochs={ENDLESS_EPOCHS}", *arguments, "--detach")


def simulate_weights_hash(deployment, run_directory, *overrides):
    partition = f"partition.file={deployment.root / 'partition.csv'}"
    simulate = Simulator(run_directory)
    overrides = (partition, "secure_aggregation=true", *overrides)
    return simulate(*overrides, data=deployment.root / "scans").weights_sha256


def test_hub_run_finished_gives_simulated_model_and_report(deployment, tmp_path):
    audit_length = len(deployment.read_audit("north"))
    assert "Slice AUROC" in deployment.submit_run("fedmaf", "rounds=1")

    summary, directory = deployment.read_summary("fedmaf"), deployment.get_run_directory("fedmaf")
    assert summary["weights_sha256"] == simulate_weights_hash(
        deployment, tmp_path, "rounds=1", "score_test=false"
    )
    assert sum(summary["validation"]["stage1"]["counts"].values()) == 6 * SLICE_COUNT
    assert summary["client_accuracy"].keys() == set(SITES)
    assert summary["test_by_site"].keys() == set(SITES)
    assert "ROC curve" in (directory / "report.html").read_text()
    assert not {"predictions.csv", "split.json"} & {path.name for path in directory.iterdir()}
    assert "already finished" in deployment.submit_run("fedmaf", "rounds=1")

    request, reply, *steps = deployment.read_audit("north")[audit_length + 2 :]
    assert request["event"] == "asked"
    assert reply["event"] == "sent"
    assert reply["arrays"] == {}
    sent_arrays = [list(entry["arrays"]) for entry in steps if entry["event"] == "sent"]
    assert list(filter(None, sent_arrays)) == [["parameters", "statistics"], ["histograms"]]
    trained_slices = reply["content"]["text"]["json"]["training"]["slices"]
    assert trained_slices == TRAINING_COUNTS["north"] * SLICE_COUNT


def test_hub_run_personalized_method_gives_simulated_site_models(deployment, tmp_path):
    overrides = ("strategy=fedbn", "rounds=2")
    for site in SITES:
        deployment.set_policy(site, client_algorithms=["fedbn"])
    deployment.submit_run("fedbn", *overrides)

    expected_hash = simulate_weights_hash(deployment, tmp_path, *overrides, "score_test=false")
    assert deployment.read_summary("fedbn")["weights_sha256"] == expected_hash
    for site in SITES:
        (path,) = (deployment.root / site).glob("models/*/weights.safetensors")
        expected_path = tmp_path / "site_models" / f"site-{site}" / path.name
        assert filecmp.cmp(path, expected_path, shallow=False)


def test_hub_describe_command_prints_counts_and_is_audited(deployment, tmp_path):
    output = run_command("hub", "describe", deployment.hub, "--out", tmp_path / "sites")
    assert "Patients with haemorrhage" in output
    assert deployment.read_audit("west")[-1]["content"]["text"]["json"]["counts"]["patients"] == 7


def test_deployment_running_listens_on_one_port(deployment):
    for name, watched in deployment.processes.items():
        connections = watched.process.net_connections()
        ports = [entry.laddr.port for entry in connections if entry.status == psutil.CONN_LISTEN]
        assert ports == ([deployment.port] if name == "hub" else []), name


def test_hub_run_site_and_hub_killed_gives_simulated_model(deployment, tmp_path):
    overrides = ("strategy=scaffold", "rounds=2", "score_test=false")
    deployment.submit_run("scaffold", *overrides, "--detach")
    for name, round_number in (("north", 1), ("hub", 2)):
        wait_until(lambda number=round_number: deployment.is_training("north", number))
        deployment.kill_process(name)
        deployment.start_process(name)
    deployment.wait_until_idle()

    sites = pd.read_csv(deployment.get_run_directory("scaffold") / "sites.csv")
    assert list(sites["status"]) == ["used"] * 6
    expected_hash = simulate_weights_hash(deployment, tmp_path, *overrides)
    assert deployment.read_summary("scaffold")["weights_sha256"] == expected_hash


def test_hub_run_against_private_policy_is_declined_unless_within_budget(deployment):
    deployment.set_policy("west", privacy="patient", epsilon=10.0, share_validation=False)
    assert "requires privacy=patient" in deployment.submit_run("plain", *WEST_ALONE, status=2)
    assert "requires privacy=patient" in deployment.read_audit("west")[-1]["declined"]

    private = (
        "privacy.epsilon=8",
        "rounds=1",
        "privacy.steps=2",
        *WEST_ALONE,
    )
    assert "No patients were scored" in deployment.submit_run("first", *private)
    assert deployment.read_summary("first")["privacy"]["epsilon_spent"] == pytest.approx(
        8, abs=0.01
    )
    assert "would exceed the total ε" in deployment.submit_run("second", *private, status=2)
    assert "would exceed the total ε" in (deployment.root / "west/site.log").read_text()


def test_hub_cancel_during_training_stops_sites(deployment):
    start_endless_run(deployment, "endless")
    wait_until(lambda: all(map(deployment.is_training, SITES)))
    run_command("hub", "cancel", deployment.hub)

    wait_until(lambda: all(deployment.read_audit(name)[-1]["event"] == "dropped" for name in SITES))
    for name in SITES:
        wait_until(lambda site=name: deployment.processes[site].process.cpu_percent(0.3) < 10)
    assert deployment.read_summary("endless")["status"] == "interrupted"


def test_site_policy_tightened_during_training_sends_no_array(deployment):
    audit_length = len(deployment.read_audit("west"))
    deployment.submit_run("tightened", "train.epochs=4", "rounds=1", *WEST_ALONE, "--detach")
    records = deployment.root / "west" / "runs"
    wait_until(lambda: deployment.is_training("west"))
    run_id = deployment.read_audit("west")[-1]["content"]["terms"]["json"]["run"]
    wait_until(lambda: '"none"' in (records / f"{run_id}.json").read_text())  # It was authorized.
    deployment.set_policy("west", privacy="patient", epsilon=10.0)
    deployment.wait_until_idle()

    entries = deployment.read_audit("west")[audit_length:]
    replies = [entry for entry in entries if entry["event"] == "sent"]
    assert "requires privacy=patient" in replies[-1]["declined"]
    assert [reply["arrays"] for reply in replies if reply.get("arrays")] == []
    sites = pd.read_csv(deployment.get_run_directory("tightened") / "sites.csv")
    assert list(sites["bytes_up"]) == [0]


def test_hub_stop_after_site_error_leaves_no_patient_id_at_hub(deployment, request):
    sheet = deployment.get_data_directory("south") / "labels.csv"
    labels = sheet.read_text()
    request.addfinalizer(lambda: sheet.write_text(labels))
    sheet.write_text(labels.replace(",M", ",?!").replace(",F", ",?!"))
    start_endless_run(deployment, "failing", "secure_aggregation=false")
    wait_until(lambda: deployment.is_training("north"))

    assert "resumes at the next start" in run_command("hub", "stop", deployment.hub)
    wait_until(lambda: deployment.read_audit("north")[-1]["event"] == "dropped")
    assert MARKER in (deployment.root / "south/site.log").read_text()
    exit_status, hub_output = deployment.processes["hub"].wait_for_exit()
    assert exit_status == 0
    assert "Site south takes no part (failed" in hub_output
    assert MARKER not in hub_output
    hub_files = [path for path in deployment.hub.rglob("*") if path.is_file()]
    assert deployment.get_run_directory("failing") / "run.json" in hub_files
    assert [path for path in hub_files if MARKER.encode() in path.read_bytes()] == []
    private_paths = (*hub_files, *(deployment.root / "north").rglob("*"))
    assert [path for path in private_paths if path.stat().st_mode & 0o077] == []


STOCK_SERVER_APP = """
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
import time

app = ServerApp()

@app.main()
def send_request(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    (reply,) = grid.send_and_receive([Message(RecordDict(), nodes[0], "train")])
    print("The site replied with error", reply.error.code)
"""
STOCK_PROJECT = """
[project]
name = "bundled"
version = "1.0.0"
[tool.flwr.app]
publisher = "nobody"
components = {serverapp = "server:app", clientapp = "bundled:app"}
"""


def test_site_connected_to_stock_superlink_runs_no_bundle(deployment, tmp_path):
    """Flower's own SuperLink takes the hub's port and certificate, as if the hub were replaced."""
    run_command("hub", "stop", deployment.hub)
    deployment.processes["hub"].wait_for_exit()
    marker, identity, ca = tmp_path / "ran", deployment.hub / "hub.pem", deployment.hub / "ca.crt"
    with create_offline_environment() as (scratch, environment):
        files = {
            "app/pyproject.toml": STOCK_PROJECT,
            "app/server.py": STOCK_SERVER_APP,
            "app/bundled.py": f"open({str(marker)!r}, 'w')\napp = None",
            "flwr/config.toml": f'[superlink.own]\naddress = "127.0.0.1:{deployment.port}"\n'
            f'root-certificates = "{ca}"',
        }
        for name, text in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(text)

        def run_flwr(*arguments):
            options = {"env": environment, "cwd": scratch, "capture_output": True, "text": True}
            return subprocess.run(["flwr", *arguments], timeout=180, check=False, **options)

        command = (
            *("flower-superlink", "--host", "127.0.0.1", "--port", deployment.port),
            *("--ssl-ca-certfile", ca, "--ssl-certfile", identity, "--ssl-keyfile", identity),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        )
        with ManagedProcess(command, env=environment, cwd=scratch) as link:
            wait_until(link.process.net_connections)
            key_file = deployment.get_site("north").public_key_file
            wait_until(lambda: run_flwr("supernode", "register", key_file, "own").returncode == 0)
            result = run_flwr("run", "app", "own", "--stream")
    assert "The site replied with error 102" in result.stdout, result.stderr
    assert not marker.exists()
