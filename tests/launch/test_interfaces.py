"""The ways in which a user starts the app, on real Flower and Ray."""

import json
import os
import re
import stat
import sys

import pytest
import tomli_w
from processes import (
    REPOSITORY_ROOT,
    STATEFUL_OVERRIDES,
    ManagedProcess,
    create_offline_environment,
    find_free_port,
    is_alive,
    start_simulation,
    wait_until,
)

pytestmark = pytest.mark.launch


def read_weights_digest(run_directory):
    return json.loads((run_directory / "summary.json").read_text())["weights_sha256"]


def test_simulate_command_prints_plain_lines_and_leaves_no_process(reference_run):
    assert len(reference_run.descendants) > 5
    assert reference_run.surviving_descendants == []
    assert re.findall(r"^Round (\d)/4", reference_run.output, re.MULTILINE) == list("1234")
    assert "synthetic" in reference_run.output
    assert reference_run.output.endswith(f"Report: {reference_run.directory / 'report.html'}\n")
    assert not re.search(r"\x1b|INFO|WARNING|Simulation Runtime", reference_run.output)
    assert "Simulation Runtime" in (reference_run.directory / "logs" / "flower.log").read_text()
    assert stat.S_IMODE(reference_run.directory.stat().st_mode) == 0o700


def test_flwr_run_gives_same_weights(reference_run, tmp_path):
    port, run_config_path = find_free_port(), tmp_path / "run.toml"
    overrides = " ".join(override for override in STATEFUL_OVERRIDES if "strategy=" not in override)
    run_config = {"out": str(tmp_path / "run"), "strategy": "fedamp", "overrides": overrides}
    run_config_path.write_text(tomli_w.dumps(run_config))
    superlink_command = f"flower-superlink --insecure --simulation --host 127.0.0.1 --port {port}"
    superlink_command += " --disable-runtime-dependency-installation"
    run_command = [
        *("flwr", "run", REPOSITORY_ROOT, "test", "--stream", "--run-config", run_config_path),
        *("--federation-config", "client-resources-num-cpus=1 init-args-num-cpus=1"),
    ]
    connections = {"test": {"address": f"127.0.0.1:{port}", "insecure": True}, "default": "test"}
    with create_offline_environment() as (scratch_directory, environment):
        (flower_home := scratch_directory / "flwr").mkdir()
        (flower_home / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
        with ManagedProcess(
            superlink_command.split(), env=environment, cwd=scratch_directory
        ) as superlink:
            wait_until(superlink.process.net_connections)
            with ManagedProcess(run_command, env=environment) as submission:
                _, output = submission.wait_for_exit()
    assert "Report:" in output
    assert read_weights_digest(tmp_path / "run") == reference_run.digest


API_SCRIPT = """
import os, random, sys
import numpy as np, torch
import fedmaf_flwr

def get_global_state():
    generators = random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), os.getcwd(), torch.get_num_threads(), generators

initial_state = get_global_state()
first = fedmaf_flwr.simulate(out="first\\udcfc", overrides=sys.argv[1:], quiet=True)
gpu_settings = {"rounds": 1, "device": "auto", "ray": {"gpus": 1}}
fedmaf_flwr.simulate(out="second", overrides=sys.argv[1:], quiet=True, **gpu_settings)
assert get_global_state() == initial_state
print(first.weights_sha256)
"""


def test_python_api_twice_in_unusual_environment_and_with_logical_gpu(reference_run, tmp_path):
    (unusual_directory := tmp_path / "é \udcfc").mkdir()
    environment = os.environ | {
        "TMPDIR": str(unusual_directory),
        "HOME": str(tmp_path / "absent"),
        "XDG_CACHE_HOME": str(unusual_directory),
        "no_proxy": "localhost,::1/128",
        "ALL_PROXY": "unsupported://",
        "LC_ALL": "C",
    }
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-c", API_SCRIPT, *STATEFUL_OVERRIDES]
    with ManagedProcess(command, cwd=tmp_path, env=environment) as script:
        exit_status, output = script.wait_for_exit()
    assert exit_status == 0, output
    assert output == f"{reference_run.digest}\n"

    log = (tmp_path / "second" / "logs" / "sites.log").read_text()
    placements = re.findall(r"Site (\d).* gpu_share=(\S+) CUDA_VISIBLE_DEVICES=(.*)", log)
    assert {site for site, _, _ in placements} == set("012")
    ((gpu_fraction, visible_gpus),) = {(float(share), gpus) for _, share, gpus in placements}
    assert visible_gpus == "0"
    assert 0 < gpu_fraction * len(set(re.findall(r"pid=(\d+)", log))) <= 1


# `ray start` would bind a second node to the machine's external address. This stays on loopback.
CLUSTER_SCRIPT = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=500_000_000, include_dashboard=False)
print("ready at", cluster.address, flush=True)
signal.pause()
"""


def test_simulate_on_authenticated_two_node_cluster_uses_both_nodes(
    reference_run, tmp_path, monkeypatch
):
    with create_offline_environment() as (_, environment):
        del environment["RAY_ADDRESS"]
        for name in environment:
            if name.startswith("RAY_"):
                monkeypatch.setenv(name, environment[name])
        with ManagedProcess([sys.executable, "-c", CLUSTER_SCRIPT], env=environment) as cluster:
            ready_line = next(line for line in cluster.process.stdout if "ready at" in line)
            raylets = [child for child in cluster.list_descendants() if child.name() == "raylet"]
            address_override = f"ray.address={ready_line.split()[-1]}"
            with start_simulation(tmp_path, *STATEFUL_OVERRIDES, address_override) as simulation:
                exit_status, output = simulation.wait_for_exit()
            assert exit_status == 0, output
            assert list(map(is_alive, raylets)) == [True, True]
    assert len(set(re.findall(r"node=(\w+)", (tmp_path / "logs" / "sites.log").read_text()))) == 2
    assert read_weights_digest(tmp_path) == reference_run.digest
