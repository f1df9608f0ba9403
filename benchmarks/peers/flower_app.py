"""Stock Flower on Ray: its FedAvg, and a state_dict with one array per tensor.

The task's `uses_fedmaf_step` replaces the tutorial's step with FedMAF's, and changes nothing else.
"""

from functools import cache
from types import ModuleType

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn

from benchmarks import tutorial
from benchmarks.peers import fedmaf_step
from benchmarks.task import load_task

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def run_rounds(grid: Grid, context: Context) -> None:
    """Run FedAvg on `grid`. `context` is required by Flower."""
    task = load_task()
    count = task.site_count
    strategy = FedAvg(min_train_nodes=count, min_evaluate_nodes=count, min_available_nodes=count)
    weights = ArrayRecord(tutorial.TutorialNetwork().state_dict())
    strategy.start(grid, weights, num_rounds=task.round_count)


@client_app.train()
def handle_train_message(message: Message, context: Context) -> Message:
    """Train the model in `message` at the site of `context`."""
    network, site_index, round_number = _parse_message(message, context)
    _get_step_module().train_site(network, site_index, round_number)
    metrics = MetricRecord({"num-examples": load_task().count_site_slices(site_index)})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client_app.evaluate()
def handle_evaluate_message(message: Message, context: Context) -> Message:
    """Score the model in `message` at the site of `context`."""
    network, site_index, round_number = _parse_message(message, context)
    accuracy = _get_step_module().validate_site(network, site_index, round_number)
    slice_count = load_task().count_site_slices(site_index)
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": slice_count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _get_step_module() -> ModuleType:
    return fedmaf_step if load_task().uses_fedmaf_step else tutorial


def _parse_message(message: Message, context: Context) -> tuple[nn.Module, int, int]:
    network = _get_network()
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    round_number = message.content["config"]["server-round"]
    return network, int(context.node_config["partition-id"]), round_number


@cache
def _get_network() -> nn.Module:
    """One network per Ray actor, which is faster than the tutorial's one per message."""
    task = load_task()
    torch.set_num_threads(task.thread_count)
    return fedmaf_step.create_network() if task.uses_fedmaf_step else tutorial.TutorialNetwork()


def main() -> None:
    """Run the Simulation Runtime in this process. A SuperLink would accept any local account."""
    task = load_task()
    # Flower's default is 2 CPUs per client on any machine. These values use every core.
    backend_config = {
        "client_resources": {"num_cpus": task.thread_count, "num_gpus": 0},
        "init_args": {"num_cpus": task.worker_count * task.thread_count},
    }
    run_simulation(server_app, client_app, task.site_count, backend_config=backend_config)
