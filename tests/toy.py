"""An in-process grid, and a four-value model to federate over it."""

import itertools
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from flwr.app import Message

from clients.site_state import read_site_state, write_site_state
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.client_algorithm import create_client_algorithm
from fedmaf_flwr.federation.local_round import run_local_round
from fedmaf_flwr.federation.protocol import Report, Request, TrainingMetrics
from fedmaf_flwr.federation.site_info import Federation, SiteCounts
from fedmaf_flwr.model.layout import Layout, TensorSpec
from fedmaf_flwr.orchestration.strategy_loading import load_strategy
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.server.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    Progress,
    read_checkpoint,
    write_checkpoint,
)
from fedmaf_flwr.server.round_loop import RoundLoop
from fedmaf_flwr.simulation.transport import SimulationTransport
from fedmaf_flwr.training.trainer import step_optimizer

STRATEGY_NAMES = (
    *("fedavg", "fedprox", "scaffold", "fedmaf", "fedmaf_divergence"),
    *("fedatt", "foolsgold", "fedadam", "trimmed_mean", "centralized"),
    *("fedbn", "ditto", "moon", "fedamp", "fedyogi", "krum", "fedmedian"),
)
LAYOUT = Layout(
    entries=(
        TensorSpec(name="heads.weight", shape=(3,), branch="shared", kind="parameter"),
        TensorSpec(name="bn.running_var", shape=(1,), branch="image", kind="statistic"),
    )
)
INITIAL_MODEL = np.array([0, 0, 0, 1], np.float32)
# Site k minimizes h_k·‖w − b_k‖²/2, and has n_k slices.
CURVATURES = {"a": 1.0, "b": 4.0, "c": 0.5}
TARGETS = {"a": [1.0, 0.0, 0.0], "b": [0.0, 2.0, 0.0], "c": [0.0, 0.0, -3.0]}
SLICE_COUNTS = {"a": 100, "b": 200, "c": 300}


@cache
def load_toy_config(*overrides):
    """Cached, because composing a config takes longer than a toy run."""
    return load_config(["patience=null", *overrides], demo=True)


def create_strategy(name, *overrides):
    return load_strategy(load_toy_config(f"strategy={name}", *overrides).strategy, None).strategy


def create_federation(config):
    sites = {name: SiteCounts(count, count, 10) for name, count in SLICE_COUNTS.items()}
    return Federation(
        sites, LAYOUT, config.site_recipe, 0, config.site_fraction, config.site_timeout
    )


def parse_request(message):
    return Request.model_validate_json(protocol.get_json(message))


class LocalGrid:
    """`handler` maps a message to a list of replies. The last message sent is handled first."""

    def __init__(self, handler, node_count=2):
        self.handler, self.node_count, self.pending = handler, node_count, {}
        self.message_ids, self.requests = itertools.count(), []

    def get_node_ids(self):
        return range(10, 10 + self.node_count)

    def push_messages(self, messages):
        pushed = {str(next(self.message_ids)): message for message in messages}
        for message_id, message in pushed.items():
            message.metadata.__dict__["_message_id"] = message_id
            self.requests.append(parse_request(message))
        self.pending |= pushed
        return list(pushed)

    def pull_messages(self, message_ids):
        ready = [message_id for message_id in message_ids if message_id in self.pending]
        return self.handler(self.pending.pop(ready[-1])) if ready else []


@cache
def build_validation_counts(rank):
    """Ten slices, whose only positive has the score of rank `rank`, from 0."""
    table = pd.DataFrame(
        {"patient": "p", "scan": "p", "score": np.linspace(0.9, 0.1, 10), "label": 0}
    )
    table.loc[rank, "label"] = 1
    for name in SUBTYPES:
        table[name], table[f"{name}_score"] = 0, 0.5
    return ValidationCounts.from_predictions(table)


@dataclass
class MutableReply:
    """A reply before serialization, which a test can corrupt."""

    message: Message
    report: dict
    arrays: dict

    def build_message(self):
        report = dict(self.report)
        if "training" in report:
            report["training"] = TrainingMetrics(**report["training"])
        encoded = {name: protocol.encode_array(values) for name, values in self.arrays.items()}
        content = protocol.build_content(Report(**report).model_dump_json(), encoded)
        return Message(content, reply_to=self.message)


class QuadraticNetwork(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.heads, self.bn = torch.nn.Module(), torch.nn.Module()
        self.heads.weight = torch.nn.Parameter(torch.tensor(model[:3]))
        self.bn.register_buffer("running_var", torch.tensor(model[3:]))


def train_quadratic(request, arrays, site):
    """Run the request's client algorithm with ten steps of SGD, and return the reply's arrays."""
    model = arrays.pop("model")
    network = QuadraticNetwork(model)

    def train_network(rule):
        weights = network.heads.weight
        optimizer = torch.optim.SGD([weights], lr=0.05)
        for _ in range(10):
            error = weights.detach() - torch.tensor(TARGETS[request.site])
            weights.grad = CURVATURES[request.site] * error
            step_optimizer(optimizer, [weights], rule)
        network.bn.running_var += CURVATURES[request.site]

    algorithm = create_client_algorithm(request.rule, request.options | arrays)
    state = read_site_state(site, request.state)
    arrays, state = run_local_round(algorithm, network, LAYOUT, model, state, train_network)
    if request.state:
        write_site_state(site, request.round, state, request.state)
    return arrays


@dataclass
class ToyRun:
    """`ranks[r]` is the positive's rank under round r's model. `fault` may corrupt a reply."""

    run_directory: object
    ranks: dict = field(default_factory=dict)
    fault: object = None
    events: list = field(default_factory=list)

    def handle_message(self, message):
        request = parse_request(message)
        site = request.site
        report = {"round": request.round, "site": site, "seconds": 0, "hardware": ""}
        reply = MutableReply(message, report, {})
        if request.validate_model:
            report["validation"] = build_validation_counts(self.ranks.get(request.round - 1, 5))
        if request.thresholds is not None:
            report["accuracy"] = 0.75
            if counts := report.get("validation"):
                report["validation_decisions"] = {
                    "stage1": counts.stage1,
                    "patient": counts.patient,
                }
        if request.rule:
            reply.arrays = train_quadratic(
                request, protocol.decode_arrays(message), self.get_site(site)
            )
            report["training"] = {
                **dict.fromkeys(("slices", "metadata_slices", "slices_seen"), SLICE_COUNTS[site]),
                "loss": CURVATURES[site],
            }
        if request.needs_attention:
            attention = np.arange(1, 5.0) ** CURVATURES[site]
            report["attention"] = tuple(attention / attention.sum())
        replacement = self.fault(request, reply) if self.fault else None
        return [reply.build_message()] if replacement is None else replacement

    def get_site(self, name):
        return SimpleNamespace(state_directory=self.run_directory / "site_states" / name)

    def run_rounds(self, *overrides, hung=()):
        config, directory = load_toy_config(*overrides), self.run_directory
        if not (directory / CHECKPOINT_FILE).exists():
            write_checkpoint(
                directory, Checkpoint(Progress(layout=LAYOUT), INITIAL_MODEL, None, {})
            )
        self.grid = LocalGrid(self.handle_message)
        RoundLoop(
            load_strategy(config.strategy, None).strategy,
            create_federation(config),
            SimulationTransport(self.grid, dict.fromkeys(SLICE_COUNTS, 1), 2, hung),
            config,
            directory,
            read_checkpoint(directory),
            self.events.append,
        ).run_rounds()
        return read_checkpoint(directory)

    def read_table(self, name):
        return pd.read_csv(self.run_directory / f"{name}.csv")
