"""The network and its loss as a tutorial would write them: the reference for speed and results.

Eager, float32, NCHW, timm's and torch's own modules, and the decoder on every slice. The
tensors' names and shapes are the product's, so that either loads the other's weights.
"""

from dataclasses import replace
from itertools import pairwise

import timm
import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedmaf_flwr.config.schema import NetworkSettings, Recipe
from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.model.fusion import Fusion, MetadataEncoder
from fedmaf_flwr.model.losses import compute_total_loss
from fedmaf_flwr.model.network import NetworkOutput


class PlainEncoder(nn.Module):
    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.backbone = timm.create_model("efficientnet_b0.ra_in1k", in_chans=2, features_only=True)
        self.project = nn.Linear(320, 256)
        self.positions = nn.Parameter(0.02 * torch.randn((settings.image_size // 32) ** 2, 256))
        blocks = [Block(256, 8, qkv_bias=True, proj_drop=settings.dropout) for _ in range(4)]
        self.transformer = nn.Sequential(*blocks, nn.LayerNorm(256))

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the tokens and the skip maps of `images`."""
        *skips, features = self.backbone((images.contiguous() - 0.45) / 0.225)
        tokens = self.project(features.flatten(2).transpose(1, 2)) + self.positions
        return self.transformer(tokens), skips


class PlainDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = pairwise((256, 128, 64, 32, 16))
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(input_width + skip_width, width, 3, padding=1, bias=False),
                nn.GroupNorm(8, width),
                nn.ReLU(),
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                nn.GroupNorm(8, width),
                nn.ReLU(),
            )
            for (input_width, width), skip_width in zip(widths, (112, 40, 24, 16), strict=True)
        )
        self.out = nn.Conv2d(16, 1, 1)

    def forward(self, tokens: Tensor, skips: list[Tensor]) -> Tensor:
        """Decode `tokens` and `skips` to a logit for each pixel."""
        side = skips[-1].shape[-1] // 2
        features = tokens.transpose(1, 2).unflatten(2, (side, side)).contiguous()
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            features = stage(torch.cat([interpolate(features, scale_factor=2), skip], dim=1))
        return interpolate(self.out(features), scale_factor=2, mode="bilinear")


class PlainNetwork(nn.Module):
    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.encoder = PlainEncoder(settings)
        self.metadata = MetadataEncoder(settings.dropout)
        self.fusion = Fusion()
        self.heads = nn.ModuleDict({"bleed": nn.Linear(256, 1), "subtypes": nn.Linear(256, 5)})
        self.decoder = PlainDecoder()

    def forward(
        self,
        images: Tensor,
        metadata: Tensor,
        has_metadata: Tensor,
        mask_rows: Tensor | None = None,
    ) -> NetworkOutput:
        """Score `images` with their `metadata`, which is used only where `has_metadata`.

        If `mask_rows` is given, the decoder runs on every slice and those rows are kept.
        """
        tokens, skips = self.encoder(images)
        embedding = self.metadata(metadata, has_metadata)
        fused, fused_tokens, attention = self.fusion(tokens, embedding, has_metadata)
        return NetworkOutput(
            detection_logits=self.heads["bleed"](fused)[:, 0],
            subtype_logits=self.heads["subtypes"](fused),
            mask_logits=None if mask_rows is None else self.decoder(fused_tokens, skips)[mask_rows],
            attention=attention,
            image_embedding=tokens.mean(1),
            metadata_embedding=embedding,
        )


def create_plain_network(settings: NetworkSettings) -> nn.Module:
    """Return the plain implementation of the network that `settings` describe."""
    return PlainNetwork(settings)


def compute_plain_loss(network: nn.Module, batch: Batch, recipe: Recipe) -> Tensor:
    """Return the loss of `recipe` for `network` on `batch`, with the decoder on every slice."""
    output = network(batch.images, batch.metadata, batch.has_metadata, batch.mask_rows)
    if len(batch.mask_rows):
        return compute_total_loss(output, batch, recipe)
    # The empty sum is zero, and gives the decoder the zero gradient that a gated term would.
    empty_sum: Tensor = output.mask_logits.sum()
    return compute_total_loss(replace(output, mask_logits=None), batch, recipe) + empty_sum
