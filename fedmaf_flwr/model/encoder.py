"""The image branch: the backbone, then a Transformer (equations 3-4)."""

from contextlib import nullcontext

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedmaf_flwr.config.schema import NetworkSettings
from fedmaf_flwr.model.backbone import (
    STRIDES,
    build_backbone,
    compute_feature_maps,
    get_map_channels,
)
from fedmaf_flwr.model.cpu_kernels import Dropout

EMBEDDING_WIDTH = 256
ATTENTION_HEAD_COUNT = 8
TRANSFORMER_LAYER_COUNT = 4
STRIDE = STRIDES[-1]


class Encoder(nn.Module):
    """Maps an image to one token for each 32 × 32 patch."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.backbone = build_backbone(settings)
        *self.skip_channels, last_channels = get_map_channels(self.backbone)
        self.project = nn.Linear(last_channels, EMBEDDING_WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(settings.token_count, EMBEDDING_WIDTH))
        layer_count = 0 if "transformer" in settings.without else TRANSFORMER_LAYER_COUNT
        self.transformer = nn.Sequential(
            *(_build_transformer_layer(settings.dropout) for _ in range(layer_count)),
            nn.LayerNorm(EMBEDDING_WIDTH),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the tokens Z of `images`, and the finer maps for the skip connections."""
        *skips, last_map = compute_feature_maps(self.backbone, images)
        tokens = self.project(last_map.flatten(2).transpose(1, 2)) + self.positions
        # With so few tokens, the CPU's flash attention has a slow bfloat16 gradient.
        with sdpa_kernel(SDPBackend.MATH) if images.is_cpu and self.training else nullcontext():
            return self.transformer(tokens), skips


def _build_transformer_layer(dropout: float) -> Block:
    block = Block(EMBEDDING_WIDTH, ATTENTION_HEAD_COUNT, qkv_bias=True)
    block.attn.proj_drop = block.mlp.drop1 = block.mlp.drop2 = Dropout(dropout)
    return block
