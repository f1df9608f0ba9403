"""The server side of Ditto (Li et al., 2021)."""

from pydantic import NonNegativeFloat

from fedmaf_flwr.federation.aggregation import Instruction, Round
from strategies.fedavg import FedAvg


class Ditto(FedAvg):
    """FedAvg. Each site also trains a personal model, which is regularized towards the global."""

    mu: NonNegativeFloat  # λ

    def instruct(self, current: Round, site: str) -> Instruction:
        """Request a personal model with λ, for any `site` and `current` round."""
        return Instruction("ditto", mu=self.mu)
