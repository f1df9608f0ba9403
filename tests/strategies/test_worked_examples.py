"""Each strategy against reference values from a separate float64 script."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from toy import create_strategy

from fedmaf_flwr.federation.aggregation import Round, Update
from fedmaf_flwr.model.layout import Layout, TensorSpec
from strategies.foolsgold import compute_history_weights

GLOBAL_PARAMETERS = np.array([1.0, 0.0, -1.0, 0.5])
SITE_PARAMETERS = np.array(
    [[1.2, 0.1, -0.9, 0.4], [0.8, -0.2, -1.1, 0.7], [1.1, 0.3, -0.8, 0.5], [2.0, -1.0, 0.0, -0.5]]
)
SHARES = np.array([0.1, 0.2, 0.3, 0.4])
ATTENTION = np.array(
    [[0.25] * 4, [0.3, 0.3, 0.2, 0.2], [0.2, 0.3, 0.3, 0.2], [0.85, 0.05, 0.05, 0.05]]
)
REFERENCE = {"reference": np.array([0.3, 0.25, 0.25, 0.2])}
WEIGHTS_AT_BETA_1 = np.array(
    [0.11214569504678737, 0.224308511399305, 0.33309395259491814, 0.3304518409589895]
)
BRANCHES = ("image", "metadata", "null", "shared")


def build_update(site, parameters, slice_count, metadata_count, attention, gradient=None):
    return Update(
        site=site,
        parameters=parameters,
        slices=slice_count,
        metadata_slices=metadata_count,
        attention=attention,
        summaries={} if gradient is None else {"gradient": gradient},
    )


UPDATES = [
    build_update(str(k), SITE_PARAMETERS[k], 100 * (k + 1), [100, 0, 150, 0][k], ATTENTION[k])
    for k in range(4)
]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-9)


def build_round(
    state=None, branches=BRANCHES, parameters=GLOBAL_PARAMETERS, slices=None, dropout=0.0
):
    shape = (len(parameters) // len(branches),)
    entries = [
        TensorSpec(name=f"heads.{index}", shape=shape, branch=branch, kind="parameter")
        for index, branch in enumerate(branches)
    ]
    return Round(2, parameters, Layout(entries=entries), state or {}, slices or {}, dropout)


def test_fedavg_matches_reference():
    assert_close(
        create_strategy("fedavg").aggregate(build_round(), UPDATES).parameters,
        [1.41, -0.34, -0.55, 0.13],
    )


@pytest.mark.parametrize(
    ("beta", "weights"),
    [
        (0, SHARES),
        (1, WEIGHTS_AT_BETA_1),
        (5, [0.13473022225829678, 0.26957719369474614, 0.38220313556258817, 0.21348944848436888]),
        (1000, [0.2017285586674698, 0.4482714350246344, 0.15000000630789578, 0.2]),
    ],
)
def test_fedmaf_weights_match_reference(beta, weights):
    result = create_strategy("fedmaf", f"strategy.beta={beta}").aggregate(
        build_round(REFERENCE), UPDATES
    )
    assert_close(result.weights, weights)
    assert_close(
        result.divergences,
        [0.010205498630063793, 0.010067756775344432, 0.028299912454739895, 0.6549772843045325],
    )
    assert_close(result.state["reference"], SHARES @ ATTENTION)


def test_fedmaf_first_round_or_floor_1_uses_slice_shares():
    assert_close(create_strategy("fedmaf").aggregate(build_round(), UPDATES).weights, SHARES)
    floored = create_strategy("fedmaf", "strategy.floor=1")
    assert_close(floored.aggregate(build_round(REFERENCE), UPDATES).weights, SHARES)


def test_fedmaf_zero_attention_gives_finite_divergence():
    updates = [replace(update, attention=np.eye(4)[k]) for k, update in enumerate(UPDATES)]
    result = create_strategy("fedmaf").aggregate(build_round(REFERENCE), updates)
    assert_allclose(result.divergences, -np.log(REFERENCE["reference"]), atol=1e-6)


def test_fedmaf_branches_match_reference():
    result = create_strategy("fedmaf").aggregate(build_round(REFERENCE), UPDATES)
    assert_close(result.parameters, [1.41, 0.22, -0.4533333333333333, 0.20319529181619275])


def test_fedmaf_untrained_branch_keeps_its_value():
    updates = [replace(update, metadata_slices=0) for update in UPDATES]
    assert create_strategy("fedmaf").aggregate(build_round(), updates).parameters[1] == 0.0


def test_fedmaf_metadata_dropout_weights_null_embedding():
    parameters = create_strategy("fedmaf").aggregate(build_round(dropout=0.1), UPDATES).parameters
    assert_close(parameters[2], np.average(SITE_PARAMETERS[:, 2], weights=[10, 200, 165, 400]))


def test_fedmaf_weight_image_branch_uses_attention_weights():
    weighted = create_strategy("fedmaf", "strategy.weight_image_branch=true")
    assert_close(
        weighted.aggregate(build_round(REFERENCE), UPDATES).parameters[0],
        WEIGHTS_AT_BETA_1 @ SITE_PARAMETERS[:, 0],
    )


def test_fedmaf_beta_0_with_all_metadata_equals_fedavg():
    updates = [replace(update, metadata_slices=update.slices) for update in UPDATES]
    result = create_strategy("fedmaf", "strategy.beta=0").aggregate(
        build_round(REFERENCE, dropout=0.1), updates
    )
    assert_close(result.parameters, SHARES @ SITE_PARAMETERS)


def test_fedmaf_divergence_matches_reference():
    result = create_strategy("fedmaf_divergence").aggregate(build_round(), UPDATES)
    assert_close(
        result.divergences,
        [0.5084949991682363, 0.780011480971762, 0.6488106225090624, 0.9409744076333295],
    )
    assert_close(
        result.weights,
        [0.11470573799137777, 0.1986403672951816, 0.31870414323191015, 0.3679497514815305],
    )


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (1, [1.5252828001962007, -0.4765157881895665, -0.4380788322425978, -0.014185394079253344]),
        (1.2, [1.6303393602354408, -0.5718189458274798, -0.3256945986911175, -0.11702247289510403]),
    ],
)
def test_fedatt_matches_reference(step, expected):
    two_tensors = build_round(branches=("image", "shared"))
    result = create_strategy("fedatt", f"strategy.step={step}").aggregate(two_tensors, UPDATES)
    assert_close(result.parameters, expected)
    by_tensor = [
        [0.15510735173878537, 0.16457285896263055, 0.1701598751751271, 0.5101599141234571],
        [0.14888053942162222, 0.16163321721506047, 0.1578622597832142, 0.5316239835801032],
    ]
    assert_close(result.weights, np.mean(by_tensor, axis=0))


def test_scaffold_missing_site_matches_reference():
    curvature, steps, slices = [1, 2, 0.5], [2, 3, 4], {"0": 100, "1": 200, "2": 300}
    targets, scaffold = np.diag([1.0, 2, -3]), create_strategy("scaffold")

    def run_round(current, sites):
        updates = []
        for k in sites:
            correction, w, gradients = (
                scaffold.instruct(current, str(k)).arguments["correction"],
                current.parameters,
                [],
            )
            for _ in range(steps[k]):
                gradients.append(curvature[k] * (w - targets[k]))
                w = w - 0.1 * (gradients[-1] + correction)
            updates.append(
                build_update(str(k), w, slices[str(k)], 0, ATTENTION[0], np.mean(gradients, axis=0))
            )
        return scaffold.aggregate(current, updates)

    first = run_round(build_round({}, ["shared"], np.zeros(3), slices), [0, 1, 2])
    assert_close(first.parameters, [0.03166666666666666, 0.3253333333333333, -0.278240625])
    assert_close(first.state["c"], [-0.15833333333333333, -1.0844444444444443, 0.6956015625])
    second = run_round(build_round(first.state, ["shared"], first.parameters, slices), [0, 2])
    assert_close(second.parameters, [0.07970762239583333, 0.6178671361111111, -0.48317267083007814])
    assert_close(second.state["c"], [-0.1468321484375, -0.9091341157407407, 0.6064616714355469])
    assert_close(second.state["c/0"], [-0.9595, 0.3632888888888889, -0.29910867187500023])
    assert_close(second.state["c/1"], [0, -3.253333333333333, 0])
    assert_close(
        second.state["c/2"], [0.02616903645833335, 0.22952436111111107, 1.3126262334960939]
    )


def test_foolsgold_matches_reference():
    history = np.array([[1, 0, 0, 0], [0.5, 1, 0, 0], [0, 0.6, 1, 0], [0, 0.2, 1, 0.8]])
    state = {str(k): history[k] - (SITE_PARAMETERS[k] - GLOBAL_PARAMETERS) for k in range(4)}
    result = create_strategy("foolsgold").aggregate(build_round(state), UPDATES)
    assert_close(result.weights, [0.3752976624344045] * 2 + [0.12470233756559547] * 2)
    assert_close(
        result.parameters,
        [1.137172571322155, -0.12482140253935728, -0.8503571949212855, 0.41282742867784494],
    )


@pytest.mark.parametrize(
    ("histories", "weights"),
    [
        ([[1, 0, 0, 0], [0, 1, 0.2, 0], [0, 0, 1, 1], [0, 0, 2, 2]], [0.5, 0.5, 0, 0]),
        ([[1, 2, 3]] * 3, [1 / 3] * 3),
        ([[1, 2, 3]], [1]),
        ([[1, 0, 0], [1, 0.5, 0]], [0.5, 0.5]),
        (
            [[1, 0.1, 0, 0], [1, 0.12, 0.02, 0], [1, 0, 0.1, 0], [1, 0, 0, 0.2]],
            [0, 0, 0.33739762823017794, 0.6626023717698221],
        ),
        ([[1, 0, 0], [-1, 1, 0], [-1, -2, 0]], [1 / 3] * 3),
        ([[1, 0], [0, 1], [0, 0]], [0.5, 0.5, 0]),
        ([[0, 0], [0, 0]], [0.5, 0.5]),
    ],
)
def test_compute_history_weights_edge_cases_match_reference(histories, weights):
    assert_close(compute_history_weights(np.array(histories, float)), weights)


def test_foolsgold_two_sybils_get_near_zero_weight():
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(5, 400))
    steps[4] = steps[3] + rng.normal(scale=0.05, size=400)
    updates = [build_update(str(k), step, 100, 0, ATTENTION[0]) for k, step in enumerate(steps)]
    weights = (
        create_strategy("foolsgold")
        .aggregate(build_round(parameters=np.zeros(400)), updates)
        .weights
    )
    assert weights[3:].sum() < 0.01
    assert weights[:3].min() > 0.3


def test_fedadam_matches_flower():
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAdam

    # Flower scales its learning rate by a bias correction, which the published rule lacks.
    reference, current = FedAdam(eta=1, beta_1=0.9, beta_2=0.99, tau=1e-12), build_round()
    fedadam = create_strategy("fedadam", "strategy.learning_rate=1", "strategy.tau=1e-12")
    for number in (1, 2, 3):
        reference.current_arrays = {"0": current.parameters}
        replies = [
            Message(
                RecordDict(
                    {
                        "arrays": ArrayRecord([update.parameters]),
                        "metrics": MetricRecord({"num-examples": update.slices}),
                    }
                ),
                1,
                "train",
            )
            for update in UPDATES
        ]
        reference_step = (
            reference.aggregate_train(number, replies)[0]["0"].numpy() - current.parameters
        )
        scale = np.sqrt(1 - 0.99 ** (number + 1)) / (1 - 0.9 ** (number + 1))
        result = fedadam.aggregate(current, UPDATES)
        assert_allclose(result.parameters - current.parameters, reference_step / scale, atol=1e-8)
        current = build_round(result.state, parameters=result.parameters)


@pytest.mark.parametrize(
    ("sites", "trim", "trimmed_count"), [(5, 1, 1), (5, 2, 2), (4, 9, 1), (2, 1, 0)]
)
def test_trimmed_mean_matches_scipy(sites, trim, trimmed_count):
    from scipy.stats import trim_mean

    values = np.random.default_rng(sites).normal(size=(sites, 40_000))
    updates = [build_update(str(k), row, k + 1, 0, ATTENTION[0]) for k, row in enumerate(values)]
    trimmed = create_strategy("trimmed_mean", f"strategy.trim={trim}")
    result = trimmed.aggregate(build_round(parameters=np.zeros(40_000)), updates)
    assert_close(result.parameters, trim_mean(values, (trimmed_count + 0.1) / sites))
