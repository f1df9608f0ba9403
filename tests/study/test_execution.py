import json
import os
import stat

import pandas as pd
import pytest
from flwr.app import Context, RecordDict
from sklearn.metrics import roc_auc_score
from toy import LocalGrid

from clients import app
from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.server_app import run_simulated_rounds
from fedmaf_flwr.simulation.run import run_simulation
from fedmaf_flwr.study import reporting, scheduler
from fedmaf_flwr.study.directory import lock_execution
from fedmaf_flwr.study.reporting import write_study_report


@pytest.mark.slow
def test_run_study_real_folds_pool_every_patient_once(complete_study, monkeypatch):
    def run_rounds(run_directory, plan, resources, emit_event):
        context = Context(1, 1, {}, RecordDict(), {"out": str(run_directory)})
        grid = LocalGrid(lambda message: [app.app(message, context)])
        run_simulated_rounds(grid, run_directory, plan, 2, emit_event)

    study = complete_study
    monkeypatch.setattr(scheduler, "run_simulation", run_simulation)
    # The ClientApp's timeout needs the main thread, which in a real study is a Ray worker's.
    monkeypatch.setattr(app.signal, "signal", lambda *_: None)

    study.run_study("one", "split.folds=2", "phantom.patients=12", run_rounds=run_rounds)

    pooled, row = study.read_predictions(), study.read_table("one").loc["As given"]
    assert pooled.groupby("patient").size().tolist() == [4] * 12
    assert row["AUROC"] == pytest.approx(roc_auc_score(pooled["label"], pooled["score"]))
    assert row["Dice on bleeds"] == pytest.approx(pooled["dice"].mean())
    assert study.read_table("table7").loc["FedMAF", "Seeds"] == "1 of 1", "tables share runs"
    assert "Chart: ROC curve, first seed" in study.read_text("report.html")
    assert any(line.startswith("[1/2]") and "left)" in line for line in study.output_lines)


def test_run_study_failed_run_is_missing_and_only_it_is_repeated(study):
    study.failing_strategy = "fedavg"
    with pytest.raises(RunError, match="1 of the study's 2 runs failed"):
        study.run_study("mine")
    assert list(study.read_table("mine")["Seeds"][:2]) == ["0 of 1", "1 of 1"]
    assert study.read_table("mine")["AUROC"].iloc[0] == "missing"

    study.failing_strategy = ""
    study.run_study("mine", "seeds=0,1")
    assert len(study.trained_runs) == 3
    study.run_study("mine", "seeds=1")
    assert study.trained_runs == []
    seed_predictions = (study.read_predictions(f"fedmaf-*seed{seed}") for seed in "01")
    aurocs = pd.Series(roc_auc_score(table["label"], table["score"]) for table in seed_predictions)
    row = study.read_table("mine").loc["Weighted"]
    assert row["AUROC"] == pytest.approx(aurocs.mean())
    assert row["AUROC SD"] == pytest.approx(aurocs.std())
    assert row["AUROC seeds"] == 2
    assert study.read_table("mine").loc["Baseline: always no", "AUROC"] == 0.5


def test_run_study_other_split_never_mixes_with_earlier_runs(study):
    study.run_study("one")
    study.failing_strategy = "fedavg"
    with pytest.raises(RunError):
        study.run_study("mine", "split.seed=3")
    assert list(study.read_table("mine")["Seeds"][:2]) == ["0 of 1", "1 of 1"]
    assert not (study.directory / "tables/one.csv").exists()
    assert "which no table uses: 1" in study.read_text("report.html")


def test_run_study_conf_file_edited_during_the_study_fails_the_later_run(study, monkeypatch):
    (recipe := study.config_dir / "recipe/mine.yaml").parent.mkdir()
    recipe.write_text("# @package _global_\ndefaults: [demo, _self_]\ndropout: 0.2")

    def edit_after_run(*arguments):
        result = study.fake_simulation(*arguments)
        recipe.write_text(recipe.read_text().replace("0.2", "0.3"))
        return result

    monkeypatch.setattr(scheduler, "run_simulation", edit_after_run)
    with pytest.raises(RunError, match="Weighted, seed 0"):
        study.run_study("mine", "recipe=mine")
    assert any("has changed since the study started" in line for line in study.output_lines)


def test_run_study_directory_is_private_and_keeps_the_users_files(study):
    study.directory.mkdir(mode=0o755)
    study.run_study("one")
    assert stat.S_IMODE(study.directory.stat().st_mode) == 0o700
    (notes := study.directory / "tables/one.txt").write_text("notes")
    study.run_study("mine", "split.seed=3")
    assert notes.read_text() == "notes"


@pytest.mark.parametrize("name", ["tables/mine.tex", "report.html"])
def test_run_study_edited_result_is_never_replaced(study, name):
    study.run_study("mine")
    (study.directory / name).write_text("edited")
    with pytest.raises(InputError, match=name):
        study.run_study("mine", "seeds=1")
    assert study.trained_runs == []
    with pytest.raises(InputError, match=name):
        write_study_report(study.directory)
    assert study.read_text(name) == "edited"


def test_run_study_directory_without_ownership_record_keeps_a_later_edit(study):
    study.run_study("mine")
    (record := study.directory / ".fedmaf-manifest.json").unlink()  # As release 0.1 left it.
    write_study_report(study.directory)
    record.unlink()
    (table := study.directory / "tables/mine.tex").write_text("edited")
    os.utime(table, (table.stat().st_mtime + 3600,) * 2)
    with pytest.raises(InputError, match=r"tables/mine\.tex"):
        write_study_report(study.directory)
    assert table.read_text() == "edited"


@pytest.mark.parametrize("name", ["report.html", "study.json"])
def test_run_study_directory_of_another_program_is_refused(study, name):
    study.directory.mkdir()
    (study.directory / name).write_text("{}")
    with pytest.raises(InputError, match="not a study directory"):
        study.run_study("mine")
    assert [path.name for path in study.directory.iterdir()] == [name]


def test_write_study_report_crash_keeps_the_earlier_tables(study, monkeypatch):
    study.run_study("mine")
    earlier_table = study.read_text("tables/mine.md")
    monkeypatch.setattr(reporting, "render_page", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        study.run_study("mine", "seeds=1")
    assert study.read_text("tables/mine.md") == earlier_table


def test_lock_execution_excludes_another_study_but_not_its_tables(study):
    study.run_study("mine")
    (study.directory / "report.html").unlink()
    with lock_execution(study.directory):
        write_study_report(study.directory)
        with pytest.raises(InputError, match="Another command"):
            study.run_study("mine")
    assert (study.directory / "report.html").exists()


def test_run_study_after_a_default_changes_trains_nothing_again(study):
    """A run that lacks a setting was made before it existed, with the schema's default."""
    (recipe := study.config_dir / "recipe/mine.yaml").parent.mkdir()
    recipe.write_text("# @package _global_\ndefaults: [demo, _self_]\n")
    study.run_study("one", "recipe=mine", "target_sensitivity=null")
    (plan_path,) = study.directory.glob("runs/*/run.json")
    plan = json.loads(plan_path.read_bytes())
    del plan["config"]["target_sensitivity"]
    plan_path.write_text(json.dumps(plan))
    recipe.write_text(recipe.read_text() + "target_sensitivity: 0.9")

    study.run_study("one", "recipe=mine")

    assert study.trained_runs == []
    assert study.output_lines[1].endswith("started this study: target_sensitivity=null")
    plan_path.unlink()  # The manifest now records it.
    study.run_study("one", "recipe=mine", plan_only=True)
    assert "1 finished, 0 to train" in study.output_lines[-1]
