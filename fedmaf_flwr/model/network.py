"""The full network: encoder, metadata branch, fusion, two heads (equation 11) and decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedmaf_flwr.config.schema import NetworkSettings
from fedmaf_flwr.data.adaptive_windows import apply_adaptive_windows
from fedmaf_flwr.model.decoder import Decoder
from fedmaf_flwr.model.encoder import EMBEDDING_WIDTH, Encoder
from fedmaf_flwr.model.fusion import Fusion, MetadataEncoder
from fedmaf_flwr.scans.subtypes import SUBTYPES


@dataclass(frozen=True)
class NetworkOutput:
    """The result of one forward pass, in float32."""

    detection_logits: Tensor  # (batch,), for any haemorrhage
    subtype_logits: Tensor  # (batch, 5), conditional on a haemorrhage
    mask_logits: Tensor | None  # (len(mask_rows), 1, size, size)
    attention: Tensor  # (batch, tokens), of pass 1
    image_embedding: Tensor  # The mean of the tokens Z.
    metadata_embedding: Tensor  # z


class Network(nn.Module):
    """The paper's network, less the components in `settings.without`."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.settings, without = settings, settings.without
        has_image = "image" not in without
        self.encoder = Encoder(settings) if has_image else None
        self.metadata = MetadataEncoder(settings.dropout)
        self.fusion = Fusion(
            has_pass1=settings.has_attention, has_pass2=has_image and "pass2" not in without
        )
        self.heads = nn.ModuleDict(
            {
                "bleed": nn.Linear(EMBEDDING_WIDTH, 1),
                "subtypes": nn.Linear(EMBEDDING_WIDTH, len(SUBTYPES)),
            }
        )
        self.decoder = None
        if self.encoder is not None and settings.has_segmentation:
            self.decoder = Decoder(self.encoder.skip_channels)
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        images: Tensor,
        metadata: Tensor,
        has_metadata: Tensor,
        mask_rows: Tensor | None = None,
    ) -> NetworkOutput:
        """Score `images` with their `metadata`, which is used only where `has_metadata`.

        The decoder runs only on the rows whose indices are in `mask_rows`.
        """
        if self.settings.second_window == "adaptive":
            images = apply_adaptive_windows(images)
        if "bone_window" in self.settings.without:
            images = images[:, :1].expand_as(images)
        if self.encoder is None:
            tokens = images.new_zeros(images.shape[0], self.settings.token_count, EMBEDDING_WIDTH)
            skips = []
        else:
            tokens, skips = self.encoder(images)
        embedding = self.metadata(metadata, has_metadata)
        fused, conditioned_tokens, attention = self.fusion(tokens, embedding, has_metadata)
        mask_logits = None
        if self.decoder is not None and mask_rows is not None and mask_rows.shape[0]:
            selected_skips = [_select_rows(skip, mask_rows) for skip in skips]
            selected_tokens = conditioned_tokens.index_select(0, mask_rows)
            mask_logits = self.decoder(selected_tokens, selected_skips).float()
        # Half-precision logits would have ties, which degrade the ranking of slices.
        with torch.autocast(images.device.type, enabled=False):
            detection_logits, subtype_logits = (head(fused.float()) for head in self.heads.values())
        return NetworkOutput(
            detection_logits=detection_logits[:, 0],
            subtype_logits=subtype_logits,
            mask_logits=mask_logits,
            attention=attention,
            image_embedding=(embedding if self.encoder is None else tokens.mean(1)).float(),
            metadata_embedding=embedding.float(),
        )


def _select_rows(maps: Tensor, rows: Tensor) -> Tensor:
    """Return `maps[rows]` with a channels-last gradient, which the encoder needs for speed."""
    return maps.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
