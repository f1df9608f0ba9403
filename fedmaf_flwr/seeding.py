"""Random streams that depend on a seed and a purpose, never on the order of events."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 64-bit seed that is a hash of `seed` and the labels in `purpose`."""
    # NumPy scalars have their own repr, but must give the same stream as Python values.
    key = tuple(str(part) if isinstance(part, str) else int(part) for part in (seed, *purpose))
    digest = hashlib.sha256(repr(key).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def create_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a generator that is seeded with `derive_seed(seed, *purpose)`."""
    return np.random.default_rng(derive_seed(seed, *purpose))
