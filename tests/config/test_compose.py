import math
from dataclasses import dataclass

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime

from fedmaf_flwr.config.compose import CONF_DIRECTORY, load_config
from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.errors import InputError

UNUSUAL_NAMES = ["a b é 頭", "it's", 'a"b\\c', "a,b=[c]#(d)", "${HOME}", "007", "M\udcfcller"]
RECIPE_HEADER = "# @package _global_\n"


def write_conf_file(config_directory, name, text):
    (config_directory / name).parent.mkdir(parents=True, exist_ok=True)
    (config_directory / name).write_text(text, encoding="utf-8")


def list_learning_rates(config):
    rounds = range(1, config.rounds + 1)
    return [config.train.apply_schedule(server_round).learning_rate for server_round in rounds]


def test_load_config_overrides_get_schema_types():
    overrides = (
        "rounds=3 rounds=4 alpha=inf patience=null train.learning_rate=1e-2 pretrained=false"
    )
    config = load_config([*overrides.split(), "missing_metadata=[1,'St Mary']"])
    assert config.rounds == 4
    assert config.alpha == math.inf
    assert config.patience is None
    assert config.train.learning_rate == 0.01
    assert config.pretrained is False
    assert config.missing_metadata == ("1", "St Mary")
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_load_config_demo_changes_only_default_recipe():
    default_config = load_config()
    assert load_config(demo=True).recipe == "demo"
    assert default_config.recipe != "demo"
    assert load_config([f"recipe={default_config.recipe}"], demo=True) == default_config


@pytest.mark.parametrize("override", ["privacy.epsilon=8", "privacy=slice"])
def test_load_config_privacy_defaults_to_paper_recipe(override):
    assert load_config([override]).recipe == "paper"
    assert load_config([override], demo=True).recipe == "demo"


