"""Atomic writers: a file has its previous or its new content, whatever interrupts the write."""

import csv
import hashlib
import io
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any

from fedmaf_flwr.text import SURROGATE_PATTERN, escape_character, escape_multiline_text

TEMPORARY_SUFFIX = ".partial"
JOURNAL_FILE = ".fedmaf-journal"
_MAX_JOURNAL_DEPTH = 3  # As in site_models/SITE/model.json.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\n")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` once its content is flushed to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is truncated so that the temporary name fits wherever `path` does.
    temporary_path = path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        yield temporary_path
        temporary_path.chmod(mode)  # safetensors replaces the file with one of mode 0600.
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        _append_journal_entry(path, temporary_path)
        temporary_path.replace(path)
        sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_journal(directory: Path, name_pattern: str) -> None:
    """Make `write_atomically`, in any process, log the digests of the files in `directory` whose
    relative names match `name_pattern`."""
    write_text(directory / JOURNAL_FILE, f"{name_pattern}\n")


def read_journal_digests(directory: Path) -> set[str]:
    """Return the digests that were logged since `create_journal` was called for `directory`."""
    try:
        return set((directory / JOURNAL_FILE).read_text("ascii", "replace").splitlines()[1:])
    except FileNotFoundError:
        return set()


def _append_journal_entry(path: Path, temporary_path: Path) -> None:
    for directory in path.parents[:_MAX_JOURNAL_DEPTH]:
        journal_path = directory / JOURNAL_FILE
        # A shared parent, such as /tmp, may hold another account's journal.
        if journal_path.is_file() and journal_path.lstat().st_uid == temporary_path.stat().st_uid:
            name_pattern = journal_path.read_text("ascii", "replace").partition("\n")[0]
            if re.fullmatch(name_pattern, path.relative_to(directory).as_posix()):
                with journal_path.open("a", encoding="ascii") as file:
                    file.write(f"{compute_file_digest(temporary_path)}\n")
                    file.flush()
                    os.fsync(file.fileno())
            return


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory`, so that a power failure cannot undo a rename."""
    with suppress(OSError):  # Some network file systems do not support it.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, with undecodable file name bytes escaped."""
    encodable_text = SURROGATE_PATTERN.sub(lambda match: escape_character(match[0]), text)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(encodable_text, encoding="utf-8", newline="")


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as strict JSON. Raises ValueError for NaN and infinity."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    # Inside a JSON string, the backslash of the escape must itself be escaped.
    text = SURROGATE_PATTERN.sub(lambda match: "\\" + escape_character(match[0]), text)
    write_text(path, text + "\n")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[Any, object]]) -> None:
    """Write the `columns` of `rows` to `path`. No cell is a formula to a spreadsheet."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row[column]) for column in columns] for row in rows)
    write_text(path, buffer.getvalue())


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        text = escape_multiline_text(re.sub("\r\n?", "\n", value))
        return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text
    return None if isinstance(value, Real) and math.isnan(value) else value
