"""Sending requests to real sites, which can disconnect and reconnect at any time."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from flwr.app import Message

from fedmaf_flwr.errors import format_truncated_list
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request
from fedmaf_flwr.networking.grid import HubGrid, NodeState
from fedmaf_flwr.networking.rejection import describe_rejection
from fedmaf_flwr.networking.run_parameters import RunParameters
from fedmaf_flwr.server.events import Event
from fedmaf_flwr.server.transport import Exchange, get_failure_reason

_POLL_SECONDS = 0.02
_RECONNECT_SECONDS = 12  # A running site retries every 10 seconds at most.
NOT_CONNECTED_REASON = "offline: it is not connected"


@dataclass
class _PendingRequest:
    message: Message
    exchange: Exchange
    message_id: str = ""
    recipient: tuple[int, int] | None = None  # The node and its session.


@dataclass
class DeploymentTransport:
    """A site that reconnects has lost its request, so the request is sent again."""

    grid: HubGrid
    get_run_parameters: Callable[[str], RunParameters]  # Takes a site's name.
    _unresponsive_sites: set[str] = field(default_factory=set)  # They missed their last request.

    def send_requests(
        self, requests: Iterable[OutgoingRequest], required_count: int | None = None
    ) -> list[Exchange]:
        """Send `requests` at once, and return when each has a reply or has failed.

        With `required_count`, offline sites are awaited only while they decide whether that many
        sites reply with content.
        """
        entries = {outgoing.request.site: self._create_entry(outgoing) for outgoing in requests}
        pending, start_time, warned_sites = dict(entries), time.monotonic(), set[str]()
        while pending:
            nodes, elapsed = self.grid.get_site_nodes(), time.monotonic() - start_time
            for site, entry in list(pending.items()):
                if self._poll_request(entry, nodes.get(site), elapsed):
                    del pending[site]
            offline = {site for site in pending if not nodes[site].online}
            # Skip site_timeout when every pending site is offline and missed its last request too.
            if pending.keys() <= offline & self._unresponsive_sites and len(pending) < len(entries):
                for site, entry in pending.items():
                    self._cancel_request(entry, f"offline: {site} has not reconnected")
                break
            if (
                required_count is not None
                and elapsed > _RECONNECT_SECONDS
                and offline == set(pending)
            ):
                count = sum(not get_failure_reason(entry.exchange) for entry in entries.values())
                if not count < required_count <= count + len(pending):
                    for entry in pending.values():
                        self._cancel_request(entry, NOT_CONNECTED_REASON)
                    break
            if elapsed > _RECONNECT_SECONDS and (unreported := offline - warned_sites):
                warned_sites |= unreported
                self._warn_offline(sorted(unreported), pending[min(unreported)].exchange.request)
            time.sleep(_POLL_SECONDS)
        self._unresponsive_sites -= entries.keys()
        self._unresponsive_sites |= {site for site in entries if not entries[site].exchange.replies}
        return [entry.exchange for entry in entries.values()]

    def _create_entry(self, outgoing: OutgoingRequest) -> _PendingRequest:
        message = outgoing.build_message()
        self.get_run_parameters(outgoing.request.site).attach_to_message(message)
        exchange = Exchange(outgoing.request, protocol.count_payload_bytes(message))
        return _PendingRequest(message, exchange)

    def _poll_request(self, entry: _PendingRequest, node: NodeState | None, elapsed: float) -> bool:
        """Collect the reply to `entry`, or send it if `node` lacks it. Return whether it ended."""
        timeout = entry.exchange.request.seconds_allowed
        if entry.message_id and (replies := list(self.grid.pull_messages([entry.message_id]))):
            entry.exchange.replies += replies
            if replies[0].has_error() and replies[0].error.code == protocol.SITE_REJECTED:
                entry.exchange.failure_reason = describe_rejection(replies[0].error)
        elif node is None:
            self._cancel_request(entry, "removed: its key is no longer admitted")
        elif elapsed > timeout:
            offline = f"offline: it did not connect within {timeout:g} s (site_timeout)"
            self._cancel_request(entry, "" if node.online else offline)
        else:
            if node.online and entry.recipient != (node.node, node.session):
                self._push_request(entry, node)
            return False
        return True

    def _push_request(self, entry: _PendingRequest, node: NodeState) -> None:
        self.grid.cancel_message(entry.message_id)
        metadata = entry.message.metadata
        message = Message(
            entry.message.content,
            node.node,
            metadata.message_type,
            ttl=metadata.ttl,
            group_id=metadata.group_id,
        )
        (entry.message_id,) = self.grid.push_messages([message])
        entry.recipient = (node.node, node.session)

    def _cancel_request(self, entry: _PendingRequest, reason: str) -> None:
        self.grid.cancel_message(entry.message_id)
        entry.exchange.failure_reason = reason

    def _warn_offline(self, sites: list[str], request: Request) -> None:
        remedy = "remove it" if request.round else "cancel the run, and lower quorum"
        text = (
            f"Waiting up to {request.seconds_allowed:g} s (site_timeout) for "
            f"{format_truncated_list(sites)} to connect. To continue without a site, {remedy}."
        )
        self.grid.emit_event(Event(kind="warning", text=text))
