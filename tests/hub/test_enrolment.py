import pandas as pd
import pytest

from fedmaf_flwr.errors import InputError


@pytest.mark.slow
def test_run_on_hub_site_offline_starts_at_quorum_and_admits_it_later(grid):
    def connect_west_in_round_1(site, message, call_site):
        if message.metadata.message_type == "train":
            grid.offline.clear()
        return call_site(message)

    grid.offline, grid.intercept = {"west"}, connect_west_in_round_1
    summary = grid.run_training("rounds=2")
    assert "Site west joined at round 2." in summary["notes"]
    assert summary["data"]["patients"] == 12
    assert summary["validation_by_site"].keys() >= {"north", "south"}

    assert grid.run_training("rounds=3")["rounds_run"] == 3
    rounds = pd.read_csv(grid.deployment.get_run_directory("run") / "rounds.csv")
    assert list(rounds["sites_used"]) == [2, 3, 3]


def test_run_on_hub_quorum_out_of_reach_fails_without_waiting(grid):
    grid.offline = {"west"}
    for name in ("north", "south"):
        grid.deployment.set_policy(name, fewest_patients=50)
    with pytest.raises(InputError, match=r"(?s)0 of 3 sites accept.*west was offline"):
        grid.run_training()


def test_run_on_hub_quorum_needs_offline_site_waits_for_timeout(grid):
    grid.offline = {"south", "west"}
    grid.deployment.sites = ("south", "west")
    with pytest.raises(InputError, match=r"did not connect within 0.2 s"):
        grid.run_training("site_timeout=0.2")
