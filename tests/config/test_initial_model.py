import json

import pytest

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError

MODEL_OVERRIDES = ("recipe=tuned", "image_size=96", "without=pass2,pass1", "backbone=resnet18")


@pytest.fixture
def initial_model(tmp_path):
    """The override that names a run directory whose model has `MODEL_OVERRIDES`."""
    (tmp_path / "model").mkdir()
    network = load_config(MODEL_OVERRIDES).network.model_dump(mode="json")
    (tmp_path / "model" / "model.json").write_text(json.dumps({"format": 2, "network": network}))
    return f"initial_model={tmp_path}"


@pytest.mark.parametrize(("overrides", "recipe"), [([], "tuned"), (["recipe=paper"], "paper")])
def test_load_config_initial_model_adopts_network_but_not_training(
    initial_model, overrides, recipe
):
    config = load_config([initial_model, *overrides])
    assert config.network == load_config(MODEL_OVERRIDES).network
    assert config.recipe == recipe
    assert config.train == load_config([f"recipe={recipe}"]).train
    assert config.pretrained is False


def test_load_config_initial_model_accepts_equal_and_weight_independent_overrides(initial_model):
    overrides = ["image_size=96", "without=pass1,pass2", "dropout=0.3", "scoring.smoothing=0"]
    config = load_config([initial_model, *overrides])
    assert config.dropout == 0.3
    assert config.scoring.smoothing == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("image_size=128", "'image_size=128' conflicts with initial_model.*image_size=96"),
        ("backbone=convnext_atto", "which has backbone=resnet18"),
        ("without=pass1", "'without=.*conflicts"),
        ("pretrained=true", "'pretrained' and 'initial_model'"),
    ],
)
def test_load_config_override_conflicting_with_initial_model_raises(
    initial_model, override, message
):
    with pytest.raises(InputError, match=message):
        load_config([initial_model, override])


@pytest.mark.parametrize("content", [None, "{", "[]", "{}", '{"network": {"image_size": 7}}'])
def test_load_config_missing_or_damaged_initial_model_raises(tmp_path, content):
    if content:
        (tmp_path / "model.json").write_text(content)
    with pytest.raises(InputError, match=r"model\.json"):
        load_config([f"initial_model={tmp_path}"])
