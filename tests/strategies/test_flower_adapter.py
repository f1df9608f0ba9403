import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower_strategies
from numpy.testing import assert_allclose, assert_array_equal
from toy import LAYOUT, LocalGrid, create_strategy

from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.federation.aggregation import Round, Update
from fedmaf_flwr.federation.contract import check_contract
from fedmaf_flwr.orchestration.strategy_loading import load_strategy

PARAMETERS = np.array([[1, 2, 3], [1.1, 2, 2.9], [0.9, 2.3, 3], [1.4, 1.7, 3], [-50, 40, 90]])


def load_adapter(class_name, **options):
    settings = {
        "name": "adapted",
        "_target_": "strategies.flower_adapter.FlowerAdapter",
        "flower_class": f"flwr.serverapp.strategy.{class_name}",
    }
    return load_strategy(settings | options, None).strategy


def aggregate_rows(strategy, rows, number=1, parameters=(0, 0, 0), state=None):
    updates = [
        Update(site=str(index), parameters=row, slices=index + 1, metadata_slices=0, train_loss=0.5)
        for index, row in enumerate(rows)
    ]
    return strategy.aggregate(
        Round(number, np.array(parameters), LAYOUT, state or {}, {}, 0), updates
    )


def test_fedmedian_returns_coordinate_median():
    assert_array_equal(
        aggregate_rows(create_strategy("fedmedian"), PARAMETERS).parameters, [1, 2, 3]
    )


def test_krum_selects_update_nearest_its_neighbours():
    assert_array_equal(
        aggregate_rows(create_strategy("krum"), PARAMETERS).parameters, PARAMETERS[0]
    )


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("FedYogi", {"eta": 0.1}),
        ("FedAdagrad", {}),
        ("FedAvgM", {"server_momentum": 0.9}),
        ("QFedAvg", {"client_learning_rate": 0.1}),
        ("FedTrimmedAvg", {"beta": 0.2}),
    ],
)
def test_adapter_restored_each_round_matches_one_flower_instance(class_name, options):
    reference = getattr(flower_strategies, class_name)(**options)
    parameters, state = np.zeros(3), {}
    for number in (1, 2, 3):
        rows = parameters + PARAMETERS / number
        arrays = ArrayRecord({"x": Array(parameters)})
        messages = reference.configure_train(number, arrays, ConfigRecord(), LocalGrid(None, 5))
        replies = []
        for index, message in enumerate(messages):
            metrics = MetricRecord({"num-examples": index + 1, "train_loss": 0.5})
            content = RecordDict({"arrays": ArrayRecord({"x": Array(rows[index])}), "m": metrics})
            replies.append(Message(content, reply_to=message))
        expected = reference.aggregate_train(number, replies)[0]["x"].numpy()

        result = aggregate_rows(
            load_adapter(class_name, **options), rows, number, parameters, state
        )
        assert_allclose(result.parameters, expected, rtol=1e-12)
        parameters, state = result.parameters, result.state


def test_adapter_other_stock_strategy_passes_contract():
    assert check_contract(load_adapter("FedAvgM", server_momentum=0.5)) == {}


@pytest.mark.parametrize(
    ("class_name", "options", "message"),
    [
        ("Absent", {}, "has no attribute 'Absent'"),
        ("Strategy", {}, "does not extend"),
        ("FedYogi", {"etta": 1}, "etta"),
        ("FedYogi", {"fraction_train": 0.5}, "site_fraction"),
        ("FedProx", {"proximal_mu": 0.1}, "client side"),
    ],
)
def test_adapter_unusable_class_or_option_raises_input_error(class_name, options, message):
    with pytest.raises(InputError, match=message):
        load_adapter(class_name, **options)


def test_adapter_too_few_sites_raises_run_error():
    with pytest.raises(RunError, match="how many sites"):
        aggregate_rows(load_adapter("Bulyan", num_malicious_nodes=1), PARAMETERS)
