"""Readers of the user's `split.file` (JSON) and `partition.file` (a spreadsheet)."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedmaf_flwr.data.split import PARTS, Patient, Split
from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.image_io.spreadsheet import Row, read_sheet, read_text
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.storage.formats import StoredFormat, parse_json

_SPLIT_FILE_FORMAT = StoredFormat("split")
SPLIT_FORMAT = _SPLIT_FILE_FORMAT.version
_MAX_ID_LENGTH = 4096
_UNKNOWN_PATIENT_REMEDY = (
    "Remove or correct the id. `fedmaf check` lists excluded scans, and duplicates whose patients "
    "were merged."
)
_SPLIT_SYNTAX = 'Write {"train": [ids], "validation": [ids], "test": [ids]}.'
_COLUMN_ALIASES = {
    "patient": ("patient id", "patient number"),
    "site": ("hospital", "centre", "center", "institution", "client", "site id", "site name"),
    "part": ("split", "set", "subset"),
}
_PART_ALIASES = {part: part for part in PARTS} | {
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "testing": "test",
}


def read_split_file(path: Path, patients: Sequence[Patient]) -> Split:
    """Return the split of `patients` that the JSON file at `path` lists.

    Raises InputError if the file is malformed, or if an id is unknown or repeated.
    """
    patients_by_key = {normalize_id(patient.id): patient for patient in patients}
    parts: dict[str, list[Patient]] = {part: [] for part in PARTS}
    part_by_key: dict[str, str] = {}
    for part, patient_ids in _read_id_lists(path).items():
        for patient_id in patient_ids:
            key = normalize_id(patient_id)
            if key not in patients_by_key:
                raise InputError(
                    f"'{path}' names patient '{patient_id}' under {part}, who is not in the data. "
                    f"{_UNKNOWN_PATIENT_REMEDY}"
                )
            if key in part_by_key:
                raise InputError(
                    f"'{path}' repeats patient '{patient_id}', under {part_by_key[key]} and "
                    f"under {part}. List each patient once."
                )
            part_by_key[key] = part
            parts[part].append(patients_by_key[key])
    return Split(**parts)


def read_partition_file(
    path: Path, patients: Sequence[Patient]
) -> tuple[dict[str, str], Split | None]:
    """Read the sheet at `path`, which assigns some of `patients` to sites.

    Returns the site of each listed patient id, and the split if the sheet has a `part` column.
    A test patient may have no site, which is returned as "".
    """
    patients_by_key = {normalize_id(patient.id): patient for patient in patients}
    site_names: dict[str, str] = {}
    site_and_part: dict[Patient, tuple[str, str]] = {}
    rows = read_sheet(path, _COLUMN_ALIASES, required={"patient": ["patient"], "site": ["site"]})
    for row in sorted(rows, key=lambda row: row.cells["site"]):
        key = normalize_id(row.get_text("patient"))
        if key not in patients_by_key:
            raise _make_unknown_patient_error(row)
        part = _parse_part(row)
        cell = row.cells["site"] if part == "test" else row.get_text("site")
        if not cell.isprintable():
            raise row.make_error(f"site {cell!r} has an invisible character. Remove it.")
        # pandas writes site 1 as 1.0 in a column that has empty cells.
        site = site_names.setdefault(normalize_id(cell), re.sub(r"^([0-9]+)\.0$", r"\1", cell))
        if site_and_part.setdefault(patients_by_key[key], (site, part)) != (site, part):
            raise _make_conflict_error(row)

    parts: dict[str, list[Patient]] = {part: [] for part in PARTS}
    for patient, (_, part) in site_and_part.items():
        if part:
            parts[part].append(patient)
    site_by_patient = {patient.id: site for patient, (site, _) in site_and_part.items()}
    return site_by_patient, Split(**parts) if any(parts.values()) else None


def read_site_parts(path: Path, patients: Sequence[Patient], site: str) -> dict[str, str]:
    """Return the part of each patient that the sheet at `path` lists for the deployed `site`.

    `patients` are those in the site's data. Each part is "" if the sheet has no `part` column.
    """
    rows = read_sheet(path, _COLUMN_ALIASES, required={"patient": ["patient"]})
    site_names = {normalize_id(name): name for row in rows if (name := row.cells.get("site"))}
    if len(site_names) > 1:
        if normalize_id(site) not in site_names:
            raise InputError(
                f"'{path}' has no rows for site '{site}'. It has {', '.join(site_names.values())}. "
                "Give this site one of those names, in its site.toml."
            )
        rows = [row for row in rows if normalize_id(row.cells["site"]) == normalize_id(site)]
    id_by_key = {normalize_id(patient.id): patient.id for patient in patients}
    part_by_patient: dict[str, str] = {}
    for row in rows:
        patient_id, part = row.get_text("patient"), _parse_part(row)
        key = normalize_id(patient_id)
        if key not in id_by_key and part != "test":
            raise _make_unknown_patient_error(row)
        if part_by_patient.setdefault(id_by_key.get(key, patient_id), part) != part:
            raise _make_conflict_error(row)
    return part_by_patient


def match_sites(names: Sequence[str], sites: Sequence[str], key: str) -> set[str]:
    """Return the members of `sites` that `names` refer to, whatever their case or zero padding.

    `key` is the setting that gave `names`, and is quoted in the InputError for an unknown name.
    """
    sites_by_key = {normalize_id(site): site for site in sites}
    for name in names:
        if normalize_id(name) not in sites_by_key:
            raise InputError(
                f"'{key}' names site '{name}', which does not exist."
                f"{suggest_closest_match(name, sites)} The sites are: {', '.join(sites)}."
            )
    return {sites_by_key[normalize_id(name)] for name in names}


def _read_id_lists(path: Path) -> dict[str, list[object]]:
    def reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:  # json would keep the last value and drop the others.
                raise InputError(f"'{path}' has {reprlib.repr(key)} twice. Merge the two.")
        return dict(pairs)

    text = read_text(path)
    content = parse_json(text, path, _SPLIT_SYNTAX)  # It limits the nesting depth.
    json.loads(text, object_pairs_hook=reject_duplicate_keys)
    for part in PARTS:
        if not (isinstance(content, dict) and isinstance(content.get(part), list)):
            raise InputError(f"'{path}' has no list called '{part}'. {_SPLIT_SYNTAX}")
        for value in content[part]:
            if isinstance(value, list | dict) or len(str(value)) > _MAX_ID_LENGTH:
                raise InputError(
                    f"'{path}' has {reprlib.repr(value)} under {part}, which is not a patient id. "
                    f"{_SPLIT_SYNTAX}"
                )
    # A file that the user wrote need not state a format.
    content = _SPLIT_FILE_FORMAT.migrate_document(
        {"format": SPLIT_FORMAT} | content, path, _SPLIT_SYNTAX
    )
    return {part: content[part] for part in PARTS}


def _parse_part(row: Row) -> str:
    return row.parse_choice("part", _PART_ALIASES) if "part" in row.cells else ""


def _make_unknown_patient_error(row: Row) -> InputError:
    patient_id = row.get_text("patient")
    return row.make_error(f"patient '{patient_id}' is not in the data. {_UNKNOWN_PATIENT_REMEDY}")


def _make_conflict_error(row: Row) -> InputError:
    patient_id = row.get_text("patient")
    return row.make_error(
        f"another row gives patient '{patient_id}' a different site or part. Keep only one."
    )
