"""Sending requests to simulated nodes, as Ray workers and CPU cores become free."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from fedmaf_flwr.errors import RunError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request
from fedmaf_flwr.server.transport import Exchange

_POLL_SECONDS = 0.01
_NODE_TIMEOUT_SECONDS = 60
# A site interrupts itself at site_timeout. This much later, its worker counts as hung.
GRACE_SECONDS = 30


class WorkerLostError(RunError):
    """Flower keeps using a dead or hung worker, so only a new Flower run recovers."""

    def __init__(self, reason: str, hung: tuple[int, str] | None = None) -> None:
        super().__init__(reason)
        self.hung = hung  # The round and the site, if the worker hung.


@dataclass(frozen=True)
class _PendingRequest:
    exchange: Exchange
    node_id: int
    deadline: float


@dataclass
class SimulationTransport:
    """A node gets one request at a time, so that a timeout counts work and not queueing."""

    grid: Grid
    thread_counts: Mapping[str, int]  # By site.
    core_count: int
    hung: Collection[tuple[int, str]] = ()  # Rounds and sites that hung in an earlier Flower run.

    def send_requests(self, requests: Iterable[OutgoingRequest]) -> list[Exchange]:
        """Send `requests` in order, and return once each has a reply."""
        node_ids, exchanges = self._wait_for_nodes(), []
        pending: dict[str, _PendingRequest] = {}
        for outgoing in requests:
            request, message = outgoing.request, outgoing.build_message()
            exchanges.append(Exchange(request, protocol.count_payload_bytes(message)))
            if (request.round, request.site) in self.hung:
                continue
            while len(pending) == len(node_ids) or not self._has_free_cores(request, pending):
                self._poll_replies(pending)
            node_id = min(node_ids - {entry.node_id for entry in pending.values()})
            message.metadata.dst_node_id = node_id
            (message_id,) = self.grid.push_messages([message])
            deadline = time.monotonic() + request.seconds_allowed + GRACE_SECONDS
            pending[message_id] = _PendingRequest(exchanges[-1], node_id, deadline)
        while pending:
            self._poll_replies(pending)
        return exchanges

    def _wait_for_nodes(self) -> set[int]:
        deadline = time.monotonic() + _NODE_TIMEOUT_SECONDS
        while not (node_ids := set(self.grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise WorkerLostError(f"Flower started no node in {_NODE_TIMEOUT_SECONDS} s.")
            time.sleep(_POLL_SECONDS)
        return node_ids

    def _has_free_cores(self, request: Request, pending: Mapping[str, _PendingRequest]) -> bool:
        """An idle machine takes any request, even one planned for a machine with more cores."""
        busy = sum(self.thread_counts[entry.exchange.request.site] for entry in pending.values())
        return not pending or busy + self.thread_counts[request.site] <= self.core_count

    def _poll_replies(self, pending: dict[str, _PendingRequest]) -> None:
        """Record the replies that have arrived, and remove their requests from `pending`."""
        for reply in self.grid.pull_messages(list(pending)):
            if entry := pending.get(reply.metadata.reply_to_message_id):
                _check_worker_alive(reply, entry.exchange.request)
                entry.exchange.replies.append(reply)
        answered = [message_id for message_id, entry in pending.items() if entry.exchange.replies]
        for message_id in answered:
            del pending[message_id]
        for entry in pending.values():
            if time.monotonic() > entry.deadline:
                request = entry.exchange.request
                raise WorkerLostError(
                    f"The Ray worker of site {request.site} hung in round {request.round}.",
                    hung=(request.round, request.site),
                )
        if not answered:
            time.sleep(_POLL_SECONDS)


def _check_worker_alive(reply: Message, request: Request) -> None:
    """A site reports its errors with our codes, so any other code comes from Flower."""
    site_codes = (protocol.SITE_FAILED, protocol.SITE_TIMED_OUT, protocol.SITE_REJECTED)
    if reply.has_error() and reply.error.code not in site_codes:
        raise WorkerLostError(
            f"The Ray worker of site {request.site} died in round {request.round}."
        )
