"""A site's connection to its hub, and the cause and remedy of each connection failure."""

import ssl

import httpx

from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.flower import VERSION_HEADER, FleetClient
from fedmaf_flwr.networking.proxy import select_proxy
from fedmaf_flwr.site.directory import SiteDirectory


def open_fleet_client(site: SiteDirectory) -> FleetClient:
    """Return a client for the hub in the invitation of `site`."""
    invitation = site.read_invitation()
    return FleetClient(
        invitation.address,
        keys.create_client_context(invitation.authority),
        site.read_private_key(),
        select_proxy(invitation.host, invitation.port),
    )


def is_admission_error(error: Exception) -> bool:
    """Return whether `error` means that the hub has not admitted this site's key."""
    return (
        isinstance(error, httpx.HTTPStatusError)
        and error.response.status_code == httpx.codes.UNAUTHORIZED
        and VERSION_HEADER not in error.response.headers
    )


def diagnose_connection_error(error: Exception, site: SiteDirectory) -> tuple[str, str]:
    """Return the step at which `site` failed with `error`, and the cause with its remedy."""
    invitation = site.read_invitation()
    address = invitation.address
    if is_admission_error(error):
        return "admission", (
            f"The hub has not admitted this site's key. Send '{site.public_key_file}' "
            "to the coordinator."
        )
    if isinstance(error, httpx.HTTPStatusError):
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            return "admission", (
                "The hub refuses this site's signature. Synchronise the clocks of both machines: "
                "they may differ by at most 5 seconds."
            )
        return "connection", (
            f"{address} responds with status {error.response.status_code}. "
            "Ask the coordinator whether that is still the hub's address."
        )
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "certificate", (
            f"The certificate of {address} is refused: {cause.verify_message.rstrip('.')}. Ask the "
            f"coordinator to renew it, or for a new invitation to save as "
            f"'{site.invitation_file}'. Then restart the site. A proxy that inspects TLS must "
            "exempt this address."
        )
    detail = str(error) or type(error).__name__
    if proxy := select_proxy(invitation.host, invitation.port):
        return "connection", (
            f"{address} cannot be reached through the proxy {proxy.url} ({detail}). Check that "
            f"the hub is running and the proxy allows it, or add {invitation.host} to NO_PROXY."
        )
    return "connection", (
        f"{address} cannot be reached ({detail}). Check that the hub is running, and that the "
        "firewall allows outbound connections to it."
    )
