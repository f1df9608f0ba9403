"""`fedmaf evaluate`: a saved model's endpoints on a hospital's own labelled scans."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmaf_flwr.config.compose import load_restricted_config
from fedmaf_flwr.config.schema import Config, LabelSettings
from fedmaf_flwr.data.split import describe_patients
from fedmaf_flwr.data.split_files import read_split_file
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.model.saved import SavedModel, find_model_directory
from fedmaf_flwr.prediction.assessment import PREDICTIONS_FILE, assess_model
from fedmaf_flwr.prediction.membership import Part, find_seen_patients
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.report.formatting import format_quantity
from fedmaf_flwr.report.page import write_evaluation_report, write_shareable_report
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.scans.cohort import Cohort, describe_cohort
from fedmaf_flwr.storage.files import write_json
from fedmaf_flwr.storage.formats import read_json
from fedmaf_flwr.storage.output_directory import (
    OutputKind,
    exclude_newer_files,
    stage_output_directory,
)
from fedmaf_flwr.training.device import resolve_device
from fedmaf_flwr.versions import get_library_versions

EVALUATION_FORMAT = 1
SHAREABLE_DIRECTORY = "shareable"
SCORING_KEYS = (*LabelSettings.model_fields, "split.file", "split.seed", "device", "precision")
# An allow-list, so that a field that is added later stays private by default.
_SHAREABLE_KEYS = (
    *("format", "notice", "model", "precision", "versions"),
    *("seen_patients", "seen_patient_notes", "thresholds", "test"),
)


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    folder: Path
    summary: dict[str, Any]  # The content of summary.json. The endpoints are under "test".

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def shareable_directory(self) -> Path:
        """A report and a summary with no patient id, file name or image."""
        return self.folder / SHAREABLE_DIRECTORY


@dataclass(frozen=True)
class UnseenCohort:
    """A cohort without the patients that a model has seen, and an account of those."""

    cohort: Cohort
    left_out: dict[str, int]  # Patients, by part.
    notes: tuple[str, ...]


def evaluate_model(
    model_directory: Path,
    data_directory: Path,
    output_directory: Path,
    overrides: Sequence[str],
    *,
    force: bool,
    site_directory: Path | None = None,
) -> Evaluation:
    """Read the labelled scans in `data_directory` with `overrides`, and call `evaluate_cohort`.

    The model is loaded from `model_directory`. `output_directory`, `force` and `site_directory` are
    passed on.
    """
    config = load_restricted_config(overrides, (*SCORING_KEYS, "bootstrap_draws"), "evaluate")
    find_model_directory(model_directory)  # Fail before the data is read.
    cohort = read_cohort(data_directory, config)
    if config.split.file:
        cohort = select_listed_patients(cohort, config.split.file, ("test",))
    return evaluate_cohort(
        model_directory,
        cohort,
        output_directory,
        config,
        force=force,
        site_directory=site_directory,
    )


def evaluate_cohort(
    model_directory: Path,
    cohort: Cohort,
    output_directory: Path,
    config: Config,
    *,
    force: bool,
    site_directory: Path | None = None,
) -> Evaluation:
    """Score the model in `model_directory` on the patients of `cohort` that it has not seen.

    The results go to `output_directory`, and replace earlier ones only if `force`. `config` gives
    the device and the bootstrap. `site_directory` is a site that took part in the training.
    """
    scorer = Scorer.from_directory(model_directory, resolve_device(config.device), config.precision)
    unseen = exclude_seen_patients(
        cohort, scorer.model, model_directory, site_directory, ("train", "validation")
    )
    cohort = unseen.cohort
    with stage_output_directory(
        output_directory, _EVALUATION_OUTPUT, force=force, inputs=[model_directory]
    ) as staging_directory:
        assessment = assess_model(
            scorer,
            cohort.scans,
            scorer.create_loader(cohort),
            staging_directory,
            part="test",
            training=None,
            site_by_patient={},
            draws=config.bootstrap_draws,
            seed=config.split.seed,
        )
        summary: dict[str, Any] = {
            "format": EVALUATION_FORMAT,
            "notice": RESEARCH_ONLY,
            "model": {
                "sha256": scorer.model.sha256,
                **scorer.model.settings.model_dump(mode="json"),
            },
            "precision": scorer.precision,
            "versions": get_library_versions(),
            "data": describe_cohort(cohort),
            "seen_patients": unseen.left_out,
            "seen_patient_notes": list(unseen.notes),
            "notes": [*cohort.warnings, *cohort.notes],
            "thresholds": scorer.model.thresholds.model_dump(mode="json"),
            "test": assessment.endpoints,
        }
        write_evaluation_report(staging_directory, summary, assessment.overlays)
        write_json(staging_directory / "summary.json", summary)
        shareable = {key: summary[key] for key in _SHAREABLE_KEYS}
        write_shareable_report(staging_directory / SHAREABLE_DIRECTORY / "report.html", shareable)
        write_json(staging_directory / SHAREABLE_DIRECTORY / "summary.json", shareable)
    return Evaluation(output_directory, summary)


def select_listed_patients(cohort: Cohort, split_file: Path, parts: Sequence[str]) -> Cohort:
    """Return the patients of `cohort` that `split_file` lists under any of `parts`."""
    split = read_split_file(split_file, describe_patients(cohort.scans))
    if not (patients := {patient.id for part in parts for patient in getattr(split, part)}):
        raise InputError(f"'{split_file}' has no {' or '.join(parts)} patient. List some.")
    return cohort.select_patients(patients)


def exclude_seen_patients(
    cohort: Cohort,
    model: SavedModel,
    model_directory: Path,
    site_directory: Path | None,
    parts: Collection[Part],
) -> UnseenCohort:
    """Remove from `cohort` the patients in those `parts` of the runs behind `model`.

    `model_directory` and `site_directory` are searched for records, as is the state directory.
    """
    seen = find_seen_patients(
        find_model_directory(model_directory), model.description.run_ids, cohort, site_directory
    )
    excluded = {patient: part for patient, part in seen.parts.items() if part in parts}
    counts = Counter(excluded.values())
    kept = {scan.patient for scan in cohort.scans} - excluded.keys()
    description = " and ".join(
        format_quantity(counts[part], f"{'training' if part == 'train' else part} patient")
        for part in parts
        if counts[part]
    )
    if not kept:
        raise InputError(
            f"The model has seen every patient in the data: {description}. Its scores on them "
            "are optimistic, so give it scans of other patients."
        )
    notes = [f"Left out {description} of this model."] if excluded else []
    if seen.ambiguous:
        notes.append(
            f"{format_quantity(len(seen.ambiguous), 'patient')} with the id of a training or "
            "validation patient, but other images, counted as new. If they are the same people, "
            "select the others with split.file=."
        )
    if not seen.has_record:
        notes.append(
            "This account has no record of the model's training patients, so all patients counted "
            "as new. The metrics are optimistic if any of them trained it. Add --site "
            "SITE_DIRECTORY if your site took part, or split.file=RUN/split.json for a simulation."
        )
    left_out: dict[str, int] = {part: counts[part] for part in parts}
    return UnseenCohort(cohort.select_patients(kept), left_out, tuple(notes))


def _find_legacy_files(directory: Path) -> list[str]:
    """Return the files of an evaluation by release 0.1, which wrote no manifest."""
    try:
        is_evaluation = read_json(directory / "summary.json")["notice"] == RESEARCH_ONLY
    except InputError, KeyError, TypeError:
        return []
    names = ["summary.json", PREDICTIONS_FILE, "report.html"] if is_evaluation else []
    return exclude_newer_files(directory, names, last_written="summary.json")


_EVALUATION_OUTPUT = OutputKind("evaluation", find_legacy_files=_find_legacy_files)
