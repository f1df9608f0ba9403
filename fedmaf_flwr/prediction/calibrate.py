"""`fedmaf calibrate`: a copy of a model, with probabilities and thresholds for one hospital."""

import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedmaf_flwr.config.compose import load_restricted_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.evaluation import scans
from fedmaf_flwr.evaluation.calibration import Calibration, get_scaling, measure_calibration
from fedmaf_flwr.evaluation.decisions import apply_thresholds
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import Thresholds, choose_thresholds
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.model.saved import (
    DESCRIPTION_FILE,
    MODEL_CARD_FILE,
    WEIGHTS_FILE,
    ModelDescription,
    find_model_directory,
)
from fedmaf_flwr.prediction.evaluate import (
    SCORING_KEYS,
    exclude_seen_patients,
    select_listed_patients,
)
from fedmaf_flwr.prediction.membership import inherit_membership, record_membership
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.report.calibration import render_calibrated_model_card, render_calibration_report
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.storage.files import write_json, write_text
from fedmaf_flwr.storage.output_directory import OutputKind, stage_output_directory
from fedmaf_flwr.training.device import resolve_device

CALIBRATION_FORMAT = 1
# Cross-validation needs both classes outside each fold.
MIN_PATIENTS_PER_CLASS = 2
_FOLD_COUNT = 5
_CALIBRATION_OUTPUT = OutputKind("calibrated model")


@dataclass(frozen=True)
class CalibratedModel:
    """The result of `calibrate`."""

    folder: Path  # The new model directory.
    summary: dict[str, Any]  # The content of summary.json.
    notes: tuple[str, ...]  # About the data. They may name patients, so no file holds them.

    @property
    def model(self) -> Path:
        return self.folder

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


def calibrate_model(
    model_directory: Path,
    data_directory: Path,
    output_directory: Path,
    overrides: Sequence[str],
    *,
    force: bool,
    site_directory: Path | None = None,
) -> CalibratedModel:
    """Fit the model in `model_directory` to the labelled scans in `data_directory`.

    The copy goes to `output_directory`, and replaces an earlier one only if `force`. `overrides`
    are KEY=VALUE settings. `site_directory` is a site that took part in the training.
    """
    config = load_restricted_config(overrides, (*SCORING_KEYS, "target_sensitivity"), "calibrate")
    scorer = Scorer.from_directory(model_directory, resolve_device(config.device), config.precision)
    model_directory = find_model_directory(model_directory)
    cohort = read_cohort(data_directory, config)
    if config.split.file:
        cohort = select_listed_patients(cohort, config.split.file, ("train", "validation"))
    unseen = exclude_seen_patients(cohort, scorer.model, model_directory, site_directory, ["train"])
    kept_ids = {scan.id for scan in unseen.cohort.scans}
    training_scans = [scan for scan in cohort.scans if scan.id not in kept_ids]
    cohort = unseen.cohort
    _check_both_classes(cohort.scans)
    original = scorer.model.description
    fit_model = partial(_fit_model, original, config.target_sensitivity)
    with stage_output_directory(
        output_directory, _CALIBRATION_OUTPUT, force=force, inputs=[model_directory]
    ) as staging_directory:
        predictions = scorer.score_scans(
            cohort.scans, scorer.create_loader(cohort), with_masks=False
        )
        calibration, thresholds = fit_model(predictions)
        before = scorer.decide_slices(predictions)
        after = _cross_validate(predictions, fit_model, config.split.seed)
        summary = {
            "format": CALIBRATION_FORMAT,
            "notice": RESEARCH_ONLY,
            "model": {"sha256": scorer.model.sha256},
            "patients": int(predictions["patient"].nunique()),
            "seen_patients": unseen.left_out,
            "calibration": calibration.model_dump(mode="json"),
            "thresholds": thresholds.model_dump(mode="json"),
            "before": _measure_decisions(before),
            "after": _measure_decisions(after),
        }
        calibration_id = uuid.uuid4().hex
        changes = {
            "calibration": calibration,
            "thresholds": thresholds,
            "run_ids": (*original.run_ids, calibration_id),
        }
        document = original.model_copy(update=changes).build_document()
        write_json(staging_directory / DESCRIPTION_FILE, document)
        shutil.copyfile(model_directory / WEIGHTS_FILE, staging_directory / WEIGHTS_FILE)
        card_path = model_directory / MODEL_CARD_FILE
        original_card = card_path.read_text("utf-8", "replace") if card_path.is_file() else ""
        card = render_calibrated_model_card(summary, original_card)
        write_text(staging_directory / MODEL_CARD_FILE, card)
        write_text(staging_directory / "report.html", render_calibration_report(summary))
        write_json(staging_directory / "summary.json", summary)
        record_membership(calibration_id, training_scans, cohort.scans, cohort=cohort)
        inherit_membership(calibration_id, model_directory, original.run_ids)
    return CalibratedModel(output_directory, summary, (*unseen.notes, *cohort.warnings))


