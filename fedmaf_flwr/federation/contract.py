"""The properties that every method must have, checked by running both its sides on a toy model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import safetensors.numpy

from fedmaf_flwr.federation.aggregation import State
from fedmaf_flwr.federation.local_round import SiteState
from fedmaf_flwr.federation.strategy import FederatedStrategy
from fedmaf_flwr.federation.toy_federation import SITES, ToyFederation

_ALL_SITES = tuple(SITES)


class ContractViolationError(AssertionError):
    """A method violates a clause of the contract."""


def _require_property(condition: object, violation: str) -> None:
    if not condition:
        raise ContractViolationError(violation)


def _check_reply_order(strategy: FederatedStrategy) -> None:
    forwards, backwards = (
        ToyFederation(strategy).run_rounds([order] * 3) for order in (_ALL_SITES, _ALL_SITES[::-1])
    )
    _require_property(np.array_equal(forwards, backwards), "the same replies gave two models")


def _check_single_site(strategy: FederatedStrategy) -> None:
    federation = ToyFederation(strategy)
    change = federation.run_rounds([["d"]] * 3) - federation.initial_model
    _require_property(change[federation.layout.parameters].any(), "no parameter changed")


def _check_integer_buffers(strategy: FederatedStrategy) -> None:
    federation = ToyFederation(strategy)
    change = federation.run_rounds([_ALL_SITES]) - federation.initial_model
    counters = federation.layout.select_values(change, lambda tensor: tensor.kind == "counter")
    _require_property(not counters.any(), "an integer buffer changed")


def _check_variances(strategy: FederatedStrategy) -> None:
    federation = ToyFederation(strategy)
    for _ in range(2):
        variances = federation.layout.get_variances(federation.run_rounds([_ALL_SITES]))
        _require_property((variances > 0).all(), f"a variance fell to {variances.min():g}")


def _check_missing_sites(strategy: FederatedStrategy) -> None:
    federation = ToyFederation(strategy)
    model = federation.run_rounds([["a", "b"], ["b", "e"], _ALL_SITES, ["c"], ["a", "c", "d"]])
    parameters = federation.layout.parameters
    ratio = np.linalg.norm(model[parameters]) / np.linalg.norm(federation.initial_model[parameters])
    # Training changes the norm by a few percent. Weights that do not sum to 1 scale it.
    _require_property(0.5 < ratio < 2, f"the parameters' norm changed by a factor of {ratio:.2g}")


def _check_resume(strategy: FederatedStrategy) -> None:
    uninterrupted, resumed = ToyFederation(strategy), ToyFederation(strategy)
    uninterrupted.run_rounds([_ALL_SITES, _ALL_SITES[1:]])
    round_input = uninterrupted.round_input
    resumed.round_input = replace(round_input, state=_save_and_load(round_input.state))
    resumed.site_states = {
        site: SiteState(*map(_save_and_load, vars(state).values()))
        for site, state in uninterrupted.site_states.items()
    }
    rounds = [_ALL_SITES[:-1], _ALL_SITES]
    _require_property(
        np.array_equal(uninterrupted.run_rounds(rounds), resumed.run_rounds(rounds)),
        "a resumed run differs: keep everything that outlives a round in the returned state",
    )


def _check_repeated_request(strategy: FederatedStrategy) -> None:
    federation = ToyFederation(strategy)
    federation.run_rounds([["a", "b"]])
    (first, _), (second, _) = federation.train_site("a"), federation.train_site("a")
    _require_property(
        all(np.array_equal(first.arrays[name], second.arrays[name]) for name in first.arrays),
        "the same request gave two replies: keep a site's state in get_state(), and draw "
        "random numbers from torch",
    )


def _save_and_load(state: State) -> State:
    return safetensors.numpy.load(safetensors.numpy.save(dict(state)))


CLAUSES: dict[str, Callable[[FederatedStrategy], None]] = {
    "The order of replies changes nothing": _check_reply_order,
    "A lone site works": _check_single_site,
    "Integer buffers are never averaged": _check_integer_buffers,
    "Variances stay positive": _check_variances,
    "A missing site is handled": _check_missing_sites,
    "State survives save and load": _check_resume,
    "A site repeats its reply to a repeated request": _check_repeated_request,
}


def check_contract(strategy: FederatedStrategy) -> dict[str, str]:
    """Return each clause that `strategy` violates, with a description of the violation."""
    violations = {}
    for name, check_clause in CLAUSES.items():
        try:
            check_clause(strategy)
        except ContractViolationError as violation:
            violations[name] = str(violation)
        except Exception as error:  # The user's code may raise anything.
            violations[name] = f"{type(error).__name__}: {error}"
    return violations
