"""FedAdam (Reddi et al., 2021): Adam on the server, with Σ p_k Δ_k as its pseudo-gradient."""

import numpy as np
from pydantic import PositiveFloat

from fedmaf_flwr.config.schema import ProperFraction
from fedmaf_flwr.federation.aggregation import Aggregate, Round, SiteWeights, Vector
from strategies.fedavg import FedAvg


class FedAdam(FedAvg):
    """As published: no bias correction, and the second moment starts at τ²."""

    learning_rate: PositiveFloat  # η
    beta1: ProperFraction
    beta2: ProperFraction
    tau: PositiveFloat

    def apply_server_update(self, current: Round, total: Vector, weights: SiteWeights) -> Aggregate:
        """Take an Adam step from the `current` model towards `total`, the sum by `weights`."""
        delta, state = total - current.parameters, current.state
        first_moment = self.beta1 * state.get("m", 0) + (1 - self.beta1) * delta
        second_moment = self.beta2 * state.get("v", self.tau**2) + (1 - self.beta2) * delta**2
        step = self.learning_rate * first_moment / (np.sqrt(second_moment) + self.tau)
        next_state = {"m": first_moment, "v": second_moment}
        return Aggregate(current.parameters + step, weights.values, state=next_state)
