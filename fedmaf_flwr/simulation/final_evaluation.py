"""A simulation's last step: scoring the saved model on its test patients, once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import pandas as pd
import torch

from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.orchestration.lifecycle import RunEvaluation
from fedmaf_flwr.orchestration.run_directory import SITE_MODEL_DIRECTORY, format_site_directory_name
from fedmaf_flwr.prediction.assessment import PREDICTIONS_FILE, assess_model, write_predictions
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.report.summary import EvaluationResults
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.simulation.plan import SimulationPlan
from fedmaf_flwr.training.device import resolve_device

PERSONALIZED_PREDICTIONS_FILE = "personalized_predictions.csv"


def evaluate_saved_model(
    run_directory: Path, plan: SimulationPlan, personalized_sites: Sequence[str]
) -> RunEvaluation:
    """Score the model in `run_directory` on the test patients of `plan`.

    With `score_test=false` or no test patients, the validation patients are scored instead.
    The own model of each of `personalized_sites` is scored too.
    """
    config, assignment = plan.config, plan.assignment
    part = "test" if config.score_test and assignment.test else "validation"
    if not (scans := getattr(assignment, part)):
        (run_directory / PREDICTIONS_FILE).unlink(missing_ok=True)
        return RunEvaluation()
    # A cluster's GPUs may all be on other nodes.
    device = resolve_device("auto" if config.ray.address else config.device)
    assessment = assess_model(
        Scorer.from_directory(run_directory / "model", device, config.precision),
        scans,
        ScanCache(plan.cache_folder, config.network).load_pixels,
        run_directory,
        part=part,
        training=assignment.train,
        site_by_patient=assignment.site_by_patient,
        draws=config.bootstrap_draws,
        seed=config.split.seed,
    )
    results = {part: assessment.endpoints}
    if assessment.endpoints_by_site:
        results[f"{part}_by_site"] = assessment.endpoints_by_site
    if by_site := _score_personal_models(run_directory, plan, personalized_sites, part, device):
        results[f"personalized_{part}_by_site"] = by_site
    return RunEvaluation(cast(EvaluationResults, results), assessment.overlays)


def _score_personal_models(
    run_directory: Path, plan: SimulationPlan, sites: Sequence[str], part: str, device: torch.device
) -> dict[str, Any]:
    """Score each of `sites`' own model on its patients in `part`, or on all if none has a site."""
    config, site_by_patient = plan.config, plan.assignment.site_by_patient
    load_pixels = ScanCache(plan.cache_folder, config.network).load_pixels
    endpoints, tables = {}, []
    for site in sorted(sites, key=make_natural_sort_key):
        directory = run_directory / SITE_MODEL_DIRECTORY / format_site_directory_name(site)
        scans = [
            scan
            for scan in getattr(plan.assignment, part)
            if site_by_patient.get(scan.patient, site) == site
        ]
        if scans and directory.exists():  # The user may have deleted it after an earlier report.
            scorer = Scorer.from_directory(directory, device, config.precision)
            table = scorer.predict_scans(scans, load_pixels).assign(part=part, site=site)
            endpoints[site] = score_endpoints(
                table, scorer.model.thresholds, draws=config.bootstrap_draws, seed=config.split.seed
            )
            tables.append(table)
    if tables:
        write_predictions(run_directory / PERSONALIZED_PREDICTIONS_FILE, pd.concat(tables))
    return endpoints
