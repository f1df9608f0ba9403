"""Standard operations and layers, rearranged to use the CPU's fast kernels.

Each function gives the values and gradients of torch's own operation, to rounding. Feature maps
are channels-last, and weights have the dtype of the maps. `python -m benchmarks.step` measures
the gain from each.
"""

from functools import cache
from typing import Any, cast, override

import torch
from torch import Tensor, nn
from torch.nn import functional

_aten = torch.ops.aten
# Indices into the result of aten.convolution_backward.
_INPUT_GRADIENT, _WEIGHT_GRADIENT = 0, 1
_DROPOUT_LEVELS = 2**16


class Dropout(nn.Dropout):
    """Dropout that uses 16 random bits an element on a CPU, so `p` is met to 1 part in 65,536."""

    @override
    def forward(self, values: Tensor) -> Tensor:
        if not (values.is_cpu and self.training and self.p):
            return super().forward(values)
        words = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        samples = words.view(torch.int16)[: values.numel()].view(values.shape)
        kept_levels = max(1, round((1 - self.p) * _DROPOUT_LEVELS))
        mask = samples <= kept_levels - 1 - _DROPOUT_LEVELS // 2
        # A cast from bool is slow. The scale is applied last: a bfloat16 mask would round it.
        return values * mask.view(torch.uint8).to(values.dtype) * (_DROPOUT_LEVELS / kept_levels)


class GroupNorm(nn.GroupNorm):
    """GroupNorm in float32, as under autocast on a GPU. The CPU's bfloat16 gradient is slow."""

    @override
    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.float())


def apply_silu(maps: Tensor) -> Tensor:
    """Return SiLU of `maps`. In bfloat16, oneDNN's kernel is three times as fast as torch's."""
    if maps.dtype == torch.bfloat16 and has_onednn(maps.dtype):
        return cast(Tensor, _Silu.apply(maps))
    return functional.silu(maps)


def convolve_depthwise(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolve `maps` at `stride` with a 3×3 or 5×5 depthwise `weight` and half-kernel padding."""
    return cast(Tensor, _DepthwiseConvolution.apply(maps, weight, stride))


def compute_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and covariance of the channels of `maps` over all pixels, in float32."""
    return cast(tuple[Tensor, Tensor], _Moments.apply(maps))


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    """Return whether `convolve_fused` supports `dtype` on this CPU."""
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def convolve_fused(
    maps: Tensor, weight: Tensor, bias: Tensor | None, *, stride: int, activate: bool
) -> Tensor:
    """Convolve `maps` with `weight`, add `bias` and, if `activate`, apply SiLU, in one pass.

    The padding is half the kernel. The result has no gradient. `stride` applies to both axes.
    """
    padding, groups = weight.shape[-1] // 2, maps.shape[1] // weight.shape[1]
    activation = "swish" if activate else "none"
    result: Tensor = torch.ops.mkldnn._convolution_pointwise(
        maps, weight, bias, [padding] * 2, [stride] * 2, [1, 1], groups, activation, [], ""
    )
    return result


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        ctx.save_for_backward(maps)
        identity = maps.new_ones(maps.shape[1], 1, 1, 1)
        return convolve_fused(maps, identity, None, stride=1, activate=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _aten.silu_backward(gradient, *ctx.saved_tensors)


class _DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.stride = stride
        return functional.conv2d(maps, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        maps, weight = ctx.saved_tensors
        arguments = (gradient, maps, weight, ctx.stride)
        return _compute_input_gradient(*arguments), _compute_weight_gradient(*arguments), None


def _compute_input_gradient(gradient: Tensor, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolve `gradient` with the flipped `weight`: oneDNN's forward kernels are the faster."""
    padding = weight.shape[-1] // 2
    if stride > 1:
        if maps.dtype != torch.bfloat16:
            return _call_aten_backward(_INPUT_GRADIENT, gradient, maps, weight, stride, padding)
        # oneDNN's strided bfloat16 kernel is ten times slower than convolving inserted zeros.
        upsampled = torch.zeros_like(maps)
        upsampled[..., ::stride, ::stride] = gradient
        gradient = upsampled
    return functional.conv2d(gradient, weight.flip(2, 3), None, 1, padding, 1, len(weight))


def _compute_weight_gradient(gradient: Tensor, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Use oneDNN's fast kernel, which needs at most 3 columns and `maps` as large as the kernel."""

    def compute_columns(*padding: int) -> Tensor:
        padded = functional.pad(maps, padding)
        return _call_aten_backward(_WEIGHT_GRADIENT, gradient, padded, weight[..., :3], stride, 0)

    if weight.shape[-1] == 5:  # Columns 0 to 2, then 2 to 4.
        return torch.cat([compute_columns(2, 0, 2, 2), compute_columns(0, 2, 2, 2)[..., 1:]], -1)
    if maps.shape[-2] < 3:
        return compute_columns(1, 1, 1, 1)
    return _call_aten_backward(_WEIGHT_GRADIENT, gradient, maps, weight, stride, 1)


def _call_aten_backward(
    output_index: int, gradient: Tensor, maps: Tensor, weight: Tensor, stride: int, padding: int
) -> Tensor:
    geometry = ([stride] * 2, [padding] * 2, [1, 1], False, [0, 0], len(weight))
    output_mask = [index == output_index for index in range(3)]
    gradients = _aten.convolution_backward(gradient, maps, weight, None, *geometry, output_mask)
    return cast(Tensor, gradients[output_index])


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        pixels = maps.permute(0, 2, 3, 1).flatten(0, 2).to(torch.float32, copy=True)
        mean = pixels.mean(0)
        pixels -= mean
        ctx.save_for_backward(maps, mean)
        return mean, pixels.T @ pixels / len(pixels)

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, covariance_gradient: Tensor) -> Tensor:
        maps, mean = ctx.saved_tensors
        pixel_count = maps.numel() // len(mean)
        weight = (covariance_gradient + covariance_gradient.T) / pixel_count
        bias = mean_gradient / pixel_count - weight @ mean
        return functional.conv2d(maps, weight[..., None, None].to(maps.dtype), bias.to(maps.dtype))
