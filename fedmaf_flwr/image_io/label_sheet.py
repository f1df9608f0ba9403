"""Parsing of label sheets: one entry per row, with a scan or slice, a diagnosis, age and sex."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.image_io.diagnoses import (
    LABEL_COLUMNS,
    Diagnosis,
    is_long_table_row,
    parse_diagnoses,
    pivot_long_table,
)
from fedmaf_flwr.image_io.directories import find_child
from fedmaf_flwr.image_io.source import Demographics
from fedmaf_flwr.image_io.spreadsheet import (
    MAX_ROWS,
    ColumnAliases,
    Row,
    check_line_count,
    iterate_rows,
)
from fedmaf_flwr.scans.identifiers import normalize_id

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")

# If a sheet has several patient columns, or several scan columns, the first listed here is read.
_PATIENT_COLUMNS = {
    "patient id": ("patient number", "patient no"),
    "patient": (),
    "subject": ("subject id",),
    "mrn": (),
}
_SCAN_COLUMNS = {
    "scan": ("scan id", "scan name"),
    "study uid": ("study instance uid",),
    "accession": ("accession number",),
    "study": ("study id", "exam", "exam id"),
    "case": ("case id", "folder"),
}
_ID_COLUMNS: dict[str, Sequence[str]] = {
    **_PATIENT_COLUMNS,
    **_SCAN_COLUMNS,
    "series uid": ("series instance uid",),
    "file": ("file name", "file path"),
    "image": ("sop instance uid", "image id"),
    "id": (),
    "name": (),
}
_SLICE_NUMBER_COLUMNS = {
    "slice from base": (),
    "file slice": ("instance", "instance number"),
    "slice": ("slice number", "slice no", "slice index"),
}
_LOCATION_COLUMNS = {
    **_ID_COLUMNS,
    "series": ("series number", "series no"),
    **_SLICE_NUMBER_COLUMNS,
}
_DEMOGRAPHIC_COLUMNS = {"age": ("age years", "patient age"), "sex": ("gender", "patient sex")}
_ID_REQUIREMENT = {"patient or scan": list(_ID_COLUMNS)}
_SEXES: dict[str, Literal[0, 1] | None] = {"male": 1, "m": 1, "female": 0, "f": 0}
_SEXES |= {"other": None, "o": None, "u": None}
_AGE_PATTERN = re.compile(
    r"([0-9]{0,20}[.,]?[0-9]{1,20}(?:e[+-][0-9]+)?)\+? ?(|y|yrs?|years?|months?|weeks?|days?)"
)
_UNITS_PER_YEAR = {"": 1, "y": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}
_MAX_AGE = 130
_MAX_LONG_TABLE_ROWS = 6 * MAX_ROWS
_TOTALS_PATTERN = re.compile(r"(grand )?(totals?|sum|mean|average)\W*")
_NO_DEMOGRAPHICS = Demographics(origin="sheet")


@dataclass(frozen=True, slots=True)
class LabelEntry:
    """One row of a sheet. A field is empty if the sheet has no column for it."""

    row: Row
    patient: str = ""
    scan: str = ""
    series: str = ""
    image: str = ""  # A file name or a SOPInstanceUID.
    numbering: str = ""  # The column that `number` was read from.
    number: int | None = None
    diagnosis: Diagnosis | None = None
    demographics: Demographics = _NO_DEMOGRAPHICS


def find_label_sheet(directory: Path) -> Path | None:
    """Return the labels.csv or labels.xlsx in `directory`, if there is one."""
    paths = [
        path for name in ("labels.csv", "labels.xlsx") if (path := find_child(directory, name))
    ]
    if len(paths) > 1:
        raise InputError(
            f"'{directory}' has both labels.csv and labels.xlsx. Name one in --labels."
        )
    return paths[0] if paths else None


def read_labels(path: Path) -> list[LabelEntry]:
    """Read the label sheet at `path`: one row per scan or slice, or RSNA's long table."""
    columns = {**_LOCATION_COLUMNS, **LABEL_COLUMNS, **_DEMOGRAPHIC_COLUMNS}
    required = _ID_REQUIREMENT | {"label": [*LABEL_COLUMNS, *_DEMOGRAPHIC_COLUMNS]}
    rows = _drop_totals(
        iterate_rows(path, columns, required=required, max_rows=_MAX_LONG_TABLE_ROWS)
    )
    if not (first_rows := list(islice(rows, 2))):
        raise InputError(f"'{path}' has no rows below its header. Check that it is the right file.")
    if any(map(is_long_table_row, first_rows)):
        return [
            LabelEntry(row, image=image, diagnosis=diagnosis)
            for row, image, diagnosis in pivot_long_table(chain(first_rows, rows))
        ]
    first_row = first_rows[0]
    if first_row.unknown_headings and first_row.cells.keys().isdisjoint(LABEL_COLUMNS):
        raise InputError(
            f"'{path}' has no column for: label. Rename one of "
            f"{format_truncated_list(first_row.unknown_headings)} to label. "
            "If the sheet gives only age and sex, remove those columns."
        )
    check_line_count(path)  # Unlike the long table, these rows are all held in memory.
    all_rows = [*first_rows, *rows]
    pairs = zip(all_rows, parse_diagnoses(all_rows), strict=True)
    return [_parse_entry(row, diagnosis) for row, diagnosis in pairs]


