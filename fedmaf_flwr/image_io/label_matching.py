"""Matching of a sheet's rows to scans and slices."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.image_io.diagnoses import Diagnosis
from fedmaf_flwr.image_io.label_sheet import LabelEntry, normalize_path
from fedmaf_flwr.image_io.source import Demographics, ScanSource
from fedmaf_flwr.scans.identifiers import normalize_id

# Separators next to a letter. Those between digits distinguish ids, as in 1-23 and 12-3.
_OPTIONAL_SEPARATOR_PATTERN = re.compile(r"(?<=[a-z])[ _-]|[ _-](?=[a-z])")


@dataclass
class EntryMatches:
    """A sheet's entries, by the id of the scan that each one names."""

    by_scan: dict[str, list[LabelEntry]] = field(default_factory=dict)
    unmatched: dict[str, LabelEntry] = field(default_factory=dict)  # The first row of each name.


def match_entries(entries: Sequence[LabelEntry], sources: Sequence[ScanSource]) -> EntryMatches:
    """Assign `entries` to `sources`. Raises InputError if an entry is ambiguous."""
    index, matches = _ScanIndex(sources, entries), EntryMatches()
    for entry in entries:
        scan_ids = index.find_scans(entry)
        if not scan_ids:
            series = f", series {entry.series}" if entry.series not in ("", entry.scan) else ""
            name = entry.scan or entry.patient or entry.image
            matches.unmatched.setdefault(name + series, entry)
        elif index.is_ambiguous(entry, scan_ids):
            raise entry.row.make_error(
                f"'{entry.image or entry.scan or entry.patient}' could mean more than one scan, "
                f"such as {format_truncated_list(sorted(scan_ids), 4)}. In a column called scan, "
                "give that name, or the StudyInstanceUID or accession number."
            )
        for scan_id in scan_ids:
            matches.by_scan.setdefault(scan_id, []).append(entry)
    return matches


class _ScanIndex:
    """Scan ids by each kind of name that a sheet can use."""

    def __init__(self, sources: Sequence[ScanSource], entries: Sequence[LabelEntry]) -> None:
        self._sources = {source.id: source for source in sources}
        self._by_patient, self._by_id, self._by_alias, self._by_image, self._by_compact_name = (
            defaultdict[str, set[str]](set) for _ in range(5)
        )
        for source in sources:
            patient_key, id_key = normalize_id(source.patient), normalize_id(source.id)
            self._by_patient[patient_key].add(source.id)
            self._by_id[id_key].add(source.id)
            for key in source.aliases:
                self._by_alias[key].add(source.id)
            for key in source.slice_aliases:
                self._by_image[key].add(source.id)
            for key in (patient_key, id_key, *source.aliases):
                self._by_compact_name[_compact_name(key)].add(source.id)
        # A sheet names all its patients one way: by patient id, or else by file or directory.
        patients = {entry.patient for entry in entries}
        self._uses_patient_ids = any(self._by_patient.get(normalize_id(name)) for name in patients)
        self._by_owner = self._by_patient if self._uses_patient_ids else self._by_alias
        scan_keys = {_normalize_scan_name(entry.scan) for entry in entries if entry.scan}
        # CQ500's sheet has CQ500-CT-427 where its directories have CQ500CT427.
        self._uses_compact_names = not any(map(self._find_exact_scans, scan_keys))
        # Some columns that look like scan names hold a description, such as "CT Head".
        self._names_scans = any(map(self._find_named_scans, scan_keys))

    def find_scans(self, entry: LabelEntry) -> set[str]:
        """Return the ids of the scans that `entry` can refer to."""
        patient_scans = self._by_owner[normalize_id(entry.patient)] if entry.patient else set()
        scan_ids = patient_scans
        if entry.scan and self._names_scans:
            named = self._find_named_scans(_normalize_scan_name(entry.scan))
            scan_ids = named & patient_scans or named
            if scan_ids and patient_scans and not scan_ids & patient_scans:
                raise entry.row.make_error(
                    f"scan '{entry.scan}' is not one of patient '{entry.patient}'. Correct one."
                )
        if entry.image:
            image_scans = self._by_image.get(normalize_id(entry.image), set())
            is_sufficient = len(image_scans) == 1 or not (entry.patient or entry.scan)
            scan_ids = image_scans if is_sufficient and not scan_ids else image_scans & scan_ids
        series = normalize_id(entry.series)
        return {
            scan_id
            for scan_id in scan_ids
            if not series or series in (self._sources[scan_id].series_aliases or [series])
        }

    def is_ambiguous(self, entry: LabelEntry, scan_ids: set[str]) -> bool:
        """Return whether `entry` could be about more than one of `scan_ids`, or another study."""
        sources = [self._sources[scan_id] for scan_id in scan_ids]
        if entry.diagnosis is None:  # Age and sex apply to all of a patient's scans.
            return len({source.patient for source in sources}) > 1
        names_only_patient = not (entry.image or (entry.scan and self._names_scans))
        has_other_study = self._uses_patient_ids and sources[0].study_count > 1
        return len(scan_ids) > 1 or (names_only_patient and has_other_study)

    def _find_named_scans(self, key: str) -> set[str]:
        if self._uses_compact_names:
            return self._by_compact_name[_compact_name(key)]
        return self._find_exact_scans(key)

    def _find_exact_scans(self, key: str) -> set[str]:
        # A name such as 2 can be one scan's id, and the directory of every second series.
        if self._by_id[key] and len(self._by_alias[key]) > 1:
            return self._by_id[key]
        return self._by_id[key] | self._by_alias[key] or self._by_patient[key]


