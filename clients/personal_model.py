"""Saving a site's own model at the end of a personalized run. It never leaves the site."""

import logging

from torch import nn

from clients.site import Site, get_cached_layout
from clients.site_state import read_site_state
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import Thresholds, choose_thresholds
from fedmaf_flwr.federation.protocol import Request
from fedmaf_flwr.model.flat_weights import set_weights
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.model.saved import save_model
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.training.inference import predict_slices

_logger = logging.getLogger("fedmaf.site")


def save_personal_model(
    site: Site, request: Request, network: nn.Module, model: FlatWeights
) -> None:
    """Save the version of the global `model` that `site` had in the state that `request` names.

    `network` is left with its weights.
    """
    assert request.personal_model is not None
    assert site.model_directory is not None
    if not (request.state and request.state.last_round):
        raise RequestRejectedError("state")
    layout = get_cached_layout(network)
    weights = read_site_state(site, request.state).build_personal_model(model, layout)
    set_weights(network, weights)
    save_model(
        site.model_directory,
        weights,
        layout,
        request.recipe.network,
        _choose_site_thresholds(site, request, network) or request.personal_model.thresholds,
        image_range=request.personal_model.image_range,
        run_ids=(site.run_id,),
    )
    _logger.info("Site %s saved its own model in '%s'.", request.site, site.model_directory)


def _choose_site_thresholds(site: Site, request: Request, network: nn.Module) -> Thresholds | None:
    """Return None if the site's validation patients cannot give thresholds."""
    assert request.personal_model is not None
    # Thresholds are saved with the model, and no guarantee covers validation patients.
    if request.recipe.privacy or not site.scans.validation:
        return None
    slices = site.load_slices("validation", request.recipe.network, network)
    counts = ValidationCounts.from_predictions(
        predict_slices(network, slices, precision=site.precision)
    )
    thresholds = choose_thresholds(counts, request.personal_model.target_sensitivity)
    return None if {"stage1", "patient"} <= set(thresholds.defaulted) else thresholds
