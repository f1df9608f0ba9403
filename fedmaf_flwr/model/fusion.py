"""The metadata branch (equation 5), and its two-pass fusion with the image (equations 8-10).

docs/method.md defines the symbols beside a diagram of the network.
"""

import torch
from torch import Tensor, nn

from fedmaf_flwr.model.encoder import ATTENTION_HEAD_COUNT, EMBEDDING_WIDTH


class MetadataEncoder(nn.Module):
    """Embeds age, sex and slice position, with a learned null embedding for absent metadata."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(3, 128), nn.GELU(), nn.Dropout(dropout), nn.Linear(128, EMBEDDING_WIDTH)
        )
        self.null = nn.Parameter(0.02 * torch.randn(EMBEDDING_WIDTH))

    def forward(self, metadata: Tensor, has_metadata: Tensor) -> Tensor:
        """Return z: the MLP of `metadata` where `has_metadata`, and elsewhere the null vector."""
        return torch.where(has_metadata[:, None], self.mlp(metadata), self.null)


class MetadataToImage(nn.Module):
    """Pass 1: multi-head attention with z as the only query, over the image tokens."""

    def __init__(self) -> None:
        super().__init__()
        width = EMBEDDING_WIDTH
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # Softmax would cancel a bias.
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, embedding: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return h, and the attention of `embedding` to `tokens`, averaged over the heads."""
        query = self.query(embedding).unflatten(-1, (1, ATTENTION_HEAD_COUNT, -1))
        keys = self.key(tokens).unflatten(-1, (ATTENTION_HEAD_COUNT, -1))
        values = self.value(tokens).unflatten(-1, (ATTENTION_HEAD_COUNT, -1))
        logits = (query * keys).sum(-1) * keys.shape[-1] ** -0.5
        # In float32, because FedMAF weights the sites by small differences in attention.
        attention = logits.softmax(dim=1, dtype=torch.float32)
        return self.out((attention[..., None] * values).sum(1).flatten(1)), attention.mean(-1)


class Fusion(nn.Module):
    """Passes 1 and 2, and the fused vector f.

    Without pass 1, h = z. Without pass 2, Z′ = Z. Without both, this is plain concatenation.
    """

    def __init__(self, *, has_pass1: bool = True, has_pass2: bool = True) -> None:
        super().__init__()
        width = EMBEDDING_WIDTH
        self.first_pass = MetadataToImage() if has_pass1 else None
        # Attention to a single key has weight 1, so pass 2 reduces to W^V and W^O.
        self.second_pass = (
            nn.Sequential(nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False))
            if has_pass2
            else None
        )
        self.fuse = nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width))

    def forward(
        self, tokens: Tensor, embedding: Tensor, has_metadata: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return f, Z′ and the attention from `tokens` Z, `embedding` z and `has_metadata` m."""
        if self.first_pass is None:
            attended = embedding
            attention = torch.full(tokens.shape[:2], 1 / tokens.shape[1], device=tokens.device)
        else:
            attended, attention = self.first_pass(embedding, tokens)
        conditioned_tokens = tokens
        if self.second_pass is not None:
            offset = has_metadata[:, None] * self.second_pass(embedding)
            conditioned_tokens = tokens + offset[:, None]
        fused = self.fuse(torch.cat([attended, conditioned_tokens.mean(1)], dim=1))
        return fused, conditioned_tokens, attention
