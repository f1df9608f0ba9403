"""Which patients a model was trained or validated on, so that evaluation can leave them out.

A model holds only random run ids. The records that list patients stay where the training data
is: in a site's or a run's directory, and in the state directory of the account that trained.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import Cohort, Scan
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.storage.files import write_text
from fedmaf_flwr.storage.formats import StoredFormat, read_json

Part = Literal["train", "validation"]

MEMBERSHIP_FORMAT = StoredFormat("membership record")
MEMBERSHIP_DIRECTORY = "membership"
_MAX_RUN_FILE_BYTES = 2**30
_logger = logging.getLogger("fedmaf.membership")


class _Member(BaseModel):
    """A scan that the model has seen. Every field but `part` is a hash."""

    part: Part
    dataset: str = ""  # Patient ids are unique only within a data set.
    patient: str
    demographics: str = ""  # Of the id, age and sex together.
    contents: list[str] = []


class _Record(BaseModel):
    format: int = MEMBERSHIP_FORMAT.version
    members: list[_Member]


@dataclass(frozen=True)
class SeenPatients:
    """The result of comparing a cohort with a model's records."""

    parts: dict[str, Part]  # By patient id.
    ambiguous: set[str]  # Patients who share only their id with a member.
    has_record: bool  # Whether any record lists training patients.


def record_membership(
    run_id: str,
    train: Sequence[Scan],
    validation: Sequence[Scan],
    site_directory: Path | None = None,
    cohort: Cohort | None = None,
) -> None:
    """Record that the run `run_id` uses the scans `train` and `validation`.

    The record goes to the account's state directory, and to `site_directory` if given. With the
    scans' `cohort`, a scan is recognised later even if its masks differ.
    """
    members = _describe_members({"train": train, "validation": validation}, cohort)
    _store_members(run_id, members, site_directory)


def _store_members(run_id: str, members: list[_Member], site_directory: Path | None) -> None:
    text = _Record(members=members).model_dump_json()
    # Several sites of one run may share an account.
    path = Path(run_id, f"{_hash_values(text)}.json")
    if site_directory is not None:
        _write_record(site_directory / MEMBERSHIP_DIRECTORY, path, text)
    try:
        _write_record(_get_state_directory(), path, text)
    except (OSError, RuntimeError) as error:  # A service account may have no writable home.
        _logger.warning("The membership record was not copied to XDG_STATE_HOME: %s", error)


def inherit_membership(run_id: str, model_directory: Path, run_ids: Sequence[str]) -> None:
    """Record under `run_id` the members of the model in `model_directory`, of `run_ids`.

    A copy of the model is no longer beside its run.json, release 0.1 kept no other record, and a
    site's personalized model holds only the last run's id.
    """
    for members in _read_member_groups(model_directory, run_ids):
        _store_members(run_id, members, None)


def _read_member_groups(
    model_directory: Path | None, run_ids: Sequence[str]
) -> list[list[_Member]]:
    groups = list(_read_run_directory(model_directory.parent, run_ids)) if model_directory else []
    with suppress(RuntimeError):  # The account has no home directory.
        groups += _read_records(_get_state_directory(), run_ids)
    return groups


def find_seen_patients(
    model_directory: Path | None,
    run_ids: Sequence[str],
    cohort: Cohort,
    site_directory: Path | None = None,
) -> SeenPatients:
    """Find the patients of `cohort` that the model in `model_directory`, of `run_ids`, has seen.

    A patient matches by pixels, or by id, age and sex. The id alone is enough for the members of
    `site_directory`, and of a data set in which some patient matches by both id and pixels.
    `model_directory` is None for a model that was received in a message.
    """
    groups = _read_member_groups(model_directory, run_ids)
    site_members = _read_site_directory(site_directory, run_ids) if site_directory else []
    candidates = [(scan.patient, _describe_scan(scan, "train", cohort)) for scan in cohort.scans]
    verified = {(entry.patient, content) for _, entry in candidates for content in entry.contents}

    parts_by_key: dict[str, set[Part]] = {}
    for members in (*groups, site_members):
        same_datasets = {
            member.dataset
            for member in members
            if members is site_members
            or any((member.patient, content) in verified for content in member.contents)
        }
        for member in members:
            id_keys = [member.patient] if member.dataset in same_datasets else []
            for key in filter(None, (*member.contents, member.demographics, *id_keys)):
                parts_by_key.setdefault(key, set()).add(member.part)

    parts: dict[str, Part] = {}
    for patient, entry in candidates:
        for key in (*entry.contents, entry.demographics, entry.patient):
            if key in parts_by_key and parts.get(patient) != "train":
                parts[patient] = "train" if "train" in parts_by_key[key] else "validation"
    member_ids = {member.patient for members in groups for member in members}
    same_ids = {patient for patient, entry in candidates if entry.patient in member_ids}
    has_record = any(
        member.part == "train" for members in (*groups, site_members) for member in members
    )
    return SeenPatients(parts, same_ids - parts.keys(), has_record)


