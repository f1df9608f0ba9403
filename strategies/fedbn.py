"""The server side of FedBN (Li et al., 2021)."""

from fedmaf_flwr.federation.aggregation import Instruction, Round
from strategies.fedavg import FedAvg


class FedBN(FedAvg):
    """FedAvg, except that no site ever takes the global model's BatchNorm layers.

    With `share_normalization`, the sites still send theirs, and the mean gives the global model
    working layers for a hospital that did not train. The sites' own models are the same either way.
    """

    share_normalization: bool

    def instruct(self, current: Round, site: str) -> Instruction:
        """Request local BatchNorm layers, for any `site` and `current` round."""
        return Instruction("fedbn", share_normalization=self.share_normalization)
