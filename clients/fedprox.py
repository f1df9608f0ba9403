"""The client side of FedProx (Li et al., 2020)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.model.flat_weights import copy_as_tensors, get_trainable_parameters
from fedmaf_flwr.model.layout import FlatWeights


class FedProxClient(ClientAlgorithm):
    """Adds μ(w − x) to the gradient: that of the proximal term μ‖w − x‖²/2."""

    mu: NonNegativeFloat = 0.0
    anchor: FlatWeights | None = None  # x. By default, the parameters that the round starts from.

    def start_round(self, network: nn.Module, state: State) -> None:
        """Store the anchor, which defaults to the parameters of `network`. `state` is unused."""
        parameters = get_trainable_parameters(network)
        if self.anchor is None:
            self._anchor = [parameter.detach().clone() for parameter in parameters]
        else:
            self._anchor = copy_as_tensors(self.anchor, parameters)

    def adjust_gradients(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Add μ(`parameters` − anchor) to `gradients`, in place."""
        drift = torch._foreach_sub(list(parameters), self._anchor)
        torch._foreach_add_(list(gradients), drift, alpha=self.mu)
