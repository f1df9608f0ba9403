import csv
import io
import os
import tracemalloc
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.styles import Font

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io import spreadsheet
from fedmaf_flwr.image_io.spreadsheet import read_sheet

COLUMNS = {"first": (), "second": ()}


def create_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in (list(COLUMNS), *rows):
        workbook.active.append(row)
    return workbook


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    rows=st.lists(st.tuples(*[st.text('ab1é,;|"', min_size=2)] * 2), max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_read_sheet_inverts_csv_writer(tmp_path_factory, rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("First", "Second"), *rows])
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(text.getvalue().encode())
    assert [tuple(row.cells.values()) for row in read_sheet(path, COLUMNS)] == rows


def test_read_sheet_other_encoding_is_rejected_with_remedy(tmp_path):
    (path := tmp_path / "sheet.csv").write_text("first,second\n1,2\n", encoding="utf-16")
    with pytest.raises(InputError, match="Save it again as UTF-8"):
        read_sheet(path, COLUMNS)


def test_read_sheet_named_pipe_is_rejected(tmp_path):
    os.mkfifo(path := tmp_path / "sheet.csv")
    with pytest.raises(InputError, match="not a regular file"):
        read_sheet(path, COLUMNS)


def test_read_sheet_too_many_lines_is_rejected(tmp_path):
    (path := tmp_path / "sheet.csv").write_text("first,second" + "\n" * (spreadsheet.MAX_ROWS + 1))
    with pytest.raises(InputError, match="over 1,048,576 rows"):
        read_sheet(path, COLUMNS)


def test_read_sheet_styled_last_column_uses_little_memory(tmp_path):
    workbook = create_workbook([["a", "b"]])
    for line in range(1, 301):
        workbook.active.cell(line, 16384).font = Font(bold=True)
    workbook.save(path := tmp_path / "sheet.xlsx")
    tracemalloc.start()
    rows = read_sheet(path, COLUMNS)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [row.cells for row in rows] == [{"first": "a", "second": "b"}]
    assert peak_bytes < 10**7  # Rows that are padded to the styled cell take 39 MB.


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [(b'r="2"', b'r="2000000000"', "rows"), (b"<v>7</v>", b"<v>7</v>" + b" " * 10**5, "bytes")],
    ids=["row index", "unpacked size"],
)
def test_read_sheet_expanding_workbook_is_rejected(
    tmp_path, monkeypatch, original, replacement, message
):
    monkeypatch.setattr(spreadsheet, "MAX_ROWS", 1000)
    monkeypatch.setattr(spreadsheet, "MAX_WORKBOOK_BYTES", 10**5)
    create_workbook([[7, 8]]).save(buffer := io.BytesIO())
    path = tmp_path / "sheet.xlsx"
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(original, replacement))
    with pytest.raises(InputError, match=f"over .* {message}"):
        read_sheet(path, COLUMNS)
