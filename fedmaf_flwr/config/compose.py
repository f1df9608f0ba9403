"""Composition of conf files and KEY=VALUE overrides into a validated Config."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from fedmaf_flwr.config.initial_model import (
    adopt_network_settings,
    check_network_settings,
    get_compatible_recipe,
    read_initial_settings,
)
from fedmaf_flwr.config.overrides import (
    CONFIG_GROUPS,
    apply_override,
    format_validation_error,
    parse_override,
    set_nested_value,
)
from fedmaf_flwr.config.schema import Config, flatten_settings
from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.storage.formats import read_yaml
from fedmaf_flwr.storage.paths import resolve_user_path

CONF_DIRECTORY = Path(__file__).parents[2] / "conf"
_CONF_FILE_ERRORS = (
    *(HydraException, OmegaConfBaseException, yaml.YAMLError),
    *(ValueError, OSError, RecursionError),
)
# OmegaConf sets no limit, and n interpolations can multiply a value by 3 ** (n / 3).
_MAX_INTERPOLATIONS = 20
# The built-in files do not change while a process runs, and Hydra takes 0.1 s to compose them.
_BUILT_IN_COMPOSITIONS: dict[str, Any] = {}


def load_config(
    overrides: Sequence[str] = (),
    *,
    demo: bool = False,
    config_dir: Path | None = None,
    composition_cache: dict[str, Any] | None = None,
    stored: Config | None = None,
) -> Config:
    """Return the validated settings, or raise an InputError that lists each invalid one.

    Args:
        overrides: KEY=VALUE strings. The last value of a repeated key applies.
        demo: Whether the default recipe is `demo`.
        config_dir: A directory of the user's conf files.
        composition_cache: Shared by calls that must read the files of `config_dir` only once.
        stored: The settings of the run that is being resumed. Unless `overrides` name them, its
            recipe, its learning rate schedule and the settings that it predates are adopted.
    """
    if config_dir is not None and not config_dir.is_dir():
        raise InputError(f"--config-dir '{config_dir}' is not a directory. Check the path.")
    values = dict(map(parse_override, overrides))
    choices = {group: values.pop(group) for group in CONFIG_GROUPS if group in values}
    if any(key.startswith("privacy.") for key in values):
        choices.setdefault("privacy", "patient")
    is_private = choices.get("privacy", "none") != "none"
    # With another privacy mode it is another run, which the caller reports by its differences.
    if stored and is_private == (stored.privacy.unit != "none"):
        choices.setdefault("recipe", stored.recipe)
    if demo:
        choices.setdefault("recipe", "demo")
    if is_private:  # The default recipe would void the guarantee.
        choices.setdefault("recipe", "paper")

    cache = _BUILT_IN_COMPOSITIONS if config_dir is None else composition_cache
    cache, cache_key = {} if cache is None else cache, str(sorted(choices.items()))
    if cache_key not in cache:
        cache[cache_key] = _compose_files(choices, config_dir)
    settings = copy.deepcopy(cache[cache_key])
    for given, implied in (("epsilon", "sigma"), ("sigma", "epsilon")):
        if values.get(f"privacy.{given}", "null") != "null" and implied in settings["privacy"]:
            settings["privacy"][implied] = None  # The override displaces the file's alternative.
    if stored and stored.recipe == settings["recipe"]:
        _adopt_field_defaults(settings, stored)
    for key, text in values.items():
        apply_override(settings, key, text)
    if not isinstance(initial_model := settings.get("initial_model"), str):
        return _validate_settings(settings, values.keys(), stored)

    network = read_initial_settings(resolve_user_path(initial_model))
    if choices.get("privacy") == "patient" and network.architecture == "full":
        overrides = [*overrides, "privacy=fine_tuning"]
        return load_config(
            overrides, config_dir=config_dir, composition_cache=composition_cache, stored=stored
        )
    if "recipe" not in choices and (recipe := get_compatible_recipe(network)):
        overrides = [f"recipe={recipe}", *overrides]
        return load_config(overrides, config_dir=config_dir, composition_cache=composition_cache)
    adopt_network_settings(settings, network, values.keys())
    config = _validate_settings(settings, values.keys(), stored)
    check_network_settings(config, network)
    return config


def load_restricted_config(
    overrides: Sequence[str], allowed_keys: Sequence[str], command: str
) -> Config:
    """Return the settings for `command`, refusing `overrides` outside its `allowed_keys`."""
    for key, _ in map(parse_override, overrides):
        if key not in allowed_keys:
            raise InputError(
                f"'{key}' has no effect on {command}, which takes {', '.join(allowed_keys)}."
            )
    return load_config(overrides)


def _adopt_field_defaults(settings: dict[str, Any], stored: Config) -> None:
    """Give `settings` the release 0.1 value of each later setting at which `stored` has it."""
    stored_values = flatten_settings(stored.model_dump(mode="json"))
    explicit_keys = flatten_settings(stored.model_dump(mode="json", exclude_defaults=True))
    for key in stored_values.keys() & flatten_settings(settings).keys() - explicit_keys.keys():
        set_nested_value(settings, key, stored_values[key])


def _validate_settings(
    settings: dict[str, Any], overridden_keys: Collection[str], stored: Config | None
) -> Config:
    train = settings.get("train")
    has_automatic_decay = isinstance(train, dict) and train.get("decay_rounds") == "auto"
    if has_automatic_decay:
        settings["train"]["decay_rounds"] = None
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    decay_rounds = config.rounds if has_automatic_decay else config.train.decay_rounds
    schedule: dict[str, object] = {"decay_rounds": decay_rounds}
    if stored and stored.train.decay_rounds and decay_rounds:
        stored_decay, earlier_decays = stored.train.decay_rounds, stored.train.earlier_decay_rounds
        if config.rounds > stored.rounds and decay_rounds > stored_decay:
            earlier_decays = (*earlier_decays, stored_decay)
        elif has_automatic_decay:
            schedule["decay_rounds"] = stored_decay
        if "train.earlier_decay_rounds" not in overridden_keys:
            schedule["earlier_decay_rounds"] = earlier_decays
    return config.model_copy(update={"train": config.train.model_copy(update=schedule)})


def _check_choice(group: str, name: str, config_dir: Path | None) -> None:
    built_in_names = {path.stem for path in (CONF_DIRECTORY / group).glob("*.yaml")}
    user_paths = (config_dir / group).glob("*.yaml") if config_dir else ()
    user_names = {path.stem for path in user_paths}
    if name in built_in_names & user_names:
        raise InputError(
            f"'{group}={name}' is built in, and '{config_dir}' has a file of that name too. "
            f"Rename your {group}/{name}.yaml."
        )
    if name not in (known_names := sorted(built_in_names | user_names)):
        raise InputError(
            f"'{group}={name}' is not known.{suggest_closest_match(name, known_names)} "
            f"Choose from: {', '.join(known_names)}."
        )


def _check_file_limits(path: Path, interpolation_counts: dict[Path, int]) -> None:
    """Parse `path` and the sibling files that it extends within limits, since Hydra has none.

    `interpolation_counts` has an entry for each file that was checked, and is updated.
    """
    if path in interpolation_counts or not path.is_file():
        return
    document = read_yaml(path, "Correct the conf file.")
    interpolation_counts[path] = _count_interpolations(document)
    if sum(interpolation_counts.values()) > _MAX_INTERPOLATIONS:
        raise InputError(
            f"With '{path}', the conf files have more than {_MAX_INTERPOLATIONS} ${{...}} "
            "interpolations. Write some values in full."
        )
    defaults = document.get("defaults") if isinstance(document, dict) else None
    for name in defaults if isinstance(defaults, list) else ():
        if isinstance(name, str):
            base_path = path.parent / f"{name.removesuffix('.yaml')}.yaml"
            _check_file_limits(base_path.resolve(), interpolation_counts)


def _count_interpolations(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_count_interpolations, value.values() if isinstance(value, dict) else value))
    return value.count("${") if isinstance(value, str) else 0


@contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Replace Hydra's global state temporarily, since the caller may be a Hydra application."""
    singletons, store = Singleton._instances, ConfigStore.instance()
    saved_singletons = {
        singleton_type: singletons.pop(singleton_type, None)
        for singleton_type in (GlobalHydra, JobRuntime, VersionBase)
    }
    # Hydra would validate the conf files against a caller's schema of the same name.
    saved_nodes = store.repo
    store.repo = {
        name: node
        for name, node in saved_nodes.items()
        if name not in ("config.yaml", *CONFIG_GROUPS)
    }
    try:
        with initialize_config_dir(str(CONF_DIRECTORY), version_base="1.3"):
            yield
    finally:
        store.repo = saved_nodes | store.repo
        for singleton_type, instance in saved_singletons.items():
            singletons.pop(singleton_type, None)
            if instance is not None:
                singletons[singleton_type] = instance


