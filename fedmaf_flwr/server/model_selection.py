"""Selecting the best round by validation average precision, and early stopping."""

from collections.abc import Iterable
from typing import Self

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.evaluation.histogram import Histogram, ValidationCounts
from fedmaf_flwr.server.history import RoundRow


class RoundValidation(FrozenModel):
    """Each site's validation counts for one round's model."""

    round: int
    counts: dict[str, ValidationCounts]

    def pool_histograms(self, sites: Iterable[str]) -> Histogram:
        """Merge the slice histograms of `sites`, or with no positive slice their patient ones."""
        counts = [self.counts[site] for site in sites]
        slices = Histogram.merge_histograms([site.stage1 for site in counts])
        if any(slices.positives):
            return slices
        return Histogram.merge_histograms([site.patient for site in counts])

    def add_metrics(self, row: RoundRow) -> RoundRow:
        """Return `row` with the pooled validation metrics."""
        pooled = self.pool_histograms(self.counts)
        metrics = {
            "validation_auroc": pooled.compute_auroc(),
            "validation_average_precision": pooled.compute_average_precision(),
        }
        return row.model_copy(update=metrics)

    def is_better_than(self, best: Self | None) -> bool:
        """Compare with `best` on the sites that validated both: a missing one shifts the metric."""
        if best is None:
            return self.pool_histograms(self.counts).compute_auroc() is not None
        common_sites = self.counts.keys() & best.counts.keys()
        precision = self.pool_histograms(common_sites).compute_average_precision()
        best_precision = best.pool_histograms(common_sites).compute_average_precision()
        return precision is not None and best_precision is not None and precision > best_precision


def should_stop_early(
    best: RoundValidation | None, round_number: int, patience: int | None
) -> bool:
    """Return whether `round_number` is at least `patience` rounds after the `best` round."""
    return best is not None and patience is not None and round_number - best.round >= patience
