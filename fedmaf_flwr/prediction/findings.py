"""The result of `predict` for each scan, and findings.csv."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from fedmaf_flwr.report.formatting import format_probability
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.storage.files import write_csv

FINDINGS_FILE = "findings.csv"


@dataclass(frozen=True)
class Finding:
    """A row of findings.csv. A refused scan has a `reason` and no score."""

    scan: str
    score: float | None = None
    bleed: bool | None = None  # None where a low score does not justify a negative verdict.
    threshold: float | None = None
    subtypes: tuple[str, ...] = ()
    top_slice: int | None = None
    slices: int | None = None
    volume_ml: float | None = None
    age: float | None = None
    sex: str = ""
    metadata_source: str = ""
    series: str = ""
    folder: str = ""  # Relative to the output directory.
    notes: tuple[str, ...] = ()
    reason: str = ""
    incomplete: bool | None = None
    out_of_distribution: bool | None = None

    @property
    def verdict(self) -> str:
        """The finding in one line."""
        if self.score is None or self.threshold is None:
            return f"Refused. {self.reason}"
        scores = (
            f"score {format_probability(self.score)}, "
            f"threshold {format_probability(self.threshold)}"
            f"{', incomplete scan' if self.incomplete else ''}"
            f"{', out of distribution' if self.out_of_distribution else ''}"
        )
        if not self.bleed:
            return f"{'No verdict' if self.bleed is None else 'No bleed found'} ({scores})"
        volume = "" if self.volume_ml is None else f"{self.volume_ml:.1f} mL"
        details = (*self.subtypes, volume, f"most suspect on slice {self.top_slice}")
        return f"Bleed ({scores}): {', '.join(filter(None, details))}"


@dataclass(frozen=True)
class Prediction:
    """The result of `predict`."""

    folder: Path
    findings: tuple[Finding, ...]

    @property
    def refused(self) -> tuple[Finding, ...]:
        """The findings of the scans that could not be scored."""
        return tuple(finding for finding in self.findings if finding.reason)


def write_findings(directory: Path, findings: Sequence[Finding]) -> None:
    """Write `findings` to findings.csv in `directory`."""
    rows = [
        {name: _format_cell(value) for name, value in asdict(finding).items()}
        | {"notice": RESEARCH_ONLY}
        for finding in findings
    ]
    columns = [*(field.name for field in fields(Finding)), "notice"]
    write_csv(directory / FINDINGS_FILE, columns, rows)


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return int(value)
    return " ".join(value) if isinstance(value, tuple) else value
