"""Which sites take part in a run. It starts at its quorum, and others join as they connect."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from flwr.app import MessageType

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request
from fedmaf_flwr.federation.site_info import compute_required_count
from fedmaf_flwr.hub.plan import HubPlan
from fedmaf_flwr.hub.transport import NOT_CONNECTED_REASON, DeploymentTransport
from fedmaf_flwr.networking.grid import HubGrid
from fedmaf_flwr.networking.run_parameters import SiteInfo, compute_layout_digest
from fedmaf_flwr.orchestration.lifecycle import create_initial_checkpoint
from fedmaf_flwr.privacy.secure_aggregation.messages import MIN_SITES
from fedmaf_flwr.report.summary import DataSummary
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.server.events import Event
from fedmaf_flwr.server.reply_validation import UNPARSABLE_REASON, describe_quorum_failure
from fedmaf_flwr.server.transport import get_failure_reason


@dataclass(frozen=True)
class _Responses:
    accepted: dict[str, SiteInfo] = field(default_factory=dict)
    offline: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def enrol_initial_sites(plan: HubPlan, grid: HubGrid) -> HubPlan:
    """Return `plan` with the sites of `grid` that accept it. Raises InputError below its quorum."""
    config = plan.config
    # Building the network also finds an invalid `pretrained` before any site has worked.
    layout_digest = compute_layout_digest(create_initial_checkpoint(config).progress.layout)
    sites = plan.asked or sorted(grid.get_site_nodes(), key=make_natural_sort_key)
    if not sites:
        raise InputError("The hub has no site. Admit one with `fedmaf hub admit`.")
    required_count = compute_required_count(config.quorum, len(sites))
    if config.secure_aggregation:  # Enough sites that each round's sample of them can be masked.
        counts = range(required_count, len(sites))
        sufficient_counts = (
            count
            for count in counts
            if compute_required_count(config.site_fraction, count) >= MIN_SITES
        )
        required_count = next(sufficient_counts, len(sites))
    plan = plan.model_copy(update={"invited_count": len(sites)})
    responses = _query_sites(plan, grid, layout_digest, sites, required_count)
    notes = [
        *responses.notes,
        *(f"Site {site} was offline at the start." for site in responses.offline),
    ]
    failure = describe_quorum_failure(config.quorum, len(responses.accepted), len(sites))
    if not failure and len(responses.accepted) < required_count:
        failure = f"secure aggregation needs {required_count}"
    if failure:
        raise InputError(
            f"{len(responses.accepted)} of {len(sites)} sites accept the run, and {failure}."
            + "".join(f"\n  {note}" for note in notes)
            + "\nChange the settings, or name the sites that accept them with --site."
        )
    changes = {"notes": tuple(notes), "offline_sites": tuple(responses.offline)}
    return add_site_info(plan.model_copy(update=changes), responses.accepted)


def enrol_late_sites(
    plan: HubPlan, grid: HubGrid, layout_digest: str, run_directory: Path, round_number: int
) -> HubPlan:
    """Return `plan` with those of its offline sites that have connected to `grid` and accept it.

    They train the model with `layout_digest` from `round_number`. A change is stored in
    `run_directory`.
    """
    nodes = grid.get_site_nodes()
    sites = [site for site in plan.offline_sites if site in nodes and nodes[site].online]
    if not sites or round_number > plan.config.rounds:
        return plan
    responses = _query_sites(plan, grid, layout_digest, sites, required_count=0)
    notes = [f"Site {site} joined at round {round_number}." for site in responses.accepted]
    notes += responses.notes
    for note in notes:
        grid.emit_event(Event(kind="info", text=note))
    answered = set(sites) - set(responses.offline)
    changes = {
        "notes": (*plan.notes, *notes),
        "offline_sites": tuple(site for site in plan.offline_sites if site not in answered),
        "late_sites": (*plan.late_sites, *responses.accepted),
    }
    plan = add_site_info(plan.model_copy(update=changes), responses.accepted)
    plan.write_file(run_directory)
    return plan


def add_site_info(plan: HubPlan, site_info: dict[str, SiteInfo]) -> HubPlan:
    """Return `plan` with the sites in `site_info` added, and their totals."""
    offers = plan.offers | site_info
    data: DataSummary = {
        "name": "Hospitals' own data",
        "synthetic": False,
        "credit": "",
        "fingerprint": None,
        "patients": sum(info.declared.patients for info in offers.values()),
        "slices": sum(info.declared.slices for info in offers.values()),
        "excluded": [],
    }
    return plan.model_copy(update={"offers": offers, "data": data})


def _query_sites(
    plan: HubPlan, grid: HubGrid, layout_digest: str, sites: Sequence[str], required_count: int
) -> _Responses:
    config, responses = plan.config, _Responses()
    requests = (
        Request(
            round=0,
            site=site,
            seed=config.seed,
            recipe=plan.recipe,
            seconds_allowed=config.site_timeout,
        )
        for site in sites
    )
    transport = DeploymentTransport(grid, partial(plan.build_run_parameters, layout_digest))
    queries = (OutgoingRequest(request, {}, MessageType.QUERY) for request in requests)
    for exchange in transport.send_requests(queries, required_count):
        site, reason = exchange.request.site, get_failure_reason(exchange)
        try:
            if not reason:
                info = SiteInfo.model_validate_json(protocol.get_json(exchange.replies[0]))
                responses.accepted[site] = info
                if not info.declared.validation_slices:
                    responses.notes.append(f"Site {site} shares no validation metrics.")
        except KeyError, ValueError:
            reason = UNPARSABLE_REASON
        if reason == NOT_CONNECTED_REASON:
            responses.offline.append(site)
        elif reason:
            responses.notes.append(f"Site {site} takes no part ({reason}).")
    return responses
