"""The class that the server side of every method extends."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    Instruction,
    Round,
    SiteSummary,
    SiteWeights,
    Update,
    Vector,
    average,
)
from fedmaf_flwr.federation.base_strategy import BaseStrategy
from fedmaf_flwr.federation.partial_labels import exclude_unlabelled_sites


class FederatedStrategy(FrozenModel, BaseStrategy):
    """Declare options as fields, and keep whatever outlives a round in the returned `state`.

    Define `compute_weights`, and `apply_server_update` for a server optimizer. Only the sum between
    them reads the sites' parameters, so it can be masked. A method that needs each site's
    parameters defines `aggregate` instead.

    The hooks see only the trainable parameters. BatchNorm statistics are averaged with p_k, and
    integer buffers and frozen tensors keep the server's values.
    """

    pools_sites: ClassVar[bool] = False
    uses_attention: ClassVar[bool] = False  # Only then do sites release their attention summaries.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A user's aggregate() gets every field of an update unless its class declines one.
        if "aggregate" in vars(cls) and not cls.__module__.startswith("strategies."):
            cls.uses_attention = vars(cls).get("uses_attention", True)

    def instruct(self, current: Round, site: str) -> Instruction:
        """Choose the client algorithm that `site` runs in the `current` round."""
        return Instruction()

    def compute_weights(self, current: Round, sites: Sequence[SiteSummary]) -> SiteWeights:
        """Weight the `sites` that trained in the `current` round, which are sorted by name."""
        raise NotImplementedError("Define compute_weights() or aggregate().")

    def sum_updates(
        self, current: Round, updates: Sequence[Update], weights: SiteWeights
    ) -> Vector:
        """Return Σ w_k y_k over `updates`. A span with zero `weights` stays as in `current`."""
        total = np.empty(len(current.parameters))
        for span, span_weights in weights.list_spans(current.layout):
            is_trained = span_weights.any()
            total[span] = (
                average(updates, span_weights, span) if is_trained else current.parameters[span]
            )
        return total

    def apply_server_update(self, current: Round, total: Vector, weights: SiteWeights) -> Aggregate:
        """Compute the model after `current` from `total`, the sites' sum by `weights`."""
        return Aggregate(total, weights.values, weights.divergences, weights.state)

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Compute the next model of the `current` round from its `updates`, sorted by site."""
        sites = [update.drop_parameters() for update in updates]
        weights = exclude_unlabelled_sites(current, sites, self.compute_weights(current, sites))
        total = self.sum_updates(current, updates, weights)
        return self.apply_server_update(current, total, weights)

    def select_masked_variant(self) -> FederatedStrategy:
        """Return the strategy that implements this method under secure aggregation."""
        return self

    @property
    def needs_individual_updates(self) -> bool:
        """Whether the method reads more of the sites' parameters than their weighted sum."""
        return any(
            getattr(type(self), hook) is not getattr(FederatedStrategy, hook)
            for hook in ("aggregate", "sum_updates")
        )
