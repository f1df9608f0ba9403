"""What every call of the Python API shares: its overrides, and preserving the caller's state."""

import os
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from fedmaf_flwr.errors import InputError

Overrides = Mapping[str, object] | Sequence[str]


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the environment and the global random generators, which imports modify."""
    environment = dict(os.environ)
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


with preserve_global_state():
    from fedmaf_flwr.config.overrides import format_overrides, resolve_repeated_keys


def collect_overrides(
    overrides: Overrides, settings: Mapping[str, object], *, quiet: bool = False
) -> list[str]:
    """Return `overrides`, then the keyword arguments `settings`, as KEY=VALUE strings.

    A value that a later one replaces is reported unless `quiet` is set.
    """
    if isinstance(overrides, Mapping):
        overrides = format_overrides(overrides)
    elif isinstance(overrides, str):
        try:
            overrides = shlex.split(overrides)
        except ValueError as error:
            raise InputError(f"'overrides' cannot be read: {error}. Check its quotes.") from None
    return resolve_repeated_keys([*overrides, *format_overrides(settings)], quiet=quiet)
