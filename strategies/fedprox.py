"""The server side of FedProx (equation 14)."""

from pydantic import NonNegativeFloat

from fedmaf_flwr.federation.aggregation import Instruction, Round
from strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg, with μ(w − x) added to each site's gradient."""

    mu: NonNegativeFloat

    def instruct(self, current: Round, site: str) -> Instruction:
        """Request the proximal term with μ, for any `site` and `current` round."""
        return Instruction("proximal", mu=self.mu)
