"""The Flower Grid interface through which a hub reaches its sites."""

from abc import abstractmethod
from dataclasses import dataclass

from flwr.serverapp import Grid

from fedmaf_flwr.server.events import EventListener


@dataclass(frozen=True)
class NodeState:
    """The connection state of one admitted site."""

    node: int
    session: int  # Incremented whenever the site connects.
    online: bool


class HubGrid(Grid):
    """A grid whose nodes are admitted sites, and whose `pull_messages` never blocks."""

    emit_event: EventListener

    @abstractmethod
    def get_site_nodes(self) -> dict[str, NodeState]:
        """Return each admitted site's state by name. Raises if the job was cancelled."""

    @abstractmethod
    def cancel_message(self, message_id: str) -> None:
        """Delete the message `message_id` and any reply to it."""
