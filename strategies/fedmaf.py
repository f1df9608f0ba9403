"""FedMAF: attention-aware weights (equations 15-16), applied branch by branch (equation 17)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat
from scipy.special import rel_entr, softmax

from fedmaf_flwr.federation.aggregation import (
    Round,
    SiteSummary,
    SiteWeights,
    Vector,
    compute_weighted_sum,
    normalize_weights,
    shares,
)
from fedmaf_flwr.federation.strategy import FederatedStrategy
from fedmaf_flwr.model.layout import Branch

_MIN_ATTENTION = 1e-8


class FedMAF(FederatedStrategy):
    """A site whose attention diverges from the others' weighs less in the shared branch."""

    uses_attention: ClassVar[bool] = True

    beta: NonNegativeFloat  # β
    floor: Annotated[float, Field(ge=0, le=1)]  # ρ
    weight_image_branch: bool

    def compute_weights(self, current: Round, sites: Sequence[SiteSummary]) -> SiteWeights:
        """Weight the `sites` of the `current` round by the divergence of their attention.

        D_k = KL(A_k ‖ the previous round's Σ p_k A_k), which is 0 in the first round.
        """
        attention = np.maximum(np.array([site.attention for site in sites]), _MIN_ATTENTION)
        reference = current.state.get("reference", attention)
        divergences = rel_entr(attention, reference).sum(axis=1)
        state = {"reference": compute_weighted_sum(list(attention), shares(sites))}
        return replace(self.compute_branch_weights(current, sites, divergences), state=state)

    def compute_branch_weights(
        self, current: Round, sites: Sequence[SiteSummary], divergences: Vector
    ) -> SiteWeights:
        """Weight the `sites` of the `current` round in each branch, given their `divergences`.

        The metadata MLP and the null embedding are weighted by the slices that trained them.
        """
        weights = compute_site_weights(shares(sites), divergences, beta=self.beta, floor=self.floor)
        slice_counts = np.array([site.slices for site in sites])
        metadata_counts = np.array([site.metadata_slices for site in sites], dtype=np.float64)
        unnormalized: dict[Branch, Vector] = {
            "image": weights if self.weight_image_branch else shares(sites),
            "shared": weights,
            "metadata": metadata_counts,
            "null": slice_counts - (1 - current.metadata_dropout) * metadata_counts,
        }
        by_branch = {
            branch: normalize_weights(values) if values.any() else np.zeros(len(sites))
            for branch, values in unnormalized.items()
        }
        return SiteWeights(weights, by_branch, divergences)


def compute_site_weights(
    priors: Vector, divergences: Vector, *, beta: float, floor: float
) -> Vector:
    """Return w_k = ρ·p_k + (1 − ρ)·t_k, where t_k ∝ p_k·exp(−βD_k).

    p is `priors`, D is `divergences`, β is `beta` and ρ is `floor`.
    """
    tempered: Vector = softmax(np.log(priors) - beta * divergences)
    return floor * priors + (1 - floor) * tempered
