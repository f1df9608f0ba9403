"""A real site's patients, split into training, validation and test parts that stay fixed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from filelock import FileLock

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.data.assignment import get_patient_ids, sort_scans
from fedmaf_flwr.data.cache import retain_scans
from fedmaf_flwr.data.split import Patient, describe_patients, sample_stratified
from fedmaf_flwr.data.split_files import read_site_parts
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.cohort_reader import read_directory, require_scans
from fedmaf_flwr.image_io.scan_index import open_scan_index
from fedmaf_flwr.scans.cohort import Cohort, Scan, compute_fingerprint
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.seeding import create_generator
from fedmaf_flwr.site.directory import SITE_SPLIT_FORMAT, SiteDirectory, SiteSettings
from fedmaf_flwr.site.run_records import PARTS, Part, RunRecord, find_patients, read_run_records
from fedmaf_flwr.storage.files import write_json

Parts = Mapping[Part, tuple[Scan, ...]]
_SPLIT_REMEDY = "Restore it from a backup, or delete it to have it rebuilt from the run records."
_log = logging.getLogger("fedmaf.site")


class _StoredSplit(FrozenModel):
    format: int = SITE_SPLIT_FORMAT.version
    train: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()
    test: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class SiteDataset:
    """The scans that a site had when it last read its data directory."""

    settings: SiteSettings
    cohort: Cohort
    parts: Parts
    warnings: tuple[str, ...]

    @cached_property
    def _scans_by_fingerprint(self) -> dict[Part, dict[str, Scan]]:
        return {
            part: {compute_fingerprint([scan]): scan for scan in scans}
            for part, scans in self.parts.items()
        }

    def select_recorded_scans(self, record: RunRecord) -> Parts | None:
        """Return the scans of `record`, or None if a training or validation scan has changed."""
        parts = {}
        for part, current in self._scans_by_fingerprint.items():
            fingerprints = record.fingerprints[part]
            parts[part] = tuple(current[key] for key in fingerprints if key in current)
            if part != "test" and len(parts[part]) < len(fingerprints):
                return None
        return parts

    def __str__(self) -> str:
        train, validation, test = (len(get_patient_ids(self.parts[part])) for part in PARTS)
        text = f"{train:,} patients for training, {validation:,} for validation, {test:,} for test"
        if unused := len(get_patient_ids(self.cohort.scans)) - train - validation - test:
            text += f"; {unused:,} more are in no part"
        if excluded := sum(exclusion.kind == "scan" for exclusion in self.cohort.excluded):
            text += f"; {excluded:,} scans are excluded, and `fedmaf check` says why"
        return text


@lru_cache(maxsize=1)
def load_dataset(site: SiteDirectory) -> SiteDataset:
    """Return the dataset of `site`, and log it when it is read. Each new run clears this cache."""
    dataset = read_dataset(site)
    _log.info("Data: %s.", dataset)
    for warning in dataset.warnings:
        _log.warning("Warning: %s", warning)
    return dataset


def read_dataset(site: SiteDirectory) -> SiteDataset:
    """Read the scans of `site`, assign new patients to parts, and evict withdrawn patients."""
    settings = site.read_settings()
    with open_scan_index(site.get_cache_directory(settings), settings.data) as index:
        _, cohort = read_directory(settings.data, settings, index=index)
    require_scans(cohort, settings.data)
    records, warnings = read_run_records(site), [*cohort.warnings, *cohort.notes]
    patients, assigned = describe_patients(cohort.scans), dict[str, str]()
    if settings.partition_file:
        assigned = read_site_parts(settings.partition_file, patients, settings.name)
        patients = [patient for patient in patients if patient.id in assigned]
    recorded = _find_recorded_parts(cohort.scans, records)
    if not any(assigned.values()):
        with FileLock(site.split_file.with_suffix(".lock")):
            if not site.split_file.exists():
                warnings.append(_explain_missing_split(site, cohort, records, len(recorded)))
            assigned = _extend_split(site, settings, patients, recorded)
    used_for_test = {patient for patient, part in assigned.items() if part == "test"}
    if contaminated := {name for name in used_for_test if recorded.get(name, "test") != "test"}:
        warnings.append(
            f"{len(contaminated):,} test patients were training or validation patients in an "
            "earlier run, so they are left out of the test part."
        )
    parts = {
        part: sort_scans(
            scan
            for scan in cohort.scans
            if assigned.get(scan.patient) == part and scan.patient not in contaminated
        )
        for part in PARTS
    }
    retain_scans(site.get_cache_directory(settings), [*parts["train"], *parts["validation"]])
    if not parts["train"]:
        source = settings.partition_file or site.split_file
        raise InputError(f"The site has no training patient. List some in '{source}'.")
    return SiteDataset(settings, cohort, parts, tuple(warnings))


def _find_recorded_parts(scans: Sequence[Scan], records: Sequence[RunRecord]) -> dict[str, Part]:
    """Return each patient's part in earlier runs. Training takes precedence, then validation."""
    parts: dict[str, Part] = {}
    for part in reversed(PARTS):
        keys = {key for record in records for key in record.get_keys(part)}
        parts |= dict.fromkeys(find_patients(scans, keys), part)
    return parts


