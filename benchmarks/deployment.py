"""Time a deployed round without training, in FedMAF and in stock Flower.

    python -m benchmarks.deployment [--rounds 6]

Both run a hub and three sites on this machine, over TLS, with authenticated nodes. Stock Flower
sends the model as one flat array, to ClientApps that import only numpy.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from deployment_fixture import SITES, DeploymentFixture, run_command
from processes import ManagedProcess, create_offline_environment, find_free_port, wait_until

# Every weight changes, and differently at each site. Otherwise Flower would not send it again.
SITE_WITHOUT_TRAINING = """
import os, torch
from clients import client
from fedmaf_flwr.cli.main import main
from fedmaf_flwr.training.trainer import TrainingResult

@torch.no_grad()
def perturb_weights(network, slices, recipe, rule, seed, precision):
    torch._foreach_add_(list(network.parameters()), 1e-9 * (1 + os.getpid() % 9973))
    token_count = recipe.network.token_count
    return TrainingResult(len(slices), 0.0, [1 / token_count] * token_count)

client.train_network = perturb_weights
main()
"""
STOCK_APP = """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()

@client.train()
def perturb_weights(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + np.float32(1e-6 * (1 + context.node_id % 9973))])
    content = RecordDict({{"arrays": arrays, "metrics": MetricRecord({{"num-examples": 1}})}})
    return Message(content, reply_to=message)

@server.main()
def run_rounds(grid, context):
    FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3).start(
        grid,
        ArrayRecord([np.random.default_rng(0).random({parameter_count}, np.float32)]),
        num_rounds={round_count},
        evaluate_fn=lambda round_number, arrays: print("ENDED", time.monotonic()),
    )
"""
STOCK_PROJECT = """
[project]
name = "stock"
version = "1.0.0"
[tool.flwr.app]
publisher = "nobody"
components = {serverapp = "stock:server", clientapp = "stock:client"}
"""


def time_fedmaf(deployment: DeploymentFixture, round_count: int) -> tuple[list[float], int]:
    """Return the seconds of each of `round_count` rounds on `deployment`, and the model's size."""
    deployment.start_process("hub")
    for name in SITES:
        deployment.set_policy(name, share_validation=False)
        deployment.start_process(name, (sys.executable, "-c", SITE_WITHOUT_TRAINING))
    deployment.start_missing_processes()
    deployment.submit_run(
        "timed",
        "image_size=256",
        "patience=null",
        "secure_aggregation=false",
        "score_test=false",
        f"rounds={round_count}",
    )
    run_command("hub", "stop", deployment.hub)
    for name in SITES:
        deployment.kill_process(name)
    rounds = pd.read_csv(deployment.get_run_directory("timed") / "rounds.csv")
    assert (rounds["sites_used"] == len(SITES)).all()
    parameter_count = deployment.read_summary("timed")["communication"]["parameters"]
    return rounds["seconds"].tolist(), parameter_count


def time_stock_flower(
    deployment: DeploymentFixture, round_count: int, parameter_count: int
) -> list[float]:
    """Return the seconds of each of `round_count` rounds with `parameter_count` weights.

    Stock Flower reuses the certificates, the keys and the port of `deployment`.
    """
    certificate, authority = deployment.hub / "hub.pem", deployment.hub / "ca.crt"
    address = f"127.0.0.1:{deployment.port}"
    with create_offline_environment() as (scratch, environment):
        connection = f'[superlink.own]\naddress="{address}"\nroot-certificates="{authority}"'
        app_source = STOCK_APP.format(parameter_count=parameter_count, round_count=round_count)
        files = {
            "app/pyproject.toml": STOCK_PROJECT,
            "app/stock.py": app_source,
            "flwr/config.toml": connection,
        }
        for name, text in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(text)

        def start_daemon(*command: object) -> ManagedProcess:
            discard_output = ("sh", "-c", 'exec "$@" > /dev/null 2>&1', "sh")
            process = ManagedProcess((*discard_output, *command), env=environment, cwd=scratch)
            return deployment.enter_context(process)

        def run_flwr(*arguments: object) -> str:
            command = ["flwr", *map(str, arguments)]
            return subprocess.check_output(command, env=environment, cwd=scratch, text=True)

        superlink = start_daemon(
            *("flower-superlink", "--host", "127.0.0.1", "--port", deployment.port),
            *("--ssl-ca-certfile", authority),
            *("--ssl-certfile", certificate, "--ssl-keyfile", certificate),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        )
        wait_until(superlink.process.net_connections)
        for name in SITES:
            site = deployment.get_site(name)
            key = site.read_private_key()
            (scratch / name).write_bytes(
                key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
            )
            run_flwr("supernode", "register", site.public_key_file, "own")
            start_daemon(
                *("flower-supernode", "--superlink", address, "--root-certificates", authority),
                *("--auth-supernode-private-key", scratch / name),
                *("--host", "127.0.0.1", "--port", find_free_port()),
            )
        output = run_flwr("run", "app", "own", "--stream")
    end_times = [float(line.split()[-1]) for line in output.splitlines() if "ENDED" in line]
    assert output.count("3 results and 0 failures") == round_count, output
    return [later - earlier for earlier, later in itertools.pairwise(end_times)]


def main() -> None:
    """Run the benchmark, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    round_count = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as root, DeploymentFixture(Path(root)) as deployment:
        fedmaf_seconds, parameter_count = time_fedmaf(deployment, round_count)
        stock_seconds = time_stock_flower(deployment, round_count, parameter_count)
    # The first round includes the sites' start-up.
    for name, (_, *seconds) in {"FedMAF": fedmaf_seconds, "Stock Flower": stock_seconds}.items():
        time_range = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name:14}{statistics.median(seconds):6.2f} s a round ({time_range})")


if __name__ == "__main__":
    main()
