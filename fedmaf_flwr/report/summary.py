"""The structure of summary.json, which reports, studies and trackers read."""

from typing import Any, Literal, NotRequired, TypedDict

from pydantic import ConfigDict, with_config

# Metric names to values, with nested groups. Empty if the labels or the model do not allow it.
Metrics = dict[str, Any]
TableRow = dict[str, Any]
RunStatus = Literal["running", "finished", "failed", "interrupted"]


class Endpoints(TypedDict):
    """A model's metrics on one set of patients."""

    stage1: Metrics
    stage2: Metrics
    six_categories: Metrics
    patient: Metrics
    segmentation: Metrics
    scan_subtypes: NotRequired[Metrics]
    baselines: NotRequired[Metrics]


class DataSummary(TypedDict):
    """A description of a cohort. A hub does not know the optional counts."""

    name: str
    synthetic: bool
    credit: str
    fingerprint: str | None
    patients: int
    slices: int
    excluded: list[dict[str, Any]]
    scans: NotRequired[int]
    positive_scans: NotRequired[int]
    positive_slices: NotRequired[int]
    unlocated_scans: NotRequired[int]
    label_disagreements: NotRequired[int]
    sites: NotRequired[dict[str, DataSummary]]  # By site, if each has its own data set.


class Communication(TypedDict):
    """Payload sizes. The closing ones are those of the requests after the last round."""

    bytes_down: int
    bytes_up: int
    closing_bytes_down: int
    closing_bytes_up: int
    parameters: int


class PrivacySummary(TypedDict):
    """A run's guarantee and its spending. The optional keys exist only with a privacy budget."""

    unit: Literal["none", "patient", "slice"]
    epsilon: float | None
    epsilon_spent: float | None
    delta: float | None
    sample_rate: NotRequired[float]
    steps: NotRequired[int]
    clip: NotRequired[float]
    sigma: NotRequired[float]
    accountant: NotRequired[str]
    tuned_parameters: NotRequired[str]
    planned_steps: NotRequired[int]
    patient_slices: NotRequired[int | None]
    patient_epsilon: NotRequired[float | None]
    sites: NotRequired[dict[str, dict[str, float]]]


class EvaluationResults(TypedDict, total=False):
    """The endpoints of the patients that were scored: test patients, or else validation ones."""

    test: Endpoints
    validation: Endpoints
    test_by_site: dict[str, Endpoints]
    validation_by_site: dict[str, Endpoints]
    # Of each site's own model, on its own patients or, if patients have no site, on all.
    personalized_test_by_site: dict[str, Endpoints]
    personalized_validation_by_site: dict[str, Endpoints]


class SiteTables(TypedDict):
    """How the patients are divided among the sites."""

    partition: list[TableRow]
    split: NotRequired[list[TableRow]]
    threads: NotRequired[dict[str, int]]
    deployed: NotRequired[bool]


class BaseSummary(EvaluationResults):
    """What a run's summary and that of `fedmaf evaluate` have in common."""

    format: int
    versions: dict[str, str]
    data: DataSummary
    notes: list[str]
    thresholds: dict[str, Any]


@with_config(ConfigDict(extra="allow"))
class RunSummary(BaseSummary, SiteTables):
    """The summary of a run that has finished at least once.

    A later attempt adds the extra key "error", which is not part of the results.
    """

    status: RunStatus
    config: dict[str, Any]
    rounds_run: int
    best_round: int
    stopped_early: bool
    budget_spent: bool
    seconds_per_round: float
    weights_sha256: str  # Of the last round's model.
    lineage: NotRequired[list[str]]  # SHA-256 of each initial model's weights file, oldest first.
    client_accuracy: dict[str, float]
    communication: Communication
    refused_replies: int
    privacy: PrivacySummary
