"""The scans under the paths that a user names, each with an id that holds no patient's name."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io import label_matching
from fedmaf_flwr.image_io.cohort_reader import translate_os_errors
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.image_io.label_sheet import read_demographics
from fedmaf_flwr.image_io.nifti import NIFTI_SUFFIX
from fedmaf_flwr.image_io.source import ScanSource
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.text import escape_text

_PSEUDONYM = re.compile(r"[0-9]{3}|^(anon(ymous|ymi[sz]ed)?|removed|unknown|none)$", re.IGNORECASE)
_MAX_SHORT_NAME_LENGTH = 4


@dataclass(frozen=True)
class ScanInput:
    """A scan to score, or the reason why a path or a file gives none."""

    name: str
    source: ScanSource | None = None
    reason: str = ""
    is_invalid_path: bool = False  # The user's path holds nothing that could be a scan.
    notes: tuple[str, ...] = ()
    redact_names: Callable[[str], str] = str


def collect_inputs(paths: Sequence[Path], metadata_sheet: Path | None) -> list[ScanInput]:
    """Return the scans under `paths`, with unique names and `metadata_sheet`'s age and sex."""
    entries = read_demographics(metadata_sheet) if metadata_sheet else []
    paths = list(dict.fromkeys(paths))
    name_counts = Counter(path.name for path in paths)
    inputs = _deduplicate_names(
        [
            scan_input
            for path in paths
            for scan_input in _find_inputs(path, include_parent=name_counts[path.name] > 1)
        ]
    )
    if not metadata_sheet:
        return inputs
    sources = [replace(item.source, id=item.name) for item in inputs if item.source]
    entries_by_scan = label_matching.match_entries(entries, sources).by_scan

    def add_demographics(scan_input: ScanInput) -> ScanInput:
        if (source := scan_input.source) is None:
            return scan_input
        if scan_input.name not in entries_by_scan:
            notes = (*scan_input.notes, "The metadata sheet has no row for it.")
            return replace(scan_input, notes=notes)
        listed = label_matching.merge_demographics(entries_by_scan[scan_input.name])
        demographics = listed.fill_from(source.demographics)
        return replace(scan_input, source=replace(source, demographics=demographics))

    return [add_demographics(scan_input) for scan_input in inputs]


def _find_inputs(path: Path, *, include_parent: bool) -> Iterator[ScanInput]:
    stem = escape_text(NIFTI_SUFFIX.sub("", path.name))
    parent = escape_text(path.parent.name) if include_parent else ""
    path_name = f"{parent}/{stem}" if include_parent else stem
    try:
        with translate_os_errors():
            found = find_scans(path)
    except InputError as error:
        yield ScanInput(path_name, reason=str(error), is_invalid_path=True)
        return
    # A NIfTI file that was taken for a mask, and matches no scan, may be a scan itself.
    refusals = [
        exclusion
        for exclusion in found.excluded
        if exclusion.kind == "scan" or NIFTI_SUFFIX.search(exclusion.item)
    ]
    if not (found.sources or refusals):
        cause = "".join(f": {first.reason}. {first.remedy}" for first in found.excluded[:1])
        reason = f"It holds no scan{cause or '. Check the path.'}"
        yield ScanInput(path_name, reason=reason, is_invalid_path=True)
    redact_names = _build_name_redactor(found.patient_names)
    is_only_scan = len(found.sources) + len(refusals) == 1
    own_name = path_name if is_only_scan and redact_names(path_name) == path_name else ""
    path_aliases = (path_name, stem, parent) if len(found.sources) == 1 else ()
    for source in found.sources:
        aliases = source.aliases | set(map(normalize_id, (source.id, *path_aliases)))
        yield ScanInput(
            own_name or redact_names(source.id),
            replace(source.drop_masks(), aliases=aliases),
            notes=tuple(
                f"Left out: {exclusion.item} ({exclusion.reason})."
                for exclusion in found.excluded
                if exclusion.item.startswith(f"{source.id}, slice")
            ),
            redact_names=redact_names,
        )
    for refusal in refusals:
        reason = f"{refusal.reason[0].upper()}{refusal.reason[1:]}. {refusal.remedy}"
        yield ScanInput(own_name or redact_names(refusal.item), reason=redact_names(reason))


def _build_name_redactor(patient_names: Collection[str]) -> Callable[[str], str]:
    """Return a function that replaces `patient_names` with "x". Exports use them in paths."""
    # A pseudonym is not identifying, and is often the patient id itself.
    real_names = [name for name in patient_names if not _PSEUDONYM.search(name)]
    words = {word for name in real_names for word in re.findall(r"[^\W\d_]{2,}", name)}
    # A short name must be a whole word, or it would match inside ordinary words.
    patterns = [
        word if len(word) > _MAX_SHORT_NAME_LENGTH else rf"(?<![^\W\d_]){word}(?![^\W\d_])"
        for word in words
    ]
    if not patterns:
        return str
    longest_first = sorted(patterns, key=len, reverse=True)
    return partial(re.compile("|".join(longest_first), re.IGNORECASE).sub, "x")


def _deduplicate_names(inputs: list[ScanInput]) -> list[ScanInput]:
    used_ids, renamed = set[str](), []
    for scan_input in inputs:
        name, copy_number = scan_input.name, 1
        while normalize_id(name) in used_ids:
            copy_number += 1
            name = f"{scan_input.name} ({copy_number})"
        used_ids.add(normalize_id(name))
        renamed.append(replace(scan_input, name=name))
    return renamed
