import csv
import json
import os
import stat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fedmaf_flwr.storage.files import write_atomically, write_csv, write_json, write_text

UNDECODABLE_NAME = b"M\xfcller".decode(errors="surrogateescape")


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_write_atomically_before_exit_keeps_previous_content(tmp_path):
    write_text(path := tmp_path / "new" / "file", "old")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


def test_write_atomically_interrupted_leaves_no_temporary_file(tmp_path):
    write_text(path := tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_write_atomically_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    path, calls = tmp_path / "file", []

    def record_fsync(descriptor):
        is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        calls.append({"is_directory": is_directory, "is_renamed": path.exists()})

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_text(path, "text")
    assert calls == [
        {"is_directory": False, "is_renamed": False},
        {"is_directory": True, "is_renamed": True},
    ]


def test_write_atomically_safetensors_file_gets_default_mode(tmp_path):
    with write_atomically(tmp_path / "weights") as temporary_path:
        save_file({"bias": np.ones(1)}, temporary_path)
    (tmp_path / "plain").touch()
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_write_text_longest_file_name_succeeds(tmp_path):
    write_text(path := tmp_path / ("n" * 255), "text")
    assert path.read_text() == "text"


def test_write_json_nan_raises_and_keeps_previous_content(tmp_path):
    write_json(path := tmp_path / "file", {"site": "Zürich"})
    with pytest.raises(ValueError, match="JSON"):
        write_json(path, {"auroc": float("nan")})
    assert json.loads(path.read_bytes()) == {"site": "Zürich"}


def test_writers_undecodable_name_write_escaped_utf8(tmp_path):
    write_text(tmp_path / "text", UNDECODABLE_NAME)
    write_json(tmp_path / "json", {UNDECODABLE_NAME: [UNDECODABLE_NAME]})
    write_csv(tmp_path / "csv", ["scan"], [{"scan": f"{UNDECODABLE_NAME}\x1b[2J"}])
    assert (tmp_path / "text").read_bytes() == rb"M\xfcller"
    assert json.loads((tmp_path / "json").read_bytes()) == {r"M\xfcller": [r"M\xfcller"]}
    assert read_rows(tmp_path / "csv")[1] == [r"M\xfcller\x1b[2J"]


def test_write_csv_cells_are_numbers_blanks_or_inert_text(tmp_path):
    cells = [-1.5, np.float64(0.1), np.int64(3), None, np.nan, np.float32("nan"), "=1+1", "a\rb"]
    write_csv(path := tmp_path / "file", "abcdefg@", [dict(zip("abcdefg@", cells, strict=True))])
    header, row = read_rows(path)
    assert header[-1] == "'@"
    assert row == ["-1.5", "0.1", "3", "", "", "", "'=1+1", "a\nb"]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(text=st.text('a é,"\n='), number=st.floats(allow_nan=False))
def test_write_csv_text_and_floats_round_trip_exactly(tmp_path_factory, text, number):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    write_csv(path, ["text", "number"], [{"number": number, "text": f"x{text}"}])
    _, (actual_text, actual_number) = read_rows(path)
    assert actual_text == f"x{text}"
    assert float(actual_number) == number
