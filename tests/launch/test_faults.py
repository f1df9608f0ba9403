"""Faults on real Flower and Ray."""

import filecmp
import json
import re
import signal

import pandas as pd
import psutil
import pytest
from processes import STATEFUL_OVERRIDES, TINY_OVERRIDES, start_simulation, wait_until

pytestmark = pytest.mark.launch


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


def test_simulate_after_ctrl_c_sigkill_and_killed_worker_gives_same_weights(
    reference_run, tmp_path
):
    with start_simulation(tmp_path, *STATEFUL_OVERRIDES) as simulation:
        simulation.wait_for_rounds(tmp_path, 1)
        simulation.process.send_signal(signal.SIGINT)
        exit_status, output = simulation.wait_for_exit()
        assert exit_status == 130, output
        assert simulation.list_descendants() == []
        assert "Traceback" not in output
    assert read_summary(tmp_path)["status"] == "interrupted"

    with start_simulation(tmp_path, *STATEFUL_OVERRIDES) as simulation:
        simulation.wait_for_rounds(tmp_path, 2)
        simulation.process.kill()
        wait_until(lambda: not simulation.list_descendants(), timeout_seconds=30)
    finished_durations = pd.read_csv(tmp_path / "rounds.csv").seconds

    with start_simulation(tmp_path, *STATEFUL_OVERRIDES) as simulation:
        simulation.wait_for_rounds(tmp_path, len(finished_durations) + 1)
        worker_pids = re.findall(r"pid=(\d+)", (tmp_path / "logs" / "sites.log").read_text())
        worker = psutil.Process(int(worker_pids[-1]))
        assert worker in simulation.list_descendants()
        worker.kill()
        exit_status, output = simulation.wait_for_exit()
        assert exit_status == 0, output
        assert simulation.list_descendants() == []
    assert "Restarting from the last checkpoint" in output
    durations = pd.read_csv(tmp_path / "rounds.csv").seconds
    assert durations[: len(finished_durations)].equals(finished_durations)
    assert read_summary(tmp_path)["weights_sha256"] == reference_run.digest
    assert read_summary(tmp_path)["refused_replies"] == 0
    for site in "012":
        path = f"site_models/site-{site}/weights.safetensors"
        assert filecmp.cmp(tmp_path / path, reference_run.directory / path, shallow=False)


FAULTY_STRATEGY = """
import numpy as np
from fedmaf_flwr.federation.aggregation import Instruction
from strategies.fedavg import FedAvg

class FaultyStrategy(FedAvg):
    def instruct(self, current, site):
        if (current.number, site) in ((1, "0"), (2, "0")):
            return Instruction("corrected", correction=np.full_like(current.parameters, np.nan))
        if (current.number, site) == (2, "1"):
            return Instruction("corrected", correction=np.zeros(3))
        return Instruction()
"""


def test_simulate_nan_reply_and_site_error_are_refused_and_lost_quorum_fails(tmp_path):
    (tmp_path / "strategy").mkdir()
    (tmp_path / "strategy" / "faulty.yaml").write_text("_target_: faulty.FaultyStrategy\n")
    (tmp_path / "faulty.py").write_text(FAULTY_STRATEGY)
    run_directory = tmp_path / "run"
    arguments = ("--config-dir", tmp_path, *TINY_OVERRIDES, "strategy=faulty")
    with start_simulation(run_directory, *arguments) as simulation:
        exit_status, output = simulation.wait_for_exit()
        assert exit_status == 1, output
        assert simulation.list_descendants() == []
    assert "Traceback" not in output
    assert "Round 1: site 0 was refused (non-finite" in output
    assert "Round 2 got 1 usable replies from 3 sites" in output
    refused = pd.read_csv(run_directory / "sites.csv").query("status == 'refused'")
    assert list(refused.reason.str.split(":").str[0]) == ["non-finite", "non-finite", "failed"]
    assert list(pd.read_csv(run_directory / "rounds.csv").sites_used) == [2]
    assert read_summary(run_directory)["status"] == "failed"
