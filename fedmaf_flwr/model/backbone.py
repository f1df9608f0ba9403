"""A timm network as the backbone: its construction, and its feature maps at strides 2 to 32."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from fedmaf_flwr.config.schema import DEFAULT_BACKBONE, NetworkSettings
from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.model.cpu_backbone import run_backbone

STRIDES = (2, 4, 8, 16, 32)
PIXEL_MEAN, PIXEL_SD = 0.45, 0.225
_REQUIRED_STRIDES = {16, 32}
_CPU_FAST_PATH_ARCHITECTURE = "efficientnet_b0"
_REMEDY = f"Choose a network with a feature pyramid, such as {DEFAULT_BACKBONE} or resnet18."


def build_backbone(settings: NetworkSettings) -> nn.Module:
    """Return the feature extractor of `settings.backbone`, with random weights.

    Raises InputError if timm has no such network, or if it has no feature pyramid.
    """
    name = settings.backbone
    if not timm.is_model(name):
        suggestion = suggest_closest_match(name.partition(".")[0], timm.list_models())
        raise InputError(
            f"'backbone={name}' is not a timm network.{suggestion} See timm.list_models()."
        )
    try:
        backbone = create_timm_model(settings, features_only=True)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"'backbone={name}' cannot be built ({error}). {_REMEDY}") from None
    if not _REQUIRED_STRIDES.issubset(strides := _list_strides(backbone)):
        raise InputError(
            f"'backbone={name}' has feature maps at strides {sorted(set(strides))}, and the "
            f"encoder needs 16 and 32. {_REMEDY}"
        )
    return backbone


def create_timm_model(settings: NetworkSettings, **options: Any) -> nn.Module:
    """Create `settings.backbone` for two input channels, with further `options` for timm."""
    config = timm.get_pretrained_cfg(settings.backbone)
    if config and config.fixed_input_size:
        options["img_size"] = settings.image_size
    return timm.create_model(settings.backbone, in_chans=2, **options)


def get_map_channels(backbone: Any) -> list[int]:
    """Return the channel count of the map of `backbone` at each of `STRIDES`, or 0 if absent."""
    channels = dict(zip(_list_strides(backbone), backbone.feature_info.channels(), strict=True))
    return [channels.get(stride, 0) for stride in STRIDES]


def compute_feature_maps(backbone: Any, images: Tensor) -> list[Tensor]:
    """Normalize `images`, which run from 0 to 1, and return a map at each of `STRIDES`.

    A stride that `backbone` lacks gets a map with no channels.
    """
    images = ((images - PIXEL_MEAN) / PIXEL_SD).contiguous(memory_format=torch.channels_last)
    uses_cpu_kernels = images.is_cpu and not torch.compiler.is_exporting()  # ONNX lacks them.
    if uses_cpu_kernels and backbone.pretrained_cfg["architecture"] == _CPU_FAST_PATH_ARCHITECTURE:
        return run_backbone(backbone, images)
    maps = backbone(images)
    if getattr(backbone, "output_fmt", None) == "NHWC":
        maps = [feature_map.permute(0, 3, 1, 2) for feature_map in maps]
    maps_by_stride = dict(zip(_list_strides(backbone), maps, strict=True))
    return [
        maps_by_stride[stride]
        if stride in maps_by_stride
        else maps[0].new_zeros(images.shape[0], 0, *(side // stride for side in images.shape[2:]))
        for stride in STRIDES
    ]


@torch.no_grad()
def check_feature_maps(backbone: nn.Module, settings: NetworkSettings) -> None:
    """Raise InputError unless `backbone` gives maps of the declared sizes for `settings`.

    timm declares nominal strides, which a network without padding does not meet exactly.
    """
    size, was_training = settings.image_size, backbone.training
    problem = f"'backbone={settings.backbone}' cannot be used at image_size={size}"
    try:
        maps = compute_feature_maps(backbone.eval(), torch.zeros(1, 2, size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(f"{problem} ({error}). {_REMEDY}") from None
    finally:
        backbone.train(was_training)
    for feature_map, stride, channels in zip(
        maps, STRIDES, get_map_channels(backbone), strict=True
    ):
        actual, expected = tuple(feature_map.shape[1:]), (channels, size // stride, size // stride)
        if actual != expected:
            raise InputError(
                f"{problem}: its map at stride {stride} has shape {actual}, and the decoder needs "
                f"{expected}. {_REMEDY}"
            )


def _list_strides(backbone: Any) -> list[int]:
    return list(backbone.feature_info.reduction())
