"""`fedmaf site check`: whether a site is ready, step by step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import httpx

from fedmaf_flwr.data.assignment import get_patient_ids
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.directories import check_private
from fedmaf_flwr.networking.flower import VERSION_HEADER
from fedmaf_flwr.privacy.guarantee import check_unit
from fedmaf_flwr.site.connection import diagnose_connection_error, open_fleet_client
from fedmaf_flwr.site.dataset import read_dataset
from fedmaf_flwr.site.directory import SiteDirectory
from fedmaf_flwr.site.privacy_records import describe_privacy_spending, open_total_ledger
from fedmaf_flwr.versions import get_package_version


@dataclass(frozen=True)
class CheckResult:
    """One line of the output."""

    status: Literal["ok", "warning", "FAULT", "not tried"]
    step: str
    text: str = ""


def check_site(site: SiteDirectory) -> Iterator[CheckResult]:
    """Run every check on `site`, continuing after a failure."""
    checks: dict[str, Callable[[SiteDirectory], Iterator[CheckResult]]] = {
        "directory": _check_directory,
        "policy": _check_policy,
        "roster": _check_roster,
        "data": _check_data,
        "device": _check_device,
        "connection": _check_connection,
    }
    for step, check in checks.items():
        try:
            yield from check(site)
        except InputError as error:
            yield CheckResult("FAULT", step, str(error))


def _check_directory(site: SiteDirectory) -> Iterator[CheckResult]:
    check_private(site.path)
    fingerprint = keys.compute_key_fingerprint(site.read_private_key().public_key())
    yield CheckResult("ok", "directory", f"private, with the key {fingerprint}")


def _check_policy(site: SiteDirectory) -> Iterator[CheckResult]:
    policy = site.read_policy()
    open_total_ledger(site, policy)
    yield CheckResult("ok", "policy", str(policy))


def _check_roster(site: SiteDirectory) -> Iterator[CheckResult]:
    peer_count = len(site.read_peer_keys())
    try:
        min_sites = site.read_policy().min_sites
    except InputError:  # The policy check has reported it.
        yield CheckResult("not tried", "roster")
        return
    if peer_count + 1 >= min_sites:
        yield CheckResult("ok", "roster", f"the keys of {peer_count} other sites are pinned")
    else:
        text = (
            f"With min_sites = {min_sites}, secure aggregation needs the keys of {min_sites - 1} "
            f"other sites, and the roster has {peer_count}. Pin them with `fedmaf site pin`."
        )
        yield CheckResult("warning", "roster", text)


def _check_data(site: SiteDirectory) -> Iterator[CheckResult]:
    dataset = read_dataset(site)
    for warning in dataset.warnings:
        yield CheckResult("warning", "data", warning)
    policy = site.read_policy()
    if len(get_patient_ids(dataset.parts["train"])) < policy.fewest_patients:
        raise InputError(
            f"{dataset}, and the policy requires {policy.fewest_patients} for training. Add "
            f"scans, or lower fewest_patients in '{site.policy_file}'."
        )
    if policy.privacy != "none":
        check_unit(policy.privacy, dataset.parts["train"])
    yield CheckResult("ok", "data", str(dataset))
    validation_count = len(get_patient_ids(dataset.parts["validation"]))
    if policy.share_validation and not policy.allows_validation(validation_count):
        text = "There are fewer than fewest_validation_patients, so no metrics are shared."
        yield CheckResult("warning", "data", text)
    yield CheckResult("ok", "privacy", describe_privacy_spending(site, policy, dataset))


def _check_device(site: SiteDirectory) -> Iterator[CheckResult]:
    from fedmaf_flwr.training.device import resolve_device, resolve_precision

    settings = site.read_settings()
    device = resolve_device(settings.device)
    yield CheckResult("ok", "device", f"{device}, {resolve_precision(device, settings.precision)}")


def _check_connection(site: SiteDirectory) -> Iterator[CheckResult]:
    invitation, version, failed_step, failure = (
        site.read_invitation(),
        get_package_version(),
        "",
        "",
    )
    success_texts = {
        "connection": f"{invitation.address} responds",
        "certificate": f"signed by {keys.compute_ca_fingerprint(invitation.authority)}",
        "admission": "the hub has admitted this site's key",
        "version": f"fedmaf-flwr {version} on both sides",
    }
    try:
        with open_fleet_client(site) as client:
            hub_version = client.probe_connection().headers.get(VERSION_HEADER)
        if hub_version != version:
            failed_step = "version"
            failure = f"The hub has fedmaf-flwr {hub_version!r}, not {version}. Install that."
    except httpx.HTTPError as error:
        failed_step, failure = diagnose_connection_error(error, site)
    has_failed = False
    for step, text in success_texts.items():
        if step == failed_step:
            has_failed = True
            yield CheckResult("FAULT", step, failure)
        else:
            yield CheckResult("not tried", step) if has_failed else CheckResult("ok", step, text)
