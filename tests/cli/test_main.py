import io
import json
import subprocess
import sys
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
import typer
from ct_ich_layout import write_ct_ich

from fedmaf_flwr.api import simulation
from fedmaf_flwr.cli.main import app, main

SMALL_PHANTOM = ("phantom.patients=14", "phantom.slices=4", "phantom.size=64")


def list_commands(command, names=()):
    yield names, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, (*names, name))


COMMANDS = dict(list_commands(typer.main.get_command(app)))


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        simulation, "prestart_runtime", lambda *_: nullcontext(lambda *_: pytest.fail("It trained"))
    )

    def run_main(*arguments):
        with pytest.raises(SystemExit) as raised:
            main(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, raised.value.code, *capsys.readouterr())

    return run_main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "nowhere' does not exist"),
        (["--data", "a\x1b[2J\udcfc"], r"a\x1b[2J\xfc' does not exist"),
        (["--data", "~nobody-here/ct"], "Write the path in full"),
        (["--labels", "a.csv", "labels=b.csv"], "'labels' is given twice"),
        (["without=pass1", "without=pass2"], "without=pass1,pass2"),
        (["roundz=3"], "Did you mean 'rounds'?"),
        (["strategy=fedmav"], "'strategy=fedmav' is not known"),
        (["rounds=-1"], "'rounds=-1'"),
        (["alpha=0"], "'alpha=0'"),
        (["image_size=7"], "'image_size=7' cannot be used: it must be a multiple of 32 from 64"),
        (["sites=50"], "'sites=50' is more than"),
        (["strategy.beta=-1"], "'strategy.beta=-1'"),
        (["strategy=fedavg", "strategy.mu=1"], "strategy=fedavg has no options"),
        (["pretrained=absent.safetensors"], "pretrained=false"),
        pytest.param(
            ["device=cuda"],
            "'device=cuda' cannot be used",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
    ids=ascii,
)
def test_simulate_invalid_input_prints_one_line_and_writes_nothing(
    run_command, tmp_path, arguments, message
):
    result = run_command("simulate", "--out", "runs/new", *SMALL_PHANTOM, *arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_simulate_truncated_image_is_named_before_training(run_command, tmp_path):
    image_path = next(write_ct_ich(tmp_path / "data").rglob("bone/2.jpg"))
    image_path.write_bytes(image_path.read_bytes()[:400])
    result = run_command("simulate", "--data", "data", "--out", "run", "recipe=demo")
    assert result.returncode == 2
    assert "/".join(image_path.parts[-3:]) in result.stderr


def test_simulate_data_without_out_is_refused(run_command):
    result = run_command("simulate", "--data", "data")
    assert result.returncode == 2
    assert "--out" in result.stderr


def test_partitions_writes_tables_and_keeps_different_split(run_command, tmp_path):
    arguments = ("partitions", "--out", "tables", *SMALL_PHANTOM)
    result = run_command(*arguments, "sites=3")
    assert result.returncode == 0
    assert "Table 4" in result.stdout
    assert "synthetic" in result.stdout
    split = json.loads((tmp_path / "tables" / "split.json").read_text())
    parts, sites = (pd.read_csv(tmp_path / "tables" / f"table{number}.csv") for number in (3, 4))
    assert list(parts.patients) == [len(split[part]) for part in parts.part] == [10, 2, 2]
    assert list(sites.patients) == [len(patients) for patients in split["sites"].values()]

    assert run_command(*arguments, "sites=3").returncode == 0
    assert run_command(*arguments, "sites=2").returncode == 2
    assert run_command(*arguments, "sites=2", "--force").returncode == 0


@pytest.mark.parametrize("names", COMMANDS, ids=" ".join)
def test_main_repeated_single_valued_option_is_refused(run_command, names):
    for parameter in COMMANDS[names].params:
        if parameter.param_type_name == "option" and not (parameter.is_flag or parameter.multiple):
            option = parameter.opts[0]
            result = run_command(*names, option, "1", f"{option}=2")
            assert result.returncode == 2
            assert f"{option} is given 2 times" in result.stderr
    assert run_command(*names, "--help", "--help").returncode == 0


@pytest.mark.parametrize("encoding", ["latin-1", "ascii"])
def test_main_help_in_legacy_locale_succeeds(monkeypatch, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    with pytest.raises(SystemExit) as raised:
        main(["privacy", "--help"])
    assert raised.value.code == 0
    assert b"of a plan" in stream.buffer.getvalue()


@pytest.mark.slow
def test_entry_points_import_heavy_libraries_only_when_needed():
    script = """
import sys
LIBRARIES = {"cli.main": "numpy flwr", "api": "torch pandas", "server_app": "torch"}
for name, libraries in LIBRARIES.items():
    __import__(f"fedmaf_flwr.{name}")
    print(sorted(set(libraries.split()) & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]"] * 3
