"""The values that a strategy's hooks receive and return, and the sums that strategies share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmaf_flwr.model.layout import Branch, FlatWeights, Layout, TensorSpec

Vector = NDArray[np.float64]
FloatArray = NDArray[np.floating[Any]]
State = Mapping[str, NDArray[Any]]
_CHUNK_SIZE = 1 << 15  # A float64 chunk of this size stays in the CPU cache.


@dataclass(frozen=True)
class Round:
    """The server's view of the current round."""

    number: int  # From 1.
    parameters: FlatWeights  # x: the global model's trainable parameters.
    layout: Layout
    state: State  # The previous round's `Aggregate.state`. Empty in round 1.
    site_slices: Mapping[str, int]  # n_k of every site, whether or not it replied.
    metadata_dropout: float  # d
    # For each tensor name prefix that only some sites have labels for: the other sites.
    unlabelled_sites: Mapping[str, Collection[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SiteSummary:
    """What the server knows about a site that trained, apart from its parameters."""

    site: str
    slices: int  # n_k
    metadata_slices: int  # M_k
    train_loss: float | None = None  # None under privacy.
    attention: Vector | None = None  # A_k, if the strategy sets `uses_attention`.
    summaries: State = field(default_factory=dict)  # Those that the client algorithm declares.


@dataclass(frozen=True, kw_only=True)
class Update(SiteSummary):
    """One site's validated training result."""

    parameters: FlatWeights  # y_k

    @property
    def gradient(self) -> FlatWeights | None:
        """The summary named `gradient`, if the client algorithm declares one."""
        return self.summaries.get("gradient")

    def drop_parameters(self) -> SiteSummary:
        """Return the part that the server also gets under secure aggregation."""
        return SiteSummary(**{item.name: getattr(self, item.name) for item in fields(SiteSummary)})


@dataclass(frozen=True)
class SiteWeights:
    """Each site's weight in the sum of the parameters. Each vector has one value per site."""

    values: Vector  # Also written to sites.csv and the report.
    by_branch: Mapping[Branch, Vector] = field(default_factory=dict)  # Replaces `values` there.
    divergences: Vector | None = None
    state: State = field(default_factory=dict)
    # Set by the base class. By tensor name prefix: true for a site whose weight there is 0.
    excluded: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    # Under secure aggregation: the weighted mean of each summary that has a value per parameter.
    mean_summaries: State = field(default_factory=dict)

    def list_spans(self, layout: Layout) -> list[tuple[slice, Vector]]:
        """Return consecutive spans that cover the parameters of `layout`, with their weights."""
        if not (self.by_branch or self.excluded):
            return [(layout.parameters, np.asarray(self.values))]
        return [
            (span, self.get_tensor_weights(tensor)) for tensor, span in layout.spans("parameter")
        ]

    def get_tensor_weights(self, tensor: TensorSpec) -> Vector:
        """Return each site's weight in `tensor`."""
        weights = np.asarray(self.by_branch.get(tensor.branch, self.values))
        for prefix, is_excluded in self.excluded.items():
            if tensor.name.startswith(prefix):
                remaining = np.where(is_excluded, 0.0, weights)
                return remaining * (weights.sum() / (remaining.sum() or 1))
        return weights


@dataclass(frozen=True)
class Aggregate:
    """The result of a round's aggregation."""

    parameters: FloatArray  # x⁺
    weights: FloatArray | None = None  # One per update, for sites.csv and the report.
    divergences: FloatArray | None = None  # Likewise.
    state: State = field(default_factory=dict)  # Checkpointed, and passed to the next round.


class Instruction:
    """The client algorithm that a site is to run, and the values of its fields.

    `rule` is a built-in name, a ClientAlgorithm class, or "MODULE.CLASS". Each of the `arguments`
    is a number, a string, a bool, or a NumPy array, which arrives as float32.
    """

    def __init__(self, rule: str | type = "plain", **arguments: Any) -> None:
        self.rule, self.arguments = rule, arguments


def normalize_weights(weights: ArrayLike) -> Vector:
    """Scale `weights` to sum to 1."""
    values = np.asarray(weights, dtype=np.float64)
    return np.asarray(values / values.sum())


def shares(updates: Sequence[SiteSummary]) -> Vector:
    """Return p_k: each site's fraction of the training slices, among `updates`."""
    return normalize_weights([update.slices for update in updates])


def iterate_chunks(size: int) -> Iterator[slice]:
    """Yield cache-sized slices that cover an array of `size` values."""
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, size, _CHUNK_SIZE))


def compute_weighted_sum(arrays: Sequence[FloatArray], weights: FloatArray) -> Vector:
    """Return the sum of `arrays` times their `weights`, added in order and in float64."""
    total = np.zeros(len(arrays[0]))
    for chunk in iterate_chunks(len(total)):
        for array, weight in zip(arrays, weights, strict=True):
            total[chunk] += np.multiply(array[chunk], weight, dtype=np.float64)
    return total


def average(updates: Sequence[Update], weights: FloatArray, span: slice = slice(None)) -> Vector:
    """Return Σ w_k y_k for `updates` and their `weights`, over the parameters in `span`."""
    return compute_weighted_sum([update.parameters[span] for update in updates], weights)


def compute_distance(first: FloatArray, second: FloatArray) -> float:
    """Return the Euclidean distance between `first` and `second`.

    It avoids BLAS, whose sums depend on the thread count.
    """
    differences = (
        np.subtract(first[chunk], second[chunk], dtype=np.float64)
        for chunk in iterate_chunks(len(first))
    )
    return float(np.sqrt(sum(np.square(difference).sum() for difference in differences)))
