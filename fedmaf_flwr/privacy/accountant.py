"""The privacy cost of the Poisson-subsampled Gaussian mechanism."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from scipy.optimize import brentq
from scipy.stats import binom

from fedmaf_flwr.config.schema import MAX_SIGMA, MIN_SIGMA
from fedmaf_flwr.config.schema.privacy import Accountant
from fedmaf_flwr.errors import InputError

ORDERS = np.array(RDPAccountant.DEFAULT_ALPHAS)
# Beyond this ε no guarantee is meaningful, and a privacy loss distribution takes gigabytes.
_MAX_PLD_EPSILON = 100
Steps = tuple[float, float, int]  # The sample rate q, the noise multiplier σ, and the step count.


def compute_epsilon_and_order(history: Iterable[Steps], delta: float) -> tuple[float, float]:
    """Return the ε of `history` at `delta` and its Rényi order, by Balle et al.'s conversion."""
    rdp = _compose_rdp(history)
    if not rdp.any():
        return 0.0, math.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # More orders might lower ε, but this bound is valid.
        epsilon, order = get_privacy_spent(orders=list(ORDERS), rdp=list(rdp), delta=delta)
    return max(0.0, float(epsilon)), float(order)


def compute_epsilon(
    history: Iterable[Steps], delta: float, accountant: Accountant = "rdp"
) -> float:
    """Return an upper bound on the ε of `history` at `delta`, by `accountant`.

    A history of several mechanisms gets Rényi accounting, since the server may have chosen them
    adaptively, which PLD composition does not allow for.
    """
    history = list(history)
    epsilon, mechanisms = (
        compute_epsilon_and_order(history, delta)[0],
        {steps[:2] for steps in history},
    )
    if accountant == "rdp" or len(mechanisms) != 1 or not 0 < epsilon <= _MAX_PLD_EPSILON:
        return epsilon
    step_count = sum(steps[2] for steps in history)
    return min(epsilon, _compute_pld_epsilon(*mechanisms.pop(), step_count, delta))


@lru_cache(maxsize=64)
def _compute_pld_epsilon(sample_rate: float, sigma: float, step_count: int, delta: float) -> float:
    from dp_accounting import dp_event, pld

    event = dp_event.PoissonSampledDpEvent(sample_rate, dp_event.GaussianDpEvent(sigma))
    accountant = pld.PLDAccountant(value_discretization_interval=2e-3)  # It rounds pessimistically.
    return float(accountant.compose(event, step_count).get_epsilon(delta))


def compute_classical_epsilon(history: Iterable[Steps], delta: float) -> float:
    """Return the ε of `history` at `delta` by Mironov's conversion, which many papers report."""
    return float(np.min(_compose_rdp(history) - math.log(delta) / (ORDERS - 1)))


@lru_cache(maxsize=16)
def calibrate_sigma(
    target: float, sample_rate: float, steps: int, delta: float, accountant: Accountant = "rdp"
) -> float:
    """Return the smallest σ at which `steps` with `sample_rate` cost at most (`target`, `delta`).

    The cost is computed by `accountant`.
    """

    def compute_cost(sigma: float) -> float:
        return compute_epsilon([(sample_rate, sigma, steps)], delta, accountant)

    def compute_margin(sigma: float) -> float:
        return target / cost - 1 if (cost := compute_cost(sigma)) else 1

    low = high = MIN_SIGMA
    while compute_cost(high) > target:
        if high == MAX_SIGMA:
            raise InputError(
                f"'privacy.epsilon={target:g}' cannot be reached: even σ = {high:g} gives ε = "
                f"{compute_cost(high):.3g} over {steps:,} steps. Raise it, or take fewer steps."
            )
        low, high = high, min(2 * high, MAX_SIGMA)
    if high == MIN_SIGMA:
        return high
    sigma = brentq(compute_margin, low, high, xtol=1e-7)
    millionths = math.ceil(1e6 * (float(sigma) + 2e-7))
    while compute_cost(millionths / 1e6) > target:  # The PLD bound has numerical noise.
        millionths += 1
    return millionths / 1e6


def compute_group_epsilon(steps: Steps, delta: float, group_size: int) -> float:
    """Return the ε of `steps` at `delta` for `group_size` units that are sampled independently."""
    from dp_accounting import dp_event, pld

    sample_rate, sigma, step_count = steps
    sampled_counts = np.arange(group_size + 1)
    probabilities = binom.pmf(sampled_counts, group_size, sample_rate)
    event = dp_event.MixtureOfGaussiansDpEvent(
        sigma, sampled_counts.tolist(), probabilities.tolist()
    )
    accountant = pld.PLDAccountant(value_discretization_interval=1e-2)
    return float(accountant.compose(event, step_count).get_epsilon(delta))


def _compose_rdp(history: Iterable[Steps]) -> NDArray[np.float64]:
    """Equal steps are counted before multiplying, so that rounds cost exactly what was planned."""
    step_counts = Counter[tuple[float, float]]()
    for sample_rate, sigma, step_count in history:
        step_counts[sample_rate, sigma] += step_count
    costs = (count * _compute_step_rdp(*key) for key, count in step_counts.items() if count)
    return sum(costs, np.zeros(len(ORDERS)))


@lru_cache(maxsize=64)
def _compute_step_rdp(sample_rate: float, sigma: float) -> NDArray[np.float64]:
    return np.asarray(compute_rdp(q=sample_rate, noise_multiplier=sigma, steps=1, orders=ORDERS))
