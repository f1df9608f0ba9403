import pytest
from flwr.app import ArrayRecord
from numpy.testing import assert_array_equal
from toy import (
    INITIAL_MODEL,
    STRATEGY_NAMES,
    LocalGrid,
    ToyRun,
    create_federation,
    create_strategy,
    load_toy_config,
)

from fedmaf_flwr.federation import protocol
from strategies.fedavg import FedAvg


@pytest.mark.parametrize("name", ["fedmaf", "scaffold"])
def test_start_under_flowers_loop_matches_round_loop(tmp_path, monkeypatch, name):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)
    run, strategy = ToyRun(tmp_path), create_strategy(name)
    strategy.attach_federation(create_federation(load_toy_config()))
    arrays = ArrayRecord({"model": protocol.encode_array(INITIAL_MODEL)})
    result = strategy.start(LocalGrid(run.handle_message), arrays, num_rounds=3)

    expected = run.run_rounds(f"strategy={name}", "rounds=3").model
    assert_array_equal(protocol.decode_array(result.arrays["model"]), expected)
    assert result.evaluate_metrics_clientapp[3]["validation_auroc"] == pytest.approx(4 / 9)


def test_subclass_overriding_flower_method_raises_type_error():
    with pytest.raises(TypeError, match=r"Override aggregate\(\)"):

        class IgnoredOverride(FedAvg):
            def aggregate_train(self, server_round, replies):
                return None, None


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_needs_individual_updates_false_only_if_weighted_sum_suffices(name):
    maskable = {"fedavg", "fedprox", "fedmaf", "fedadam", "centralized", "fedbn", "ditto", "moon"}
    assert create_strategy(name).needs_individual_updates == (name not in maskable)


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_uses_attention_only_fedmaf_requests_it(name):
    assert create_strategy(name).uses_attention == (name == "fedmaf")


def test_uses_attention_user_aggregate_defaults_to_true():
    class Undeclared(FedAvg):
        def aggregate(self, current, updates): ...

    class Declined(FedAvg):
        uses_attention = False

        def aggregate(self, current, updates): ...

    assert Undeclared.uses_attention
    assert not Declined.uses_attention
