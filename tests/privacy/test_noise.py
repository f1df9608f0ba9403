import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedmaf_flwr.config.schema import Mechanism
from fedmaf_flwr.privacy.noise import (
    add_clipped_gradients,
    compute_noisy_mean,
    create_secure_generator,
)

MECHANISM = Mechanism(unit="slice", sample_rate=0.01, steps=1, clip=1, sigma=1.2)


class FixedGenerator:
    def standard_normal(self, _):
        return np.array([0.5, -1, 0.25])


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [
        ([[3, 4, 0], [0.3, 0, 0.4], [0, -2, 0]], [0.3529411765, -0.3294117647, 0.1647058824]),
        ([], [0.1411764706, -0.2823529412, 0.0705882353]),
    ],
)
def test_compute_noisy_mean_fixed_noise_matches_worked_example(gradients, expected):
    gradients = torch.tensor(gradients, dtype=torch.float32)
    total = add_clipped_gradients(torch.zeros(3), gradients, clip=1)
    mean = compute_noisy_mean(total, MECHANISM, 425, FixedGenerator())
    assert mean.tolist() == pytest.approx(expected)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32), min_size=4, max_size=4), st.floats(0.01, 100))
def test_add_clipped_gradients_any_values_stay_within_norm(values, clip):
    total = add_clipped_gradients(torch.zeros(4), [torch.tensor(values)], clip)
    assert total.norm() <= clip * (1 + 1e-6)


def test_compute_noisy_mean_zero_sum_is_gaussian_with_stated_deviation():
    mechanism = MECHANISM.model_copy(update={"clip": 3})
    noise = compute_noisy_mean(torch.zeros(200_000), mechanism, 200, create_secure_generator())
    assert stats.kstest(noise.numpy(), stats.norm(0, 1.2 * 3 / 2).cdf).statistic < 0.01


def test_create_secure_generator_global_seeds_fixed_still_differs():
    def draw_integer():
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        return create_secure_generator().integers(2**63)

    assert draw_integer() != draw_integer()
