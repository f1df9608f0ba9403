"""A CPU forward pass for timm's EfficientNet-B0 that makes fewer passes over memory.

timm's modules still own the tensors, and a GPU runs those modules unchanged.
"""

from typing import Any

import torch
from timm.models._efficientnet_blocks import InvertedResidual
from torch import Tensor, nn
from torch.nn import functional

from fedmaf_flwr.model.cpu_kernels import (
    apply_silu,
    compute_moments,
    convolve_depthwise,
    convolve_fused,
    has_onednn,
)

_LAST_STAGE_AT_EACH_STRIDE = (0, 1, 2, 4, 6)
# With fewer pixels for each entry of the covariance matrix, a separate BatchNorm is faster.
_MIN_PIXELS_PER_COVARIANCE_ENTRY = 8


def run_backbone(backbone: Any, images: Tensor) -> list[Tensor]:
    """Return `backbone(images)`, to rounding: a feature map at each of five strides."""
    if torch.is_autocast_enabled("cpu"):
        images = images.to(torch.get_autocast_dtype("cpu"))
    with torch.autocast("cpu", enabled=False):
        maps = _run_conv_norm(images, backbone.conv_stem, backbone.bn1)
        stage_outputs = []
        for stage in backbone.blocks:
            for block in stage:
                maps = _run_block(maps, block)
            stage_outputs.append(maps)
    return [stage_outputs[index] for index in _LAST_STAGE_AT_EACH_STRIDE]


def _run_block(inputs: Tensor, block: Any) -> Tensor:
    if isinstance(block, InvertedResidual):
        maps = _run_conv_norm(inputs, block.conv_pw, block.bn1)
        maps = _run_conv_norm(maps, block.conv_dw, block.bn2)
        maps = _run_conv_norm(_run_squeeze_excitation(maps, block.se), block.conv_pwl, block.bn3)
    else:
        maps = _run_conv_norm(inputs, block.conv_dw, block.bn1)
        maps = _run_conv_norm(_run_squeeze_excitation(maps, block.se), block.conv_pw, block.bn2)
    return maps.add_(inputs) if block.has_skip else maps


def _run_squeeze_excitation(maps: Tensor, module: Any) -> Tensor:
    # The gradient of a sum is a view. That of a mean is a full map that is not channels-last.
    means = maps.sum((2, 3)).float() / (maps.shape[2] * maps.shape[3])
    reduce, expand = module.conv_reduce, module.conv_expand
    hidden = functional.silu(functional.linear(means, reduce.weight.flatten(1), reduce.bias))
    logits = functional.linear(hidden, expand.weight.flatten(1), expand.bias)
    gate = logits.sigmoid().to(maps.dtype)[..., None, None]
    return maps * gate if torch.is_grad_enabled() else maps.mul_(gate)


def _run_conv_norm(maps: Tensor, conv: nn.Conv2d, norm: Any) -> Tensor:
    """Apply `conv`, the BatchNorm `norm`, and SiLU if `norm` includes it."""
    activate = isinstance(norm.act, nn.SiLU)
    running_statistics = (norm.running_mean, norm.running_var)
    if norm.training:
        norm.num_batches_tracked.add_(1)
    elif not torch.is_grad_enabled() and has_onednn(maps.dtype):
        weight, bias = _fold_batch_norm(conv, norm, *running_statistics, maps.dtype)
        return convolve_fused(maps, weight, bias, stride=conv.stride[0], activate=activate)

    if norm.training and _should_fold_batch_norm(maps, conv):
        mean, variance = _compute_batch_statistics(maps, conv, norm)
        maps = functional.conv2d(maps, *_fold_batch_norm(conv, norm, mean, variance, maps.dtype))
    else:
        arguments = (norm.weight, norm.bias, norm.training, norm.momentum, norm.eps)
        maps = functional.batch_norm(_run_convolution(maps, conv), *running_statistics, *arguments)
    return apply_silu(maps) if activate else maps


def _run_convolution(maps: Tensor, conv: nn.Conv2d) -> Tensor:
    weight = conv.weight.to(maps.dtype)
    if conv.groups > 1:
        return convolve_depthwise(maps, weight, conv.stride[0])
    return functional.conv2d(maps, weight, None, conv.stride, conv.padding)


def _fold_batch_norm(
    conv: nn.Conv2d, norm: Any, mean: Tensor, variance: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals `conv` followed by `norm`."""
    scale = norm.weight * (variance + norm.eps).rsqrt()
    weight, bias = conv.weight * scale[:, None, None, None], norm.bias - mean * scale
    return weight.to(dtype), bias.to(dtype)


def _should_fold_batch_norm(maps: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether `conv` is a 1×1 expansion whose input covariance is cheap to compute."""
    is_expansion = conv.kernel_size == (1, 1) and conv.out_channels > conv.in_channels
    pixel_count = maps.numel() // conv.in_channels
    return is_expansion and pixel_count >= _MIN_PIXELS_PER_COVARIANCE_ENTRY * conv.in_channels**2


def _compute_batch_statistics(maps: Tensor, conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the mean Wμ and variance diag(WΣWᵀ) of `conv(maps)`, and update those of `norm`.

    They come from the moments of `maps`, which has a sixth of the channels of the output.
    """
    weight = conv.weight.flatten(1)
    input_mean, covariance = compute_moments(maps)
    mean, variance = weight @ input_mean, (weight @ covariance * weight).sum(1).clamp(min=0)
    with torch.no_grad():
        pixel_count = maps.numel() // conv.in_channels
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * pixel_count / (pixel_count - 1), norm.momentum)
    return mean, variance
