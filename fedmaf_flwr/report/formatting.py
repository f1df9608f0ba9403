"""Formatting of metric names and numbers, shared by every output."""

import math
from collections.abc import Mapping
from typing import Any

UNDEFINED = "–"
_LABELS = {
    "auroc": "AUROC",
    "f1": "F1",
    "macro_f1": "Macro F1",
    "stage1": "Any bleed, by slice",
    "patient": "Any bleed, by patient",
}


def format_label(key: str) -> str:
    """Return the display name of the summary key `key`."""
    return _LABELS.get(key, key.replace("_", " ").capitalize())


def format_number(value: float | None, spec: str = ".3f") -> str:
    """Format `value` with the format `spec`, or return a dash if it is None or NaN."""
    return UNDEFINED if value is None or math.isnan(value) else format(value, spec)


def format_count(value: float | None) -> str:
    """Format `value` as an integer with thousands separators."""
    return format_number(value, ",.0f")


def format_quantity(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('s') else 's'}"


def format_probability(value: float) -> str:
    """Format `value` with three decimals, or with seven if three would round it to 0 or 1."""
    return f"{value:.3f}" if 0.001 <= value <= 0.999 or value in (0, 1) else f"{value:.7f}"


def format_interval(metrics: Mapping[str, Any], name: str) -> str:
    """Return the interval of the metric `name` in `metrics`, or "" if it has none."""
    interval = metrics.get(f"{name}_interval")
    return f"{format_number(interval['low'])}–{format_number(interval['high'])}" if interval else ""


def format_with_interval(metrics: Mapping[str, Any], name: str) -> str:
    """Return the metric `name` in `metrics`, followed by its interval if it has one."""
    value, interval = format_number(metrics.get(name)), format_interval(metrics, name)
    return f"{value} ({interval})" if interval else value
