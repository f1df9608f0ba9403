"""The settings that a run adopts from the saved model that `initial_model` names."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedmaf_flwr.config.overrides import set_nested_value
from fedmaf_flwr.config.schema import Config, NetworkSettings, flatten_settings
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.formats import read_json

# The weights do not depend on these, so an override is no conflict.
_CHANGEABLE_PREFIXES = ("dropout", "scoring.")
# The default recipe's augmentation needs the adaptive window.
_RECIPE_BY_SECOND_WINDOW = {"blood": "tuned", "bone": "paper"}


def read_initial_settings(directory: Path) -> NetworkSettings:
    """Return the network settings of the model in `directory`, which is a model's or a run's."""
    paths = (directory / "model" / "model.json", directory / "model.json")
    if not (path := next(filter(Path.is_file, paths), None)):
        raise InputError(
            f"'initial_model={directory}' has no model.json. "
            "Name a finished run's directory, or its model directory."
        )
    remedy = "Copy the whole model directory again, or upgrade fedmaf-flwr if the model is newer."
    try:
        return NetworkSettings.model_validate(read_json(path, remedy=remedy)["network"])
    except (KeyError, TypeError, ValidationError):
        raise InputError(f"'{path}' has no valid network settings. {remedy}") from None


def get_compatible_recipe(network: NetworkSettings) -> str | None:
    """Return the recipe that trains a model of `network`, or None if the default one does."""
    return _RECIPE_BY_SECOND_WINDOW.get(network.second_window)


def adopt_network_settings(
    settings: dict[str, Any], network: NetworkSettings, overridden_keys: Collection[str]
) -> None:
    """Copy `network` into the composed `settings`, except for `overridden_keys`."""
    for key, value in flatten_settings(network.model_dump(mode="json")).items():
        if key not in overridden_keys:
            set_nested_value(settings, key, value)
    if "pretrained" not in overridden_keys:
        settings["pretrained"] = False


def check_network_settings(config: Config, network: NetworkSettings) -> None:
    """Raise InputError if an override in `config` conflicts with the model's `network`."""
    actual, expected = (
        flatten_settings(settings.model_dump(mode="json") | {"without": sorted(settings.without)})
        for settings in (config.network, network)
    )
    conflicts = [
        f"'{key}={actual[key]}' conflicts with initial_model, which has {key}={value}. Drop it."
        for key, value in expected.items()
        if actual[key] != value and not key.startswith(_CHANGEABLE_PREFIXES)
    ]
    if config.pretrained:
        conflicts.append(
            "'pretrained' and 'initial_model' both give the initial weights. Drop one."
        )
    if conflicts:
        raise InputError("\n".join(conflicts))
