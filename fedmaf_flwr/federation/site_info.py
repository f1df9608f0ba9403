"""What the server knows about the sites before the first round."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Self

from pydantic import Field

from fedmaf_flwr.config.schema import Config, FrozenModel, Recipe
from fedmaf_flwr.data.assignment import SiteScans, get_patient_ids
from fedmaf_flwr.evaluation.histogram import Count
from fedmaf_flwr.model.layout import Layout
from fedmaf_flwr.scans.cohort import Scan, count_slices
from fedmaf_flwr.seeding import create_generator


@dataclass(frozen=True)
class SiteCounts:
    """The counts that a site declares, against which its replies are validated."""

    slices: Annotated[Count, Field(gt=0)]
    metadata_slices: Count
    validation_slices: Count
    patients: Count = 0  # Training patients.
    unlocated_validation_slices: Count = 0  # In positive scans that are labelled by scan only.
    gives_accuracy: bool = True

    @classmethod
    def from_scans(cls, scans: SiteScans) -> Self:
        """Count a site's training and validation `scans`."""
        return cls(
            slices=count_slices(scans.train),
            metadata_slices=count_slices([scan for scan in scans.train if scan.has_metadata]),
            validation_slices=count_slices(scans.validation),
            patients=len(get_patient_ids(scans.train)),
            unlocated_validation_slices=count_slices(
                [scan for scan in scans.validation if scan.is_weakly_labelled]
            ),
        )


class AvailableLabels(FrozenModel):
    """Which labels the training scans have. A head that never trains would output noise."""

    segmentation: bool
    subtypes: bool
    metadata: bool

    @classmethod
    def from_scans(cls, scans: Sequence[Scan]) -> Self:
        """Find the labels that any of `scans` has."""
        return cls(
            segmentation=any(labels.has_mask for scan in scans for labels in scan.slices),
            subtypes=any(
                labels.subtypes or (labels.label is None and scan.whole_subtypes)
                for scan in scans
                for labels in scan.slices
            ),
            metadata=any(scan.has_metadata for scan in scans),
        )

    @classmethod
    def from_sites(cls, sites: Iterable[Self]) -> Self:
        """Return the union of the labels of `sites`."""
        available = {name for site in sites for name, is_available in site if is_available}
        return cls(**{name: name in available for name in cls.model_fields})

    def restrict_config(self, config: Config) -> tuple[Config, list[str]]:
        """Return `config` without the components that cannot be trained, and notes on them."""
        network, notes, without = config.network, [], set[str](config.without)
        if network.has_segmentation and not self.segmentation:
            without.add("segmentation")
            notes.append("No training scan has a mask, so the model predicts no masks.")
        if "subtypes" not in without and not self.subtypes:
            without.add("subtypes")
            notes.append("No training scan has a subtype, so the model predicts no subtypes.")
        if config.use_metadata and not self.metadata:
            notes.append("No training scan has both age and sex, so the model uses neither.")
        if config.architecture == "head":
            notes.append("The model is a linear head on a frozen backbone, and predicts no masks.")
        if not network.has_attention:
            notes.append("The model has no attention, so attention divergences are 0.")
        changes = {
            "without": tuple(sorted(without)),
            "use_metadata": config.use_metadata and self.metadata,
        }
        return config.model_copy(update=changes), notes


@dataclass(frozen=True)
class Federation:
    """The sites of a run, and the settings that every request to them carries."""

    sites: dict[str, SiteCounts]
    layout: Layout
    recipe: Recipe
    seed: int
    site_fraction: float
    site_timeout: float
    # For each tensor name prefix that only some sites have labels for: the other sites.
    unlabelled_sites: dict[str, set[str]] = field(default_factory=dict)
    secure_aggregation: bool = False

    def sample_sites(self, round_number: int) -> list[str]:
        """Return the sites that train in `round_number`.

        The largest comes first, so that no core idles at the end of the round.
        """
        names = sorted(self.sites)
        order = create_generator(self.seed, "sample", round_number).permutation(len(names))
        count = compute_required_count(self.site_fraction, len(names))
        sampled = [names[index] for index in order[:count]]
        return sorted(sampled, key=lambda name: (-self.sites[name].slices, name))


def compute_required_count(fraction: float, total: int) -> int:
    """Return the smallest count that is at least `fraction` of `total`."""
    # Without the rounding, floating-point error would make 0.28 of 25 come to 8.
    return min(total, max(1, math.ceil(round(fraction * total, 9))))
