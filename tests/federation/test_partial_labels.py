from dataclasses import replace

import numpy as np
import pytest
from toy import STRATEGY_NAMES, create_federation, create_strategy, load_toy_config

from fedmaf_flwr.federation.partial_labels import find_unlabelled_sites
from fedmaf_flwr.federation.protocol import Reply, Report
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import AvailableLabels
from fedmaf_flwr.model.layout import Layout, TensorSpec

LAYOUT = Layout(
    entries=tuple(
        TensorSpec(name=name, shape=(1,), branch="shared", kind="parameter")
        for name in ("heads.bleed.weight", "heads.subtypes.weight", "decoder.out.weight")
    )
)
DETECTION, SUBTYPES, DECODER = range(3)
# Sites a, b and c have 100, 200 and 300 slices. Only a has masks, and c has no subtypes.
UNLABELLED_SITES = {"decoder.": {"b", "c"}, "heads.subtypes.": {"c"}}
MODELS = {"a": [1, 3, 5], "b": [-2, 6, 0], "c": [4, 0, 0]}


def aggregate_round(name, models, unlabelled_sites=UNLABELLED_SITES):
    """Aggregate `models` from a global model of zeros. Each site's gradient is minus its model."""
    federation = create_federation(load_toy_config())
    federation = replace(federation, layout=LAYOUT, unlabelled_sites=unlabelled_sites)
    replies = [
        Reply(
            report=Report(round=1, site=site, seconds=0, hardware="", attention=(0.25,) * 4),
            arrays={"model": np.float32(model), "gradient": -np.float32(model)},
        )
        for site, model in models.items()
    ]
    round_input = RoundInput(1, federation, np.zeros(3, np.float32), {})
    return create_strategy(name).aggregate_replies(round_input, replies)


def test_find_unlabelled_sites_lists_only_labels_that_some_sites_have():
    def describe_labels(segmentation, subtypes):
        return AvailableLabels(segmentation=segmentation, subtypes=subtypes, metadata=False)

    labels = {"a": (True, True), "b": (False, True), "c": (False, False)}
    labels = {site: describe_labels(*flags) for site, flags in labels.items()}
    assert find_unlabelled_sites(labels) == UNLABELLED_SITES
    assert find_unlabelled_sites({site: labels[site] for site in "bc"}) == {
        "heads.subtypes.": {"c"}
    }
    assert find_unlabelled_sites({"a": labels["a"]}) == find_unlabelled_sites({}) == {}


def test_fedavg_averages_each_head_over_its_labelled_sites():
    model, _ = aggregate_round("fedavg", MODELS)
    assert model.tolist() == pytest.approx([(100 - 400 + 1200) / 600, (300 + 1200) / 300, 5])


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_every_strategy_with_one_mask_site_updates_decoder_as_that_site_alone(name):
    alone, _ = aggregate_round(name, {"a": MODELS["a"]}, {})
    diluted, _ = aggregate_round(name, MODELS, {})
    model, _ = aggregate_round(name, MODELS)
    assert model[DECODER] == pytest.approx(alone[DECODER], rel=1e-6)
    if name != "krum":  # It selects one site's model, so it never dilutes.
        assert diluted[DECODER] != pytest.approx(alone[DECODER], rel=1e-6)


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_every_strategy_ignores_values_of_unlabelled_heads(name):
    expected, _ = aggregate_round(name, MODELS)
    actual, _ = aggregate_round(name, MODELS | {"b": [-2, 6, 70], "c": [4, -80, 90]})
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_every_strategy_without_labelled_reply_keeps_head(name):
    model, _ = aggregate_round(name, {"c": [4, -80, 90]})
    assert model[SUBTYPES] == model[DECODER] == 0
    assert model[DETECTION] > 0


def test_scaffold_server_variate_of_decoder_is_that_of_only_mask_site():
    _, result = aggregate_round("scaffold", MODELS)
    assert result.state["c"][DECODER] == pytest.approx(result.state["c/a"][DECODER])
    assert result.state["c"][DECODER] == pytest.approx(-5)


def test_foolsgold_history_omits_imputed_head():
    _, result = aggregate_round("foolsgold", MODELS)
    assert [result.state[site].tolist() for site in "abc"] == [[1, 0], [-2, 0], [4, 0]]
