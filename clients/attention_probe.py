"""A site's attention summary under privacy, computed from its model and public slices alone."""

from functools import lru_cache

import torch
from torch import nn

from fedmaf_flwr.config.schema import NetworkSettings
from fedmaf_flwr.data.public_slices import generate_public_slices
from fedmaf_flwr.model.flat_weights import set_weights
from fedmaf_flwr.model.initialization import build_network
from fedmaf_flwr.model.layout import FlatWeights

_PHANTOM_COUNT = 2


def probe_attention(settings: NetworkSettings, weights: FlatWeights) -> tuple[float, ...]:
    """Return A_k on phantom slices, for the network with `settings` and `weights`.

    This is post-processing of released weights, so it costs no privacy budget.
    """
    if not settings.has_attention:
        return (1 / settings.token_count,) * settings.token_count
    network = _get_probe_network(settings)
    set_weights(network, weights)
    images, metadata = generate_public_slices(settings, _PHANTOM_COUNT)
    with torch.inference_mode():
        output = network(images, metadata, torch.full([len(images)], settings.use_metadata))
    return tuple(output.attention.double().mean(0).tolist())


@lru_cache(maxsize=1)
def _get_probe_network(settings: NetworkSettings) -> nn.Module:
    return build_network(settings).eval()
