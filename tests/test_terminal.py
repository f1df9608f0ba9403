import io
import sys

import pytest
from rich.table import Table

from fedmaf_flwr.terminal import configure_standard_streams, create_console
from fedmaf_flwr.text import escape_text


def redirect_stdout(monkeypatch, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    return stream.buffer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Zürich 頭", "Zürich 頭"),
        ("a\x1b]0;title\x07", r"a\x1b]0;title\x07"),
        ("a\r\nb\x9b", r"a\x0d\x0ab\x9b"),
        ("M\udcfcller", r"M\xfcller"),
        ("a\u202egnp.exe", r"a\u202egnp.exe"),
    ],
)
def test_escape_text_unprintable_characters_become_visible(text, expected):
    assert escape_text(text) == expected


def test_console_control_characters_in_lines_and_tables_are_escaped(monkeypatch):
    output = redirect_stdout(monkeypatch, "utf-8")
    table = Table("scan")
    table.add_row("b\x1b[2J\udcfc")
    create_console().print("[red]a\x1b[2J\udcfc", table)
    assert rb"[red]a\x1b[2J\xfc" in output.getvalue()
    assert rb"b\x1b[2J\xfc" in output.getvalue()
    assert b"\x1b" not in output.getvalue()


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("latin-1", b"epsilon = 8 \xb1 1 \\u982d\n"), ("ascii", b"epsilon = 8 +/- 1 \\u982d\n")],
)
def test_console_and_print_unencodable_characters_are_transliterated(
    monkeypatch, encoding, expected
):
    output = redirect_stdout(monkeypatch, encoding)
    create_console().print("ε = 8 ± 1 頭")
    configure_standard_streams()
    print("ε = 8 ± 1 頭")
    assert output.getvalue() == expected * 2
