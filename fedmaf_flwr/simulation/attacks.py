"""Data poisoning and model poisoning by simulated malicious sites."""

from dataclasses import dataclass

import numpy as np

from fedmaf_flwr.config.schema import AttackSettings, Config
from fedmaf_flwr.data.assignment import Assignment, SiteScans
from fedmaf_flwr.data.split_files import match_sites
from fedmaf_flwr.model.layout import FlatWeights, Layout
from fedmaf_flwr.scans.cohort import Scan, Slice
from fedmaf_flwr.seeding import create_generator


@dataclass(frozen=True)
class Attacker:
    """One malicious site. Its counts, validation results and summaries stay honest."""

    site: str
    settings: AttackSettings
    seed: int

    def poison_scans(self, scans: SiteScans) -> SiteScans:
        """Return `scans` with the training labels that this site uses."""
        if self.settings.type != "label_flip":
            return scans
        return scans.model_copy(update={"train": tuple(map(_flip_labels, scans.train))})

    def poison_model(
        self, global_model: FlatWeights, local_model: FlatWeights, layout: Layout, server_round: int
    ) -> FlatWeights:
        """Return what this site sends in `server_round` in place of its trained `local_model`.

        Only the parameters in `layout` change, relative to `global_model`. BatchNorm statistics
        do not, since the server would refuse a negative variance.
        """
        if self.settings.type not in ("sign_flip", "noise"):
            return local_model
        parameters, poisoned_model = layout.parameters, local_model.copy()
        update = local_model[parameters] - global_model[parameters]
        if self.settings.type == "sign_flip":
            poisoned_model[parameters] = global_model[parameters] - self.settings.scale * update
        else:
            generator = create_generator(self.seed, "attack", server_round, self.site)
            deviation = self.settings.scale * np.sqrt(np.mean(np.square(update), dtype=np.float64))
            poisoned_model[parameters] += deviation * generator.standard_normal(update.size)
        return poisoned_model


def create_attackers(config: Config, assignment: Assignment) -> dict[str, Attacker]:
    """Return the malicious sites of `config` by name.

    Raises InputError if one of them is not in `assignment`.
    """
    sites = match_sites(config.attack.sites, list(assignment.sites), "attack.sites")
    return {site: Attacker(site, config.attack, config.seed) for site in sites}


def describe_attack(config: Config, assignment: Assignment) -> list[str]:
    """Return the note on the sites of `assignment` that `config` makes malicious, if any.

    Raises as `create_attackers`.
    """
    if not (attackers := create_attackers(config, assignment)):
        return []
    attack = config.attack
    scale = "" if attack.type == "label_flip" else f", attack.scale={attack.scale:g}"
    sites = ", ".join(site for site in assignment.sites if site in attackers)
    return [f"Simulated malicious sites (attack.type={attack.type}{scale}): {sites}."]


def _flip_labels(scan: Scan) -> Scan:
    """A scan with only a positive scan-level label becomes negative. No mask or subtype is left."""
    slices = tuple(
        Slice(number=original.number, label=original.label is False, subtypes=(), has_mask=False)
        for original in scan.slices
    )
    return scan.model_copy(update={"slices": slices, "whole_subtypes": ()})
