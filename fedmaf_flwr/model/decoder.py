"""The U-Net decoder (equation 12).

It uses GroupNorm, so the output for a slice does not depend on the other rows of the batch.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedmaf_flwr.model.cpu_kernels import GroupNorm
from fedmaf_flwr.model.encoder import EMBEDDING_WIDTH

STAGE_CHANNELS = (128, 64, 32, 16)
_NORM_GROUP_COUNT = 8
# A lesion covers well under 1% of its slice. From a bias of 0, that prior takes many rounds.
_INITIAL_OUTPUT_BIAS = -4.0


class Decoder(nn.Module):
    """Four upsampling stages, from the tokens at stride 32 to mask logits at stride 2.

    `skip_channels` are the channel counts of the encoder's maps at strides 2 to 16.
    """

    def __init__(self, skip_channels: Sequence[int]) -> None:
        super().__init__()
        input_channels = (EMBEDDING_WIDTH, *STAGE_CHANNELS[:-1])
        self.stages = nn.ModuleList(
            nn.Sequential(
                *_build_conv_block(inputs + skip, outputs), *_build_conv_block(outputs, outputs)
            )
            for inputs, skip, outputs in zip(
                input_channels, reversed(skip_channels), STAGE_CHANNELS, strict=True
            )
        )
        self.out = nn.Conv2d(STAGE_CHANNELS[-1], 1, 1)
        nn.init.constant_(cast(Tensor, self.out.bias), _INITIAL_OUTPUT_BIAS)

    def forward(self, tokens: Tensor, skips: list[Tensor]) -> Tensor:
        """Decode `tokens` to a logit per pixel. `skips` are the encoder's maps, finest first."""
        grid_size = math.isqrt(tokens.shape[1])
        features = tokens.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            features = stage(torch.cat([interpolate(features, scale_factor=2), skip], dim=1))
        return interpolate(self.out(features), scale_factor=2, mode="bilinear")


def _build_conv_block(in_channels: int, out_channels: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return [convolution, GroupNorm(_NORM_GROUP_COUNT, out_channels), nn.ReLU()]
