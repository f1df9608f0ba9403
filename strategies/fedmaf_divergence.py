"""An ablation of FedMAF that measures divergence between parameters, not between attention."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    Round,
    Update,
    average,
    compute_distance,
    shares,
)
from strategies.fedmaf import FedMAF


class FedMAFDivergence(FedMAF):
    """D_k = ‖y_k − Σp·y‖ / √(Σ p_k‖Δ_k‖²), or 0 if no site changed its parameters."""

    uses_attention: ClassVar[bool] = False

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Compute D_k from `updates` and the `current` model, then aggregate as FedMAF does."""
        mean = average(updates, shares(updates))
        distances = np.array([compute_distance(update.parameters, mean) for update in updates])
        step_norms = np.array(
            [compute_distance(update.parameters, current.parameters) for update in updates]
        )
        scale = np.sqrt((shares(updates) * step_norms**2).sum())
        divergences = distances / scale if scale else np.zeros(len(updates))
        weights = self.compute_branch_weights(current, updates, divergences)
        total = self.sum_updates(current, updates, weights)
        return self.apply_server_update(current, total, weights)
