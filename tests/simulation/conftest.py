import shutil

import pytest
from simulator import Simulator


@pytest.fixture
def simulate(tmp_path):
    return Simulator(tmp_path / "run")


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """A finished run of two rounds, which tests must not modify."""
    simulator = Simulator(tmp_path_factory.mktemp("reference"))
    simulator.result = simulator("rounds=2")
    return simulator


@pytest.fixture
def copied_run(simulate, reference_run):
    """A copy of the reference run, which a test may modify."""
    shutil.copytree(reference_run.run_directory, simulate.run_directory)
    return simulate
