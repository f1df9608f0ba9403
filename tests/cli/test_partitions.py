import json
import os

import pandas as pd
import pytest
from ct_ich_layout import write_ct_ich

from fedmaf_flwr.cli.main import main
from fedmaf_flwr.storage.ownership import MANIFEST_FILE

RESULT_FILES = ("split.json", "table3.csv", "table4.csv")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_ct_ich(tmp_path_factory.mktemp("ct-ich"))


@pytest.fixture
def run_partitions(data_directory, tmp_path):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as raised:
            main(["partitions", "--data", str(data_directory), "--out", str(tmp_path), *arguments])
        return raised.value.code

    return run_command


def read_results(directory):
    return {name: (directory / name).read_bytes() for name in RESULT_FILES}


def test_partitions_writes_tables_that_match_split(run_partitions, tmp_path, capsys):
    assert run_partitions("sites=3") == 0
    assert "Table 4" in capsys.readouterr().out
    split = json.loads((tmp_path / "split.json").read_text())
    parts, sites = (pd.read_csv(tmp_path / f"table{number}.csv") for number in (3, 4))
    assert list(parts["patients"]) == [len(split[part]) for part in parts["part"]] == [8, 2, 2]
    assert list(sites["patients"]) == [len(patients) for patients in split["sites"].values()]


@pytest.mark.parametrize("change", ["sites=2", "missing_metadata=0"])
@pytest.mark.parametrize("is_release_0_1", [False, True])
def test_partitions_different_results_need_force(run_partitions, tmp_path, change, is_release_0_1):
    assert run_partitions("sites=3") == run_partitions("sites=3") == 0
    original = read_results(tmp_path)
    if is_release_0_1:
        (tmp_path / MANIFEST_FILE).unlink()
    overrides = [change] if change.startswith("sites") else ["sites=3", change]
    assert run_partitions(*overrides) == 2
    assert read_results(tmp_path) == original
    assert run_partitions(*overrides, "--force") == 0
    assert read_results(tmp_path) != original


@pytest.mark.parametrize("name", RESULT_FILES)
def test_partitions_never_replaces_file_of_user(run_partitions, tmp_path, name):
    (tmp_path / name).write_text("my own table")
    assert run_partitions() == run_partitions("--force") == 2
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith(".")] == [name]
    assert (tmp_path / name).read_text() == "my own table"


@pytest.mark.parametrize("name", RESULT_FILES)
@pytest.mark.parametrize("is_release_0_1", [False, True])
def test_partitions_never_replaces_edited_result(run_partitions, tmp_path, name, is_release_0_1):
    assert run_partitions("sites=3") == 0
    with (path := tmp_path / name).open("a") as file:
        file.write("\n")
    os.utime(path, (path.stat().st_mtime + 60,) * 2)
    if is_release_0_1:
        (tmp_path / MANIFEST_FILE).unlink()
    edited = read_results(tmp_path)
    assert run_partitions("sites=2", "--force") == 2
    assert read_results(tmp_path) == edited


def test_partitions_repeated_data_makes_sites_named_after_links(
    run_partitions, data_directory, tmp_path, tmp_path_factory
):
    other = write_ct_ich(tmp_path_factory.mktemp("other"), patients=4, slices=4, seed=1)
    (link := tmp_path_factory.mktemp("links") / "south").symlink_to(other)
    assert run_partitions("--data", str(link)) == 0
    sites = json.loads((tmp_path / "split.json").read_text())["sites"]
    assert {name: len(ids) for name, ids in sites.items()} == {data_directory.name: 8, "south": 2}
