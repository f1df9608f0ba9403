"""The checks of a hub's request against a site's policy, made before any work begins."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fedmaf_flwr.config.schema import Recipe
from fedmaf_flwr.data.assignment import SiteScans, get_patient_ids
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation.protocol import Request
from fedmaf_flwr.federation.site_info import SiteCounts
from fedmaf_flwr.networking.queries import DESCRIBE_QUERY
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.networking.run_parameters import RunParameters
from fedmaf_flwr.prediction.membership import record_membership
from fedmaf_flwr.privacy.ledger import Ledger
from fedmaf_flwr.privacy.secure_aggregation.messages import Limits
from fedmaf_flwr.privacy.secure_aggregation.participant import Participant
from fedmaf_flwr.scans.cohort import Scan, count_slices
from fedmaf_flwr.site.dataset import SiteDataset, load_dataset
from fedmaf_flwr.site.directory import SiteDirectory
from fedmaf_flwr.site.policy import Policy
from fedmaf_flwr.site.privacy_records import open_run_ledger, open_total_ledger
from fedmaf_flwr.site.run_records import (
    PARTS,
    Protection,
    Release,
    RunRecord,
    read_run_record,
    write_run_record,
)
from fedmaf_flwr.training.memory import GIGABYTE, PROCESS_BYTES, estimate_training_bytes

_CACHE_BYTES_PER_PIXEL = 3  # Two 8-bit windows and a mask.
_log = logging.getLogger("fedmaf.site")


@dataclass(frozen=True)
class Authorization:
    """What a site may use to answer one request."""

    policy: Policy
    dataset: SiteDataset
    scans: SiteScans
    counts: SiteCounts
    ledger: Ledger | None
    participant: Participant | None


def authorize_request(
    site: SiteDirectory, request: Request, parameters: RunParameters, *, opens_run: bool
) -> Authorization:
    """Check `request` and its `parameters` against the policy of `site`, and record its releases.

    If it `opens_run`, the data is read again and the whole run's budget is checked.
    Raises RequestRejectedError.
    """
    with _reject_on_unreadable_file():
        policy = site.read_policy()
        total = open_total_ledger(site, policy)
        stored_record = read_run_record(site, parameters.run)
    check_compute_limits(policy, request.recipe)
    if opens_run:  # Patients may have been added or withdrawn.
        load_dataset.cache_clear()
    dataset = load_dataset(site)
    record = stored_record or RunRecord.from_parts(dataset.parts)
    if (parts := dataset.select_recorded_scans(record)) is None:
        raise RequestRejectedError("data")
    validates = policy.allows_validation(len(get_patient_ids(parts["validation"])))
    scans = SiteScans(train=parts["train"], validation=parts["validation"] if validates else ())
    counts = replace(SiteCounts.from_scans(scans), gives_accuracy=policy.share_validation)
    _check_releases(policy, request, parameters, scans, counts)
    participant = _check_masking(site, policy, request, parameters, opens_run)
    if estimate_cache_bytes(scans, request.recipe) > policy.max_cache_gb * GIGABYTE:
        raise RequestRejectedError("cache")
    if parameters.declared not in (None, counts):
        raise RequestRejectedError("data")

    mechanism, budget, ledger = request.recipe.privacy, parameters.budget, None
    if mechanism and budget and not opens_run:
        ledger = open_run_ledger(site, parameters.run, mechanism, budget, total)
    elif mechanism and budget and total:
        all_steps = mechanism.model_copy(update={"steps": budget.steps})
        if not total.read_account().add_charge(all_steps, 0).is_within_budget:
            raise RequestRejectedError("budget")
    releases = (record.releases or frozenset()) | _list_releases(request, parameters)
    if (record := record.model_copy(update={"releases": releases})) != stored_record:
        record_membership(parameters.run, scans.train, scans.validation, site.path, dataset.cohort)
        write_run_record(site, parameters.run, record)
    return Authorization(policy, dataset, scans, counts, ledger, participant)


def authorize_query(
    site: SiteDirectory, query_type: str, request: Request, query_id: str
) -> tuple[Policy, SiteDataset, Sequence[Scan]]:
    """Check a `request` of `query_type` against the policy of `site`, and record it as `query_id`.

    Returns the policy, the data, and the scans that the answer may cover.
    Raises RequestRejectedError.
    """
    with _reject_on_unreadable_file():
        policy = site.read_policy()
        if read_run_record(site, query_id):  # Overwriting it would erase a run's releases.
            query_id = uuid.uuid4().hex
    is_description = query_type == DESCRIBE_QUERY
    if is_description and not (policy.share_statistics and policy.privacy == "none"):
        raise RequestRejectedError("statistics")
    if not is_description:
        if not policy.share_test_metrics:
            raise RequestRejectedError("test metrics")
        check_compute_limits(policy, request.recipe)
    load_dataset.cache_clear()
    dataset, parts = load_dataset(site), PARTS if is_description else ("test",)
    scans = [scan for part in parts for scan in dataset.parts[part]]
    patient_count = len(get_patient_ids(scans))
    if is_description and patient_count < policy.fewest_patients:
        raise RequestRejectedError("patients")
    if not is_description and patient_count < policy.fewest_validation_patients:
        raise RequestRejectedError("test patients")
    releases = {"releases": frozenset((part, "none") for part in parts)}
    write_run_record(
        site, query_id, RunRecord.from_parts(dataset.parts).model_copy(update=releases)
    )
    return policy, dataset, scans


@contextmanager
def _reject_on_unreadable_file() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        _log.error("%s", error)
        raise RequestRejectedError("policy") from None


def check_compute_limits(policy: Policy, recipe: Recipe) -> None:
    """Reject a `recipe` whose backbone, memory or epochs `policy` does not allow."""
    if recipe.network.backbone not in policy.backbones:
        raise RequestRejectedError("backbone")
    training_bytes = estimate_training_bytes(recipe.train.batch_size, recipe.network.image_size)
    if PROCESS_BYTES + training_bytes > policy.max_memory_gb * GIGABYTE:
        raise RequestRejectedError("memory")
    mechanism = recipe.privacy
    epochs = mechanism.steps * mechanism.sample_rate if mechanism else recipe.train.epochs
    if epochs > policy.max_epochs:
        raise RequestRejectedError("epochs")


def estimate_cache_bytes(scans: SiteScans, recipe: Recipe) -> int:
    """Return the disk space that `scans` take when they are preprocessed for `recipe`."""
    slice_count = count_slices((*scans.train, *scans.validation))
    return slice_count * recipe.network.image_size**2 * _CACHE_BYTES_PER_PIXEL


def _check_releases(
    policy: Policy,
    request: Request,
    parameters: RunParameters,
    scans: SiteScans,
    counts: SiteCounts,
) -> None:
    if counts.patients < policy.fewest_patients:
        raise RequestRejectedError("patients")
    requests_accuracy = request.thresholds is not None
    protection = _get_protection(request, parameters)
    if policy.privacy != "none" and (requests_accuracy or protection != policy.privacy):
        raise RequestRejectedError(f"{policy.privacy} privacy")
    if (request.validate_model and not counts.validation_slices) or (
        requests_accuracy and not counts.gives_accuracy
    ):
        raise RequestRejectedError("validation")
    mechanism = request.recipe.privacy
    has_scan_labels = any(scan.is_weakly_labelled for scan in scans.train)
    if mechanism and mechanism.unit == "slice" and has_scan_labels:
        raise RequestRejectedError("scan labels")


def _check_masking(
    site: SiteDirectory,
    policy: Policy,
    request: Request,
    parameters: RunParameters,
    opens_run: bool,
) -> Participant | None:
    """Return the site's keys and limits if the request is part of a masked run."""
    if not (request.masking or (opens_run and parameters.masked_site_count)):
        if policy.allow_unmasked:
            return None
        raise RequestRejectedError("unmasked")
    if (parameters.masked_site_count or 0) < policy.min_sites:
        raise RequestRejectedError("few sites")
    with _reject_on_unreadable_file():
        identity_key, peer_keys = site.read_private_key(), site.read_peer_keys()
    if len(peer_keys) + 1 < policy.min_sites:
        raise RequestRejectedError("roster")
    limits = Limits(min_sites=policy.min_sites, max_weight_share=policy.max_weight_share)
    return Participant(identity_key, peer_keys, limits)


def _get_protection(request: Request, parameters: RunParameters) -> Protection:
    """Training counts as private only if it adds noise and is charged to a ledger."""
    mechanism = request.recipe.privacy
    return mechanism.unit if mechanism and mechanism.sigma > 0 and parameters.budget else "none"


def _list_releases(request: Request, parameters: RunParameters) -> set[Release]:
    releases = set[Release]()
    if request.rule:
        releases.add(("train", _get_protection(request, parameters)))
    if request.thresholds is not None:
        releases.add(("train", "none"))
    if request.validate_model:
        releases.add(("validation", "none"))
    return releases
