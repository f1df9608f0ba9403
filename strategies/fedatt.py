"""FedAtt (Ji et al., 2019): attention over the sites, for each tensor."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveFloat
from scipy.special import softmax

from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    Round,
    Update,
    average,
    compute_distance,
)
from fedmaf_flwr.federation.strategy import FederatedStrategy


class FedAtt(FederatedStrategy):
    """a = softmax_k ‖x − y_k‖ and x⁺ = x + ε Σ a_k Δ_k. As published, the farthest weighs most.

    The weight that is logged for a site is its mean over the tensors.
    """

    step: PositiveFloat  # ε

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Move each tensor of the `current` model towards the attention-weighted `updates`."""
        parameters, tensor_weights = current.parameters.astype(np.float64), []
        for _, span in current.layout.spans("parameter"):
            distances = np.array(
                [compute_distance(update.parameters[span], parameters[span]) for update in updates]
            )
            weights = softmax(distances)
            parameters[span] += self.step * (average(updates, weights, span) - parameters[span])
            tensor_weights.append(weights)
        return Aggregate(parameters, np.mean(tensor_weights, axis=0))
