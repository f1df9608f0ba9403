"""The server side of MOON (Li, He and Song, 2021)."""

from pydantic import NonNegativeFloat, PositiveFloat

from fedmaf_flwr.federation.aggregation import Instruction, Round
from strategies.fedavg import FedAvg


class Moon(FedAvg):
    """FedAvg, with a contrastive loss that keeps each site's representations near the global."""

    mu: NonNegativeFloat  # μ
    temperature: PositiveFloat  # τ

    def instruct(self, current: Round, site: str) -> Instruction:
        """Request the contrastive loss with μ and τ, for any `site` and `current` round."""
        return Instruction("moon", mu=self.mu, temperature=self.temperature)
