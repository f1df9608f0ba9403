import hashlib
from functools import cache
from pathlib import Path

import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.study.configurations import ConfigurationLoader
from fedmaf_flwr.study.inherited_defaults import InheritedDefaults
from fedmaf_flwr.study.planning import Planner

SMALL_PHANTOM = ("phantom.patients=14", "phantom.slices=4", "phantom.size=64")


@cache
def get_shared_loader():
    return ConfigurationLoader((), None)


def plan_study(name, *overrides):
    return Planner(get_shared_loader()).plan_study(name, [*SMALL_PHANTOM, "sites=2", *overrides])


@pytest.mark.slow
def test_plan_study_all_has_the_papers_37_configurations_over_five_seeds():
    manifest, runs = plan_study("all", "phantom.patients=30", "sites=4")
    assert sum(run.config.only_site is None for run in runs) == 37 * 5
    assert sum(run.config.only_site is not None for run in runs) == 4 * 5
    assert {run.config.recipe for run in runs} == {"paper"}
    assert list(manifest.tables) == [f"table{number}" for number in (3, 4, *range(6, 18))]
    assert ("FedMAF, α = 1", "FedAvg, α = 1") in manifest.tables["table12"].comparisons
    assert manifest.tables["table8"].run_names < manifest.tables["table7"].run_names


@pytest.mark.slow
def test_plan_study_all_names_its_runs_as_release_0_1_did():
    stored_runs = Path(__file__).parents[1] / "compatibility/0.1.0/study/runs"
    defaults = InheritedDefaults().include_stored_runs(stored_runs)
    loader = ConfigurationLoader((), None, defaults.model_copy(update={"recipes": ("paper",)}))
    overrides = [*SMALL_PHANTOM, "sites=2", "threads=1", "seeds=0"]
    manifest, runs = Planner(loader).plan_study("all", overrides)
    # The digests were computed by release 0.1. If they change, users' studies train again.
    names_digest = hashlib.sha256(" ".join(sorted(run.name for run in runs)).encode()).hexdigest()
    assert names_digest == "276660b7364c3548935e384ef42db12a260fea7678544b199411fb6c0af9938a"
    assert (
        manifest.base_digest == "e721979c36ae7b236e0a3720f9a94339a1440f4e768bd4bded60b94ac222f65f"
    )


def test_plan_study_run_name_depends_only_on_what_determines_the_result(study, tmp_path):
    def get_run_name(*overrides):
        return plan_study("one", "seeds=0", *overrides)[1][0].name

    name = get_run_name()
    neutral = ("strategy.beta=1.0", "device=cpu", f"cache_dir={tmp_path}", "score_test=false")
    assert get_run_name(*neutral) == name
    decisive = ("split.seed=1", "phantom.seed=1", "rounds=7", "strategy.beta=2")
    assert len({name, *map(get_run_name, decisive)}) == 5


def test_plan_study_user_overrides_keep_the_meaning_of_each_row(study):
    _, private_runs = plan_study("table14", "seeds=0", "privacy.steps=5")
    assert [run.config.privacy.unit for run in private_runs] == ["none", *["slice"] * 5]
    _, ablations = plan_study("table10", "seeds=0", "recipe=tuned", "without=bone_window")
    assert len(ablations) == 7
    assert all(run.config.use_metadata for run in ablations)
    assert all("bone_window" in run.config.without for run in ablations)


def test_plan_study_robustness_runs_each_rule_under_each_attack(study):
    manifest, runs = plan_study("robustness", "seeds=0", "sites=5", "attack.sites=1,2")
    attacks = {(run.config.attack.type, run.config.attack.sites) for run in runs}
    attack_types = ("label_flip", "sign_flip", "noise")
    assert attacks == {("none", ()), *((name, ("1", "2")) for name in attack_types)}
    assert len(runs) == 5 * 4
    assert ("Krum, sign flip", "FedAvg, sign flip") in manifest.tables["robustness"].comparisons


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("rows: {a: {round: 3}}", [], "row 'a': 'round' is not a setting"),
        ("rows: {a: {score_test: false}}", [], "cannot set score_test"),
        ("rows: {a: {}}", ["strategy.betta=2"], "No row of the study"),
        ("rows: {a: {}}", ["seeds=0-4"], "List integers"),
        ("rows: {a: {}}", ["seeds="], "List integers"),
        ("rows: {a: {}}", ["seed=3"], "are both given"),
        ("rows: {a: {strategy: fedavg}}", ["strategy=fedprox"], "has no effect"),
        ("rows: {a: {}}", ["split.file=absent.json"], "cannot be read"),
        ("rows: {a: {}}", ["split.folds=2", "score_test=false"], "needs score_test=true"),
    ],
)
def test_run_study_invalid_settings_are_refused_before_any_write(study, text, overrides, message):
    study.define_study("mine", text)
    with pytest.raises(InputError, match=message):
        study.run_study("mine", *overrides)
    assert not study.directory.exists()
