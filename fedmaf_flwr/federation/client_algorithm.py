"""The class that the client side of every method extends."""

import pkgutil
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.model.layout import Layout
from fedmaf_flwr.training.gradient_rules import GradientRule

if TYPE_CHECKING:
    from torch import nn

_BUILT_IN_ALGORITHMS = "clients:ALGORITHMS"


class ClientAlgorithm(FrozenModel, GradientRule):
    """How a site trains in one round. This class trains without any change.

    Its fields are the arguments of the server's `Instruction`. A site creates a new instance for
    each round, so an attribute such as `self._anchor` lasts for that round only.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    def select_local_tensors(self, layout: Layout) -> set[str]:
        """Name the tensors of `layout` for which the site keeps its own values between rounds."""
        return set()

    def shares_local_tensors(self) -> bool:
        """Return whether the server gets a copy of the local tensors, for the global model."""
        return False

    def declare_summaries(self, layout: Layout) -> dict[str, int]:
        """Return the length of each array of `compute_summaries`, for a model with `layout`."""
        return {}

    def start_round(self, network: nn.Module, state: State) -> None:
        """Prepare to train `network`. `state` is the last `get_state`, and is empty at first."""

    def create_personal_algorithm(self, network: nn.Module) -> ClientAlgorithm | None:
        """Return an algorithm that trains a second model, which never leaves the site.

        `network` holds the incoming model.
        """
        return None

    def compute_summaries(self) -> State:
        """Return the declared arrays, which the server gets as `update.summaries`."""
        return {}

    def get_state(self, network: nn.Module) -> State:
        """Return the arrays to keep at the site for its next round, given the trained `network`."""
        return {}

    def is_personalized(self, layout: Layout) -> bool:
        """Return whether a site ends with its own version of a model with `layout`."""
        has_personal_model = self._overrides_hook("create_personal_algorithm")
        return has_personal_model or bool(self.select_local_tensors(layout))

    def is_stateful(self, layout: Layout) -> bool:
        """Return whether a site keeps anything between rounds, for a model with `layout`."""
        return self._overrides_hook("get_state") or self.is_personalized(layout)

    def describe_privacy_conflict(self) -> str:
        """Return why this algorithm would void a privacy guarantee, or "" if it would not.

        Under privacy, the other hooks see only noised gradients and what was computed from them.
        """
        if self.has_loss_term:
            return "its loss term sees patients' slices outside the clipped and noised gradient"
        if self._overrides_hook("create_personal_algorithm"):
            return "it trains a second model on the patients, in steps that ε does not count"
        return ""

    def _overrides_hook(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(ClientAlgorithm, name)


def create_client_algorithm(rule: str | type, arguments: dict[str, Any]) -> ClientAlgorithm:
    """Instantiate `rule` with `arguments`. It is a class, a built-in name, or MODULE.CLASS.

    This imports the module, so a real site first checks `rule` against its policy.
    """
    if isinstance(rule, str):
        built_in = pkgutil.resolve_name(_BUILT_IN_ALGORITHMS)
        if rule not in built_in and "." not in rule:
            raise ValueError(f"'{rule}' is neither MODULE.CLASS nor one of {', '.join(built_in)}")
        rule = pkgutil.resolve_name(built_in.get(rule, rule))
    if not (isinstance(rule, type) and issubclass(rule, ClientAlgorithm)):
        raise TypeError(f"{rule!r} does not extend ClientAlgorithm")
    return rule(**arguments)
