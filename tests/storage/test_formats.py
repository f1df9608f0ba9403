import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.formats import StoredFormat, read_json, read_toml, read_yaml


class Ledger(BaseModel):
    format: int
    step_count: int


def rename_steps(document):
    return {"step_count": document["steps"]}


def double_step_count(document):
    return {"step_count": 2 * document["step_count"]}


LEDGER_FORMAT = StoredFormat("ledger", migrations=(rename_steps, double_step_count))
ALIAS_EXPANSION = "a0: &a0 {x: 1}\n" + "".join(
    f"a{level}: &a{level} {{<<: [{', '.join([f'*a{level - 1}'] * 9)}]}}\n" for level in range(1, 12)
)


@pytest.mark.parametrize(
    "document",
    [{"format": 1, "steps": 3}, {"format": 2, "step_count": 3}, {"format": 3, "step_count": 6}],
)
def test_stored_format_read_each_version_applies_remaining_migrations(tmp_path, document):
    (path := tmp_path / "ledger.json").write_text(json.dumps(document))
    assert LEDGER_FORMAT.read_file(path, Ledger) == Ledger(format=3, step_count=6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 4}', "format 4.*up to 3. Upgrade"),
        ('{"format": true}', "no valid ledger format version. Restore"),
        ("[]", "no valid ledger format version. Restore"),
        ('{"format": 1}', "does not match ledger format 1.*steps.*Restore"),
        ('{"format": 3, "step_count": "many"}', "step_count: .*integer.*Restore"),
        ('{"format": 3', "not valid JSON.*Restore"),
        (None, "cannot be read: No such file.*Restore"),
    ],
)
def test_stored_format_read_invalid_file_names_cause_and_remedy(tmp_path, content, message):
    if content:
        (tmp_path / "ledger.json").write_text(content)
    with pytest.raises(InputError, match=message):
        LEDGER_FORMAT.read_file(tmp_path / "ledger.json", Ledger, "Restore it.")


@pytest.mark.parametrize(
    ("read_document", "content", "message"),
    [
        (read_json, "[" * 40 + "]" * 40, "nested"),
        (read_json, "[" * 10**6, "nested"),
        (read_json, "1" * 10**5, "not valid JSON"),
        (read_toml, "a = " + "[" * 50_000, "nested"),
        (read_toml, "a." * 50_000 + "a = 1", "nested"),
        (read_toml, "#" * 200_000, "larger than"),
        (read_yaml, "[" * 50_000, "nested"),
        (read_yaml, "&a [*a]", "nested"),
        (read_yaml, ALIAS_EXPANSION, "expands to more than"),
        (read_yaml, "#" * 200_000, "larger than"),
    ],
    ids=range(10),
)
def test_readers_input_past_limit_raise_input_error(tmp_path, read_document, content, message):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InputError, match=message):
        read_document(tmp_path / "file")


def test_read_json_endless_file_stops_at_limit():
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        read_json(Path("/dev/zero"), max_bytes=1000)


@pytest.mark.parametrize(
    ("read_document", "content"),
    [(read_json, '{"a": ["é"]}'), (read_toml, 'a = ["é"]'), (read_yaml, "a: [é]")],
)
def test_readers_byte_order_mark_is_accepted(tmp_path, read_document, content):
    (tmp_path / "file").write_text(content, encoding="utf-8-sig")
    assert read_document(tmp_path / "file") == {"a": ["é"]}
