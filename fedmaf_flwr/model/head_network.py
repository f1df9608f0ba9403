"""`architecture=head`: linear heads on a frozen backbone, small enough to train with DP-SGD."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedmaf_flwr.config.schema import NetworkSettings
from fedmaf_flwr.data.adaptive_windows import apply_adaptive_windows
from fedmaf_flwr.model.backbone import build_backbone, compute_feature_maps, get_map_channels
from fedmaf_flwr.model.network import NetworkOutput
from fedmaf_flwr.scans.subtypes import SUBTYPES

# The map at stride 16. Under DP noise, EfficientNet's 112 channels there beat the last map's 320.
_FEATURE_MAP_INDEX = -2
# Every feature vector has this L2 norm, so that one clipping bound suits any cohort.
_FEATURE_NORM = 3.0
_METADATA_MEAN = (0.4, 0.5, 0.5)
_STANDARDIZATION_BATCH_SIZE = 16


class FrozenFeatureExtractor(nn.Module):
    """Average-pooled, standardized and L2-normalized features of the frozen backbone."""

    centre: Tensor
    scale: Tensor

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.second_window = settings.second_window
        self.backbone = build_backbone(settings).requires_grad_(False).eval()
        feature_count = get_map_channels(self.backbone)[_FEATURE_MAP_INDEX]
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def forward(self, images: Tensor) -> Tensor:
        """Return one feature vector for each of `images`."""
        return _FEATURE_NORM * normalize((self._pool_features(images) - self.centre) / self.scale)

    def fit_standardization(self, images: Tensor) -> None:
        """Set each feature's mean and scale from `images`.

        They must be public, because these statistics are released with the model.
        """
        batches = images.split(_STANDARDIZATION_BATCH_SIZE)
        features = torch.cat([self._pool_features(batch) for batch in batches])
        self.centre.copy_(features.mean(0))
        self.scale.copy_(features.std(0).clamp(min=1e-12))

    @torch.no_grad()
    def _pool_features(self, images: Tensor) -> Tensor:
        if self.second_window == "adaptive":
            images = apply_adaptive_windows(images)
        feature_maps = compute_feature_maps(self.backbone.eval(), images)
        return feature_maps[_FEATURE_MAP_INDEX].float().mean((2, 3))


class HeadNetwork(nn.Module):
    """Detection and subtype heads on frozen features and metadata. No attention, no masks."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.token_count = settings.token_count
        self.frozen = FrozenFeatureExtractor(settings)
        width = len(self.frozen.centre) + len(_METADATA_MEAN)
        self.heads = nn.ModuleDict(
            {"bleed": nn.Linear(width, 1), "subtypes": nn.Linear(width, len(SUBTYPES))}
        )
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        images: Tensor,
        metadata: Tensor,
        has_metadata: Tensor,
        mask_rows: Tensor | None = None,
    ) -> NetworkOutput:
        """Score `images`, which may also be the 2D output of `frozen`.

        `metadata` is used only where `has_metadata`. `mask_rows` is ignored.
        """
        features = images if images.ndim == 2 else self.frozen(images)
        centered = (metadata - metadata.new_tensor(_METADATA_MEAN)) * has_metadata[:, None]
        with torch.autocast(images.device.type, enabled=False):
            inputs = torch.cat([features, centered], dim=1)
            detection_logits, subtype_logits = (head(inputs) for head in self.heads.values())
        zero_embedding = inputs.new_zeros(len(inputs), 1)
        return NetworkOutput(
            detection_logits=detection_logits[:, 0],
            subtype_logits=subtype_logits,
            mask_logits=None,
            attention=inputs.new_full((len(inputs), self.token_count), 1 / self.token_count),
            image_embedding=zero_embedding,
            metadata_embedding=zero_embedding,
        )
