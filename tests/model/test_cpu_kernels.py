import pytest
import torch
from torch.nn import functional
from training.tiny import compute_relative_error

from fedmaf_flwr.model import cpu_kernels
from fedmaf_flwr.model.cpu_kernels import Dropout, GroupNorm

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def build_random_tensor(*shape, dtype):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).contiguous(memory_format=torch.channels_last)


def assert_matches_reference(operation, reference, *inputs):
    """Compare the value and the gradients of `operation` with those of `reference` in float64."""

    def compute_value_and_gradients(function, tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        result = function(*tensors)
        upstream = torch.arange(result.numel()).sin().bfloat16().view(result.shape)
        return result, *torch.autograd.grad(result, tensors, upstream.to(result.dtype))

    actual_results = compute_value_and_gradients(operation, inputs)
    expected_results = compute_value_and_gradients(reference, map(torch.Tensor.double, inputs))
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert compute_relative_error(actual, expected) < TOLERANCES[inputs[0].dtype]


@parametrize_dtype
@pytest.mark.parametrize("map_size", [2, 3, 4, 10])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [3, 5])
def test_convolve_depthwise_matches_conv2d(dtype, map_size, stride, kernel):
    assert_matches_reference(
        lambda maps, weight: cpu_kernels.convolve_depthwise(maps, weight, stride),
        lambda maps, weight: functional.conv2d(maps, weight, None, stride, kernel // 2, 1, 24),
        build_random_tensor(3, 24, map_size, map_size, dtype=dtype),
        build_random_tensor(24, 1, kernel, kernel, dtype=dtype),
    )


@parametrize_dtype
def test_apply_silu_matches_definition(dtype):
    maps = 4 * build_random_tensor(2, 24, 5, 5, dtype=dtype)
    assert_matches_reference(cpu_kernels.apply_silu, lambda x: x * x.sigmoid(), maps)


@parametrize_dtype
def test_compute_moments_matches_mean_and_cov(dtype):
    def compute_reference(maps):
        channels = maps.transpose(0, 1).flatten(1)
        return torch.vstack([channels.mean(1), channels.cov(correction=0)])

    assert_matches_reference(
        lambda maps: torch.vstack(cpu_kernels.compute_moments(maps)),
        compute_reference,
        1 + build_random_tensor(3, 16, 6, 6, dtype=dtype),
    )


def test_compute_moments_large_mean_keeps_covariance_accurate():
    maps = build_random_tensor(2, 4, 32, 32, dtype=torch.float32)
    _, expected = cpu_kernels.compute_moments(maps)
    _, actual = cpu_kernels.compute_moments(maps + 1000)
    assert compute_relative_error(actual, expected) < 1e-4


@parametrize_dtype
@pytest.mark.parametrize("activate", [False, True])
@pytest.mark.parametrize(("group_size", "kernel", "stride"), [(16, 1, 1), (16, 3, 2), (1, 5, 2)])
def test_convolve_fused_matches_conv2d(dtype, activate, group_size, kernel, stride):
    if not cpu_kernels.has_onednn(dtype):
        pytest.skip(f"oneDNN does not support {dtype} on this CPU")
    maps = build_random_tensor(2, 16, 8, 8, dtype=dtype)
    weight = build_random_tensor(16, group_size, kernel, kernel, dtype=dtype)
    bias = torch.linspace(-1, 1, 16, dtype=dtype)
    expected = functional.conv2d(
        maps.double(), weight.double(), bias.double(), stride, kernel // 2, 1, 16 // group_size
    )
    expected = functional.silu(expected) if activate else expected
    actual = cpu_kernels.convolve_fused(maps, weight, bias, stride=stride, activate=activate)
    assert compute_relative_error(actual, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_meets_probability_independently_in_each_16_bit_lane(probability):
    torch.manual_seed(0)
    values = torch.ones(50_000, 4, requires_grad=True)
    output = Dropout(probability)(values)
    assert (output == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.01)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - probability)], rel=1e-3)
    assert (output.T.corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert torch.equal(torch.autograd.grad(output.sum(), values)[0], output)


@pytest.mark.parametrize("probability", [1e-9, 1 - 1e-9])
def test_dropout_odd_size_and_extreme_probability_stays_finite(probability):
    torch.manual_seed(0)
    assert Dropout(probability)(torch.ones(7)).tolist() == [round(1 - probability)] * 7


def test_dropout_in_evaluation_mode_is_identity():
    assert torch.equal(Dropout(0.5).eval()(torch.ones(64)), torch.ones(64))


def test_group_norm_bfloat16_input_matches_torch_in_float32():
    maps = torch.arange(256.0).sin().view(2, 8, 4, 4).bfloat16()
    assert torch.equal(GroupNorm(2, 8)(maps), torch.nn.GroupNorm(2, 8)(maps.float()))
