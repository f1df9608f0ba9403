"""From an unlabelled scan to its finding and its mask. `predict` and `serve` share this."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedmaf_flwr.data.preprocessing import restore_masks
from fedmaf_flwr.evaluation.decisions import summarize_scans
from fedmaf_flwr.image_io.source import InvalidScanError, ScanSource
from fedmaf_flwr.image_io.volume import VolumeSource
from fedmaf_flwr.model.saved import SavedModel
from fedmaf_flwr.prediction.findings import Finding
from fedmaf_flwr.prediction.inputs import ScanInput
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.scans.cohort import Pixels, Scan, Slice
from fedmaf_flwr.scans.subtypes import SUBTYPES


@dataclass(frozen=True)
class ScanAnalysis:
    """A scored scan."""

    finding: Finding
    source: ScanSource
    pixels: Pixels
    decisions: pd.DataFrame  # A row per slice.
    masks: NDArray[np.bool_] | None  # On the scan's own pixels. None without a decoder or verdict.


def analyze_scan(scorer: Scorer, scan_input: ScanInput) -> ScanAnalysis | Finding:
    """Score `scan_input` with `scorer`. A scan that cannot be used gives only a refused Finding."""
    name, source, redact_names = scan_input.name, scan_input.source, scan_input.redact_names
    if source is None:
        return Finding(name, reason=scan_input.reason)
    series = redact_names(source.description)
    try:
        pixels = source.load_pixels()
    except InvalidScanError as error:
        return Finding(name, series=series, reason=redact_names(str(error)))
    scan, preprocessed = build_unlabelled_scan(source), scorer.preprocess_pixels(pixels)
    prediction = scorer.predict_scan(scan, preprocessed)
    top_slice = summarize_scans(prediction.decisions).iloc[0]

    notes = [*scan_input.notes, *source.get_warnings()]
    bleed: bool | None = bool(top_slice["bleed"])
    if incomplete_reason := source.get_incomplete_reason(pixels):
        bleed = bleed or None  # The part that is missing may hold a haemorrhage.
        notes += [incomplete_reason, "An incomplete scan gets no negative verdict and no volume."]
    if _uses_default_threshold(scorer.model, scan) and scorer.model.thresholds.withheld:
        bleed = bleed or None  # A private model's scores may never reach the default.
    if prediction.deviations:
        notes.append(f"It is unlike the training data: {'; '.join(prediction.deviations)}.")

    masks, volume_ml = None, None
    if prediction.margins is not None and bleed is not None:  # An empty mask is a negative verdict.
        masks = restore_masks(prediction.margins, preprocessed["frame"], pixels.masks.shape[1:])
        if bleed and not masks.any():
            notes.append("The predicted mask is empty, so the haemorrhage's volume is unknown.")
        elif isinstance(source, VolumeSource) and not incomplete_reason:
            volume_ml = source.geometry.compute_volume_ml(masks)

    ranked_subtypes = sorted(SUBTYPES, key=lambda subtype: -top_slice[f"{subtype}_score"])
    finding = Finding(
        scan=name,
        score=float(top_slice["scan_score"]),
        bleed=bleed,
        threshold=float(top_slice["scan_threshold"]),
        subtypes=tuple(subtype for subtype in ranked_subtypes if top_slice[f"{subtype}_predicted"]),
        top_slice=int(top_slice["slice"]),
        slices=len(scan.slices),
        volume_ml=None if volume_ml is None else round(volume_ml, 3),
        age=scan.age,
        sex={None: "", 0: "female", 1: "male"}[scan.sex],
        metadata_source=source.demographics.origin or "none",
        series=series,
        notes=(*map(redact_names, dict.fromkeys(notes)), *_list_model_notes(scorer.model, scan)),
        incomplete=bool(incomplete_reason),
        out_of_distribution=bool(prediction.deviations),
    )
    return ScanAnalysis(finding, source, pixels, prediction.decisions, masks)


def build_unlabelled_scan(source: ScanSource) -> Scan:
    """Return the slices, age and sex of `source` as a Scan, with placeholder labels."""
    slices = tuple(
        Slice(number=number, label=False, subtypes=(), has_mask=False)
        for number in source.slice_numbers
    )
    age, sex = source.demographics.age, source.demographics.sex
    return Scan(id="", patient="", age=age, sex=sex, slices=slices, digest="")


def _uses_default_threshold(model: SavedModel, scan: Scan) -> bool:
    defaulted = model.thresholds.defaulted
    return "patient" in defaulted and (len(scan.slices) > 1 or "stage1" in defaulted)


def _list_model_notes(model: SavedModel, scan: Scan) -> list[str]:
    notes = []
    if model.settings.use_metadata and not scan.has_metadata:
        notes.append("It was scored without age and sex, since the model needs both.")
    if _uses_default_threshold(model, scan):
        notes.append(
            "The model's threshold is a default, and was not validated. `fedmaf calibrate` fits it."
        )
    return notes
