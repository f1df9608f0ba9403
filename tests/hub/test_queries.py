import json

import pandas as pd
import pytest
from deployment_fixture import MARKER, SITES, SLICE_COUNT, run_command
from flwr.app import Message

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.hub.queries import SiteQuery, describe_sites, evaluate_at_sites


@pytest.fixture
def query(grid):
    return SiteQuery(grid, (), load_config(demo=True))


def read_results(directory):
    page = (directory / "report.html").read_text()
    summary_text = (directory / "summary.json").read_text()
    assert MARKER not in page + summary_text
    return json.loads(summary_text), page


def test_describe_sites_policies_differ_gives_allowed_counts(grid, query, tmp_path):
    grid.deployment.set_policy("south", min_cell_patients=5)
    grid.deployment.set_policy("west", privacy="patient", epsilon=8.0)
    describe_sites(query, tmp_path / "sites", force=False)

    summary, page = read_results(tmp_path / "sites")
    sheet = pd.read_csv(grid.deployment.get_data_directory("north") / "labels.csv")
    north, south = summary["sites"]["north"], summary["sites"]["south"]
    assert north["counts"]["slices"] == len(sheet) * SLICE_COUNT
    assert north["counts"]["positive_patients"] == (sheet["subtype"] != "none").sum()
    assert sum(north["intensity_histogram"]) == pytest.approx(1, abs=0.01)
    peak_bin = north["intensity_histogram"].index(max(north["intensity_histogram"]))
    assert 20 <= summary["hu_bin_edges"][peak_bin] <= 44, "brain tissue"
    # Of 8 patients, either a count or its complement is below 5.
    assert south["counts"]["positive_patients"] is None
    assert south["counts"]["positive_slices"] is None
    assert set(south["subtype_patients"].values()) <= {None, 0}
    assert "suppressed" in page
    assert "Site west gave no statistics (declined" in summary["notes"][0]


def test_describe_sites_no_site_answers_writes_nothing(grid, query, tmp_path):
    grid.offline = set(SITES)
    with pytest.raises(InputError, match="No site answered"):
        describe_sites(query, tmp_path / "sites", force=False)
    assert not (tmp_path / "sites/summary.json").exists()


@pytest.mark.slow
def test_evaluate_at_sites_trained_model_scores_test_parts_only(grid, query, tmp_path):
    deployment = grid.deployment
    deployment.set_policy("west", share_test_metrics=False)
    run_summary = grid.run_training("score_test=true")
    assert run_summary["test_by_site"].keys() == {"north", "south"}
    assert any("Site west gave no test metrics" in note for note in run_summary["notes"])

    model, site = deployment.get_run_directory("run") / "model", deployment.root / "north"
    run_command("site", "evaluate", site, model, "--out", tmp_path / "local")
    partition = pd.read_csv(deployment.root / "partition.csv")
    expected_patients = set(partition.query("site == 'north' and part == 'test'")["patient"])
    assert set(pd.read_csv(tmp_path / "local/predictions.csv")["patient"]) == expected_patients
    local = json.loads((tmp_path / "local/summary.json").read_text())["test"]

    def corrupt_south(name, message, call_site):
        content = protocol.build_content('{"endpoints": {"stage1": {"counts": 1}}}', {})
        return Message(content, reply_to=message) if name == "south" else call_site(message)

    grid.intercept = corrupt_south
    evaluate_at_sites(query, model, tmp_path / "scores", force=False)
    summary, page = read_results(tmp_path / "scores")
    assert summary["test_by_site"] == {"north": run_summary["test_by_site"]["north"]}
    assert summary["test_by_site"]["north"]["stage1"]["counts"] == local["stage1"]["counts"]
    assert "Site south gave no test metrics (malformed" in page
