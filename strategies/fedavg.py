"""FedAvg (equation 13)."""

from collections.abc import Sequence

from fedmaf_flwr.federation.aggregation import Round, SiteSummary, SiteWeights, shares
from fedmaf_flwr.federation.strategy import FederatedStrategy


class FedAvg(FederatedStrategy):
    """x⁺ = Σ p_k y_k"""

    def compute_weights(self, current: Round, sites: Sequence[SiteSummary]) -> SiteWeights:
        """Weight `sites` by their slice counts, whatever the `current` round."""
        return SiteWeights(shares(sites))
