"""The Gaussian mechanism: clip each unit's gradient, sum, add noise, divide by a public count."""

import math
import secrets
from collections.abc import Iterable

import numpy as np
import torch
from randomgen import ChaCha
from torch import Tensor

from fedmaf_flwr.config.schema import Mechanism


def create_secure_generator() -> np.random.Generator:
    """Return ChaCha20 keyed by the operating system. torch keeps only 32 bits of a seed."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def add_clipped_gradients(total: Tensor, gradients: Iterable[Tensor], clip: float) -> Tensor:
    """Add each of `gradients` to `total` in place, clipped to the L2 norm `clip`.

    A non-finite gradient counts as zero.
    """
    for gradient in gradients:
        norm = float(torch.linalg.vector_norm(gradient, dtype=torch.float64))
        if math.isfinite(norm):
            total.add_(gradient, alpha=clip / max(norm, clip))
    return total


def compute_noisy_mean(
    total: Tensor, mechanism: Mechanism, unit_count: int, rng: np.random.Generator
) -> Tensor:
    """Add the noise of `mechanism` from `rng` to `total`, and divide by the expected batch size.

    That size follows from the site's public `unit_count`. The actual batch size is private.
    """
    noise = torch.from_numpy(rng.standard_normal(len(total))).to(total)
    total.add_(noise, alpha=mechanism.sigma * mechanism.clip)
    return total.div_(mechanism.sample_rate * unit_count)
