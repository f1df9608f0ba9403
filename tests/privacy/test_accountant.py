import json
import math

import pytest
from deployment_fixture import run_command
from dp_accounting import dp_event, pld, rdp
from scipy.stats import norm

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.privacy import accountant

PAPER_STEPS = (0.01, 1.2, 1000)
DELTA = 1e-5


def compute_reference_epsilon(reference_accountant, history):
    for sample_rate, sigma, step_count in history:
        event = dp_event.PoissonSampledDpEvent(sample_rate, dp_event.GaussianDpEvent(sigma))
        reference_accountant.compose(event, step_count)
    return reference_accountant.get_epsilon(DELTA)


@pytest.mark.slow
def test_privacy_command_default_plan_gives_values_of_paper():
    plan = json.loads(run_command("privacy", "--json"))
    assert plan["epsilon"] == pytest.approx(1.4546741482184284)
    assert plan["order"] == pytest.approx(10.9)
    assert plan["epsilon_classical"] == pytest.approx(1.769965401592139)
    expected_sigmas = {"1": 1.513122, "2": 1.02229, "4": 0.777573, "8": 0.615717}
    assert plan["sigma_for_epsilon"] == pytest.approx(expected_sigmas, abs=1e-5)
    assert plan["patient_slices"] == 30
    assert round(plan["patient_epsilon"]) == 89


@pytest.mark.slow
def test_privacy_command_patient_plan_gives_its_sigma():
    output = run_command("privacy", "privacy=patient", "privacy.sample_rate=1", "privacy.steps=1")
    assert "For one patient: ε = 8.00" in output
    assert "ε = 8 needs σ = 1.898" in output  # The analytic Gaussian mechanism: 0.6002·√10.


@pytest.mark.parametrize("steps", [(0.005, 1.0, 2000), (0.02, 2.5, 300), (0.05, 4.0, 10)])
def test_compute_epsilon_mixed_history_matches_dp_accounting(steps):
    history = [steps, (0.01, 1.2, 100)]
    expected = compute_reference_epsilon(rdp.RdpAccountant(list(accountant.ORDERS)), history)
    assert accountant.compute_epsilon(history, DELTA) == pytest.approx(expected, rel=2e-3)


def test_compute_epsilon_against_pld_is_close_upper_bound():
    exact = compute_reference_epsilon(pld.PLDAccountant(), [(0.5, 4, 100)])
    assert exact < accountant.compute_epsilon([(0.5, 4, 100)], DELTA) < 1.15 * exact


def test_compute_epsilon_repeated_empty_and_noiseless_histories_compose():
    assert accountant.compute_epsilon([PAPER_STEPS] * 5, DELTA) == pytest.approx(3.32, abs=0.005)
    assert accountant.compute_epsilon([], DELTA) == 0
    assert accountant.compute_epsilon([(0.01, 0, 1)], DELTA) == math.inf


@pytest.mark.parametrize(("target", "sample_rate"), [(0.5, 0.01), (8, 0.3), (3, 1)])
def test_calibrate_sigma_reachable_target_gives_smallest_sigma(target, sample_rate):
    sigma = accountant.calibrate_sigma(target, sample_rate, 100, DELTA)
    assert accountant.compute_epsilon([(sample_rate, sigma, 100)], DELTA) <= target
    assert accountant.compute_epsilon([(sample_rate, sigma - 1e-5, 100)], DELTA) > target


def test_compute_epsilon_pld_without_sampling_matches_analytic_gaussian():
    epsilon, mu = accountant.compute_epsilon([(1, 5, 60), (1, 5, 40)], DELTA, "pld"), 10 / 5
    exact_delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(
        -mu / 2 - epsilon / mu
    )
    assert 0.98 * DELTA < exact_delta <= DELTA


def test_compute_epsilon_pld_with_several_mechanisms_uses_renyi():
    history = [(1, 5, 60), (1, 4, 40)]
    expected = accountant.compute_epsilon(history, DELTA, "rdp")
    assert accountant.compute_epsilon(history, DELTA, "pld") == expected


@pytest.mark.slow
def test_calibrate_sigma_patient_preset_needs_less_noise_with_pld():
    assert accountant.calibrate_sigma(8, 0.5, 100, DELTA, "pld") == pytest.approx(3.11, abs=0.01)
    assert accountant.calibrate_sigma(8, 0.5, 100, DELTA, "rdp") == pytest.approx(3.31, abs=0.01)


def test_calibrate_sigma_unreachable_target_raises():
    with pytest.raises(InputError, match=r"'privacy.epsilon=0.01' cannot be reached.*Raise it"):
        accountant.calibrate_sigma(0.01, 1, 100, DELTA)


def test_compute_group_epsilon_single_unit_matches_pld():
    steps = (0.05, 1.2, 100)
    exact = compute_reference_epsilon(pld.PLDAccountant(), [steps])
    assert accountant.compute_group_epsilon(steps, DELTA, 1) == pytest.approx(exact, rel=0.05)
