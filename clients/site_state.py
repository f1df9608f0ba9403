"""A site's state on disk, one file a round, so that a repeated round starts from the same state."""

import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from clients.site import Site
from fedmaf_flwr.federation.local_round import SiteState
from fedmaf_flwr.federation.protocol import StateReference
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.storage.files import write_atomically
from fedmaf_flwr.storage.tensors import read_tensor_file

STATE_DIRECTORY = "site_states"
_logger = logging.getLogger("fedmaf.site")


def read_site_state(site: Site, reference: StateReference | None) -> SiteState:
    """Return the state of `site` that `reference` starts from, or reject the request."""
    if reference is None or not reference.last_round:
        return SiteState()
    path = _get_state_path(site, reference.last_round)
    try:
        arrays = read_tensor_file(path, "np")
    except (OSError, SafetensorError) as error:
        _logger.error("The state '%s' cannot be read (%s). Restore it from a copy.", path, error)
        raise RequestRejectedError("state") from None
    groups: dict[str, dict[str, NDArray[Any]]] = {group.name: {} for group in fields(SiteState)}
    for key in sorted(arrays):
        group, _, name = key.partition("/")
        groups[group][name] = arrays[key]
    return SiteState(**groups)


def write_site_state(
    site: Site, round_number: int, state: SiteState, reference: StateReference
) -> None:
    """Save the `state` of `site` after `round_number`, and keep only those of `reference` besides.

    The server may still repeat the round or refuse its reply.
    """
    arrays = {
        f"{group}/{name}": values
        for group, named_arrays in vars(state).items()
        for name, values in named_arrays.items()
    }
    path = _get_state_path(site, round_number)
    with write_atomically(path) as temporary_path:
        save_file(arrays, temporary_path)
    kept_rounds = (round_number, reference.last_round, reference.best_round)
    kept_paths = {_get_state_path(site, number) for number in kept_rounds}
    for old_path in set(path.parent.glob("round-*.safetensors")) - kept_paths:
        old_path.unlink()


def _get_state_path(site: Site, round_number: int) -> Path:
    assert site.state_directory is not None
    return site.state_directory / f"round-{round_number}.safetensors"
