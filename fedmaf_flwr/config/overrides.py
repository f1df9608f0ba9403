"""The KEY=VALUE syntax of settings.

Hydra's override grammar is not used, since it rejects ordinary paths and expands `${...}`.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from fedmaf_flwr.config.schema import flatten_settings
from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.terminal import create_console

CONFIG_GROUPS = ("recipe", "strategy", "privacy")
_READ_ONLY_KEYS = ("strategy.name", "strategy._target_", "privacy.unit")
# pydantic adds the name of a union's member type to an error's location.
_UNION_MEMBER_PATTERN = re.compile(r"bool|int|float|str|patient|slice|.*\[.*\]")
_MAX_OVERRIDE_LENGTH = 8192
# Repeating one of these keys usually means both values, so neither may replace the other.
_FILE_KEYS = ("labels", "split.file", "partition.file", "initial_model")
_LIST_KEYS = ("without", "missing_metadata", "mask_values", "attack.sites", "seeds")


def parse_override(override: str) -> tuple[str, str]:
    """Split `override` into its key and the text of its value."""
    if len(override) > _MAX_OVERRIDE_LENGTH:
        raise InputError(
            f"'{override[:40]}...' is longer than {_MAX_OVERRIDE_LENGTH:,} characters. Shorten it."
        )
    key, separator, text = override.partition("=")
    if not (key and separator):
        raise InputError(
            f"'{override}' is not a setting. Write KEY=VALUE with no spaces: rounds=10."
        )
    return key, text


def resolve_repeated_keys(overrides: Iterable[str], *, quiet: bool = False) -> list[str]:
    """Return `overrides` with each key once.

    Two different files or lists for one key raise InputError. For any other key the last value
    applies, as in Hydra, and the replaced value is reported on standard error unless `quiet`.
    """
    values: dict[str, str] = {}
    for key, text in map(parse_override, overrides):
        if (previous_text := values.get(key, text)) != text:
            conflict = f"'{key}' is given twice, as '{previous_text}' and as '{text}'."
            if key in _LIST_KEYS:
                raise InputError(f"{conflict} Give one list: {key}={previous_text},{text}.")
            if key in _FILE_KEYS:
                raise InputError(f"{conflict} It takes one file, so merge them or remove one.")
            if not quiet:
                create_console(stderr=True).print(f"Warning: {conflict} The last value applies.")
        values[key] = text
    return [f"{key}={text}" for key, text in values.items()]


def format_overrides(settings: Mapping[str, object]) -> list[str]:
    """Return the KEY=VALUE overrides that are equivalent to the nested or dotted `settings`."""

    def format_value(value: object) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return "null" if value is None else str(value)

    def format_section(section: Mapping[str, object], prefix: str) -> list[str]:
        return [
            override
            for key, value in section.items()
            for override in (
                format_section(value, f"{prefix}{key}.")
                if isinstance(value, Mapping)
                else [f"{prefix}{key}={format_value(value)}"]
            )
        ]

    try:
        return format_section(settings, "")
    except RecursionError:
        raise InputError("The settings are nested too deeply. Use dotted keys.") from None


def apply_override(settings: dict[str, Any], key: str, text: str) -> None:
    """Set the dotted `key` of the nested `settings` to the value that `text` represents."""
    current_values = flatten_settings(settings)
    known_keys = [name for name in current_values if name not in _READ_ONLY_KEYS]
    if key not in known_keys:
        raise InputError(
            f"'{key}' is not a setting.{_suggest_key(key, known_keys, current_values)}"
        )
    set_nested_value(settings, key, _parse_value(key, text, current_values[key]))


def set_nested_value(settings: dict[str, Any], key: str, value: object) -> None:
    """Set the dotted `key` of the nested `settings` to `value`."""
    *section_names, leaf_name = key.split(".")
    section = settings
    for section_name in section_names:
        section = section[section_name]
    section[leaf_name] = value


def format_validation_error(error: ValidationError, prefix: str = "") -> str:
    """Return one line for each invalid setting in `error`, with `prefix` before its key."""
    messages: dict[str, str] = {}
    for fault in error.errors():
        names = (part for part in fault["loc"] if isinstance(part, str))
        key = prefix + ".".join(name for name in names if not _UNION_MEMBER_PATTERN.fullmatch(name))
        rule = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if not fault["loc"]:
            message = f"{rule}."
        elif fault["type"] == "missing":
            message = f"'{key}' has no value. Give it one in its conf file."
        elif fault["type"] == "extra_forbidden":
            message = f"'{key}' is not a setting. Remove it from its conf file."
        else:
            value = "null" if fault["input"] is None else fault["input"]
            message = f"'{key}={value}' cannot be used: {rule}."
        messages.setdefault(key, message)
    return "\n".join(messages.values())


def _suggest_key(key: str, known_keys: list[str], current_values: dict[str, Any]) -> str:
    if key.startswith("strategy."):
        options = ", ".join(name for name in known_keys if name.startswith("strategy."))
        return f" strategy={current_values['strategy.name']} has {options or 'no options'}."
    is_private = current_values["privacy.unit"] != "none"
    if key == "privacy.unit" or (key.startswith("privacy.") and not is_private):
        return " Use privacy=patient or privacy=slice."
    if containing_keys := [name for name in known_keys if key in name.split(".")]:
        suggestion = f" Did you mean {' or '.join(map(repr, containing_keys))}?"
    else:
        suggestion = suggest_closest_match(key, [*known_keys, *CONFIG_GROUPS])
    return f"{suggestion} docs/configuration.md lists them all."


def _parse_value(key: str, text: str, default: object) -> object:
    """Return `text` unchanged where the schema knows the type of `key` and will convert it."""
    if isinstance(default, list):
        items = text.removeprefix("[").removesuffix("]").split(",")
        return [item.strip().strip("'\"") for item in items if item.strip()]
    if not text:  # Usually an unset shell variable. As a path, it is the working directory.
        raise InputError(
            f"'{key}=' has no value. Write one after the = sign, or leave the key out."
        )
    if text.startswith("~") and os.path.expanduser(text) == text:  # noqa: PTH111 (Path's raises)
        raise InputError(f"'{key}={text}' names an unknown home directory. Write the path in full.")
    if key.startswith("strategy.") and isinstance(default, int | float) and text[0] not in "[{":
        with suppress(ValueError):  # The strategy reports a value of the wrong type.
            return json.loads(text.lower(), parse_constant=str)
    return None if text == "null" else text
