"""The order in which a site calls the hooks of a client algorithm in one round."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm
from fedmaf_flwr.model.flat_weights import get_weights, set_weights
from fedmaf_flwr.model.layout import FlatWeights, Layout


@dataclass(frozen=True)
class SiteState:
    """What a site keeps from one round to the next."""

    algorithm: State = field(default_factory=dict)  # The result of `get_state`.
    local_tensors: State = field(default_factory=dict)  # Flat, by tensor name.
    personal_tensors: State = field(default_factory=dict)  # Likewise, of the second model.

    def build_personal_model(self, model: FlatWeights, layout: Layout) -> FlatWeights:
        """Return the site's own version of the global `model`, which has `layout`."""
        return _overlay_tensors(model, self.personal_tensors or self.local_tensors, layout)


def run_local_round(
    algorithm: ClientAlgorithm,
    network: nn.Module,
    layout: Layout,
    model: FlatWeights,
    state: SiteState,
    train_network: Callable[[ClientAlgorithm], None],
) -> tuple[dict[str, FlatWeights], SiteState]:
    """Run one round of `algorithm` from `state`. Return the reply's arrays and the next state.

    `network` has `layout`, and holds the global `model`. `train_network` trains it in place.
    """
    if state.local_tensors:
        set_weights(network, _overlay_tensors(model, state.local_tensors, layout))
    algorithm.start_round(network, state.algorithm)
    personal_algorithm = algorithm.create_personal_algorithm(network)
    train_network(algorithm)

    weights, local_tensors, personal_tensors = get_weights(network), {}, {}
    local_names = algorithm.select_local_tensors(layout)
    for tensor, span in layout.spans():
        if tensor.name in local_names:
            local_tensors[tensor.name] = weights[span].copy()
            if not algorithm.shares_local_tensors():
                weights[span] = model[span]
    summaries = _collect_summaries(algorithm, layout)
    # Copied, since the arrays may be views of the network's tensors.
    algorithm_state = {
        name: np.array(values, order="C") for name, values in algorithm.get_state(network).items()
    }

    if personal_algorithm is not None:
        set_weights(network, _overlay_tensors(model, state.personal_tensors, layout))
        personal_algorithm.start_round(network, {})
        train_network(personal_algorithm)
        personal = get_weights(network)
        if not np.isfinite(personal).all():  # The server cannot validate what it never gets.
            raise FloatingPointError("The site's personal model has NaN or infinite weights.")
        personal_tensors = {tensor.name: personal[span] for tensor, span in layout.spans()}
    next_state = SiteState(algorithm_state, local_tensors, personal_tensors)
    return {"model": weights, **summaries}, next_state


def _overlay_tensors(model: FlatWeights, tensors: State, layout: Layout) -> FlatWeights:
    overlaid = model.copy()
    for tensor, span in layout.spans():
        if tensor.name in tensors:
            overlaid[span] = tensors[tensor.name]
    return overlaid


def _collect_summaries(algorithm: ClientAlgorithm, layout: Layout) -> Mapping[str, FlatWeights]:
    summaries = {
        name: np.asarray(values, np.float32).ravel()
        for name, values in algorithm.compute_summaries().items()
    }
    lengths = {name: len(values) for name, values in summaries.items()}
    if lengths != (declared := algorithm.declare_summaries(layout)):
        raise ValueError(
            f"{type(algorithm).__name__}.compute_summaries() returned the lengths {lengths}, "
            f"and declare_summaries() declared {declared}."
        )
    return summaries
