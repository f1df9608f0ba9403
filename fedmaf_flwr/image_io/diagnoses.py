"""The diagnosis in a sheet's rows: label and subtype columns, readers' votes or a long table."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.spreadsheet import Row
from fedmaf_flwr.scans.subtypes import SUBTYPES

SUBTYPE_SYNONYMS = {
    **{name: name for name in SUBTYPES},
    **dict(zip(("edh", "sdh", "sah", "iph", "ivh"), SUBTYPES, strict=True)),
    "extradural": "epidural",
    "intracerebral": "intraparenchymal",
}
_HAEMORRHAGE_TERMS = ("haemorrhage", "hemorrhage", "bleed", "ich")
_FILLER_WORDS = {*_HAEMORRHAGE_TERMS, "haematoma", "hematoma", "and"}
_FINDING_COLUMNS = {
    "label": (
        *("any", "positive", "intracranial haemorrhage", "intracranial hemorrhage"),
        *(f"{prefix}{word}" for word in _HAEMORRHAGE_TERMS for prefix in ("", "any ", "has ")),
    ),
    **{
        name: tuple(
            f"{synonym} {noun}"
            for synonym, subtype in SUBTYPE_SYNONYMS.items()
            if subtype == name
            for noun in ("", *_FILLER_WORDS)
        )
        for name in SUBTYPES
    },
}
_READER_NUMBERS = range(1, 10)
LABEL_COLUMNS = {
    **_FINDING_COLUMNS,
    "no bleed": ("normal", *(f"no {word}" for word in _HAEMORRHAGE_TERMS)),
    "subtype": ("subtypes",),
    # CQ500 has R1:ICH, R1:SDH and so on for each of its readers.
    **{
        f"r{reader} {name}": tuple(
            f"{prefix}{reader} {alias}" for prefix in ("r", "reader") for alias in (name, *aliases)
        )
        for reader in _READER_NUMBERS
        for name, aliases in _FINDING_COLUMNS.items()
    },
}
_LONG_TABLE_FINDINGS = ("any", *SUBTYPES)
_LONG_TABLE_ID_PATTERN = re.compile(rf"(.+)_({'|'.join(_LONG_TABLE_FINDINGS)})", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The label of a scan or a slice. A positive one with no `subtypes` has an unknown subtype."""

    is_positive: bool
    subtypes: tuple[str, ...] = ()


def parse_diagnoses(rows: Sequence[Row]) -> list[Diagnosis | None]:
    """Return the diagnosis in each of a sheet's `rows`, or None if it has no label columns."""
    first_row = rows[0]
    if first_row.cells.keys().isdisjoint(LABEL_COLUMNS):
        return [None] * len(rows)
    has_consensus = not first_row.cells.keys().isdisjoint(["label", "no bleed", "subtype"])
    if not has_consensus and any(_find_vote_columns(first_row, name) for name in _FINDING_COLUMNS):
        rows = [_add_majority_votes(row) for row in rows]
    missing = [name for name in SUBTYPES if name not in rows[0].cells]
    if 0 < len(missing) < len(SUBTYPES):
        raise InputError(
            f"'{first_row.path}' has no column for: {', '.join(missing)}. "
            "Give all five subtypes, or none."
        )
    # Some sheets leave a cell empty for 0. In a sheet that writes zeros, it may be a deleted 1.
    writes_zeros = not missing and any(
        row.cells[name] and not row.parse_boolean(name) for row in rows for name in SUBTYPES
    )
    return [_parse_diagnosis(row, writes_zeros) for row in rows]


def is_long_table_row(row: Row) -> bool:
    """Return whether `row` has the form of RSNA 2019's table: `ID_0007ff5d1_subdural,0`."""
    return "label" in row.cells and bool(_LONG_TABLE_ID_PATTERN.fullmatch(row.cells.get("id", "")))