def _explain_missing_split(
    site: SiteDirectory, cohort: Cohort, records: Sequence[RunRecord], recorded_count: int
) -> str:
    """Return the warning for a missing split.json. Raises if `records` cannot replace it."""
    current = {compute_fingerprint([scan]) for scan in cohort.scans}
    for record in records:
        recorded = record.get_keys("train") | record.get_keys("validation")
        if record.identifiers is None and not recorded <= current:
            raise InputError(
                f"'{site.split_file}' is missing, and scans have changed since an earlier run, so "
                "its training patients are unknown. Restore the file from a backup, or name each "
                f"patient's part in a sheet and set partition_file in '{site.settings_file}'."
            )
    return (
        f"'{site.split_file}' was missing and has been rebuilt. {recorded_count:,} patients keep "
        "the part that they had in earlier runs. No run has used the others, who were drawn anew."
    )


def _extend_split(
    site: SiteDirectory,
    settings: SiteSettings,
    patients: Sequence[Patient],
    recorded: Mapping[str, Part],
) -> dict[str, str]:
    """Return each patient's part. Only patients who are new to the site are drawn."""
    stored = _StoredSplit()
    if site.split_file.exists():
        stored = SITE_SPLIT_FORMAT.read_file(site.split_file, _StoredSplit, _SPLIT_REMEDY)
    ids: dict[Part, list[str]] = {part: list(getattr(stored, part)) for part in PARTS}
    listed = {normalize_id(name): part for part in reversed(PARTS) for name in ids[part]}
    assigned: dict[str, str] = {}

    def assign_patients(part: Part, new_patients: Sequence[Patient]) -> None:
        ids[part] += [patient.id for patient in new_patients]
        assigned.update({patient.id: part for patient in new_patients})

    unassigned = []
    for patient in patients:
        if listed_part := listed.get(normalize_id(patient.id)):
            assigned[patient.id] = listed_part
        elif patient.id in recorded:
            assign_patients(recorded[patient.id], [patient])
        else:
            unassigned.append(patient)
    known_count = len(assigned)
    shares: dict[Part, float] = {
        "validation": settings.validation_share,
        "test": settings.test_share,
    }
    for part, share in shares.items():
        parts = list(assigned.values())
        available_count = len(unassigned) - ("train" not in parts)  # One patient must train.
        count = max(0, min(round(share * len(patients)) - parts.count(part), available_count))
        rng = create_generator(known_count, f"site {part}")
        drawn, unassigned = sample_stratified(unassigned, count, rng)
        assign_patients(part, drawn)
    assign_patients("train", unassigned)
    if any(len(ids[part]) > len(getattr(stored, part)) for part in PARTS):
        ids_by_key: dict[str, list[str]] = {part: ids[part] for part in PARTS}
        write_json(site.split_file, {"format": SITE_SPLIT_FORMAT.version, **ids_by_key})
    return assigned
