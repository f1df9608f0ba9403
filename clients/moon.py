"""The client side of MOON (Li, He and Song, 2021)."""

import copy
from typing import override

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.model.flat_weights import get_weights, set_weights
from fedmaf_flwr.model.network import NetworkOutput


class MoonClient(ClientAlgorithm):
    """Adds μ times the model-contrastive loss of the paper's equation 3.

    The representation z is the image embedding. Its positive is that of the global model, and its
    negative that of the site's previous model.
    """

    mu: NonNegativeFloat  # μ
    temperature: PositiveFloat  # τ

    @override
    def start_round(self, network: nn.Module, state: State) -> None:
        self._references: list[nn.Module] = []
        if state:  # Before that, the two models are equal and the loss is constant.
            self._references = [copy.deepcopy(network).eval() for _ in range(2)]
            set_weights(self._references[1], state["previous_model"])

    @override
    def compute_loss_term(
        self, network: nn.Module, batch: Batch, output: NetworkOutput
    ) -> Tensor | None:
        if not self._references:
            return None
        with torch.no_grad():
            inputs = (batch.images, batch.metadata, batch.has_metadata)
            embeddings = torch.stack([model(*inputs).image_embedding for model in self._references])
        logits = cosine_similarity(output.image_embedding, embeddings, dim=-1) / self.temperature
        return -self.mu * logits.log_softmax(dim=0)[0].mean()

    @override
    def get_state(self, network: nn.Module) -> State:
        return {"previous_model": get_weights(network)}
