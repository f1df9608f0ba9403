"""The client side of Ditto (Li et al., 2021)."""

from pydantic import NonNegativeFloat
from torch import nn

from clients.fedprox import FedProxClient
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.model.flat_weights import flatten_tensors, get_trainable_parameters


class DittoClient(ClientAlgorithm):
    """Trains the global model w unchanged, then a personal model v on F(v) + λ‖v − w‖²/2."""

    mu: NonNegativeFloat  # λ

    def create_personal_algorithm(self, network: nn.Module) -> ClientAlgorithm:
        """Return FedProx anchored at `network`, which holds the incoming global model."""
        return FedProxClient(mu=self.mu, anchor=flatten_tensors(get_trainable_parameters(network)))
