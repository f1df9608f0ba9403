"""The client side of FedAMP (Huang et al., 2021)."""

import torch
from torch import nn

from clients.fedprox import FedProxClient
from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.model.flat_weights import get_trainable_parameters
from fedmaf_flwr.model.layout import Layout


class FedAMPClient(FedProxClient):
    """Trains the site's own model on F(w) + μ‖w − u‖²/2, starting from `anchor`, which is u."""

    def select_local_tensors(self, layout: Layout) -> set[str]:
        """Name every tensor of `layout` that is not frozen."""
        return {tensor.name for tensor in layout.entries if tensor.kind != "frozen"}

    def shares_local_tensors(self) -> bool:
        """Return True, since the server computes each anchor from the sites' models."""
        return True

    def start_round(self, network: nn.Module, state: State) -> None:
        """Copy the anchor into the parameters of `network`. `state` is unused."""
        super().start_round(network, state)
        with torch.no_grad():
            torch._foreach_copy_(get_trainable_parameters(network), self._anchor)
