import pytest

from fedmaf_flwr.cli.main import main
from fedmaf_flwr.study import execution


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["study", *map(str, arguments)])
    return exit_info.value.code or 0


def test_study_list_shows_built_in_and_own_studies_as_printable_text(study, capsys):
    study.define_study("own", 'title: "\\e[2J"\nrows: {a: {}}')
    assert run_command("list", "--config-dir", study.config_dir) == 0
    titles = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert {"core", "hospitals", "robustness"} <= titles.keys()
    assert titles["own"] == r"\x1b[2J"


def test_study_run_repeated_data_option_passes_every_data_set(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(execution, "run_study", lambda name, paths, *_, **__: calls.append(paths))
    north, south = tmp_path / "north", tmp_path / "south"
    assert run_command("run", "hospitals", "--data", north, "--data", south, "--out", tmp_path) == 0
    assert calls == [(north, south)]


def test_study_tables_without_a_study_is_refused_and_writes_nothing(tmp_path, capsys):
    assert run_command("tables", "--out", tmp_path / "typo") == 2
    assert "Check --out" in capsys.readouterr().err
    assert not (tmp_path / "typo").exists()
