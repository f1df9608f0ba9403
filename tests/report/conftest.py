"""A synthetic run directory, whose metrics come from the real evaluation code."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.evaluation.baselines import score_baselines
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import Thresholds, choose_thresholds
from fedmaf_flwr.report.overlays import Overlay, select_overlay_rows
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.storage.files import write_csv

PAYLOAD_BYTES = 32_400_000


@dataclass
class SyntheticRun:
    directory: Path
    summary: dict
    predictions: pd.DataFrame
    thresholds: Thresholds
    overlays: list[Overlay]

    def score_site(self, patient_count, separation):
        """Return the endpoints of `patient_count` patients whose classes differ by `separation`."""
        predictions = generate_predictions(2, patient_count, separation)
        return score_endpoints(predictions, self.thresholds, draws=20, seed=0)


def generate_predictions(seed, patient_count=13, separation=4):
    generator = np.random.default_rng(seed)
    patient_index, slice_index = np.divmod(np.arange(patient_count * 30), 30)
    labels = ((patient_index % 2 == 0) & (abs(slice_index - 16) < 5)).astype(int)

    def draw_scores(labels):
        return expit(generator.normal(separation * labels - 3, 2))

    patients = [f"{49 + index:03}" for index in patient_index]
    overlap = labels * generator.integers(0, 90, len(labels))
    table = pd.DataFrame({"patient": patients, "scan": patients, "slice": slice_index}).assign(
        label=labels,
        score=draw_scores(labels),
        has_mask=labels,
        position=slice_index / 29,
        age=20.0 + 4 * patient_index,
        sex=patient_index % 3 % 2,
        outline_pixels=100,
        mask_pixels=100 * labels,
        overlap_pixels=overlap,
        dice=np.where(labels, overlap / 100, np.nan),
    )
    for subtype_index, name in enumerate(SUBTYPES):
        table[name] = labels * (patient_index // 2 % 5 == subtype_index)
        table[f"{name}_score"] = draw_scores(table[name].to_numpy())
    return table


def generate_site_history(site_names, round_count):
    generator = np.random.default_rng(0)
    shares = generator.dirichlet(np.full(len(site_names), 3.0))
    tables = []
    for number in range(1, round_count + 1):
        divergences = generator.gamma(4, 0.01, len(site_names)) * (number > 1)
        discounted = shares * np.exp(-divergences)
        weights = (shares + discounted / discounted.sum()) / 2
        table = pd.DataFrame({"site": site_names, "share": shares, "weight": weights})
        tables.append(table.assign(round=number, divergence=divergences, seconds=shares * 200))
    history = pd.concat(tables, ignore_index=True).assign(
        status="used", reason="", bytes_down=PAYLOAD_BYTES, bytes_up=PAYLOAD_BYTES
    )
    is_refused = (history["round"] == 3) & (history["site"] == site_names[-1])
    history.loc[is_refused, ["status", "reason"]] = "refused", "its weights are not finite"
    history.loc[is_refused, ["share", "weight", "divergence"]] = np.nan
    return history


def generate_rounds(round_count):
    table = pd.DataFrame({"round": range(1, round_count + 1)})
    error = np.exp(-table["round"] / 4)
    return table.assign(
        train_loss=0.4 + error,
        validation_auroc=0.9 - 0.4 * error,
        validation_average_precision=0.7 - 0.6 * error,
    )


def build_overlay(caption, is_positive):
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    radius, mask = np.hypot(x / 0.7, y / 0.85), (np.hypot(x - 0.25, y) < 0.15) & is_positive
    image = np.select([mask, radius < 0.9, radius < 1], [190, 100, 255]).astype(np.uint8)
    return Overlay(caption, image, mask, np.hypot(x - 0.2, y - 0.04) < 0.13)


def build_counts(patient_count):
    return dict.fromkeys(SUBTYPES, patient_count) | {
        "patients": patient_count,
        "positive_patients": patient_count // 2,
        "slices": 30 * patient_count,
        "positive_slices": 4 * patient_count,
    }


@cache
def score_synthetic_model():
    validation, predictions = generate_predictions(0).assign(subdural=0), generate_predictions(1)
    thresholds = choose_thresholds(ValidationCounts.from_predictions(validation))
    endpoints = score_endpoints(predictions, thresholds, draws=100, seed=0)
    endpoints["baselines"] = score_baselines(validation, predictions, draws=100, seed=0)
    config = load_config(["recipe=paper"]).model_dump(mode="json")
    return predictions, thresholds, endpoints, config


def write_synthetic_run(directory, site_names=("0", "1", "2", "3"), round_count=4):
    predictions, thresholds, endpoints, config = score_synthetic_model()
    history = generate_site_history(list(site_names), round_count)
    tables = {"rounds": generate_rounds(round_count), "sites": history, "predictions": predictions}
    for name, table in tables.items():
        write_csv(directory / f"{name}.csv", list(table), table.to_dict("records"))
    exclusion = {"kind": "slice", "item": "patient 084, slice 36", "reason": "no brain image"}
    summary = {
        "config": config,
        "versions": {"fedmaf-flwr": "0.2.0", "flwr": "1.47.0"},
        "data": {
            "name": "Phantom",
            "synthetic": True,
            "credit": "",
            "fingerprint": "ab" * 32,
            "patients": 82,
            "slices": 2460,
            "positive_slices": 328,
            "label_disagreements": 0,
            "excluded": [exclusion | {"remedy": ""}],
        },
        "notes": ["Patient 071 was moved so that every site has a haemorrhage."],
        "split": [
            {"part": part} | build_counts(patient_count)
            for part, patient_count in {"train": 56, "validation": 13, "test": 13}.items()
        ],
        "partition": [
            {"site": name, "validation_patients": 3, "metadata": True} | build_counts(5 + index)
            for index, name in enumerate(site_names)
        ],
        "rounds_run": round_count,
        "best_round": max(1, round_count - 1),
        "stopped_early": False,
        "seconds_per_round": 101.3,
        "weights_sha256": "cd" * 32,
        "thresholds": thresholds.model_dump(),
        "test": endpoints,
        "client_accuracy": dict.fromkeys(site_names, 0.917),
        "communication": {
            "bytes_down": PAYLOAD_BYTES * len(history),
            "bytes_up": PAYLOAD_BYTES * len(history),
            "closing_bytes_down": 8 * PAYLOAD_BYTES,
            "closing_bytes_up": 9000,
            "parameters": PAYLOAD_BYTES // 4,
        },
        "refused_replies": int((history["status"] == "refused").sum()),
        "privacy": {"unit": "none", "epsilon": None, "epsilon_spent": None, "delta": None},
    }
    overlays = [
        build_overlay(caption, predictions["label"][index] == 1)
        for index, caption in select_overlay_rows(predictions, thresholds)[:2]
    ]
    summary = json.loads(json.dumps(summary))
    return SyntheticRun(directory, summary, predictions.copy(), thresholds, overlays)


@pytest.fixture
def create_run(tmp_path):
    return lambda **options: write_synthetic_run(tmp_path, **options)


@pytest.fixture
def run(create_run):
    return create_run()


@pytest.fixture
def multi_site_run(create_run):
    """A run with one round, whose sites are listed best first."""
    run = create_run(round_count=1)
    run.summary["test_by_site"] = {
        "only positives": run.score_site(1, 2) | {"stage1": {}},
        "good": run.score_site(6, 9),
        "poor": run.score_site(4, 0),
    }
    return run
