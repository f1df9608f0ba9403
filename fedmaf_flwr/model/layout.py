"""The position of each tensor in the flat float32 array that messages carry. Needs no torch."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from fedmaf_flwr.config.schema import FrozenModel

FlatWeights = NDArray[np.float32]
Branch = Literal["image", "metadata", "null", "shared"]
# A statistic is a floating-point buffer, such as a BatchNorm mean. A counter is an integer buffer.
# A frozen tensor, of any dtype, never changes.
Kind = Literal["parameter", "statistic", "counter", "frozen"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class TensorSpec(FrozenModel):
    """The description of one tensor in a layout."""

    name: str
    shape: tuple[int, ...]
    branch: Branch
    kind: Kind

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class Layout(FrozenModel):
    """The tensors of a network in array order: parameters, statistics, counters, then frozen."""

    entries: tuple[TensorSpec, ...]

    @model_validator(mode="after")
    def _check_kind_order(self) -> Self:
        kinds = [entry.kind for entry in self.entries]
        if kinds != sorted(kinds, key=KINDS.index):
            raise ValueError(f"entries must be ordered by kind: {KINDS}")
        return self

    def spans(self, kind: Kind | None = None) -> Iterator[tuple[TensorSpec, slice]]:
        """Yield each tensor of `kind` (by default, of any kind) with its slice of the array."""
        start = 0
        for entry in self.entries:
            if kind in (None, entry.kind):
                yield entry, slice(start, start + entry.size)
            start += entry.size

    def select_values(
        self, values: FlatWeights, predicate: Callable[[TensorSpec], bool]
    ) -> FlatWeights:
        """Concatenate the parts of `values` whose tensors satisfy `predicate`."""
        selected = [values[span] for entry, span in self.spans() if predicate(entry)]
        return np.concatenate([values[:0], *selected])

    def get_variances(self, weights: FlatWeights) -> FlatWeights:
        """Return the BatchNorm running variances in `weights`."""
        return self.select_values(weights, lambda entry: entry.name.endswith("running_var"))

    @cached_property
    def size(self) -> int:
        """The length of the array."""
        return sum(entry.size for entry in self.entries)

    @cached_property
    def parameters(self) -> slice:
        """The slice of the array that holds the trainable parameters."""
        return slice(0, sum(entry.size for entry, _ in self.spans("parameter")))

    @cached_property
    def statistics(self) -> slice:
        """The slice of the array that holds the floating-point buffers."""
        start = self.parameters.stop
        return slice(start, start + sum(entry.size for entry, _ in self.spans("statistic")))
