"""FoolsGold (Fung et al., 2020): sites whose updates stay parallel count as sybils."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    Round,
    Update,
    Vector,
    average,
    normalize_weights,
)
from fedmaf_flwr.federation.strategy import FederatedStrategy
from fedmaf_flwr.model.layout import FlatWeights, Layout

_MIN_COSINE_DISTANCE = 1e-9  # Anything smaller is rounding error.


class FoolsGold(FederatedStrategy):
    """Its state is H_k, the running sum of each site's updates to the heads."""

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Add `updates` to the `current` histories, and weight the sites by their dissimilarity."""
        histories = dict(current.state)
        global_heads = _select_heads(current.parameters, current.layout)
        # An imputed head copies other sites, which would make its site look like their sybil.
        heads = [tensor for tensor in current.layout.entries if tensor.name.startswith("heads.")]
        is_compared = np.repeat(
            [not tensor.name.startswith(tuple(current.unlabelled_sites)) for tensor in heads],
            [tensor.size for tensor in heads],
        )
        for update in updates:
            delta = _select_heads(update.parameters, current.layout) - global_heads
            histories[update.site] = histories.get(update.site, 0) + delta * is_compared
        weights = compute_history_weights(np.array([histories[update.site] for update in updates]))
        return Aggregate(average(updates, weights), weights, state=histories)


def compute_history_weights(histories: Vector) -> Vector:
    """Return a weight for each row of `histories`. A row of zeros has no direction, and gets 0."""
    norms = np.sqrt(np.square(histories).sum(axis=1))
    is_nonzero = norms > 0
    if not is_nonzero.any():
        return normalize_weights(np.ones(len(histories)))
    weights = np.zeros(len(histories))
    weights[is_nonzero] = _score_directions(histories[is_nonzero] / norms[is_nonzero, None])
    return normalize_weights(weights)


def _select_heads(parameters: FlatWeights, layout: Layout) -> Vector:
    heads = layout.select_values(parameters, lambda tensor: tensor.name.startswith("heads."))
    return heads.astype(np.float64)


def _score_directions(directions: Vector) -> Vector:
    """The paper's Algorithm 1, on unit vectors."""
    cosines = np.einsum("ip,jp->ij", directions, directions)
    np.fill_diagonal(cosines, 0)
    max_cosines = cosines.max(axis=1)
    # The paper's pardoning step: scale down a similarity to a site with a still higher one.
    row_max, column_max = max_cosines[:, None], max_cosines[None, :]
    cosines *= np.divide(row_max, column_max, out=np.ones_like(cosines), where=row_max < column_max)
    scores = np.clip(1 - cosines.max(axis=1), 0, 1)
    if scores.max() < _MIN_COSINE_DISTANCE:
        return np.ones(len(directions))
    scores /= scores.max()
    scores[scores == 1] = 0.99
    return np.asarray(np.clip(logit(scores) + 0.5, 0, 1))
