"""From a spooled study to its answer: a SEG, an SR and a row of findings."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedmaf_flwr.image_io.dicom.stack import DicomSource
from fedmaf_flwr.prediction.analysis import ScanAnalysis, analyze_scan
from fedmaf_flwr.prediction.dicom_node.spool import ReadyStudy, Spool
from fedmaf_flwr.prediction.dicom_seg import build_segmentation
from fedmaf_flwr.prediction.dicom_sr import build_structured_report
from fedmaf_flwr.prediction.findings import Finding, write_findings
from fedmaf_flwr.prediction.inputs import collect_inputs
from fedmaf_flwr.prediction.masks import get_result_title
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.storage.files import write_atomically, write_text
from fedmaf_flwr.storage.formats import StoredFormat

ANSWER_FORMAT = StoredFormat("answer record")
_RECORD_FILE = "answer.json"
_logger = logging.getLogger("fedmaf.serve")


class _AnswerRecord(BaseModel):
    """What an answer was based on, so that a study that is sent again is not answered again."""

    format: int = ANSWER_FORMAT.version
    is_scored: bool = False
    is_complete: bool = False
    warning_count: int = 0
    series: list[str] = []
    slice_count: int = 0

    @classmethod
    def from_result(cls, result: ScanAnalysis | Finding) -> Self:
        if isinstance(result, Finding):
            return cls()
        return cls(
            is_scored=True,
            is_complete=not result.finding.incomplete,
            warning_count=len(result.source.get_warnings()),
            series=sorted(result.source.series_aliases),
            slice_count=len(result.decisions),
        )

    def is_better_than(self, earlier: _AnswerRecord) -> bool:
        if self.is_scored and self.series == earlier.series:
            return (
                self.slice_count > earlier.slice_count and self.is_complete >= earlier.is_complete
            )
        return self._rank > earlier._rank

    @property
    def _rank(self) -> tuple[bool, bool, int]:
        return self.is_scored, self.is_complete, -self.warning_count


def answer_study(scorer: Scorer, spool: Spool, study: ReadyStudy) -> None:
    """Score `study` with `scorer` and queue its answer in `spool`, or wait for more of it.

    A study that has an answer gets another only if its scan is now more complete or suitable.
    """
    result = _analyze_study(scorer, study)
    record = _AnswerRecord.from_result(result)
    with spool.lock_answers():
        earlier_records = [
            ANSWER_FORMAT.read_file(directory / _RECORD_FILE, _AnswerRecord)
            for directory in spool.list_answers(study.key)
        ]
    if not (record.is_complete or study.has_timed_out):
        spool.postpone_study(study)
    elif all(map(record.is_better_than, earlier_records)):
        directory = spool.create_answer_directory()
        finding = result if isinstance(result, Finding) else result.finding
        if isinstance(result, ScanAnalysis):
            _write_dicom_objects(directory, result, scorer.model.sha256)
        write_findings(directory, [finding])
        write_text(directory / _RECORD_FILE, record.model_dump_json())
        if queued_path := spool.finish_study(study, directory):
            _logger.info("%s: %s", queued_path.name, finding.verdict)
    else:
        spool.finish_study(study, None)
        _logger.info("%s was sent again, and already has its answer.", study.key)


def _analyze_study(scorer: Scorer, study: ReadyStudy) -> ScanAnalysis | Finding:
    """The spool separates patients and studies, so the readers find at most one usable scan."""
    inputs = collect_inputs([study.directory], None)
    scan_input = max(inputs, key=lambda candidate: candidate.source is not None)
    if scan_input.source:  # Its id is the PatientID, and the directory's name only a hash.
        scan_input = replace(scan_input, name=scan_input.redact_names(scan_input.source.id))
    return analyze_scan(scorer, scan_input)


def _write_dicom_objects(directory: Path, analysis: ScanAnalysis, model_digest: str) -> None:
    source, finding = analysis.source, analysis.finding
    assert isinstance(source, DicomSource)
    title, segmentation = get_result_title(bool(finding.out_of_distribution)), None
    if analysis.masks is not None:
        segmentation = build_segmentation(source, analysis.masks, model_digest, title)
    report = build_structured_report(source, finding, segmentation, model_digest, title)
    for name, dataset in (("mask.dcm", segmentation), ("report.dcm", report)):
        if dataset is not None:
            with write_atomically(directory / name) as temporary_path:
                dataset.save_as(temporary_path)
