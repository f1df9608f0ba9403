"""How the ClientApp at a hospital finds its site: in its own directory, within its policy."""

import logging
import signal
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import joblib
import torch
from flwr.app import Context, Message, MessageType, RecordDict

from clients.site import Site, get_cached_network
from clients.site_state import STATE_DIRECTORY
from fedmaf_flwr.config.schema import NetworkSettings, Recipe
from fedmaf_flwr.data.assignment import SiteScans, get_patient_ids
from fedmaf_flwr.data.cache import ScanCache, retain_scans
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import Request
from fedmaf_flwr.federation.site_info import SiteCounts
from fedmaf_flwr.model.flat_weights import describe_layout, set_weights
from fedmaf_flwr.model.saved import ModelDescription, SavedModel
from fedmaf_flwr.networking.queries import DESCRIBE_QUERY
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.networking.run_parameters import (
    RunParameters,
    compute_layout_digest,
    get_sender_version,
    parse_run_parameters,
)
from fedmaf_flwr.prediction.membership import find_seen_patients
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.site.authorization import (
    authorize_query,
    authorize_request,
    estimate_cache_bytes,
)
from fedmaf_flwr.site.dataset import SiteDataset
from fedmaf_flwr.site.directory import SITE_DIRECTORY_KEY, SiteDirectory, SiteSettings
from fedmaf_flwr.site.queries import compute_statistics, compute_test_metrics
from fedmaf_flwr.training.device import resolve_device, resolve_precision
from fedmaf_flwr.training.memory import GIGABYTE
from fedmaf_flwr.versions import get_package_version

_log = logging.getLogger("fedmaf.site")


def parse_request(message: Message) -> Request:
    """Parse the hub's `message`, and reject it if it is malformed or from another release."""
    hub_version, version = get_sender_version(message), get_package_version()
    if hub_version != version:
        _log.warning("The hub has fedmaf-flwr %.40r, and this site %s.", hub_version, version)
        raise RequestRejectedError.from_version_mismatch()
    try:
        return Request.model_validate_json(protocol.get_json(message))
    except KeyError, ValueError:
        raise RequestRejectedError("request") from None


def find_site(message: Message, request: Request, context: Context) -> Site:
    """Return the site in `context`, with the scans that its policy allows for `request`.

    `message` carries the run's parameters. Raises RequestRejectedError.
    """
    directory, parameters = _get_directory(context), _parse_parameters(message)
    opens_run = message.metadata.message_type == MessageType.QUERY
    granted = authorize_request(directory, request, parameters, opens_run=opens_run)
    _shorten_timeout(granted.policy.max_request_hours * 3600)
    device = resolve_device(granted.dataset.settings.device)
    if parameters.model != _compute_network_digest(request.recipe.network, device):
        raise RequestRejectedError("model")
    site = _load_site(
        directory,
        granted.dataset,
        granted.scans,
        parameters.run,
        request.recipe,
        granted.policy.max_cache_gb,
    )
    return replace(
        site,
        counts=granted.counts,
        ledger=granted.ledger,
        participant=granted.participant,
        state_directory=directory.path / STATE_DIRECTORY / parameters.run,
        model_directory=directory.path / "models" / parameters.run,
        run_id=parameters.run,
        allowed_algorithms=granted.policy.client_algorithms,
    )


def answer_query(message: Message, request: Request, context: Context) -> RecordDict:
    """Return the statistics or the test metrics that `message` asks of the site in `context`.

    `request` is its parsed JSON. Raises RequestRejectedError.
    """
    query_type, parameters = message.metadata.message_type, _parse_parameters(message)
    policy, dataset, scans = authorize_query(
        _get_directory(context), query_type, request, parameters.run
    )
    _shorten_timeout(policy.max_request_hours * 3600)
    if query_type == DESCRIBE_QUERY:
        statistics = compute_statistics(dataset.cohort, scans, policy.min_cell_patients)
        return protocol.build_content(statistics.model_dump_json(), {})
    settings, device = request.recipe.network, resolve_device(dataset.settings.device)
    if parameters.model != _compute_network_digest(settings, device):
        raise RequestRejectedError("model")
    description = ModelDescription.model_validate(
        {**(parameters.model_description or {}), "network": settings}
    )
    # Metrics on the other patients alone would expose these by their difference from all.
    test_cohort = dataset.cohort.select_patients(set(get_patient_ids(scans)))
    if find_seen_patients(None, description.run_ids, test_cohort).parts:
        raise RequestRejectedError("seen patients")
    network = get_cached_network(settings, device)
    set_weights(network, protocol.decode_arrays(message)["model"])
    torch.set_num_threads(_count_threads(dataset.settings))
    precision = resolve_precision(device, dataset.settings.precision)
    scorer = Scorer(SavedModel(network.eval(), description, sha256=""), device, precision)
    metrics = compute_test_metrics(scorer, dataset.cohort, scans, policy.min_cell_patients)
    return protocol.build_content(metrics.model_dump_json(), {})


def _get_directory(context: Context) -> SiteDirectory:
    return SiteDirectory(Path(str(context.node_config[SITE_DIRECTORY_KEY])))


def _parse_parameters(message: Message) -> RunParameters:
    try:
        return parse_run_parameters(message)
    except KeyError, ValueError:
        raise RequestRejectedError("request") from None


def _count_threads(settings: SiteSettings) -> int:
    return settings.threads or joblib.cpu_count(only_physical_cores=True)


def _shorten_timeout(seconds: float) -> None:
    """The ClientApp has started the timer with the hub's timeout."""
    if signal.getitimer(signal.ITIMER_REAL)[0] > seconds:
        signal.setitimer(signal.ITIMER_REAL, seconds)


@lru_cache(maxsize=1)
def _compute_network_digest(settings: NetworkSettings, device: torch.device) -> str:
    return compute_layout_digest(describe_layout(get_cached_network(settings, device)))


@lru_cache(maxsize=1)
def _load_site(
    directory: SiteDirectory,
    dataset: SiteDataset,
    scans: SiteScans,
    run_id: str,
    recipe: Recipe,
    max_cache_gb: float,
) -> Site:
    """Fill the cache. `run_id` is in the key because each run may freeze another backbone."""
    settings, all_scans = dataset.settings, (*scans.train, *scans.validation)
    cache = ScanCache(directory.get_cache_directory(settings), recipe.network)
    if not all(map(cache.has_scan, all_scans)):
        used_bytes = sum(path.stat().st_size for path in cache.directory.rglob("*"))
        if used_bytes + estimate_cache_bytes(scans, recipe) > max_cache_gb * GIGABYTE:
            retain_scans(cache.directory, ())  # Evicts the other image sizes.
        cache.add_scans(dataset.cohort, all_scans)
    device = resolve_device(settings.device)
    threads = _count_threads(settings)
    precision = resolve_precision(device, settings.precision)
    return Site(scans, SiteCounts.from_scans(scans), cache.directory, device, precision, threads)
