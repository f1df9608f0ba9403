"""Construction of a cohort from discovered scans, sheet entries and masks."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fedmaf_flwr.config.schema import LabelSettings
from fedmaf_flwr.errors import format_truncated_list
from fedmaf_flwr.image_io import label_matching
from fedmaf_flwr.image_io.diagnoses import Diagnosis
from fedmaf_flwr.image_io.label_sheet import LabelEntry
from fedmaf_flwr.image_io.patient_linkage import link_patients
from fedmaf_flwr.image_io.source import (
    DiscoveredScans,
    InvalidScanError,
    ScanSource,
    ScanSummary,
    map_in_threads,
)
from fedmaf_flwr.scans.cohort import Cohort, Exclusion, Pixels, Scan, Slice
from fedmaf_flwr.scans.identifiers import make_natural_sort_key, normalize_id
from fedmaf_flwr.scans.subtypes import SUBTYPES

_NO_SLICE_ROW = InvalidScanError(
    "it has no row in the label sheet", "Add one: an unlisted slice is not assumed to be negative."
)


@dataclass
class _LabellingResult:
    source: ScanSource
    summary: ScanSummary | None = None
    scan: Scan | None = None  # None if the scan is excluded.
    kept_indices: list[int] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)  # Between the sheet and the mask.
    excluded: list[Exclusion] = field(default_factory=list)


def label_scans(
    discovered: DiscoveredScans,
    entries: Sequence[LabelEntry],
    settings: LabelSettings,
    *,
    allow_unlabelled: bool = False,
) -> Cohort:
    """Label the scans in `discovered` from `entries` and from their masks, under `settings`.

    With `allow_unlabelled`, if there are no labels at all, every scan is kept as a negative.
    """
    matches = label_matching.match_entries(entries, discovered.sources)
    has_labels = any(entry.diagnosis for entry in entries)
    has_masks = any(source.has_masks for source in discovered.sources)
    labeller = _ScanLabeller(
        settings,
        discovered.summarize_scan,
        matches.by_scan,
        has_labels=has_labels,
        has_masks=has_masks,
        keeps_unlabelled=allow_unlabelled and not (has_labels or has_masks),
        is_ct_ich=discovered.is_ct_ich,
        first_number=0 if any(entry.number == 0 for entry in entries) else 1,
    )
    results = map_in_threads(labeller.label_scan, discovered.sources)
    used = {result.source.id: result for result in results if result.scan}
    signatures = {
        scan_id: result.summary.signature for scan_id, result in used.items() if result.summary
    }
    scans, linkage_warnings = link_patients(
        [result.scan for result in results if result.scan],
        {scan_id: result.source for scan_id, result in used.items()},
        signatures,
    )
    disagreements = [item for result in used.values() for item in result.disagreements]
    notes = [*discovered.notes, *_list_notes(scans, disagreements, labeller.prefers_masks)]
    if labeller.first_number == 0 and entries[0].numbering != "file slice":
        notes.append("The sheet has a slice 0, so its slice numbers are read as counting from 0.")
    return Cohort(
        name=discovered.name,
        credit=discovered.credit,
        scans=scans,
        loaders={
            scan_id: partial(_load_kept_slices, result.source, result.kept_indices)
            for scan_id, result in used.items()
        },
        label_disagreements=len(disagreements),
        excluded=(
            *discovered.excluded,
            *(exclusion for result in results for exclusion in result.excluded),
            *_exclude_unmatched_rows(matches.unmatched, discovered.excluded),
        ),
        notes=tuple(notes),
        warnings=(*linkage_warnings, *_group_warnings(results)),
        labelled=not labeller.keeps_unlabelled,
        signatures=signatures,
    )


@dataclass(frozen=True)
class _ScanLabeller:
    """Labels one scan at a time. The flags describe the entire cohort."""

    settings: LabelSettings
    summarize_scan: Callable[[ScanSource], ScanSummary]
    entries_by_scan: Mapping[str, list[LabelEntry]]
    has_labels: bool
    has_masks: bool
    keeps_unlabelled: bool
    is_ct_ich: bool
    first_number: int

    @property
    def prefers_masks(self) -> bool:
        return self.is_ct_ich and self.settings.label_source == "mask"

    def label_scan(self, source: ScanSource) -> _LabellingResult:
        """Read and label `source`. An unusable scan gives a result with one exclusion."""
        result, entries = _LabellingResult(source), self.entries_by_scan.get(source.id, [])
        try:
            if self.has_labels and not entries:
                raise InvalidScanError("it has no row in the label sheet", "Add one.")
            result.summary = self.summarize_scan(source)
            if not self.has_masks:  # Otherwise CT-ICH's missing mask files would mean negative.
                result.summary = replace(result.summary, mask_values=None)
            result.scan = self._build_scan(result, result.summary, entries)
        except InvalidScanError as error:
            result.excluded = [error.to_exclusion("scan", source.id, len(source.slice_numbers))]
        return result

    def _build_scan(
        self, result: _LabellingResult, summary: ScanSummary, entries: list[LabelEntry]
    ) -> Scan:
        source, slices, scan_diagnosis = result.source, [], None
        if self.has_labels and (entries[0].image or entries[0].numbering):
            diagnoses = self._read_slice_diagnoses(result, entries)
        else:
            scan_diagnosis = label_matching.merge_diagnoses(entries) if self.has_labels else None
            diagnoses = self._derive_slice_diagnoses(result, summary, scan_diagnosis)
        for index, number in enumerate(source.slice_numbers):
            if number not in diagnoses:
                item = f"{source.id}, slice {number}"
                result.excluded.append(_NO_SLICE_ROW.to_exclusion("slice", item, 1))
                continue
            diagnosis = diagnoses[number]
            values = None if summary.mask_values is None else summary.mask_values[index]
            if diagnosis and values is not None and bool(values) != diagnosis.is_positive:
                result.disagreements.append(f"{source.id}/{number}")
            # A missing mask file is not evidence that the slice is negative.
            values = None if number in summary.unmasked_slices else values
            slices.append(self._build_slice(number, diagnosis, values, summary.mask_subtypes))
            result.kept_indices.append(index)
        if not slices:
            raise InvalidScanError(
                "no row of the sheet names one of its slices", "Check the slice numbers."
            )
        has_slice_subtypes = any(scan_slice.subtypes for scan_slice in slices)
        demographics = label_matching.merge_demographics(entries).fill_from(source.demographics)
        content = f"{summary.signature.image_digest} {summary.mask_digest} {result.kept_indices}"
        return Scan(
            id=source.id,
            patient=label_matching.resolve_patient(entries, source),
            age=demographics.age,
            sex=demographics.sex,
            slices=tuple(slices),
            digest=hashlib.sha256(content.encode()).hexdigest(),
            whole_subtypes=(
                scan_diagnosis.subtypes if scan_diagnosis and not has_slice_subtypes else ()
            ),
        )

    def _read_slice_diagnoses(
        self, result: _LabellingResult, entries: list[LabelEntry]
    ) -> dict[int, Diagnosis | None]:
        source = result.source
        diagnoses, unmatched = label_matching.assign_slice_diagnoses(
            entries, source, first_number=self.first_number, uses_file_order=self.is_ct_ich
        )
        if unmatched and source.has_alternative_series:
            raise InvalidScanError(
                f"the sheet's {unmatched[0].row.location} names a slice that "
                f"{source.description} lacks, so its labels may be of another series",
                "Export the labelled series alone.",
            )
        already_excluded = {exclusion.item for exclusion in source.excluded_slices}
        result.excluded += [
            _exclude_row(f"{item} ({entry.row.location})", "the scan has no such slice")
            for entry in unmatched
            if (item := f"{source.id}, slice {entry.number}") not in already_excluded
        ]
        return diagnoses

    def _derive_slice_diagnoses(
        self, result: _LabellingResult, summary: ScanSummary, scan_diagnosis: Diagnosis | None
    ) -> dict[int, Diagnosis | None]:
        """Combine the scan-level label with the mask. None marks a weakly labelled slice."""
        source, masks = result.source, summary.mask_values
        if scan_diagnosis is None and masks is None and not self.keeps_unlabelled:
            raise InvalidScanError(
                "it has no label: no mask that fits, and no sheet", "Give a sheet with --labels."
            )
        is_positive = scan_diagnosis is not None and scan_diagnosis.is_positive
        if masks is None or (scan_diagnosis and not (is_positive and any(masks))):
            if is_positive and masks is not None:
                result.disagreements.append(source.id)
            if is_positive and len(source.slice_numbers) == 1:
                return {source.slice_numbers[0]: scan_diagnosis}
            return dict.fromkeys(source.slice_numbers, None if is_positive else Diagnosis(False))
        # If a scan has several subtypes, the subtype of each slice is unknown.
        subtypes = scan_diagnosis.subtypes if scan_diagnosis else ()
        positive = Diagnosis(True, subtypes if len(subtypes) == 1 else ())
        return {
            number: positive if values else Diagnosis(False)
            for number, values in zip(source.slice_numbers, masks, strict=True)
        }

    def _build_slice(
        self,
        number: int,
        diagnosis: Diagnosis | None,
        mask_values: frozenset[int] | None,
        segment_subtypes: Mapping[int, str],
    ) -> Slice:
        if diagnosis is None:
            return Slice(number=number, label=None, subtypes=(), has_mask=False)
        follows_mask = self.prefers_masks and mask_values is not None
        label = bool(mask_values) if follows_mask else diagnosis.is_positive
        by_value = {**dict(enumerate(self.settings.mask_values, start=1)), **segment_subtypes}
        names = {by_value[value] for value in mask_values or () if value in by_value}
        subtypes = tuple(
            name for name in SUBTYPES if label and name in (names or diagnosis.subtypes)
        )
        return Slice(
            number=number, label=label, subtypes=subtypes, has_mask=label and bool(mask_values)
        )


def _load_kept_slices(source: ScanSource, kept_indices: list[int]) -> Pixels:
    try:
        pixels = source.load_pixels()
    except InvalidScanError as error:
        raise InvalidScanError(f"scan {source.id}: {error.reason}", error.remedy) from None
    if len(kept_indices) == len(pixels.windows):
        return pixels
    # Unlabelled slices leave gaps, and averaging across a gap would mix distant anatomy.
    is_contiguous = kept_indices[-1] - kept_indices[0] < len(kept_indices)
    steps = pixels.slice_steps_mm
    return replace(
        pixels,
        windows=pixels.windows[kept_indices],
        masks=pixels.masks[kept_indices],
        slice_steps_mm=steps[kept_indices] if steps is not None and is_contiguous else None,
    )


def _exclude_row(item: str, reason: str) -> Exclusion:
    return Exclusion(kind="row", item=item, reason=reason, remedy="Correct or remove the row.")


def _exclude_unmatched_rows(
    unmatched: Mapping[str, LabelEntry], excluded: Sequence[Exclusion]
) -> list[Exclusion]:
    excluded_ids = {
        normalize_id(exclusion.item) for exclusion in excluded if exclusion.kind == "scan"
    }
    return [
        _exclude_row(f"'{name}' ({unmatched[name].row.location})", "no usable scan has that name")
        for name in sorted(unmatched, key=make_natural_sort_key)
        if normalize_id(name) not in excluded_ids
    ]


def _list_notes(scans: Sequence[Scan], disagreements: list[str], prefers_masks: bool) -> list[str]:
    rule = "A mask decides where one exists" if prefers_masks else "The sheet decides"
    templates = {
        "No age or no sex for scans {}.": [scan.id for scan in scans if not scan.has_metadata],
        f"Mask and sheet disagree on {{}}. {rule}.": disagreements,
        "Scans {} are positive with no stated subtype, so they neither train nor test subtypes.": [
            scan.id for scan in scans if scan.is_positive and not scan.subtypes
        ],
    }
    return [
        template.format(format_truncated_list(items))
        for template, items in templates.items()
        if items
    ]


def _group_warnings(results: Sequence[_LabellingResult]) -> list[str]:
    scan_ids: dict[str, list[str]] = defaultdict(list)
    for result in results:
        for warning in result.summary.warnings if result.summary else ():
            scan_ids[warning].append(result.source.id)
    return [
        f"{'Scans' if len(ids) > 1 else 'Scan'} {format_truncated_list(ids)}: {warning}"
        for warning, ids in scan_ids.items()
    ]