def _describe_members(
    scans_by_part: Mapping[Part, Sequence[Scan]], cohort: Cohort | None = None
) -> list[_Member]:
    return [
        _describe_scan(scan, part, cohort)
        for part, scans in scans_by_part.items()
        for scan in scans
    ]


def _describe_scan(scan: Scan, part: Part, cohort: Cohort | None) -> _Member:
    # With several data sets, a patient's id is DATASET/ID.
    dataset, _, patient = scan.patient.rpartition("/")
    signature = cohort.signatures.get(scan.id) if cohort else None
    digests = [scan.digest, *([signature.image_digest] if signature else [])]
    return _Member(
        part=part,
        dataset=_hash_values(dataset),
        patient=_hash_patient_id(patient),
        demographics=_hash_values(normalize_id(patient), scan.age, scan.sex) * scan.has_metadata,
        contents=[_hash_values("content", digest) for digest in digests],
    )


def _hash_patient_id(patient: str) -> str:
    return _hash_values(normalize_id(patient.rpartition("/")[2]))


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _get_state_directory() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state_home, "fedmaf", MEMBERSHIP_DIRECTORY)


def _write_record(directory: Path, relative_path: Path, text: str) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_text(directory / relative_path, text)


def _read_records(directory: Path, run_ids: Sequence[str]) -> list[list[_Member]]:
    remedy = "Restore it from a copy. If you delete it, select the test patients with split.file=."
    return [
        MEMBERSHIP_FORMAT.read_file(path, _Record, remedy=remedy).members
        for run_id in run_ids
        for path in sorted((directory / run_id).glob("*.json"))
    ]


class _SiteScans(BaseModel):
    train: list[Scan]
    validation: list[Scan]


class _Assignment(BaseModel):
    sites: dict[str, _SiteScans]


class _SimulationPlan(BaseModel):
    """The part of a simulation's run.json that every format has."""

    id: str
    assignment: _Assignment


def _read_run_directory(run_directory: Path, run_ids: Sequence[str]) -> Iterator[list[_Member]]:
    """Yield the members of the simulation whose run.json is in `run_directory`, if any."""
    if not (path := run_directory / "run.json").is_file():
        return
    try:
        plan = _SimulationPlan.model_validate(read_json(path, max_bytes=_MAX_RUN_FILE_BYTES))
    except ValidationError:  # A hub's run.json lists no patients.
        return
    if plan.id in run_ids or not run_ids:
        yield [
            member
            for site in plan.assignment.sites.values()
            for member in _describe_members({"train": site.train, "validation": site.validation})
        ]


class _SiteSplit(BaseModel):
    train: list[str]
    validation: list[str]


def _read_site_directory(site_directory: Path, run_ids: Sequence[str]) -> list[_Member]:
    """Return the site's members in these runs, or else all patients that it may train on."""
    if records := _read_records(site_directory / MEMBERSHIP_DIRECTORY, run_ids):
        return [member for members in records for member in members]
    path = site_directory / "split.json"
    try:
        split = _SiteSplit.model_validate(read_json(path) if path.is_file() else None)
    except ValidationError:
        raise InputError(
            f"--site '{site_directory}' has no record of this model's run and no usable "
            "split.json. Name the site's directory, or select the test patients with split.file=."
        ) from None
    parts: dict[Part, list[str]] = {"train": split.train, "validation": split.validation}
    return [
        _Member(part=part, patient=_hash_patient_id(patient))
        for part, patients in parts.items()
        for patient in patients
    ]
