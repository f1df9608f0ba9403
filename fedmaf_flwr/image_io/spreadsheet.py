"""Reading of CSV and xlsx tables whose header, separator and spelling vary."""

import csv
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.text import escape_text

ColumnAliases = Mapping[str, Sequence[str]]
_Records = Iterator[tuple[int, list[str]]]  # Each record's first line number, and its cells.

MAX_TEXT_BYTES = 200_000_000  # RSNA 2019's label table has about 120 MB.
MAX_WORKBOOK_BYTES = 100_000_000
MAX_ROWS = 1_048_576  # As in Excel.
MAX_WORKBOOK_COLUMNS = 256
_MAX_HEADER_LINE = 30
_MAX_HEADING_LENGTH = 200
_BOOLEANS = dict.fromkeys(("1", "yes", "y", "true", "positive"), True) | dict.fromkeys(
    ("0", "no", "n", "false", "negative"), False
)
# Missing values as people, pandas, R and spreadsheets write them.
_MISSING_VALUE_PATTERN = re.compile(
    r"|nan?|n/a|<na>|null|none|unknown|-?inf|[?-]|#n/a|#[a-z/0]+[!?]", re.IGNORECASE
)
# A comma or point before exactly three digits can be a thousands separator, so it does not match.
_DECIMAL_PATTERN = re.compile(r"[-+]?[0-9]{1,6}([.,](?![0-9]{3}$)[0-9]+)?(e[-+]0?[0-9])?")
_IGNORED_HEADING_WORDS = {*_BOOLEANS, "years", "yrs", "m", "f", "male", "female"}
_REVERSED_KEY_PATTERN = re.compile(
    r"\b(0 ?[=:] ?[ytp]|1 ?[=:] ?[nf])|\b((yes|y|true) ?[=:] ?0|(no|n|false) ?[=:] ?1)"
)


@dataclass(frozen=True, slots=True)
class Row:
    """One row below the header. `cells` and `headings` are keyed by canonical column name."""

    path: Path
    line: int
    cells: Mapping[str, str]
    headings: Mapping[str, str]  # As the sheet spells them.
    unknown_headings: tuple[str, ...]
    is_short: bool  # Whether it has fewer cells than the header.

    def make_error(self, problem: str) -> InputError:
        """Return an error that states `problem` with this row's file and location."""
        return InputError(escape_text(f"'{self.path}', {self.location}: {problem}"))

    @property
    def location(self) -> str:
        return f"{'row' if _is_workbook(self.path) else 'line'} {self.line}"

    def is_missing(self, column: str) -> bool:
        """Return whether the cell in `column` is empty or a missing-value marker."""
        return bool(_MISSING_VALUE_PATTERN.fullmatch(self.cells[column]))

    def get_text(self, column: str) -> str:
        """Return the cell in `column`, which must not be missing."""
        text = self.cells[column]
        if self.is_missing(column):
            state = f"'{text}', which means no value" if text else "empty"
            raise self.make_error(
                f"{self.headings[column]} is {state}. Fill it in, or remove the row."
            )
        return text

    def parse_integer(self, column: str) -> int:
        """Return the non-negative integer in `column`."""
        if not re.fullmatch("[0-9]{1,18}", text := normalize_id(self.get_text(column))):
            raise self._make_value_error(column, "an integer")
        return int(text)

    def parse_number(self, column: str) -> float:
        """Return the number in `column`, which can have a decimal point or a decimal comma."""
        text = unicodedata.normalize("NFKC", self.get_text(column)).lower().replace("−", "-")
        if not _DECIMAL_PATTERN.fullmatch(text):
            raise self._make_value_error(column, "a number such as 40 or 37.5")
        return float(text.replace(",", "."))

    def parse_choice[Value](self, column: str, choices: Mapping[str, Value]) -> Value:
        """Return the value in `choices` for the normalised cell in `column`."""
        if (key := normalize_id(self.get_text(column))) not in choices:
            raise self._make_value_error(column, f"one of: {', '.join(choices)}")
        return choices[key]

    def parse_boolean(self, column: str) -> bool:
        """Return the yes or no in `column`."""
        return self.parse_choice(column, _BOOLEANS)

    def _make_value_error(self, column: str, expected: str) -> InputError:
        value = self.cells[column][:_MAX_HEADING_LENGTH]
        return self.make_error(f"{self.headings[column]} is {value!r}. Write {expected}.")


