"""Complete studies whose runs are planned as usual, and given random scores without training."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedmaf_flwr.config import compose
from fedmaf_flwr.data import split
from fedmaf_flwr.data.tables import build_slice_table
from fedmaf_flwr.errors import RunError
from fedmaf_flwr.evaluation.decisions import apply_thresholds
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.simulation.preparation import create_plan
from fedmaf_flwr.storage.files import write_csv, write_json
from fedmaf_flwr.study import execution, planning, reporting, scheduler
from fedmaf_flwr.study.definitions import load_tables

SMALL_OVERRIDES = (
    *("phantom.patients=14", "phantom.slices=4", "phantom.size=64", "sites=2", "threads=1"),
    *("recipe=demo", "bootstrap_draws=100", "rounds=1", "seeds=0"),
)
TWO_ROW_STUDY = """
title: "Mine: 5% & <b>"
rows:
  "=A|B": {strategy: fedavg}
  Weighted: {strategy: fedmaf}
columns: [auroc, sensitivity]
"""
_COMPOSED_SETTINGS = {}


def write_untrained_run(job, cohort_reader, separation):
    """Write the files of a finished `job`, whose classes' logits differ by `separation`."""
    plan, _ = create_plan(job, cohort_reader)
    config, directory = plan.config, job.run_directory
    part = "test" if config.score_test else "validation"
    table = build_slice_table(getattr(plan.assignment, part))
    generator = np.random.default_rng(list(directory.name.encode()))
    table["score"] = expit(generator.normal(separation * (table["label"] - 0.5)))
    table["site"] = [plan.assignment.site_by_patient.get(key, "") for key in table["patient"]]
    for name in SUBTYPES:
        table[f"{name}_score"] = generator.random(len(table))
    threshold = 0.3 + 0.3 * config.split.fold
    thresholds = Thresholds(
        stage1=threshold, patient=threshold, subtypes=dict.fromkeys(SUBTYPES, 0.5)
    )
    traffic_keys = ("bytes_down", "bytes_up", "closing_bytes_down", "closing_bytes_up")
    summary = plan.describe_sites() | {
        "format": 1,
        "status": "finished",
        "config": config.model_dump(mode="json"),
        "versions": {},
        "data": plan.data,
        "notes": [],
        "rounds_run": config.rounds,
        "best_round": 1,
        "stopped_early": False,
        "budget_spent": False,
        "seconds_per_round": 1.0,
        "weights_sha256": "",
        "thresholds": thresholds.model_dump(),
        "client_accuracy": dict.fromkeys(plan.assignment.sites, 0.75),
        "communication": dict.fromkeys((*traffic_keys, "parameters"), 10**9),
        "refused_replies": 0,
        "privacy": {"unit": "none", "epsilon": None, "epsilon_spent": None, "delta": None},
        part: score_endpoints(table, thresholds, draws=0, seed=0),
    }
    plan.write_file(directory)
    write_csv(directory / "predictions.csv", list(table), table.to_dict("records"))
    if config.strategy["name"] == "fedbn":  # Its own models invert the scores, and find nothing.
        own = apply_thresholds(table, thresholds).assign(score=1 - table["score"], suspect=False)
        own = own.astype(dict.fromkeys(own.select_dtypes(bool), int))
        write_csv(directory / "personalized_predictions.csv", list(own), own.to_dict("records"))
    (directory / "sites.csv").write_text("site,status,weight,bytes_down,bytes_up\n0,used,1,8,8\n")
    write_json(directory / "summary.json", summary)
    return SimpleNamespace(summary=summary, rounds_run=config.rounds)


class StudyHarness:
    def __init__(self, root):
        self.directory, self.config_dir = root / "study", root / "conf"
        self.failing_strategy, self.separation_by_strategy = "", {}
        self.define_study("mine", TWO_ROW_STUDY)

    def define_study(self, name, text):
        (self.config_dir / "study").mkdir(parents=True, exist_ok=True)
        (self.config_dir / f"study/{name}.yaml").write_text(text)

    def run_study(self, name, *overrides, data=(), **options):
        self.trained_runs, self.output_lines = [], []
        overrides = [*SMALL_OVERRIDES, *overrides]
        execution.run_study(
            name,
            data,
            self.directory,
            overrides,
            self.config_dir,
            self.output_lines.append,
            **options,
        )

    def fake_simulation(self, job, emit_event, run_rounds, cohort_reader):
        strategy = job.run_directory.name.partition("-")[0]
        if strategy == self.failing_strategy:
            raise RunError("The worker crashed.")
        self.trained_runs.append(job.run_directory.name)
        return write_untrained_run(job, cohort_reader, self.separation_by_strategy.get(strategy, 2))

    def read_table(self, name, index="Method"):
        return pd.read_csv(self.directory / f"tables/{name}.csv").set_index(index)

    def read_text(self, relative_path):
        return (self.directory / relative_path).read_text(encoding="utf-8")

    def read_predictions(self, run_pattern="*", **settings):
        """Concatenate the predictions of the runs that match `run_pattern` and have `settings`."""
        tables = []
        for directory in sorted(self.directory.glob(f"runs/{run_pattern}")):
            config = json.loads((directory / "summary.json").read_bytes())["config"]
            if settings.items() <= config.items():
                tables.append(pd.read_csv(directory / "predictions.csv", dtype={"patient": str}))
        return pd.concat(tables)


@pytest.fixture(autouse=True)
def fast_planning(monkeypatch):
    """Compose each choice of built-in conf files once, and stop the search for a split early."""
    compose_files = compose._compose_files

    def compose_files_once(choices, config_dir):
        if choices.get("recipe") == "mine":
            return compose_files(choices, config_dir)
        if (key := str(sorted(choices.items()))) not in _COMPOSED_SETTINGS:
            _COMPOSED_SETTINGS[key] = compose_files(choices, None)
        return copy.deepcopy(_COMPOSED_SETTINGS[key])

    monkeypatch.setattr(compose, "_compose_files", compose_files_once)
    monkeypatch.setattr(split, "MAX_SPLIT_DRAWS", 10)


@pytest.fixture
def complete_study(tmp_path, monkeypatch):
    """A harness that also plans the paper's tables and draws the charts."""
    harness = StudyHarness(tmp_path)
    monkeypatch.setattr(execution, "allocate_slots", lambda runs: [{}])
    monkeypatch.setattr(scheduler, "run_simulation", harness.fake_simulation)
    return harness


@pytest.fixture
def study(complete_study, monkeypatch):
    """A harness without the paper's tables or charts, which take most of the time."""
    monkeypatch.setattr(
        planning,
        "load_tables",
        lambda name, config_dir: {} if name == "all" else load_tables(name, config_dir),
    )
    for function_name in ("plot_forests", "plot_curves"):
        monkeypatch.setattr(reporting, function_name, lambda *_: [])
    return complete_study
