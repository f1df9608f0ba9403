"""The expected values come from a separate numpy script, in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from training.tiny import build_recipe

from clients.fedprox import FedProxClient
from clients.scaffold import ScaffoldClient
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.training.trainer import build_optimizer, step_optimizer

approx = partial(pytest.approx, abs=1e-6)

SITE_OBJECTIVES = [
    {"curvature": 1, "target": [1, 0, 0], "step_count": 2},
    {"curvature": 2, "target": [0, 2, 0], "step_count": 3},
    {"curvature": 0.5, "target": [0, 0, -3], "step_count": 4},
]
ZEROS = [0.0, 0.0, 0.0]
MODEL_AFTER_ROUND_1 = [0.03166667, 0.32533333, -0.27824063]
SERVER_VARIATE_AFTER_ROUND_1 = [-0.15833333, -1.08444444, 0.69560156]


def minimize_quadratic(weights, rule, *, target, step_count, curvature=1.0, optimizer=None):
    """Take `step_count` steps on curvature / 2 · ‖weights − target‖², by default with SGD."""
    rule.start_round(nn.ParameterList([weights]), {})
    optimizer = optimizer or torch.optim.SGD([weights], lr=0.1)
    for _ in range(step_count):
        (curvature / 2 * (weights - torch.tensor(target)).square().sum()).backward()
        step_optimizer(optimizer, [weights], rule)
    return weights.tolist()


def build_adamw(weights):
    settings = build_recipe("train.learning_rate=0.01").train
    return build_optimizer(nn.ParameterList([weights]), settings)


@pytest.mark.parametrize(
    ("mu", "expected"),
    [
        (0.01, [1.2707201, -0.2707201, -0.7292799, 0.2292799]),
        (0, [1.271, -0.271, -0.729, 0.229]),
        (None, [1.271, -0.271, -0.729, 0.229]),
    ],
)
def test_fedprox_client_under_sgd_matches_reference(mu, expected):
    weights = nn.Parameter(torch.tensor([1, 0, -1, 0.5]))
    rule = ClientAlgorithm() if mu is None else FedProxClient(mu=mu)
    actual = minimize_quadratic(weights, rule, target=[2, -1, 0, -0.5], step_count=3)
    assert actual == approx(expected)
    assert rule.compute_summaries() == {}


@pytest.mark.parametrize(
    ("site", "model", "server_variate", "site_variate", "expected_model", "expected_variate"),
    [
        (0, ZEROS, ZEROS, ZEROS, [0.19, 0, 0], [-0.95, 0, 0]),
        (1, ZEROS, ZEROS, ZEROS, [0, 0.976, 0], [0, -3.25333333, 0]),
        (2, ZEROS, ZEROS, ZEROS, [0, 0, -0.55648125], [0, 0, 1.39120313]),
        (
            0,
            MODEL_AFTER_ROUND_1,
            SERVER_VARIATE_AFTER_ROUND_1,
            [-0.95, 0, 0],
            [0.06523333, 0.46956444, -0.3575392],
            [-0.9595, 0.36328889, -0.29910867],
        ),
        (
            2,
            MODEL_AFTER_ROUND_1,
            SERVER_VARIATE_AFTER_ROUND_1,
            [0, 0, 1.39120313],
            [0.08453239, 0.66730137, -0.52505049],
            [0.02616904, 0.22952436, 1.31262623],
        ),
    ],
)
def test_scaffold_client_under_sgd_matches_scaffold_option_2(
    site, model, server_variate, site_variate, expected_model, expected_variate
):
    weights = nn.Parameter(torch.tensor(model))
    rule = ScaffoldClient(correction=np.float32(server_variate) - np.float32(site_variate))
    assert minimize_quadratic(weights, rule, **SITE_OBJECTIVES[site]) == approx(expected_model)
    assert rule.compute_summaries()["gradient"].tolist() == approx(expected_variate)


def test_scaffold_client_under_adamw_records_mean_raw_gradient():
    weights = nn.Parameter(torch.tensor([0.5, -0.5, 1]))
    correction = np.float32([0.001, 0.002, -0.001]) - np.float32([-0.002, 0.001, 0.003])
    rule, optimizer = ScaffoldClient(correction=correction), build_adamw(weights)
    actual = minimize_quadratic(
        weights, rule, target=[1, 0, -2], step_count=3, curvature=0.01, optimizer=optimizer
    )
    assert actual == approx([0.52978492, -0.46988063, 0.96970683])
    expected_gradient = [-0.004900559, -0.004899528, 0.029899007]
    assert rule.compute_summaries()["gradient"].tolist() == approx(expected_gradient, abs=1e-8)


def test_scaffold_client_channels_last_parameter_without_gradient_is_corrected():
    weights = nn.Parameter(torch.zeros(2, 3, 2, 2).contiguous(memory_format=torch.channels_last))
    correction = np.float32([1, -1, -1] * 8)
    rule = ScaffoldClient(correction=correction)
    rule.start_round(nn.ParameterList([weights]), {})
    step_optimizer(build_adamw(weights), [weights], rule)
    assert weights.flatten().tolist() == approx((-0.01 * correction).tolist())
