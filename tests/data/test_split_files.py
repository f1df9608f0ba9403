import json

import pytest
from data.builders import SCANS

from fedmaf_flwr.data.split import describe_patients
from fedmaf_flwr.data.split_files import read_partition_file, read_site_parts, read_split_file
from fedmaf_flwr.errors import InputError

PATIENTS = describe_patients(SCANS)
SHEET = "patient,site,part\n1,North,train\n2,north,val\n3,South,Train\n4,,test\n50,South,train\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(text):
        (path := tmp_path / "file").write_text(text, encoding="utf-8")
        return path

    return write_text


def format_split(train_list):
    return f'{{"train": {train_list}, "validation": [], "test": []}}'


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test": ["001"]}, "repeats patient '001', under train and under test"),
        ({"train": [1, 1]}, "repeats patient '1'"),
        ({"test": [999]}, "patient '999' under test, who is not in the data"),
        ({"test": [None]}, "not in the data"),
        ({"test": [[3]]}, r"\[3\] under test, which is not a patient id"),
        ({"test": "3"}, "no list called 'test'"),
        ({"format": 2}, "format 2.*Upgrade"),
        ({"format": "1"}, "format"),
    ],
)
def test_read_split_file_invalid_content_raises(write_file, changes, message):
    content = {"train": [1], "validation": [2], "test": [3]} | changes
    with pytest.raises(InputError, match=message):
        read_split_file(write_file(json.dumps(content)), PATIENTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "JSON"), ("[1]", "no list"), ('{"test": [1], "test": [2]}', "'test' twice")],
)
def test_read_split_file_other_structure_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_split_file(write_file(text), PATIENTS)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 1_000_000,
        format_split("[" * 20_000 + "]" * 20_000),
        format_split("[" + "9" * 100_000 + "]"),
        format_split('["' + "9" * 1_000_000 + '"]'),
        format_split('["1e999999999"]'),
    ],
    ids=["unclosed nesting", "nested id", "long number", "long string", "large exponent"],
)
def test_read_split_file_extreme_content_raises_short_message(write_file, text):
    with pytest.raises(InputError) as raised:
        read_split_file(write_file(text), PATIENTS)
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize("read_file", [read_split_file, read_partition_file])
def test_file_readers_oversized_file_raises_before_reading(tmp_path, read_file):
    with (path := tmp_path / "file").open("wb") as file:
        file.truncate(2**33)  # Sparse.
    with pytest.raises(InputError, match=r"[0-9] (bytes|MB)"):
        read_file(path, PATIENTS)


@pytest.mark.parametrize("read_file", [read_split_file, read_partition_file])
def test_file_readers_missing_file_raises(tmp_path, read_file):
    with pytest.raises(InputError, match="absent' cannot be read"):
        read_file(tmp_path / "absent", PATIENTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHEET + "999,North,train\n", "line 7: patient '999' is not in the data"),
        (SHEET + "001,South,train\n", "patient '001' a different site or part"),
        (SHEET + "001,North,test\n", "patient '001' a different site or part"),
        (SHEET + "6,,train\n", "line 7: site is empty"),
        (SHEET + "6,NaN,train\n", "line 7: site is 'NaN'"),
        (SHEET + "6,North\u200b,train\n", "invisible character"),
        (SHEET + "6,North,\n", "line 7: part is empty"),
        (SHEET + "6,North,dev\n", "line 7: part is 'dev'"),
        ("patient\n1\n", "no column for: site"),
    ],
)
def test_read_partition_file_invalid_row_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_partition_file(write_file(text), PATIENTS)


def test_read_site_parts_shared_sheet_returns_own_rows(write_file):
    path = write_file(SHEET)
    assert read_site_parts(path, PATIENTS, "NORTH") == {"001": "train", "002": "validation"}
    with pytest.raises(InputError, match="no rows for site 'East'"):
        read_site_parts(path, PATIENTS, "East")
