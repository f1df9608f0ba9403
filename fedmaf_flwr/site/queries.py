"""A site's answers to queries: statistics of its data, and a model's metrics on its test part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.data.assignment import get_patient_ids
from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.networking.queries import HU_BIN_EDGES, SiteMetrics, SiteStatistics
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.scans.cohort import Cohort, Pixels, Scan, count_positive_slices, count_slices
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.scans.windows import WINDOWS

_BOOTSTRAP_DRAWS = 2000
_MAX_HISTOGRAM_PATIENTS = 100  # Decoding more scans would not change the histogram.


def compute_statistics(cohort: Cohort, scans: Sequence[Scan], min_cell: int) -> SiteStatistics:
    """Describe `scans` of `cohort`, without any value that rests on under `min_cell` patients."""
    patient_count = len(get_patient_ids(scans))

    def count_patients(condition: Callable[[Scan], bool]) -> int | None:
        count = len({scan.patient for scan in scans if condition(scan)})
        is_small = _is_small(count, min_cell) or _is_small(patient_count - count, min_cell)
        return None if is_small else count

    positive_count = count_patients(lambda scan: scan.is_positive)
    return SiteStatistics(
        counts={
            "patients": patient_count,
            "scans": len(scans),
            "slices": count_slices(scans),
            "positive_patients": positive_count,
            "positive_slices": None if positive_count is None else count_positive_slices(scans),
            "patients_with_mask": count_patients(_has_mask),
            "patients_with_age_and_sex": count_patients(lambda scan: scan.has_metadata),
        },
        subtype_patients={
            subtype: count_patients(partial(_has_subtype, subtype)) for subtype in SUBTYPES
        },
        intensity_histogram=_compute_histogram(cohort, scans, min_cell),
    )


def _compute_histogram(
    cohort: Cohort, scans: Sequence[Scan], min_cell: int
) -> tuple[float | None, ...]:
    """Average one scan's histogram per patient. Sorting by digest gives an arbitrary sample."""
    by_patient = {scan.patient: scan for scan in sorted(scans, key=lambda scan: scan.digest)}
    sample = list(by_patient.values())[:_MAX_HISTOGRAM_PATIENTS]
    counts = np.array([_count_pixels(cohort.loaders[scan.id]()) for scan in sample])
    fractions = (counts / counts.sum(axis=1, keepdims=True).clip(min=1)).mean(axis=0)
    return tuple(
        None if _is_small(patient_count, min_cell) else round(float(fraction), 4)
        for fraction, patient_count in zip(fractions, (counts > 0).sum(axis=0), strict=True)
    )


def _count_pixels(pixels: Pixels) -> NDArray[np.float64]:
    """Return the histogram of the brain window. The end greys, which are clipped, are outside."""
    level, width = WINDOWS["brain"]
    grey_counts = np.bincount(pixels.windows[:, 0].ravel(), minlength=256)
    hounsfield = np.rint(level + width * (np.arange(256) / 255 - 0.5))
    counts, _ = np.histogram(hounsfield, np.array(HU_BIN_EDGES) - 0.5, weights=grey_counts)
    return np.asarray(counts, dtype=np.float64)


def compute_test_metrics(
    scorer: Scorer, cohort: Cohort, scans: Sequence[Scan], min_cell: int
) -> SiteMetrics:
    """Score `scans` of `cohort` with `scorer`, leaving out groups of under `min_cell` patients."""
    predictions = scorer.predict_scans(scans, scorer.create_loader(cohort))
    endpoints = score_endpoints(
        predictions, scorer.model.thresholds, draws=_BOOTSTRAP_DRAWS, seed=0
    )
    suppress_small_cells(endpoints, scans, min_cell)
    if not (endpoints["stage1"] or endpoints["patient"]):
        raise RequestRejectedError("test patients")
    return SiteMetrics(endpoints=endpoints)


def suppress_small_cells(endpoints: dict[str, Any], scans: Sequence[Scan], min_cell: int) -> None:
    """Remove from `endpoints` what counts, or describes, under `min_cell` patients of `scans`."""
    positive_count = len({scan.patient for scan in scans if scan.is_positive})
    masked_count = len({scan.patient for scan in scans if _has_mask(scan)})
    if _is_small(positive_count, min_cell):
        endpoints.update({name: {} for name in endpoints if name != "stage1"})
    if _is_small(len(get_patient_ids(scans)) - positive_count, min_cell):
        endpoints["patient"] = {}
    if _is_small(masked_count, min_cell):
        endpoints["segmentation"] = {}
    for endpoint in endpoints.values():
        for name, metrics in endpoint.get("classes", {}).items():
            if _is_small(metrics["patients"], min_cell):
                endpoint["classes"][name] = dict.fromkeys(metrics)


def _has_mask(scan: Scan) -> bool:
    return any(labels.has_mask for labels in scan.slices)


def _has_subtype(subtype: str, scan: Scan) -> bool:
    return subtype in scan.subtypes


def _is_small(patient_count: int, min_cell: int) -> bool:
    return 0 < patient_count < min_cell
