"""The coordinate-wise trimmed mean (Yin et al., 2018), which is robust to a few outlying sites."""

from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeInt

from fedmaf_flwr.federation.aggregation import Aggregate, Round, Update, iterate_chunks
from fedmaf_flwr.federation.strategy import FederatedStrategy


class TrimmedMean(FederatedStrategy):
    """For each coordinate, drop the `trim` largest and smallest values, but never all of them."""

    trim: NonNegativeInt

    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Return the trimmed mean of `updates` for each coordinate of the `current` model."""
        trim = min(self.trim, (len(updates) - 1) // 2)
        parameters = np.empty(len(current.parameters))
        for chunk in iterate_chunks(len(parameters)):
            values = np.stack([update.parameters[chunk] for update in updates], axis=1)
            kept = np.sort(values, axis=1)[:, trim : len(updates) - trim]
            parameters[chunk] = kept.mean(axis=1, dtype=np.float64)
        return Aggregate(parameters)
