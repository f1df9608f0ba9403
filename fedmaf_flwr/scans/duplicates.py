"""Detection of one scan stored twice, also after re-encoding, resizing or format conversion.

A slice is summarised by a perceptual hash: the signs of the intensity differences between
neighbouring soft-tissue cells of a 32 × 32 grid. Copies agree on nearly all signs, and slices of
different patients on about half. A k-d tree over the head's silhouette selects the pairs to
compare, so the cost is close to linear in the number of slices.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedmaf_flwr.scans.windows import TISSUE_GREY

_GRID_SIDE, _CELL_SIDE, _SILHOUETTE_SIDE = 32, 4, 4
_SOFT_TISSUE_GREYS = (48, 186)  # 3 to 68 HU in the brain window, which every image cohort keeps.
_MIN_DIFFERENCE = 0.25  # In grey levels. The sign of a smaller difference is rounding error.
_MIN_SHARED_BITS = 100
_MIN_AGREEMENT = 0.87
_NEIGHBOUR_COUNT, _CHUNK_SIZE = 32, 1024

_SLICE_HASH = np.dtype(
    [
        ("silhouette", np.uint8, _SILHOUETTE_SIDE**2),
        ("signs", np.uint8, _GRID_SIDE * (_GRID_SIDE - 1) // 4),
        ("valid", np.uint8, _GRID_SIDE * (_GRID_SIDE - 1) // 4),
    ]
)


@dataclass(frozen=True)
class ScanSignature:
    """What identifies a scan's images, independently of its id and labels."""

    image_digest: str  # Of the scan as its format stores it.
    tissue_digest: str  # Equal for lossless copies in any format. Empty if there is no tissue.
    slice_hashes: bytes  # Of the slices that have enough soft tissue.


def compute_signature(image_digest: str, brain: Iterable[NDArray[np.uint8]]) -> ScanSignature:
    """Return the signature of a scan from its `image_digest` and its brain-window slices."""
    digest, slice_hashes = hashlib.sha256(), []
    for plane in brain:
        digest.update(plane.clip(*_SOFT_TISSUE_GREYS).tobytes())
        slice_hashes.append(_hash_slice(plane))
    hashes = np.array(slice_hashes, _SLICE_HASH)
    informative = hashes[_count_bits(hashes["valid"]) >= _MIN_SHARED_BITS]
    # Images of air are identical in different patients.
    tissue_digest = digest.hexdigest() if hashes["silhouette"].any() else ""
    return ScanSignature(image_digest, tissue_digest, informative.tobytes())


def find_duplicate_scans(signatures: Mapping[str, ScanSignature]) -> list[list[str]]:
    """Return the groups of scan ids in `signatures` that have the same images.

    Two scans are duplicates if at least half of the slices of either one are in the other.
    """
    from scipy.cluster.hierarchy import DisjointSet

    scan_ids, groups = list(signatures), DisjointSet(signatures)
    first_ids: dict[str, str] = {}
    for scan_id, signature in signatures.items():
        if signature.tissue_digest:
            groups.merge(scan_id, first_ids.setdefault(signature.tissue_digest, scan_id))
    hashes = [np.frombuffer(signatures[scan_id].slice_hashes, _SLICE_HASH) for scan_id in scan_ids]
    for (first, second), match_count in Counter(_find_matching_slices(hashes)).items():
        if 2 * match_count >= len(hashes[first]):
            groups.merge(scan_ids[first], scan_ids[second])
    return sorted(sorted(group) for group in groups.subsets() if len(group) > 1)


def _hash_slice(plane: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], ...]:
    side = _GRID_SIDE * _CELL_SIDE
    resized = np.asarray(Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR))
    low, high = _SOFT_TISSUE_GREYS
    means = _average_blocks(resized.clip(low, high), _GRID_SIDE)
    is_soft = _average_blocks((resized > low) & (resized < high), _GRID_SIDE) > 0.9
    differences = np.concatenate([np.diff(grid).ravel() for grid in (means, means.T)])
    is_valid = np.concatenate(
        [(grid[:, 1:] & grid[:, :-1]).ravel() for grid in (is_soft, is_soft.T)]
    )
    silhouette = np.ceil(255 * _average_blocks(resized > TISSUE_GREY, _SILHOUETTE_SIDE))
    return (
        silhouette.astype(np.uint8).ravel(),
        np.packbits(differences > 0),
        np.packbits(is_valid & (np.abs(differences) > _MIN_DIFFERENCE)),
    )


def _average_blocks(image: NDArray[np.generic], side: int) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(image.astype(np.float32)).reduce(len(image) // side))


def _count_bits(packed: NDArray[np.uint8]) -> NDArray[np.int64]:
    return np.asarray(np.bitwise_count(packed).sum(axis=-1, dtype=np.int64))


def _find_matching_slices(scan_hashes: Sequence[NDArray[np.void]]) -> Iterator[tuple[int, int]]:
    """Yield (scan index, other scan index) for each slice that has a copy in another scan."""
    from scipy.spatial import KDTree

    scan_indices = np.repeat(range(len(scan_hashes)), [len(hashes) for hashes in scan_hashes])
    if len(set(scan_indices)) < 2:
        return
    hashes = np.concatenate(scan_hashes)
    tree = KDTree(hashes["silhouette"])
    for start in range(0, len(hashes), _CHUNK_SIZE):
        chunk = hashes[start : start + _CHUNK_SIZE]
        _, neighbours = tree.query(chunk["silhouette"], min(_NEIGHBOUR_COUNT, len(hashes)), eps=0.5)
        shared = chunk["valid"][:, None] & hashes["valid"][neighbours]
        differing = shared & (chunk["signs"][:, None] ^ hashes["signs"][neighbours])
        shared_counts = _count_bits(shared)
        is_match = (shared_counts >= _MIN_SHARED_BITS) & (
            _count_bits(differing) <= (1 - _MIN_AGREEMENT) * shared_counts
        )
        for row in np.flatnonzero(is_match.any(axis=1)):
            own_index = int(scan_indices[start + row])
            for other_index in set(scan_indices[neighbours[row, is_match[row]]]) - {own_index}:
                yield own_index, int(other_index)
