"""Which settings stay on this machine. A path or an address can name a person or a hospital."""

from pathlib import Path

from fedmaf_flwr.config.schema import Config, flatten_settings

_PRIVATE_KEYS = {
    "labels",
    "split.file",
    "partition.file",
    "cache_dir",
    "initial_model",
    "ray.address",
}


def is_private_setting(key: str, value: object) -> bool:
    """Return whether the setting `key` with `value` is, or may contain, a path or an address."""
    if isinstance(value, list | tuple):
        return any(is_private_setting(key, item) for item in value)
    if key == "pretrained":
        return str(value).lower() not in ("true", "false")
    # A user's strategy can have any option, so a path is also recognised by its value.
    is_path = isinstance(value, Path) or "/" in str(value) or "\\" in str(value)
    return key in _PRIVATE_KEYS or is_path


def select_public_settings(config: Config) -> dict[str, object]:
    """Return the settings of `config` by their dotted keys, without paths and addresses."""
    settings = flatten_settings(config.model_dump(mode="json"))
    settings["pretrained"] = bool(config.pretrained)
    return {key: value for key, value in settings.items() if not is_private_setting(key, value)}