def _compose_files(choices: dict[str, str], config_dir: Path | None) -> dict[str, Any]:
    for group, name in choices.items():
        _check_choice(group, name, config_dir)
    hydra_overrides = [f"{group}={name}" for group, name in choices.items()]
    if config_dir is not None:
        interpolation_counts: dict[Path, int] = {}
        for group, name in choices.items():
            _check_file_limits(config_dir / group / f"{name}.yaml", interpolation_counts)
        location = QuotedString(f"file://{config_dir.resolve()}", Quote.double).with_quotes()
        hydra_overrides.append(f"hydra.searchpath=[{location}]")
    try:
        with _isolate_hydra():
            composed = compose("config", hydra_overrides, return_hydra_config=True)
        chosen = composed.hydra.runtime.choices
        setting_keys = [str(key) for key in composed if key != "hydra"]
        container = OmegaConf.to_container(
            OmegaConf.masked_copy(composed, setting_keys), resolve=True
        )
    except _CONF_FILE_ERRORS as error:
        raise InputError(f"A conf file cannot be read. Correct it:\n{error}") from None
    settings = cast(dict[str, Any], container)
    for group in CONFIG_GROUPS:  # Hydra would ignore a user's file with a default's name.
        _check_choice(group, chosen[group], config_dir)
    if "recipe" in settings:
        raise InputError(
            f"The values in recipe/{chosen.recipe}.yaml would have no effect. "
            "Make '# @package _global_' its first line."
        )
    if not (isinstance(settings.get("strategy"), dict) and "_target_" in settings["strategy"]):
        raise InputError(
            f"strategy/{chosen.strategy}.yaml names no class. Add '_target_: module.Class' to it."
        )
    settings["recipe"] = chosen.recipe
    settings["strategy"]["name"] = chosen.strategy
    return settings
