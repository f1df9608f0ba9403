"""The server side of FedAMP (Huang et al., 2021): attentive message passing between sites."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat
from scipy.spatial.distance import squareform

from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    FloatArray,
    Instruction,
    Round,
    Update,
    Vector,
    compute_distance,
    compute_weighted_sum,
)
from strategies.fedavg import FedAvg


class FedAMP(FedAvg):
    """Site i trains towards u_i = Σ_j ξ_ij w_j, over the latest model w_j of each site.

    The paper has no global model. Here it is Σ p_k w_k, which only a site's first round uses.
    """

    step: PositiveFloat  # α/σ
    sigma: PositiveFloat | None  # σ. If null, the median squared distance between the sites.
    mu: NonNegativeFloat  # λ/α

    def instruct(self, current: Round, site: str) -> Instruction:
        """Send `site` its anchor u_i, from the models stored before the `current` round."""
        anchor: FloatArray = current.parameters
        sites = [name for name in current.site_slices if f"w/{name}" in current.state]
        if site in sites:
            models = [current.state[f"w/{name}"] for name in sites]
            anchor = compute_weighted_sum(models, current.state["xi"][sites.index(site)])
        return Instruction("fedamp", mu=self.mu, anchor=anchor)

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Average `updates`, and store them and ξ in the state of the `current` round."""
        state = {**current.state, **{f"w/{update.site}": update.parameters for update in updates}}
        models = [state[f"w/{name}"] for name in current.site_slices if f"w/{name}" in state]
        state["xi"] = self._compute_attention(models)
        return replace(super().aggregate(current, updates), state=state)

    def _compute_attention(self, models: Sequence[FloatArray]) -> Vector:
        """ξ_ij = α·A′(‖w_i − w_j‖²) for A(d) = 1 − exp(−d/σ), and ξ_ii = 1 − Σ_j ξ_ij."""
        distances = np.array([compute_distance(*pair) ** 2 for pair in combinations(models, 2)])
        sigma = self.sigma or (np.median(distances) if len(distances) else 0) or 1
        attention = squareform(self.step * np.exp(-distances / sigma))
        # The paper needs a step small enough for a convex combination. This enforces one.
        attention /= np.maximum(1, attention.sum(axis=1, keepdims=True))
        return np.asarray(attention + np.diag(1 - attention.sum(axis=1)))
