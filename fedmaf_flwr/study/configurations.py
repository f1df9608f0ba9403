"""Composing a study's configurations, each with a digest of all that determines its result."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.overrides import format_overrides
from fedmaf_flwr.config.schema import Config, flatten_settings
from fedmaf_flwr.data.assignment import Assignment
from fedmaf_flwr.data.datasets import Datasets, assign_datasets, read_datasets
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.orchestration.plan import (
    FILE_KEYS,
    OPERATIONAL_KEYS,
    REPORTING_KEYS,
    compute_file_digests,
)
from fedmaf_flwr.orchestration.strategy_loading import load_strategy
from fedmaf_flwr.scans.cohort import Cohort, compute_fingerprint
from fedmaf_flwr.study.inherited_defaults import InheritedDefaults

# Raise this only if equal settings stop giving equal results: every study then trains again.
_DIGEST_VERSION = 1
# `rounds` counts, because the model is selected among them. A run's name has its seed and fold.
_IGNORED_KEYS = {*OPERATIONAL_KEYS, *REPORTING_KEYS, *FILE_KEYS, "seed", "split.fold"} - {"rounds"}


@dataclass(frozen=True)
class Configuration:
    config: Config
    overrides: dict[str, str]  # Those that compose `config`, the inherited ones included.
    digest: str
    inherited_overrides: dict[str, str]


@dataclass
class ConfigurationLoader:
    """Composes configurations, reading each conf file and each cohort once."""

    data_paths: tuple[Path, ...]  # Empty for the phantom.
    config_dir: Path | None
    inherited_defaults: InheritedDefaults = field(default_factory=InheritedDefaults)
    _cohorts: dict[str, Cohort] = field(default_factory=dict)
    _fingerprints: dict[str, str] = field(default_factory=dict)
    _assignments: dict[str, Assignment] = field(default_factory=dict)
    _composition_cache: dict[str, Any] = field(default_factory=dict)
    _configurations: dict[str, Configuration] = field(default_factory=dict)

    def load_configuration(
        self, overrides: Mapping[str, str], *, is_base: bool = False
    ) -> Configuration:
        """Compose `overrides`. `is_base` marks the settings that every row starts from."""
        cache_key = json.dumps([overrides, is_base], sort_keys=True)
        if cache_key not in self._configurations:
            config = self._compose_config(overrides)
            inherited = self.inherited_defaults.select_overrides(
                config, overrides, for_any_recipe=is_base
            )
            overrides = {**overrides, **inherited}
            if inherited:
                config = self._compose_config(overrides)
            loaded = load_strategy(config.strategy, self.config_dir)
            config = config.model_copy(update={"strategy": loaded.settings})
            digest = self._compute_config_digest(config, loaded.code_digest)
            self._configurations[cache_key] = Configuration(config, overrides, digest, inherited)
        return self._configurations[cache_key]

    def recompute_digest(self, overrides: Mapping[str, str]) -> str:
        """Return the digest of `overrides` from the conf, code and split files as they are now."""
        loader = ConfigurationLoader(
            self.data_paths,
            self.config_dir,
            _cohorts=self._cohorts,
            _fingerprints=self._fingerprints,
        )
        return loader.load_configuration(overrides).digest

    def read_cohort(self, path: Path | None, config: Config) -> Cohort:
        """Return the cohort at `path` under the label and phantom settings of `config`."""
        cache_key = f"{path}{_get_data_key(config)}"
        if cache_key not in self._cohorts:
            self._cohorts[cache_key] = read_cohort(path, config)
        return self._cohorts[cache_key]

    def assign_scans(self, config: Config) -> Assignment:
        """Return the split and the sites that a run with `config` will have."""
        site_settings = (config.sites, config.alpha, config.only_site, config.holdout_site)
        cache_key = repr((_get_data_key(config), config.split, config.partition, site_settings))
        if cache_key not in self._assignments:
            self._assignments[cache_key] = assign_datasets(self._read_datasets(config), config)
        return self._assignments[cache_key]

    def _read_datasets(self, config: Config) -> Datasets:
        return read_datasets(self.data_paths, config, self.read_cohort)

    def _compose_config(self, overrides: Mapping[str, str]) -> Config:
        return load_config(
            format_overrides(dict(sorted(overrides.items()))),
            config_dir=self.config_dir,
            composition_cache=self._composition_cache,
        )

    def _compute_config_digest(self, config: Config, code_digest: str) -> str:
        # A setting's schema default is its behaviour before it existed. Excluding such values
        # keeps the digests of older releases valid.
        values = flatten_settings(config.model_dump(mode="json", exclude_defaults=True))
        values |= {"without": sorted(set(config.without))}
        if (data_key := _get_data_key(config)) not in self._fingerprints:
            scans = self._read_datasets(config).cohort.scans
            self._fingerprints[data_key] = compute_fingerprint(scans)
        split_files = (config.split.file, config.partition.file)
        return compute_json_digest(
            [
                _DIGEST_VERSION,
                {key: value for key, value in values.items() if key not in _IGNORED_KEYS},
                bool(config.pretrained),
                compute_file_digests(config, code_digest),
                [path and _read_hex(path) for path in split_files],
                self._fingerprints[data_key],
            ]
        )


def compute_json_digest(value: object) -> str:
    """Return the SHA-256 of `value` as canonical JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _get_data_key(config: Config) -> str:
    return repr((config.label_settings, config.phantom))


def _read_hex(path: Path) -> str:
    try:
        return path.read_bytes().hex()
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}. Check the path.") from None
