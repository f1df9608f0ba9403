"""The interface through which the round loop reaches sites, simulated or real."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from flwr.app import Message

from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request


@dataclass
class Exchange:
    """A request, and the messages that came back, still unparsed."""

    request: Request
    bytes_down: int
    replies: list[Message] = field(default_factory=list)
    failure_reason: str = ""  # Set by a transport that knows why no usable reply came.


class Transport(Protocol):
    def send_requests(self, requests: Iterable[OutgoingRequest]) -> list[Exchange]:
        """Send `requests` in order, and return once each has a reply or has failed."""


def get_failure_reason(exchange: Exchange) -> str:
    """Return why `exchange` lacks a single reply with content, or "" if it has one."""
    timed_out = f"timed out: no reply in {exchange.request.seconds_allowed:g} s (site_timeout)"
    if exchange.failure_reason or not exchange.replies:
        return exchange.failure_reason or timed_out
    if len(exchange.replies) > 1:
        return "duplicated: the site replied more than once"
    if not (reply := exchange.replies[0]).has_error():
        return ""
    if reply.error.code == protocol.SITE_TIMED_OUT:
        return timed_out
    return "failed: the site raised an error, which is in its log"
