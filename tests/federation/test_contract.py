from typing import ClassVar

import numpy as np
import pytest
from toy import STRATEGY_NAMES, create_strategy

from fedmaf_flwr.config.compose import CONF_DIRECTORY
from fedmaf_flwr.federation.aggregation import Aggregate, Instruction, average, shares
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.federation.contract import check_contract
from strategies.fedavg import FedAvg


def test_strategy_names_match_conf_files():
    names = {file.stem for file in (CONF_DIRECTORY / "strategy").glob("*.yaml")}
    assert names == set(STRATEGY_NAMES)


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_check_contract_built_in_strategy_passes(name):
    assert check_contract(create_strategy(name)) == {}


class UsesFirstReplies(FedAvg):
    def aggregate_replies(self, round_input, replies):
        return super().aggregate_replies(round_input, replies[:2])


class NeedsTwoSites(FedAvg):
    def aggregate(self, current, updates):
        return Aggregate((updates[0].parameters + updates[1].parameters) / 2)


class ExtrapolatesBuffers(FedAvg):
    def aggregate_replies(self, round_input, replies):
        _, result = super().aggregate_replies(round_input, replies)
        mean = np.mean([reply.arrays["model"] for reply in replies], axis=0)
        return 2 * mean - round_input.model, result


class AssumesFiveSites(FedAvg):
    def aggregate(self, current, updates):
        return Aggregate(average(updates, np.full(len(updates), 0.2)))


class KeepsStateOnSelf(FedAvg):
    _momentum: float = 0.0

    def aggregate(self, current, updates):
        step = average(updates, shares(updates)) - current.parameters
        self._momentum = 0.9 * self._momentum + step
        return Aggregate(current.parameters + self._momentum)


class NamesUnknownRule(FedAvg):
    def instruct(self, current, site):
        return Instruction("prox")


class CountsCallsOnClass(ClientAlgorithm):
    calls: ClassVar[list] = []

    def adjust_gradients(self, parameters, gradients):
        self.calls.append(None)
        gradients[0] += 1e-3 * len(self.calls)


class OmitsSummary(ClientAlgorithm):
    def declare_summaries(self, layout):
        return {"step_count": 1}


class ReturnsNanLoss(ClientAlgorithm):
    def compute_loss_term(self, network, batch, output):
        return output.detection_logits.sum() * np.nan


class InstructsClient(FedAvg):
    algorithm: type

    def instruct(self, current, site):
        return Instruction(self.algorithm)


class ReturnsWrongShape(FedAvg):
    def aggregate(self, current, updates):
        return Aggregate(np.zeros(1))


@pytest.mark.parametrize(
    ("strategy_type", "clause"),
    [
        (UsesFirstReplies, "The order of replies changes nothing"),
        (NamesUnknownRule, "A lone site works"),
        (NeedsTwoSites, "A lone site works"),
        (ExtrapolatesBuffers, "Integer buffers are never averaged"),
        (ExtrapolatesBuffers, "Variances stay positive"),
        (AssumesFiveSites, "A missing site is handled"),
        (KeepsStateOnSelf, "State survives save and load"),
    ],
)
def test_check_contract_faulty_strategy_violates_clause(strategy_type, clause):
    assert clause in check_contract(strategy_type())


@pytest.mark.parametrize(
    ("algorithm", "clause", "message"),
    [
        (CountsCallsOnClass, "A site repeats its reply to a repeated request", "two replies"),
        (OmitsSummary, "A lone site works", "declared {'step_count': 1}"),
        (ReturnsNanLoss, "A lone site works", "NaN"),
    ],
)
def test_check_contract_faulty_client_side_violates_clause(algorithm, clause, message):
    assert message in check_contract(InstructsClient(algorithm=algorithm))[clause]


def test_check_contract_wrong_shape_is_not_broadcast():
    assert "parameters of shape (1,)" in check_contract(ReturnsWrongShape())["A lone site works"]