def read_text(path: Path) -> str:
    """Return the UTF-8 text at `path`, or raise InputError with the cause."""
    try:
        if path.exists() and not path.is_file():  # A pipe would block, and a device never end.
            raise InputError(f"'{path}' is not a regular file. Check the path.")
        _check_byte_count(path, path.stat().st_size, MAX_TEXT_BYTES)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"'{path}' is not UTF-8 text. Save it again as UTF-8 or, if it is a sheet, as xlsx."
        ) from None
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}. Check the path.") from None


def read_sheet(
    path: Path, columns: ColumnAliases, *, required: ColumnAliases | None = None
) -> list[Row]:
    """Return the rows below the header of the sheet at `path`.

    `columns` maps each canonical column name to its other spellings. `required` maps each
    requirement to the columns that satisfy it. By default, every column is required.
    """
    return list(iterate_rows(path, columns, required=required))


def iterate_rows(
    path: Path,
    columns: ColumnAliases,
    *,
    required: ColumnAliases | None = None,
    max_rows: int = MAX_ROWS,
) -> Iterator[Row]:
    """Read `path` lazily with `read_sheet`'s `columns` and `required`, up to `max_rows` lines."""
    names = {
        _normalize_heading(alias): name
        for name, aliases in columns.items()
        for alias in (name, *aliases)
    }
    requirements = required or {name: (name,) for name in columns}
    min_unmet_requirements, tables = list(requirements), []
    for records in _read_worksheets(path) if _is_workbook(path) else _split_text(path, max_rows):
        for _, cells in islice(records, _MAX_HEADER_LINE):
            header = {names.get(_normalize_heading(cell)) for cell in cells}
            unmet = [name for name, options in requirements.items() if header.isdisjoint(options)]
            min_unmet_requirements = min(min_unmet_requirements, unmet, key=len)
            if not unmet:
                tables.append(_parse_rows(path, cells, records, names))
                break
        if tables and not _is_workbook(path):
            return tables[0]
    if not tables:
        raise InputError(
            f"'{path}' has no column for: {', '.join(min_unmet_requirements)}. "
            "Add it to the header row, or rename the column that has it."
        )
    worksheets = [rows for table in tables if (rows := list(table))]
    if len(worksheets) > 1:
        raise InputError(f"'{path}' has several worksheets with these columns. Keep only one.")
    return iter(worksheets[0] if worksheets else [])


def check_line_count(path: Path) -> None:
    """Reject the text sheet at `path` if it has over MAX_ROWS lines, without parsing it."""
    if not _is_workbook(path):
        _check_row_count(path, read_text(path).count("\n"), MAX_ROWS)


def _is_workbook(path: Path) -> bool:
    return path.suffix.casefold() in (".xlsx", ".xlsm")