def _normalize_scan_name(name: str) -> str:
    return normalize_id(normalize_path(name))


def _compact_name(key: str) -> str:
    """Remove optional separators, and the repetition in CQ500's `CQ500CT427 CQ500CT427`."""
    return _OPTIONAL_SEPARATOR_PATTERN.sub("", " ".join(dict.fromkeys(key.split())))


def merge_demographics(entries: Sequence[LabelEntry]) -> Demographics:
    """Return the age and sex in one scan's `entries`, which must agree."""
    merged = Demographics()
    for name in ("age", "sex"):
        if stated := [entry for entry in entries if getattr(entry.demographics, name) is not None]:
            values = [getattr(entry.demographics, name) for entry in stated]
            _check_agreement(stated, values, f"the {name}")
            merged = merged.fill_from(stated[0].demographics)
    return merged


def resolve_patient(entries: Sequence[LabelEntry], source: ScanSource) -> str:
    """Return the patient that `entries` assign `source` to, or else the source's own."""
    named = [entry for entry in entries if entry.patient]
    _check_agreement(named, [normalize_id(entry.patient) for entry in named], "the patient")
    if not named or normalize_id(named[0].patient) == normalize_id(source.patient):
        return source.patient
    return min(entry.patient for entry in named)


def merge_diagnoses(entries: Sequence[LabelEntry]) -> Diagnosis | None:
    """Return the diagnosis in `entries`, which are about one scan or slice and must agree."""
    _check_agreement(entries, [entry.diagnosis for entry in entries], "its label")
    return entries[0].diagnosis


def assign_slice_diagnoses(
    entries: Sequence[LabelEntry], source: ScanSource, *, first_number: int, uses_file_order: bool
) -> tuple[dict[int, Diagnosis | None], list[LabelEntry]]:
    """Return the diagnoses in `entries` by slice number, and the entries that match no slice.

    `first_number` is the number of a scan's first slice in the sheet. With `uses_file_order`,
    a column called `slice` follows the numbering of `source`'s files.
    """

    def convert_numbers(origin: Literal["base", "files"]) -> list[int | None]:
        shift = 1 - first_number if origin == "base" or source.has_positional_numbers else 0
        sheet_numbers = source.slice_numbers if origin == "base" else source.file_slice_numbers
        conversion = dict(zip(sheet_numbers, source.slice_numbers, strict=True))
        if len(conversion) < len(source.slice_numbers) or None in conversion:
            return [None] * len(entries)
        return [conversion.get((entry.number or 0) + shift) for entry in entries]

    def index_diagnoses(numbers: Sequence[int | None]) -> dict[int | None, Diagnosis | None]:
        return {number: entry.diagnosis for number, entry in zip(numbers, entries, strict=True)}

    numbering = entries[0].numbering
    numbers: Sequence[int | None]
    if entries[0].image:
        numbers = [source.slice_aliases[normalize_id(entry.image)] for entry in entries]
    elif numbering == "file slice" or (numbering == "slice" and uses_file_order):
        numbers = convert_numbers("files")
    else:
        numbers, file_numbers = convert_numbers("base"), convert_numbers("files")
        both_fit = numbering == "slice" and file_numbers.count(None) <= numbers.count(None)
        if both_fit and index_diagnoses(file_numbers) != index_diagnoses(numbers):
            raise _make_ambiguous_numbering_error(entries, source)
    by_number: dict[int | None, list[LabelEntry]] = defaultdict(list)
    for number, entry in zip(numbers, entries, strict=True):
        by_number[number].append(entry)
    diagnoses = {
        number: merge_diagnoses(group) for number, group in by_number.items() if number is not None
    }
    return diagnoses, by_number[None]


def _make_ambiguous_numbering_error(
    entries: Sequence[LabelEntry], source: ScanSource
) -> InputError:
    positive = (entry for entry in entries if entry.diagnosis and entry.diagnosis.is_positive)
    row = next(positive, entries[0]).row
    return row.make_error(
        f"slice {row.cells['slice']} is ambiguous, because the files of scan {source.id} do not "
        "count from 1 at the skull base. Rename the column to 'slice from base' or, if it holds "
        "InstanceNumber or the NIfTI index, to 'file slice'."
    )


def _check_agreement(entries: Sequence[LabelEntry], values: Sequence[object], subject: str) -> None:
    for entry, value in zip(entries, values, strict=True):
        if value != values[0]:
            raise entry.row.make_error(
                f"{entries[0].row.location} disagrees about {subject}. Keep only one row, or add "
                "scan and slice columns."
            )