def test_load_config_strategy_option_at_default_value_equals_default():
    overrides = ["strategy.beta=1.0", "strategy.weight_image_branch=False", "strategy=fedmaf"]
    assert load_config(overrides) == load_config()
    assert load_config(["strategy.beta=2e-1"]).strategy["beta"] == 0.2


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in CONF_DIRECTORY.glob("strategy/*.yaml"))
)
def test_load_config_each_built_in_strategy_composes(name):
    assert load_config([f"strategy={name}"]).strategy["name"] == name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("round=3", "'round' is not a setting. Did you mean 'rounds'"),
        ("stratgy=fedavg", "Did you mean 'strategy'"),
        ("learning_rate=1", "Did you mean 'train.learning_rate'"),
        ("strategy=fedmf", "'strategy=fedmf' is not known. Did you mean 'fedmaf'.*fedavg"),
        ("strategy=fedprox strategy.beta=1", "strategy=fedprox has strategy.mu"),
        ("strategy._target_=a.B", "is not a setting"),
        ("rounds=-1", "^'rounds=-1'.*greater than 0.$"),
        ("alpha=0", "'alpha=0'.*greater than 0"),
        ("alpha=nan", "'alpha=nan'"),
        ("image_size=7", "'image_size=7'.*32"),
        ("device=gpu", "'device=gpu'.*auto, cpu, cuda"),
        ("pretrained=null", "^'pretrained=null'[^\n]*$"),
        ("rounds", "Write KEY=VALUE"),
        ("cache_dir=", "'cache_dir=' has no value"),
        ("cache_dir=~no-such-user/a", "unknown home directory"),
        ("split.folds=5 split.fold=5", "'split.fold=5'.*0 to 4"),
        ("split.folds=5 split.file=a.json", "Give only one"),
        ("rounds=0 sites=x", "'sites=x'.*\n'rounds=0'"),
        ("recipe=tuned privacy=patient", "train.negative_share.* cannot be used with privacy"),
        ("privacy=slice frame=head", "frame=head.* cannot be used with privacy"),
        pytest.param("strategy.beta=" + "[" * 100_000, "longer than 8,192", id="too long"),
    ],
)
def test_load_config_invalid_override_is_quoted_with_remedy(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(overrides.split())


@pytest.mark.parametrize("name", UNUSUAL_NAMES, ids=ascii)
def test_load_config_unusual_path_is_taken_literally(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_conf_file(tmp_path / name, "strategy/mine.yaml", "_target_: mine.Mine\nstep: 2\n")
    overrides = [f"cache_dir={name}", f"pretrained={name}", "strategy=mine", "strategy.step=0.5"]
    config = load_config(overrides, config_dir=tmp_path / name)
    assert config.cache_directory == config.pretrained == tmp_path.resolve() / name
    assert config.strategy == {"name": "mine", "_target_": "mine.Mine", "step": 0.5}
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_load_config_user_recipe_extends_built_in_recipe(tmp_path):
    text = f"{RECIPE_HEADER}defaults: [tuned, _self_]\nrounds: 90"
    write_conf_file(tmp_path, "recipe/mine.yaml", text)
    expected = load_config(["recipe=tuned", "rounds=90"]).model_copy(update={"recipe": "mine"})
    assert load_config(["recipe=mine"], config_dir=tmp_path) == expected


@pytest.mark.parametrize(
    ("choice", "text", "message"),
    [
        ("recipe=mine", "defaults: [paper, _self_]\nrounds: 3", "@package _global_"),
        ("recipe=mine", f"{RECIPE_HEADER}defaults: [paper, _self_]\nrond: 3", "'rond' is not"),
        ("recipe=mine", f"{RECIPE_HEADER}rounds: 3", "'image_size' has no value"),
        ("recipe=mine", f"{RECIPE_HEADER}defaults: [mine, _self_]", "conf file"),
        ("recipe=mine", f"{RECIPE_HEADER}defaults: [nested]", r"nested\.yaml.*32 levels"),
        ("strategy=mine", "a: [", r"mine\.yaml"),
        ("strategy=mine", "a: &a [*a]", "nested"),
        ("strategy=mine", "", "names no class"),
        ("strategy=mine", "- a", "names no class"),
        ("strategy=mine", "3", "cannot be read"),
        ("strategy=fedavg", "_target_: a.B", "Rename your"),
    ],
)
def test_load_config_invalid_conf_file_is_refused(tmp_path, choice, text, message):
    write_conf_file(tmp_path, "recipe/nested.yaml", "a: " + "[" * 100 + "]" * 100)
    write_conf_file(tmp_path, choice.replace("=", "/") + ".yaml", text)
    with pytest.raises(InputError, match=message):
        load_config([choice], config_dir=tmp_path)


def test_load_config_user_file_named_like_default_is_refused(tmp_path):
    write_conf_file(tmp_path, "strategy/fedmaf.yaml", "_target_: a.B")
    with pytest.raises(InputError, match="Rename your"):
        load_config(config_dir=tmp_path)


def test_load_config_missing_config_directory_is_refused(tmp_path):
    with pytest.raises(InputError, match="absent' is not a directory"):
        load_config(config_dir=tmp_path / "absent")


def test_load_config_inside_hydra_application_preserves_its_state(tmp_path, monkeypatch):
    @dataclass
    class CallerConfig:
        colour: str = "red"

    expected = load_config()
    assert not GlobalHydra.instance().is_initialized()
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", CallerConfig)
    with hydra.initialize_config_dir(str(tmp_path), job_name="caller", version_base="1.2"):
        assert load_config(config_dir=tmp_path) == expected
        assert hydra.compose("config", ["colour=blue"]) == {"colour": "blue"}
        assert JobRuntime().get("name") == "caller"
        assert str(hydra.version.getbase()) == "1.2"


@pytest.mark.parametrize("round_count", [30, 100])
def test_load_config_automatic_decay_spans_the_run(round_count):
    rates = list_learning_rates(load_config(["recipe=tuned", f"rounds={round_count}"]))
    assert rates[round_count // 2] == pytest.approx(1.5e-3 / 2)
    assert rates[-1] < rates[-2] < 0.02 * max(rates)


def test_load_config_explicit_decay_is_kept_and_extends_exactly():
    stored = load_config(["recipe=tuned", "rounds=10", "train.decay_rounds=50"])
    extended = load_config(["rounds=50"], stored=stored)
    assert extended == load_config(["recipe=tuned", "rounds=50"])


def test_load_config_resuming_adopts_stored_recipe_and_schedule():
    # Release 0.1 stored train.decay_rounds=30 for any number of rounds.
    stored = load_config(["recipe=tuned", "rounds=100", "train.decay_rounds=30"])
    assert load_config(["rounds=100"], demo=True, stored=stored) == stored
    assert load_config(["recipe=paper"], stored=stored).recipe == "paper"
    assert load_config(["privacy=patient"], stored=stored).recipe == "paper"


def test_load_config_extension_keeps_finished_rounds_and_trains_the_new_ones():
    stored = load_config(["recipe=tuned"])
    extended = load_config(["rounds=100"], stored=stored)
    unextended_rates = list_learning_rates(load_config(["recipe=tuned", "rounds=100"]))
    assert list_learning_rates(extended) == list_learning_rates(stored) + unextended_rates[30:]
    assert load_config(["rounds=100"], stored=extended) == extended
    assert load_config(["recipe=tuned", "rounds=100", "train.earlier_decay_rounds=30"]) == extended


def test_load_config_setting_added_later_has_released_value_in_stored_run(tmp_path):
    text = f"{RECIPE_HEADER}defaults: [paper, _self_]\ntrain: {{earlier_decay_rounds: [5]}}"
    write_conf_file(tmp_path, "recipe/mine.yaml", text)
    document = load_config(["recipe=mine"], config_dir=tmp_path).model_dump(mode="json")
    del document["train"]["earlier_decay_rounds"]
    stored = Config.model_validate(document)
    assert load_config(config_dir=tmp_path, stored=stored) == stored
    assert "earlier_decay_rounds" not in stored.model_dump(exclude_defaults=True)["train"]


@pytest.mark.parametrize("cache_home", ["", "relative"])
def test_cache_directory_invalid_xdg_variable_uses_home(tmp_path, monkeypatch, cache_home):
    monkeypatch.setenv("XDG_CACHE_HOME", cache_home)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_config().cache_directory == tmp_path / ".cache" / "fedmaf"


def test_load_config_exponential_interpolation_is_refused(tmp_path):
    header = f"{RECIPE_HEADER}defaults: [paper, _self_]\n"
    write_conf_file(tmp_path, "recipe/small.yaml", header + "rounds: ${train.batch_size}")
    assert load_config(["recipe=small"], config_dir=tmp_path).rounds == 16
    lines = [f"v{index + 1}: " + f"${{v{index}}}" * 2 for index in range(12)]
    write_conf_file(tmp_path, "recipe/large.yaml", header + "\n".join(["v0: x", *lines]))
    with pytest.raises(InputError, match=r"more than 20 .* interpolations"):
        load_config(["recipe=large"], config_dir=tmp_path)
