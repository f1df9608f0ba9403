"""The exceptions that cross layers, and helpers for their messages."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """Invalid input. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run that started and could not finish. Its last checkpoint is intact."""


class RestartRequiredError(RuntimeError):
    """A worker cannot serve further requests until its process is replaced."""


def suggest_closest_match(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `choices` closest to `name`, or ""."""
    matches = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def format_truncated_list(items: Sequence[str], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` of `items` with `separator`, and count the remainder."""
    remainder = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return separator.join(items[:max_items]) + remainder
