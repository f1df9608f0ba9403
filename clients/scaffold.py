"""The client side of SCAFFOLD (Karimireddy et al., 2020)."""

from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.model.flat_weights import (
    copy_as_tensors,
    flatten_tensors,
    get_trainable_parameters,
)
from fedmaf_flwr.model.layout import FlatWeights, Layout


class ScaffoldClient(ClientAlgorithm):
    """Adds `correction` to the gradient, and returns the mean raw gradient as the next c_k.

    Under SGD that mean equals the paper's option II. Under AdamW, option II's formula from the
    displacement does not estimate a gradient.
    """

    correction: FlatWeights  # c − c_k, or c if `keeps_variate`.
    # Under secure aggregation the server cannot hold c_k, so the site does, and reports its change.
    keeps_variate: bool = False

    @override
    def is_stateful(self, layout: Layout) -> bool:
        return self.keeps_variate

    @override
    def declare_summaries(self, layout: Layout) -> dict[str, int]:
        return {"gradient": layout.parameters.stop}

    @override
    def start_round(self, network: nn.Module, state: State) -> None:
        parameters = get_trainable_parameters(network)
        self._variate = np.asarray(state.get("variate", 0), np.float32)
        self._correction = copy_as_tensors(self.correction - self._variate, parameters)
        self._gradient_sum = [torch.zeros_like(parameter) for parameter in parameters]
        self._step_count = 0

    @override
    def adjust_gradients(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        torch._foreach_add_(self._gradient_sum, list(gradients))
        torch._foreach_add_(list(gradients), self._correction)
        self._step_count += 1

    @override
    def compute_summaries(self) -> State:
        return {"gradient": self._compute_mean_gradient() - self._variate}

    @override
    def get_state(self, network: nn.Module) -> State:
        return {"variate": self._compute_mean_gradient()} if self.keeps_variate else {}

    def _compute_mean_gradient(self) -> FlatWeights:
        return flatten_tensors(torch._foreach_div(self._gradient_sum, self._step_count))
