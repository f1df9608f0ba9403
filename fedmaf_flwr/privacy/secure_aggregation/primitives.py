"""The protocol's building blocks: key agreement, masks, secret sharing and fixed-point numbers."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

RingArray = NDArray[np.unsignedinteger[Any]]  # Addition wraps modulo 2³² or 2⁶⁴.
SECRET_BYTES = 32
SHARE_BYTES = 66
_PRIME = 2**521 - 1  # The field of the secret shares.
_CHUNK_BYTES = 1 << 18  # A chunk of the key stream stays in the CPU cache.


def derive_public_key(private_key: bytes) -> bytes:
    """Return the X25519 public key of `private_key`."""
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def agree_key(private_key: bytes, peer_public_key: bytes, purpose: bytes) -> bytes:
    """Return the key for `purpose` that `private_key` shares with `peer_public_key`."""
    peer = X25519PublicKey.from_public_bytes(peer_public_key)
    secret = X25519PrivateKey.from_private_bytes(private_key).exchange(peer)
    return HKDF(hashes.SHA256(), SECRET_BYTES, salt=None, info=purpose).derive(secret)


def apply_mask(arrays: Sequence[RingArray], seed: bytes, *, subtract: bool = False) -> None:
    """Add the AES-256-CTR key stream of `seed` to `arrays` in place, or `subtract` it."""
    encryptor = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    zeros, stream = memoryview(bytes(_CHUNK_BYTES)), bytearray(_CHUNK_BYTES + 16)
    operation = np.subtract if subtract else np.add
    for array in arrays:
        chunk_length = _CHUNK_BYTES // array.itemsize
        for start in range(0, len(array), chunk_length):
            chunk = array[start : start + chunk_length]
            encryptor.update_into(zeros[: chunk.nbytes], stream)
            operation(chunk, np.frombuffer(stream, array.dtype, len(chunk)), out=chunk)


def apply_pairwise_mask(
    arrays: Sequence[RingArray], site: str, private_key: bytes, peer: str, peer_public_key: bytes
) -> None:
    """Add to `arrays` the mask that `site` shares with `peer`, whose own copy has the other sign.

    `private_key` is the mask key of `site`, and `peer_public_key` that of `peer`.
    """
    apply_mask(arrays, agree_key(private_key, peer_public_key, b"mask"), subtract=site < peer)


def split_secret(secret: bytes, threshold: int, indices: Iterable[int]) -> dict[int, bytes]:
    """Return a Shamir share of `secret` for each of the positive `indices`.

    Any `threshold` shares determine the secret, and fewer reveal nothing about it.
    """
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    shares = {}
    for index in indices:
        value = 0
        for coefficient in (*coefficients, int.from_bytes(secret)):
            value = (value * index + coefficient) % _PRIME
        shares[index] = value.to_bytes(SHARE_BYTES)
    return shares


def reconstruct_secret(shares: Mapping[int, bytes]) -> bytes:
    """Interpolate the secret from `shares` by index. Raises ValueError if they are inconsistent."""
    secret = 0
    for index, share in shares.items():
        others = [other for other in shares if other != index]
        denominator = math.prod(other - index for other in others)
        secret += int.from_bytes(share) * math.prod(others) * pow(denominator, -1, _PRIME)
    # Too few shares, or a corrupted one, give a uniformly random element of the field.
    if (secret := secret % _PRIME).bit_length() > 8 * SECRET_BYTES:
        raise ValueError("the secret shares are inconsistent")
    return secret.to_bytes(SECRET_BYTES)


@dataclass(frozen=True)
class FixedPoint:
    """Encodes magnitudes below 2**`integer_bits` as two's complement integers of `total_bits`."""

    total_bits: int
    integer_bits: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.total_bits // 8}")

    @property
    def step(self) -> float:
        return float(2.0 ** (self.integer_bits + 1 - self.total_bits))

    @property
    def limit(self) -> float:
        """The largest magnitude. The margin absorbs the rounding errors of a sum."""
        return float(2.0**self.integer_bits * (1 - 2.0**-12))

    def check_range(self, values: NDArray[Any]) -> None:
        """Raise OverflowError unless all `values` are finite and within the limit."""
        magnitude = np.maximum(values.max(initial=0), -values.min(initial=0))
        if not magnitude <= self.limit:
            raise OverflowError(f"a value of {magnitude:g} exceeds the limit of {self.limit:g}")

    def encode_values(self, values: NDArray[Any], weight: float) -> RingArray:
        """Encode `values` times `weight`. A sum cannot wrap if its weights total at most 1."""
        self.check_range(values)
        scaled = np.multiply(values, weight / self.step, dtype=np.float64)
        encoded: RingArray = np.rint(scaled, out=scaled).astype(self._signed_dtype).view(self.dtype)
        return encoded

    def decode_values(self, encoded: RingArray) -> NDArray[np.float64]:
        """Return the numbers that `encoded` represents."""
        return np.asarray(encoded.view(self._signed_dtype) * self.step, np.float64)

    @property
    def _signed_dtype(self) -> str:
        return f"<i{self.total_bits // 8}"