def _check_byte_count(path: Path, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise InputError(
            f"'{path}' holds over {max_bytes:,} bytes. Check that it is the right file."
        )


def _check_row_count(path: Path, row_count: int, max_rows: int) -> None:
    if row_count > max_rows:
        raise InputError(f"'{path}' has over {max_rows:,} rows. Check that it is the right file.")


@lru_cache(maxsize=4096)
def _normalize_heading(heading: str) -> str:
    """Remove case, punctuation, and a bracketed unit or key that does not change the meaning."""

    def strip_brackets(match: re.Match[str]) -> str:
        is_neutral = set(re.findall(r"\w+", match[0])) <= _IGNORED_HEADING_WORDS
        return "" if is_neutral and not _REVERSED_KEY_PATTERN.search(match[0]) else match[0]

    text = heading.strip()[:_MAX_HEADING_LENGTH].casefold()
    return re.sub(r"[\W_]", "", re.sub(r"\(.*?\)", strip_brackets, text, flags=re.DOTALL))


def _split_text(path: Path, max_rows: int) -> Iterator[_Records]:
    """Return the records of the text at `path` once for each candidate separator."""
    text = read_text(path)
    _check_row_count(path, text.count("\n"), max_rows)
    return (_CsvRecords(path, text, separator) for separator in ",;\t|")


class _CsvRecords(_Records):
    """CSV records. Parsing is lenient above the header, and strict once `is_strict` is set."""

    def __init__(self, path: Path, text: str, separator: str) -> None:
        self.is_strict = False
        self._path, self._separator, self._next_line = path, separator, 1
        self._lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))

    def __next__(self) -> tuple[int, list[str]]:
        line = self._next_line
        reader = csv.reader(
            self._lines, delimiter=self._separator, skipinitialspace=True, strict=self.is_strict
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(
                f"'{self._path}', line {line}: a quotation mark is unclosed or misplaced, or this "
                f"is not a CSV sheet ({error}). Fix the line."
            ) from None
        self._next_line += reader.line_num
        return line, cells


def _read_worksheets(path: Path) -> list[_Records]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        _check_byte_count(path, byte_count, MAX_WORKBOOK_BYTES)
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
        ):
            return _collect_records(path, workbook.worksheets)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl raise unrelated types.
        raise InputError(
            f"'{path}' cannot be read as xlsx ({error}). Check the path, or save it again."
        ) from None


def _collect_records(path: Path, worksheets: Sequence[Any]) -> list[_Records]:
    """Keep the non-empty rows. The limits are totals over all `worksheets`."""
    tables, row_count, character_count = [], 0, 0
    for worksheet in worksheets:
        worksheet.reset_dimensions()  # Some writers declare too few rows.
        records = []
        rows = worksheet.iter_rows(max_col=MAX_WORKBOOK_COLUMNS, values_only=True)
        for line, values in enumerate(rows, start=1):
            _check_row_count(path, row_count := row_count + 1, 2 * MAX_ROWS)
            if values.count(None) == len(values):
                continue
            cells = ["" if value is None else str(value) for value in values]
            while cells and not cells[-1]:
                cells.pop()
            character_count += len(cells) + sum(map(len, cells))
            _check_byte_count(path, character_count, MAX_WORKBOOK_BYTES)
            records.append((line, cells))
        tables.append(iter(records))
    return list(tables)


def _parse_rows(
    path: Path, headings: list[str], records: _Records, names: Mapping[str, str]
) -> Iterator[Row]:
    header = [names.get(_normalize_heading(heading)) for heading in headings]
    width = max(index for index, heading in enumerate(headings) if heading.strip()) + 1
    indices = {name: index for index, name in enumerate(header) if name}
    spellings = {name: _clean_cell(headings[index]) for name, index in indices.items()}
    pairs = list(zip(headings, header, strict=True))
    unknown = tuple(_clean_cell(heading) for heading, name in pairs if heading.strip() and not name)
    if repeated := next((name for name in indices if header.count(name) > 1), None):
        first, second, *_ = (heading for heading, name in pairs if name == repeated)
        raise InputError(
            f"'{path}' has two columns for {repeated}: {first!r} and {second!r}. Remove one."
        )
    is_csv = isinstance(records, _CsvRecords)
    if isinstance(records, _CsvRecords):
        records.is_strict = True  # Otherwise an unclosed quote would consume the rows below it.
    for line, values in records:
        cells = {
            name: _clean_cell(values[index]) if index < len(values) else ""
            for name, index in indices.items()
        }
        row = Row(path, line, cells, spellings, unknown, is_short=is_csv and len(values) < width)
        if is_csv and any(value.strip() for value in values[len(header) :]):
            raise row.make_error(
                "it has more cells than the header. Quote any value that contains a separator."
            )
        is_header = all(names.get(_normalize_heading(cell)) == name for name, cell in cells.items())
        if any(cells.values()) and not is_header:
            yield row


def _clean_cell(text: str) -> str:
    return escape_text(" ".join(text.split()))