def pivot_long_table(rows: Iterable[Row]) -> Iterator[tuple[Row, str, Diagnosis]]:
    """Yield (first row, image id, diagnosis) for each image in the long table `rows`."""
    images: dict[str, tuple[Row, list[bool | None]]] = {}
    for row in rows:
        if not (match := _LONG_TABLE_ID_PATTERN.fullmatch(row.get_text("id"))):
            raise row.make_error(
                f"{row.headings['id']} is {row.cells['id']!r}. "
                f"End it with _ and one of: {', '.join(_LONG_TABLE_FINDINGS)}."
            )
        _, flags = images.setdefault(match[1], (row, [None] * len(_LONG_TABLE_FINDINGS)))
        index, flag = _LONG_TABLE_FINDINGS.index(match[2].lower()), row.parse_boolean("label")
        if flags[index] not in (None, flag):
            raise row.make_error(f"an earlier row gives {match[0]} the other label. Remove one.")
        flags[index] = flag
    for image, (row, (is_positive, *subtype_flags)) in images.items():
        missing = [name for name, flag in zip(SUBTYPES, subtype_flags, strict=True) if flag is None]
        if 0 < len(missing) < len(SUBTYPES):
            raise row.make_error(f"{image} has no row for: {', '.join(missing)}. Add it.")
        subtypes = tuple(name for name, flag in zip(SUBTYPES, subtype_flags, strict=True) if flag)
        if subtypes and is_positive is False:
            raise row.make_error(f"{image}_any is 0 and {image}_{subtypes[0]} is 1. Correct one.")
        yield row, image, Diagnosis(bool(is_positive or subtypes), subtypes)


def _find_vote_columns(row: Row, finding: str) -> list[str]:
    return [name for reader in _READER_NUMBERS if (name := f"r{reader} {finding}") in row.cells]


def _add_majority_votes(row: Row) -> Row:
    """Return `row` with a column for each finding that holds the readers' majority."""
    if row.is_short:
        raise _make_short_row_error(row)
    cells, headings = dict(row.cells), dict(row.headings)
    for finding in _FINDING_COLUMNS:
        if not (columns := _find_vote_columns(row, finding)):
            continue
        margin = sum(1 if row.parse_boolean(column) else -1 for column in columns)
        headings[finding] = f"the majority of {', '.join(row.headings[name] for name in columns)}"
        if margin == 0:
            raise row.make_error(f"{headings[finding]} is a tie. Add a label column that decides.")
        cells[finding] = str(int(margin > 0))
    return replace(row, cells=cells, headings=headings)


def _make_short_row_error(row: Row) -> InputError:
    return row.make_error("it has fewer cells than the header. Give it one for each column.")


def _parse_diagnosis(row: Row, writes_zeros: bool) -> Diagnosis:
    if row.is_short and writes_zeros:  # A deleted cell shifts the following ones to other columns.
        raise _make_short_row_error(row)
    # For each column that says so, whether the row is positive.
    claims = {
        column: row.parse_boolean(column) == positive_value
        for column, positive_value in (("label", True), ("no bleed", False))
        if column in row.cells
    }
    has_flags = any(row.cells.get(name) for name in SUBTYPES)
    requires_flags = writes_zeros and (any(claims.values()) and has_flags if claims else True)
    names, text_claim = _parse_subtype_cell(row, is_required=not claims and not has_flags)
    names |= {
        name
        for name in SUBTYPES
        if (requires_flags or row.cells.get(name)) and row.parse_boolean(name)
    }
    subtypes = tuple(name for name in SUBTYPES if name in names)
    claims |= {} if text_claim is None else {"subtype": text_claim}
    is_positive = any(claims.values()) or bool(subtypes)
    if denials := [column for column, claim in claims.items() if claim != is_positive]:
        evidence = subtypes[0] if subtypes else row.headings[next(iter(claims.keys() - denials))]
        raise row.make_error(
            f"{row.headings[denials[0]]} says that there is no haemorrhage, and {evidence} that "
            "there is. Correct one of them."
        )
    return Diagnosis(is_positive, subtypes)


def _parse_subtype_cell(row: Row, *, is_required: bool) -> tuple[set[str], bool | None]:
    """Return the subtypes that the cell names, and whether it says that the row is positive."""
    if "subtype" not in row.cells:
        return set(), None
    words = set(re.findall(r"\w+", row.cells["subtype"].casefold()))
    keywords = words - _FILLER_WORDS
    if keywords and keywords <= {"no", "none", "normal", "0"}:
        return set(), False if is_required else None  # Next to a label, it can mean unknown.
    if row.is_missing("subtype") and not is_required:
        return set(), None
    if not words or not keywords <= SUBTYPE_SYNONYMS.keys():
        raise row.make_error(
            f"the subtype is {row.cells['subtype']!r}. Write none, bleed, or any of: "
            f"{', '.join(SUBTYPES)}."
        )
    return {SUBTYPE_SYNONYMS[keyword] for keyword in keywords}, True
