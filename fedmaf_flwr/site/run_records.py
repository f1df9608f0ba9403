"""A site's record of each run: the scans in each part, and what was released about them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self, get_args

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.scans.cohort import Scan, compute_fingerprint
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.site.audit import read_audit_entries
from fedmaf_flwr.site.directory import SiteDirectory
from fedmaf_flwr.storage.files import write_text
from fedmaf_flwr.storage.formats import Document, StoredFormat

Part = Literal["train", "validation", "test"]
Protection = Literal["patient", "slice", "none"]  # The unit of differential privacy, if any.
Release = tuple[Part, Protection]
PARTS: tuple[Part, ...] = get_args(Part)
_REMEDY = "It records which patients a run used. Move the intact file back."


def _migrate_record_v1(document: Document) -> Document:
    """Version 1 has only fingerprints. Its releases are recovered from the audit log."""
    fingerprints = {"train": document["train"], "validation": document["validation"], "test": []}
    return {"fingerprints": fingerprints, "identifiers": None, "releases": None}


RUN_RECORD_FORMAT = StoredFormat("run record", migrations=(_migrate_record_v1,))


class RunRecord(FrozenModel):
    """The content of runs/ID.json."""

    format: int = RUN_RECORD_FORMAT.version
    fingerprints: dict[Part, tuple[str, ...]]  # Of each scan's pixels, labels and metadata.
    # Patient ids and pixel digests, which identify a patient after a relabelling too.
    identifiers: dict[Part, tuple[str, ...]] | None
    releases: frozenset[Release] | None

    @classmethod
    def from_parts(cls, parts: Mapping[Part, Sequence[Scan]]) -> Self:
        """Return the record of a run that uses `parts` and has released nothing yet."""
        return cls(
            fingerprints={
                part: tuple(compute_fingerprint([scan]) for scan in scans)
                for part, scans in parts.items()
            },
            identifiers={
                part: tuple(sorted({key for scan in scans for key in _list_stable_keys(scan)}))
                for part, scans in parts.items()
            },
            releases=frozenset(),
        )

    def get_keys(self, part: Part) -> set[str]:
        """Return the values by which `find_patients` recognises the patients of `part`."""
        return {*self.fingerprints[part], *(self.identifiers[part] if self.identifiers else ())}


def find_patients(scans: Iterable[Scan], keys: set[str]) -> set[str]:
    """Return the patients among `scans` whom any of the recorded `keys` identifies."""
    return {
        scan.patient
        for scan in scans
        if keys and not keys.isdisjoint((*_list_stable_keys(scan), compute_fingerprint([scan])))
    }


def _list_stable_keys(scan: Scan) -> tuple[str, str]:
    return f"patient {normalize_id(scan.patient)}", scan.digest


def read_run_record(site: SiteDirectory, run_id: str) -> RunRecord | None:
    """Return the record of `run_id` at `site`, or None if the run is new."""
    path = _get_record_path(site, run_id)
    if not path.exists():
        return None
    record = RUN_RECORD_FORMAT.read_file(path, RunRecord, _REMEDY)
    if record.releases is None:
        record = record.model_copy(update={"releases": _recover_releases(site)[run_id]})
        write_run_record(site, run_id, record)
    return record


def read_run_records(site: SiteDirectory) -> list[RunRecord]:
    """Return the record of every run at `site`."""
    records = (read_run_record(site, path.stem) for path in site.path.glob("runs/*.json"))
    return [record for record in records if record]


def write_run_record(site: SiteDirectory, run_id: str, record: RunRecord) -> None:
    """Store `record` for `run_id` at `site`."""
    write_text(_get_record_path(site, run_id), record.model_dump_json(indent=1) + "\n")


def _get_record_path(site: SiteDirectory, run_id: str) -> Path:
    return site.path / "runs" / f"{run_id}.json"


def _recover_releases(site: SiteDirectory) -> defaultdict[str, frozenset[Release]]:
    """Derive the releases of each run from audit entries as release 0.1 wrote them."""
    releases = defaultdict[str, frozenset[Release]](frozenset)
    content: Document = {}
    for entry in read_audit_entries(site.path):
        if entry["event"] == "asked":
            content = entry.get("content", {})
        elif entry["event"] == "sent" and "error" not in entry:
            with suppress(KeyError, TypeError):  # A query that is not part of a run.
                request, parameters = content["text"]["json"], content["terms"]["json"]
                mechanism, released = request["recipe"]["privacy"], set[Release]()
                if entry["arrays"]:
                    is_private = mechanism and mechanism["sigma"] and parameters["budget"]
                    released.add(("train", mechanism["unit"] if is_private else "none"))
                if request.get("accuracy_threshold") is not None:
                    released.add(("train", "none"))
                if request.get("validate_model"):
                    released.add(("validation", "none"))
                releases[parameters["run"]] |= released
    return releases
