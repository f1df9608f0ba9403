import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from toy import CURVATURES, SLICE_COUNTS, STRATEGY_NAMES, TARGETS, ToyRun, build_validation_counts

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation.site_info import compute_required_count
from fedmaf_flwr.server import checkpoint
from fedmaf_flwr.server.model_selection import RoundValidation


def test_scaffold_heterogeneous_sites_reaches_optimum_unlike_fedavg(tmp_path):
    weights = [SLICE_COUNTS[site] * CURVATURES[site] for site in SLICE_COUNTS]
    optimum = np.average(list(TARGETS.values()), axis=0, weights=weights)
    scaffold, fedavg = (
        ToyRun(tmp_path / name).run_rounds(f"strategy={name}", "rounds=25").model[:3]
        for name in ("scaffold", "fedavg")
    )
    assert_allclose(scaffold, optimum, atol=1e-4)
    assert np.abs(fedavg - optimum).max() > 0.2


def test_fedprox_mu_0_and_fedmaf_beta_0_equal_fedavg(tmp_path):
    def train_model(*overrides):
        return ToyRun(tmp_path / overrides[-1]).run_rounds("rounds=2", *overrides).model

    fedavg = train_model("strategy=fedavg")
    assert_array_equal(train_model("strategy=fedprox", "strategy.mu=0"), fedavg)
    assert (train_model("strategy=fedprox", "strategy.mu=1") != fedavg).any()
    assert_allclose(train_model("strategy=fedmaf", "strategy.beta=0"), fedavg, rtol=1e-6)


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_round_loop_extended_run_equals_uninterrupted_run(tmp_path, name):
    overrides, ranks = (f"strategy={name}", "site_fraction=0.6"), {1: 3, 2: 1, 3: 2, 4: 4, 5: 1}
    reference_run, extended_run = ToyRun(tmp_path / "a", ranks), ToyRun(tmp_path / "b", ranks)
    expected = reference_run.run_rounds(*overrides, "rounds=5")
    for round_count in (2, 5):
        actual = extended_run.run_rounds(*overrides, f"rounds={round_count}")
    assert {request.round for request in extended_run.grid.requests if request.rule} == {3, 4, 5}
    assert_array_equal(actual.model, expected.model)
    assert_array_equal(actual.best_model, expected.best_model)
    assert actual.progress.final_evaluation.best_round == 2
    for table in ("rounds", "sites"):
        assert_frame_equal(
            extended_run.read_table(table).drop(columns="seconds"),
            reference_run.read_table(table).drop(columns="seconds"),
        )


def test_round_loop_early_stopping_keeps_best_round(tmp_path):
    run = ToyRun(tmp_path / "stopped", {1: 4, 2: 1, 3: 2, 4: 1, 5: 0})
    stopped = run.run_rounds("rounds=9", "patience=2")
    assert len(stopped.progress.rounds) == 4
    assert stopped.progress.final_evaluation.best_round == 2
    assert_array_equal(stopped.get_model(2), ToyRun(tmp_path / "two").run_rounds("rounds=2").model)
    precisions = run.read_table("rounds").validation_average_precision
    assert_allclose(precisions, [1 / 5, 1 / 2, 1 / 3, 1 / 2])

    run.run_rounds("rounds=20", "patience=2")
    assert run.grid.requests == []


def test_round_loop_last_round_best_is_selected(tmp_path):
    final = ToyRun(tmp_path, {3: 0}).run_rounds("rounds=3").progress.final_evaluation
    assert final.best_round == 3
    assert 0.81 < final.thresholds.stage1 < 0.9  # Between the positive and the next slice.
    assert final.client_accuracy == dict.fromkeys(SLICE_COUNTS, 0.75)


def test_is_better_than_missing_site_compares_common_sites():
    def validate_round(**ranks):
        counts = {site: build_validation_counts(rank) for site, rank in ranks.items()}
        return RoundValidation(round=1, counts=counts)

    best = validate_round(easy=1, hard=9)
    assert not validate_round(easy=2).is_better_than(best)
    assert validate_round(easy=0).is_better_than(best)
    assert not validate_round(other=0).is_better_than(best)


def test_round_loop_unsampled_site_still_validates(tmp_path):
    run = ToyRun(tmp_path)
    run.run_rounds("rounds=6", "site_fraction=0.5")
    sites = run.read_table("sites")
    statuses = sites[sites["round"] > 1].groupby("round").status.agg(sorted)
    assert list(statuses) == [["scored only", "used", "used"]] * 5
    assert set(sites[sites.status == "used"].site) == set(SLICE_COUNTS)
    assert_allclose(sites.groupby("round").share.sum(), 1)


def test_round_loop_sends_largest_site_first_and_counts_bytes(tmp_path):
    run = ToyRun(tmp_path)
    run.run_rounds("rounds=1", "strategy=scaffold")
    requests = run.grid.requests[:3]
    assert [request.site for request in requests] == ["c", "b", "a"]
    json_bytes = sum(len(request.model_dump_json()) for request in requests)
    row = run.read_table("rounds").iloc[0]
    assert 0 <= row.bytes_down - json_bytes - 3 * 4 * (4 + 3) < 100  # Flower counts the keys too.
    assert row.train_slices == 600
    assert row.train_loss == pytest.approx(1050 / 600)


def test_write_checkpoint_full_disk_keeps_last_checkpoint(tmp_path, monkeypatch):
    run = ToyRun(tmp_path)
    expected = run.run_rounds("rounds=2")

    def write_partially(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", write_partially)
    with pytest.raises(OSError, match="No space"):
        run.run_rounds("rounds=3")
    assert_array_equal(checkpoint.read_checkpoint(tmp_path).model, expected.model)
    assert list(run.read_table("rounds")["round"]) == [1, 2]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("header", [None, {"format": "1"}, {"format": "1", "progress": "{}"}])
def test_read_progress_damaged_header_raises_input_error(tmp_path, header):
    checkpoint.save_file({"model": np.zeros(1)}, tmp_path / checkpoint.CHECKPOINT_FILE, header)
    with pytest.raises(InputError, match="Restore it"):
        checkpoint.read_progress(tmp_path)


def test_read_progress_newer_format_asks_for_upgrade(tmp_path):
    header = {"format": str(checkpoint.CHECKPOINT_FORMAT.version + 1), "progress": "{}"}
    checkpoint.save_file({"model": np.zeros(1)}, tmp_path / checkpoint.CHECKPOINT_FILE, header)
    with pytest.raises(InputError, match="Upgrade"):
        checkpoint.read_progress(tmp_path)


@pytest.mark.parametrize(
    ("fraction", "total", "expected"), [(0.28, 25, 7), (0.5, 3, 2), (0.01, 4, 1)]
)
def test_compute_required_count_rounds_up(fraction, total, expected):
    assert compute_required_count(fraction, total) == expected
