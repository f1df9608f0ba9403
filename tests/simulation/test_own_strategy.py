import re
from pathlib import Path

import pandas as pd
import pytest
from simulator import Simulator

from fedmaf_flwr.cli.main import main
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation.contract import CLAUSES
from fedmaf_flwr.server.checkpoint import read_checkpoint

PAGE = (Path(__file__).parents[2] / "docs" / "own-strategy.md").read_text(encoding="utf-8")


@pytest.fixture
def config_dir(tmp_path):
    """The files that the page shows."""
    for name, text in re.findall(r"`(mine/[\w/.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / "mine"


@pytest.mark.parametrize("command", re.findall(r"^fedmaf (contract .*)", PAGE, re.MULTILINE))
def test_contract_documented_example_passes(config_dir, monkeypatch, capsys, command):
    monkeypatch.chdir(config_dir.parent)
    with pytest.raises(SystemExit) as caught:
        main(command.split())
    assert caught.value.code == 0
    assert capsys.readouterr().out.count("ok ") == len(CLAUSES)


@pytest.mark.slow
def test_simulate_documented_example_trains_and_resumes(config_dir, simulate, tmp_path):
    overrides = re.search(r"^fedmaf simulate .* (strategy=.*)", PAGE, re.MULTILINE)[1].split()
    expected = Simulator(tmp_path / "other")(*overrides, "rounds=2", config_dir=config_dir)
    simulate(*overrides, config_dir=config_dir)
    resumed = simulate(*overrides, "rounds=2", config_dir=config_dir)
    assert resumed.weights_sha256 == expected.weights_sha256
    assert list(read_checkpoint(simulate.run_directory).state) == ["velocity"]
    assert pd.read_csv(simulate.run_directory / "sites.csv").weight.sum() == pytest.approx(2)
    assert "fedavgm" in resumed.report.read_text(encoding="utf-8")

    with (config_dir / "fedavgm.py").open("a") as file:
        file.write("EDITED = True\n")
    with pytest.raises(InputError, match="the strategy's code has changed"):
        simulate(*overrides, "rounds=2", config_dir=config_dir)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def broken(:", "SyntaxError"),
        ("", "has no attribute 'FedAvgM'"),
        ("class FedAvgM: pass", "Extend FederatedStrategy"),
        ("from strategies.fedavg import FedAvg as FedAvgM", "'strategy.momentum' is not a setting"),
    ],
)
def test_load_strategy_faulty_file_raises_input_error(config_dir, simulate, code, message):
    (config_dir / "fedavgm.py").write_text(code)
    with pytest.raises(InputError, match=message):
        simulate("strategy=fedavgm", config_dir=config_dir)
