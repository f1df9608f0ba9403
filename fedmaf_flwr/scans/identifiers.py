"""Comparison and ordering of scan and patient ids."""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

from fedmaf_flwr.text import escape_text

# 1.000 does not match, because it can mean one thousand.
_NUMBER_PATTERN = re.compile(r"[0-9]+([.,](00?|0{4,}))?|[0-9]([.,][0-9]+)?e\+[0-9]{2}")


def normalize_id(name: object) -> str:
    """Return the form of `name` in which ids are compared: 049, 49 and 49.0 are equal."""
    return _normalize_text(str(name))


@lru_cache(maxsize=4096)  # A sheet repeats its ids and its labels in every row.
def _normalize_text(name: str) -> str:
    text = escape_text(" ".join(unicodedata.normalize("NFKC", name).casefold().split()))
    if _NUMBER_PATTERN.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number == (integer := number.to_integral_value()):
            return f"{integer:f}"
    return text


def make_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key for `name` that orders 2 before 10."""
    return [(len(run), run) if run.isdigit() else (0, run) for run in re.split("([0-9]+)", name)]
