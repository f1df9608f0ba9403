"""A site's patients and hardware, cached between messages."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from fedmaf_flwr.config.schema import NetworkSettings, Precision
from fedmaf_flwr.data.assignment import SiteScans
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.data.slices import SliceSet
from fedmaf_flwr.federation.site_info import SiteCounts
from fedmaf_flwr.model.flat_weights import describe_layout
from fedmaf_flwr.model.head_network import HeadNetwork
from fedmaf_flwr.model.initialization import build_network
from fedmaf_flwr.model.layout import Layout
from fedmaf_flwr.privacy.ledger import Ledger
from fedmaf_flwr.privacy.secure_aggregation.participant import Participant
from fedmaf_flwr.simulation.attacks import Attacker
from fedmaf_flwr.training.feature_cache import FeatureSet

Part = Literal["train", "validation"]


@dataclass(frozen=True)
class Site:
    """One site in one run."""

    scans: SiteScans
    counts: SiteCounts  # Public, even under privacy.
    cache_directory: Path
    device: torch.device
    precision: Precision
    threads: int
    ledger: Ledger | None = None
    state_directory: Path | None = None  # For what the site keeps between the rounds of this run.
    model_directory: Path | None = None  # For its own model, if the method is personalized.
    run_id: str = ""
    allowed_algorithms: Collection[str] | None = ("plain", "proximal", "corrected")  # None: any.
    participant: Participant | None = None  # Its keys and limits for secure aggregation.
    attacker: Attacker | None = None  # Only in a simulation.
    _slice_sets: dict[tuple[Part, NetworkSettings], SliceSet] = field(default_factory=dict)

    def load_slices(self, part: Part, settings: NetworkSettings, network: nn.Module) -> SliceSet:
        """Return the slices of `part`, preprocessed for `settings`.

        If `network` has a frozen backbone, which a run never changes, they are its features.
        """
        if (part, settings) not in self._slice_sets:
            scans, cache = getattr(self.scans, part), ScanCache(self.cache_directory, settings)
            self._slice_sets[part, settings] = (
                FeatureSet(scans, cache, settings, network.frozen, self.precision)
                if isinstance(network, HeadNetwork)
                else SliceSet(scans, cache, settings, self.device)
            )
        return self._slice_sets[part, settings]

    @property
    def hardware(self) -> str:
        return f"{self.device.type}, {self.precision}, threads {self.threads}"


@lru_cache(maxsize=1)
def get_cached_network(settings: NetworkSettings, device: torch.device) -> nn.Module:
    """Return this worker's network for `settings` on `device`. Each request sets its weights."""
    return build_network(settings).to(device)


@lru_cache(maxsize=1)
def get_cached_layout(network: nn.Module) -> Layout:
    """Return the layout of `network`."""
    return describe_layout(network)
