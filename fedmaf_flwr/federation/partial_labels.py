"""Aggregation when only some sites have the labels that train a part of the network.

A site without masks does not train the decoder, and one without subtypes does not train the
subtype head. Averaging in its unchanged copy would scale down the other sites' updates.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedmaf_flwr.federation.aggregation import (
    Round,
    SiteSummary,
    SiteWeights,
    Update,
    compute_weighted_sum,
    shares,
)
from fedmaf_flwr.federation.site_info import AvailableLabels
from fedmaf_flwr.model.layout import FlatWeights

PREFIX_BY_LABEL = {"segmentation": "decoder.", "subtypes": "heads.subtypes."}


def find_unlabelled_sites(labels_by_site: Mapping[str, AvailableLabels]) -> dict[str, set[str]]:
    """Map each tensor name prefix that only some of `labels_by_site` train to the other sites."""
    sites_by_prefix = {
        prefix: {site for site, labels in labels_by_site.items() if not getattr(labels, label)}
        for label, prefix in PREFIX_BY_LABEL.items()
    }
    return {
        prefix: sites
        for prefix, sites in sites_by_prefix.items()
        if 0 < len(sites) < len(labels_by_site)
    }


def exclude_unlabelled_sites(
    current: Round, sites: Sequence[SiteSummary], weights: SiteWeights
) -> SiteWeights:
    """Return `weights` with each of `sites` excluded from the tensors that it has no labels for.

    `current` lists the unlabelled sites of each tensor prefix.
    """
    excluded = {
        prefix: np.array([site.site in unlabelled for site in sites])
        for prefix, unlabelled in current.unlabelled_sites.items()
    }
    return replace(weights, excluded=excluded)


def impute_unlabelled_updates(current: Round, updates: Sequence[Update]) -> list[Update]:
    """Return `updates` with each site's untrained tensors set to the labelled sites' mean.

    This serves a rule that is not a weighted sum, such as a median. The mean is weighted by
    slices. If no labelled site trained in the `current` round, the global values are used.
    A summary with one value for each parameter, such as a gradient, is imputed in the same way.
    """
    return [_impute_update(current, update, updates) for update in updates]


def _impute_update(current: Round, update: Update, updates: Sequence[Update]) -> Update:
    if not (spans := list(_iterate_unlabelled_spans(current, update.site, updates))):
        return update
    parameters = update.parameters.copy()
    summaries = {
        name: values.copy()
        for name, values in update.summaries.items()
        if _has_parameter_shape(values, current)
    }
    for span, donors in spans:
        if not donors:
            parameters[span] = current.parameters[span]
            continue
        weights = shares(donors)
        parameters[span] = compute_weighted_sum(
            [donor.parameters[span] for donor in donors], weights
        )
        for name, values in summaries.items():
            if all(name in donor.summaries for donor in donors):
                arrays = [donor.summaries[name][span] for donor in donors]
                values[span] = compute_weighted_sum(arrays, weights)
    parameters.flags.writeable = False
    return replace(update, parameters=parameters, summaries={**update.summaries, **summaries})


def _iterate_unlabelled_spans(
    current: Round, site: str, updates: Sequence[Update]
) -> Iterator[tuple[slice, list[Update]]]:
    """Yield each span that `site` has no labels for, with those of `updates` that do."""
    for prefix, unlabelled in current.unlabelled_sites.items():
        if site in unlabelled:
            donors = [update for update in updates if update.site not in unlabelled]
            for tensor, span in current.layout.spans("parameter"):
                if tensor.name.startswith(prefix):
                    yield span, donors


def _has_parameter_shape(values: FlatWeights, current: Round) -> bool:
    return values.shape == current.parameters.shape
