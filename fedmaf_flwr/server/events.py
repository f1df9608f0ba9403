"""The progress events that a run emits."""

from collections.abc import Callable
from typing import Literal

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.server.history import RoundRow


class Event(FrozenModel):
    """One progress event.

    `info` and `warning` carry a line to display, `stage` names the step in progress, and `rounds`
    carries the history. The other kinds end a Flower run; `refused` means invalid input.
    """

    kind: Literal["info", "warning", "stage", "rounds", "finished", "refused", "failed", "lost"]
    text: str = ""
    rounds: tuple[RoundRow, ...] = ()  # Every finished round.
    planned: int = 0  # The number of rounds requested.
    hung: tuple[int, str] | None = None  # The round and the site whose worker hung.


EventListener = Callable[[Event], None]
