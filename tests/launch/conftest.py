import json
from types import SimpleNamespace

import pytest
from processes import STATEFUL_OVERRIDES, start_simulation


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """An uninterrupted run of the command."""
    run_directory = tmp_path_factory.mktemp("reference")
    with start_simulation(run_directory, *STATEFUL_OVERRIDES) as simulation:
        exit_status, output = simulation.wait_for_exit()
        assert exit_status == 0, output
        return SimpleNamespace(
            directory=run_directory,
            output=output,
            descendants=simulation.descendants,
            surviving_descendants=simulation.list_descendants(),
            digest=json.loads((run_directory / "summary.json").read_text())["weights_sha256"],
        )