def read_demographics(path: Path, origin: str = "sheet") -> list[LabelEntry]:
    """Read only age and sex from `path`, attributed to `origin`. Other columns can leak labels."""
    required = _ID_REQUIREMENT | {"age or sex": list(_DEMOGRAPHIC_COLUMNS)}
    rows = iterate_rows(path, {**_ID_COLUMNS, **_DEMOGRAPHIC_COLUMNS}, required=required)
    return [_parse_entry(row, None, origin) for row in _drop_totals(rows)]


def read_entries_with_columns(path: Path, columns: ColumnAliases) -> list[LabelEntry]:
    """Read the ids and slice numbers in `path`, without labels. Each row also keeps `columns`."""
    rows = iterate_rows(path, {**_LOCATION_COLUMNS, **columns}, required=_ID_REQUIREMENT)
    return [_parse_entry(row, None) for row in _drop_totals(rows)]


def normalize_path(path: str) -> str:
    """Return a sheet's `path` with forward slashes. Escapes of unprintable names are kept."""
    return re.sub(r"\\(?!x[0-9a-f]{2})", "/", path).removeprefix("./")


def parse_age(text: str) -> float | None:
    """Return the years in `text` (a number, a number with a unit, or DICOM's 007M), if valid."""
    text = text.casefold()
    if not (match := re.fullmatch(r"([0-9]{3})([mwd])", text) or _AGE_PATTERN.fullmatch(text)):
        return None
    # No age has a thousands separator, so a comma is a decimal comma.
    years = float(match[1].replace(",", ".")) / _UNITS_PER_YEAR[match[2][:1]]
    return years if years <= _MAX_AGE else None


def _drop_totals(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        first_id = next(filter(None, map(row.cells.get, _ID_COLUMNS)), "")
        if first_id:
            is_total = bool(_TOTALS_PATTERN.fullmatch(normalize_id(first_id)))
        else:  # CT-ICH's demographics end with the mean age and the count of each sex.
            is_total = row.cells.get("sex", "").isdecimal()
        if not is_total:
            yield row


def _parse_entry(row: Row, diagnosis: Diagnosis | None, origin: str = "sheet") -> LabelEntry:
    def get_first(*columns: str) -> str:
        return next((row.get_text(column) for column in columns if column in row.cells), "")

    patient, image, file_name = get_first(*_PATIENT_COLUMNS), get_first("image"), get_first("file")
    # If the row names a patient, its scan cell can be empty.
    scan = get_first(*(name for name in _SCAN_COLUMNS if not patient or row.cells.get(name)))
    series = get_first(*(name for name in ("series uid", "series") if row.cells.get(name)))
    if file_name.casefold().endswith(".dcm"):
        image = image or re.split(r"[/\\]", file_name)[-1]
    if is_raster := (image or file_name).casefold().endswith(IMAGE_SUFFIXES):
        image = normalize_path(image or file_name)
    if not (scan or image):
        scan = file_name or ("" if patient else get_first("series uid", "id", "name"))
    numbering = next((name for name in _SLICE_NUMBER_COLUMNS if name in row.cells), "")
    if image and not (is_raster and row.cells.get(numbering)):
        numbering = ""
    return LabelEntry(
        row,
        patient=patient,
        scan=scan,
        series=series,
        image=image,
        numbering=numbering,
        number=row.parse_integer(numbering) if numbering else None,
        diagnosis=diagnosis,
        demographics=_parse_demographics(row, origin),
    )


def _parse_demographics(row: Row, origin: str) -> Demographics:
    has_age, has_sex = (
        name in row.cells and not row.is_missing(name) for name in _DEMOGRAPHIC_COLUMNS
    )
    age = parse_age(row.cells["age"]) if has_age else None
    if has_age and age is None:
        raise row.make_error(
            f"{row.headings['age']} is {row.cells['age']!r}. "
            f"Write years from 0 to {_MAX_AGE}, or leave it empty."
        )
    return Demographics(age, row.parse_choice("sex", _SEXES) if has_sex else None, origin)