def _check_both_classes(scans: Sequence[Scan]) -> None:
    """Require positive and negative examples, as slices or as scans, from several patients."""
    has_slice_labels = any(item.label for scan in scans for item in scan.slices)
    if has_slice_labels:
        labels = {(scan.patient, item.label) for scan in scans for item in scan.slices}
    else:
        labels = {(scan.patient, scan.is_positive) for scan in scans}
    positive_count, negative_count = (
        sum(label is expected for _, label in labels) for expected in (True, False)
    )
    if min(positive_count, negative_count) < MIN_PATIENTS_PER_CLASS:
        unit = "slice" if has_slice_labels else "scan"
        raise InputError(
            f"Calibration needs at least {MIN_PATIENTS_PER_CLASS} patients with a positive {unit} "
            f"and {MIN_PATIENTS_PER_CLASS} with a negative {unit}. The data has {positive_count} "
            f"and {negative_count}, apart from the model's training patients. Add labelled scans."
        )


def _fit_model(
    original: ModelDescription, target_sensitivity: float | None, predictions: pd.DataFrame
) -> tuple[Calibration, Thresholds]:
    calibration = Calibration.from_predictions(predictions)
    if calibration is None:
        raise InputError("Too few patients have each label to calibrate on. Add labelled scans.")
    counts = ValidationCounts.from_predictions(calibration.calibrate_predictions(predictions))
    fitted = choose_thresholds(counts, target_sensitivity)
    # Where these labels cannot set a threshold, the original one is kept, on the new scale.
    inherited = set(fitted.defaulted) - set(original.thresholds.defaulted)
    values = fitted.values_by_decision
    for name in inherited:
        threshold = original.thresholds.values_by_decision[name]
        network_score = get_scaling(original.calibration, name).unscale_score(threshold)
        values[name] = float(get_scaling(calibration, name).scale_scores(network_score))
    return calibration, Thresholds(
        stage1=values.pop("stage1"),
        patient=values.pop("patient"),
        subtypes=values,
        defaulted=tuple(name for name in fitted.defaulted if name not in inherited),
        withheld=original.thresholds.withheld,
        inherited=tuple(sorted(inherited)),
        target_sensitivity=target_sensitivity,
    )


def _cross_validate(
    predictions: pd.DataFrame,
    fit_model: Callable[[pd.DataFrame], tuple[Calibration, Thresholds]],
    seed: int,
) -> pd.DataFrame:
    """Return each patient's decisions under a fit to the patients of the other folds."""
    labels = predictions.fillna({"label": 0.5}).groupby("patient")["label"].agg(["max", "min"])
    stratified = labels.sample(frac=1, random_state=seed).sort_values(["max", "min"], kind="stable")
    folds = pd.Series(np.arange(len(stratified)) % _FOLD_COUNT, stratified.index)
    decisions = []
    for _, held_out in predictions.groupby(predictions["patient"].map(folds)):
        calibration, thresholds = fit_model(predictions.drop(held_out.index))
        decisions.append(apply_thresholds(calibration.calibrate_predictions(held_out), thresholds))
    return pd.concat(decisions)


def _measure_decisions(decisions: pd.DataFrame) -> dict[str, Any]:
    """Return the calibration, sensitivity and specificity, for slices and for scans."""
    volumes = decisions[~scans.find_single_slice_scans(decisions)]
    cases_by_level = {
        "slice": scans.select_labelled_slices(decisions).rename(columns={"suspect": "predicted"}),
        "scan": scans.aggregate_by_scan(volumes).assign(
            predicted=volumes.groupby("scan")["bleed"].any()
        ),
    }
    return {
        level: {
            **measure_calibration(cases["score"], cases["label"]),
            "sensitivity": float(cases["predicted"][cases["label"] == 1].mean()),
            "specificity": float(1 - cases["predicted"][cases["label"] == 0].mean()),
        }
        for level, cases in cases_by_level.items()
        if cases["label"].nunique() == 2
    }
