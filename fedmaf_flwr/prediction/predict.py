"""`fedmaf predict`: findings, masks and previews for new scans, one scan in memory at a time."""

import csv
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.evaluation.scans import SUBTYPE_SCORE_COLUMNS
from fedmaf_flwr.prediction.analysis import ScanAnalysis, analyze_scan
from fedmaf_flwr.prediction.findings import FINDINGS_FILE, Finding, Prediction, write_findings
from fedmaf_flwr.prediction.inputs import ScanInput, collect_inputs
from fedmaf_flwr.prediction.masks import write_masks
from fedmaf_flwr.prediction.preview import write_preview
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.storage.files import write_csv
from fedmaf_flwr.storage.output_directory import (
    OutputKind,
    exclude_newer_files,
    stage_output_directory,
)

_SCAN_FILE_PATTERN = re.compile(r"slices\.csv|preview\.png|mask\.(dcm|nii\.gz)|mask-[0-9]+\.png")
_MAX_DIRECTORY_NAME_LENGTH = 60


def predict_scans(
    scorer: Scorer,
    paths: Sequence[Path],
    output_directory: Path,
    *,
    metadata: Path | None,
    force: bool,
    on_finding: Callable[[Finding], None],
) -> Prediction:
    """Score the scans under `paths` with `scorer`, and write the results to `output_directory`.

    `metadata` is a sheet of ages and sexes. `on_finding` is called after each scan. With `force`,
    earlier results are replaced once the new ones are complete.
    """
    if not paths:
        raise InputError("There is no scan to score. Name a DICOM directory or a NIfTI file.")
    with stage_output_directory(
        output_directory, _PREDICTION_OUTPUT, force=force, inputs=paths, keep_partial=True
    ) as staging_directory:
        replaces_results = (output_directory / FINDINGS_FILE).exists()
        inputs = collect_inputs(paths, metadata)
        for scan_input in inputs:
            if replaces_results and scan_input.is_invalid_path:
                raise _build_kept_results_error(scan_input.name, scan_input.reason)
        findings: list[Finding] = []
        used_names = {FINDINGS_FILE}
        try:
            for scan_input in inputs:
                scan_directory = staging_directory / _choose_directory_name(scan_input, used_names)
                findings.append(_predict_scan(scorer, scan_input, scan_directory))
                on_finding(findings[-1])
        finally:
            unreached = [
                Finding(item.name, reason="Not reached.") for item in inputs[len(findings) :]
            ]
            write_findings(staging_directory, [*findings, *unreached])
        if replaces_results and all(finding.reason for finding in findings):
            raise _build_kept_results_error(findings[0].scan, findings[0].reason)
    return Prediction(output_directory, tuple(findings))


def _build_kept_results_error(name: str, reason: str) -> InputError:
    return InputError(f"'{name}' cannot be scored, so the earlier results were kept. {reason}")


def _choose_directory_name(scan_input: ScanInput, used_names: set[str]) -> str:
    stem = re.sub(r"[^\w.-]+", "_", scan_input.name).strip("._-")[:_MAX_DIRECTORY_NAME_LENGTH]
    # A name from a DICOM header may have letters that the locale's file names cannot hold.
    encoding = sys.getfilesystemencoding()
    stem = stem.encode(encoding, "ignore").decode(encoding).strip("._-") or "scan"
    name, copy_number = stem, 1
    while name.casefold() in used_names:
        copy_number += 1
        name = f"{stem}_{copy_number}"
    used_names.add(name.casefold())
    return name


def _predict_scan(scorer: Scorer, scan_input: ScanInput, scan_directory: Path) -> Finding:
    analysis = analyze_scan(scorer, scan_input)
    if isinstance(analysis, Finding):
        return analysis
    finding, mask_notes = analysis.finding, []
    if analysis.masks is not None:
        mask_notes = write_masks(
            scan_directory,
            analysis.source,
            analysis.masks,
            scorer.model.sha256,
            out_of_distribution=bool(finding.out_of_distribution),
        )
    _write_slice_table(scan_directory / "slices.csv", analysis)
    write_preview(scan_directory / "preview.png", analysis)
    return replace(finding, folder=scan_directory.name, notes=(*finding.notes, *mask_notes))


def _write_slice_table(path: Path, analysis: ScanAnalysis) -> None:
    masks = analysis.masks
    table = analysis.decisions.astype({"suspect": int, "out_of_distribution": int}).assign(
        file_slice=pd.array(list(analysis.source.file_slice_numbers), "Int64"),
        outline_pixels=None if masks is None else [np.count_nonzero(mask) for mask in masks],
        notice=RESEARCH_ONLY,
    )
    columns = [
        *("slice", "file_slice", "score", "suspect", *SUBTYPE_SCORE_COLUMNS),
        *("outline_pixels", "out_of_distribution", "notice"),
    ]
    write_csv(path, columns, table.to_dict("records"))


def _find_legacy_files(directory: Path) -> list[str]:
    """Return the files that findings.csv of release 0.1 lists. That release wrote no manifest."""
    try:
        with (directory / FINDINGS_FILE).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
    except OSError, ValueError, csv.Error:
        return []
    if not rows or any(row.get("notice") != RESEARCH_ONLY for row in rows):
        return []
    listed = {row.get("folder") for row in rows}
    names = [
        f"{path.parent.name}/{path.name}"
        for path in directory.glob("*/*")
        if path.parent.name in listed and _SCAN_FILE_PATTERN.fullmatch(path.name)
    ]
    return exclude_newer_files(directory, [FINDINGS_FILE, *names], last_written=FINDINGS_FILE)


_PREDICTION_OUTPUT = OutputKind("prediction", find_legacy_files=_find_legacy_files)
