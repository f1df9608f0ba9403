"""The server side of SCAFFOLD (Karimireddy et al., 2020), option II."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    Instruction,
    Round,
    SiteSummary,
    SiteWeights,
    Update,
    Vector,
    compute_weighted_sum,
)
from fedmaf_flwr.federation.strategy import FederatedStrategy
from strategies.fedavg import FedAvg


class Scaffold(FedAvg):
    """FedAvg, with c − c_k added to each site's gradient.

    The server keeps every c_k, so no dropout or restart can make a site's copy inconsistent.
    """

    def instruct(self, current: Round, site: str) -> Instruction:
        """Send `site` its correction c − c_k for the `current` round."""
        correction = current.state["c"] if current.state else np.zeros_like(current.parameters)
        if (site_variate := current.state.get(f"c/{site}")) is not None:
            correction = correction - site_variate
        return Instruction("corrected", correction=correction)

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Average `updates`, and replace their c_k and c in the `current` state."""
        state = dict(current.state)
        state |= {f"c/{update.site}": update.summaries["gradient"] for update in updates}
        # A site that has never trained also counts, with c_k = 0.
        sites = [site for site in current.site_slices if f"c/{site}" in state]
        slice_counts = np.array([current.site_slices[site] for site in sites])
        weights = slice_counts / sum(current.site_slices.values())
        server_variate = compute_weighted_sum([state[f"c/{site}"] for site in sites], weights)
        state["c"] = server_variate.astype(current.parameters.dtype)
        return replace(super().aggregate(current, updates), state=state)

    def select_masked_variant(self) -> FederatedStrategy:
        """Return MaskedScaffold, unless this is a subclass, whose changes it would drop."""
        return MaskedScaffold() if type(self) is Scaffold else self


class MaskedScaffold(FedAvg):
    """The same method under secure aggregation: each site keeps its c_k, and c sums the changes."""

    def instruct(self, current: Round, site: str) -> Instruction:
        """Send the `current` c, from which `site` subtracts its own c_k."""
        variate = current.state.get("c", np.zeros_like(current.parameters))
        return Instruction("corrected", correction=variate, keeps_variate=True)

    def compute_weights(self, current: Round, sites: Sequence[SiteSummary]) -> SiteWeights:
        """Weight `sites` as FedAvg does, and record their fraction of the `current` cohort."""
        participation = sum(site.slices for site in sites) / sum(current.site_slices.values())
        state = {"participation": np.array([participation])}
        return replace(super().compute_weights(current, sites), state=state)

    def apply_server_update(self, current: Round, total: Vector, weights: SiteWeights) -> Aggregate:
        """Return `total`, and add the mean change of c_k in `weights` to the `current` c."""
        change = weights.state["participation"] * weights.mean_summaries["gradient"]
        variate = (current.state.get("c", 0) + change).astype(current.parameters.dtype)
        return Aggregate(total, weights.values, state={"c": variate})
