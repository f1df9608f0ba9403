"""A model's endpoints on labelled scans: a run's test patients, or a hospital's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedmaf_flwr.data.tables import build_slice_table
from fedmaf_flwr.evaluation.baselines import score_baselines
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.prediction.scorer import ScanLoader, Scorer
from fedmaf_flwr.report.overlays import Overlay, select_overlay_rows
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.storage.files import write_csv

PREDICTIONS_FILE = "predictions.csv"


@dataclass(frozen=True)
class Assessment:
    """The endpoints of a model, and the slices that a report shows."""

    endpoints: dict[str, Any]
    endpoints_by_site: dict[str, dict[str, Any]]  # Empty if no patient has a site.
    overlays: list[Overlay]


def assess_model(
    scorer: Scorer,
    scans: Sequence[Scan],
    load_scan: ScanLoader,
    output_directory: Path,
    *,
    part: str,
    training: Sequence[Scan] | None,
    site_by_patient: Mapping[str, str],
    draws: int,
    seed: int,
) -> Assessment:
    """Score `scans`, which `load_scan` loads, with `scorer`, overall and by `site_by_patient`.

    predictions.csv is written to `output_directory`, with `part` in each row. The metadata
    baseline is fitted on `training`, if given. Intervals use `draws` resamples from `seed`.
    """
    decisions = scorer.predict_scans(scans, load_scan)
    sites = [site_by_patient.get(patient, "") for patient in decisions["patient"]]
    decisions = decisions.assign(part=part, site=sites)
    write_predictions(output_directory / PREDICTIONS_FILE, decisions)
    train = None if training is None else build_slice_table(training)

    def score_rows(table: pd.DataFrame) -> dict[str, Any]:
        endpoints = score_endpoints(table, scorer.model.thresholds, draws=draws, seed=seed)
        if endpoints["stage1"]:
            endpoints["baselines"] = score_baselines(train, table, draws=draws, seed=seed)
        return endpoints

    return Assessment(
        score_rows(decisions),
        {
            site: score_rows(decisions[decisions["site"] == site])
            for site in sorted(set(sites) - {""}, key=make_natural_sort_key)
        },
        _build_overlays(scorer, scans, load_scan, decisions) if "dice" in decisions else [],
    )


def write_predictions(path: Path, decisions: pd.DataFrame) -> None:
    """Write the table of `decisions` to the CSV file `path`, with flags as 0 and 1."""
    rows = decisions.astype(dict.fromkeys(decisions.select_dtypes(bool), int) | {"label": "Int64"})
    write_csv(path, list(rows.columns), rows.to_dict("records"))


def _build_overlays(
    scorer: Scorer, scans: Sequence[Scan], load_scan: ScanLoader, decisions: pd.DataFrame
) -> list[Overlay]:
    captions, overlays = dict(select_overlay_rows(decisions, scorer.model.thresholds)), {}
    first_row = 0
    for scan in scans:
        rows = range(first_row, first_row + len(scan.slices))
        first_row = rows.stop
        if not (selected_rows := [row for row in captions if row in rows]):
            continue
        preprocessed = load_scan(scan)
        margins = scorer.predict_scan(scan, preprocessed).margins
        assert margins is not None
        for row in selected_rows:
            index = rows.index(row)
            true_mask = preprocessed["masks"][index].bool() & scan.slices[index].has_mask
            planes = (preprocessed["windows"][index, 0], true_mask, margins[index] > 0)
            overlays[row] = Overlay(
                captions[row], *(plane.cpu().numpy().copy() for plane in planes)
            )
    return [overlays[row] for row in captions]
