"""Grouping of a DICOM export into patients and studies. Each study gives one scan."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pydicom.config

from fedmaf_flwr.errors import format_truncated_list
from fedmaf_flwr.image_io.dicom.headers import (
    ArchiveError,
    DamagedFileError,
    DicomHeader,
    read_header,
)
from fedmaf_flwr.image_io.dicom.segmentation import read_segmentation
from fedmaf_flwr.image_io.dicom.series_selection import (
    Series,
    SeriesSelection,
    count_frames,
    select_series,
)
from fedmaf_flwr.image_io.dicom.stack import DicomSource
from fedmaf_flwr.image_io.directories import format_relative_path
from fedmaf_flwr.image_io.source import DiscoveredScans, InvalidScanError
from fedmaf_flwr.image_io.volume import MaskFile
from fedmaf_flwr.scans.cohort import Exclusion
from fedmaf_flwr.scans.identifiers import make_natural_sort_key, normalize_id

_MAX_BIRTH_DATE_SHIFT = 10_000  # One year in YYYYMMDD. Anonymisers shift dates by less.
_MIN_PATIENTS_FOR_PLACEHOLDER_AGE = 5
_ALL_DAMAGED = InvalidScanError("its files are damaged", "Copy them again from the source.")
_COPY = InvalidScanError("a second copy of a slice", "The first copy is read.")
_SUPERSEDED = InvalidScanError(
    "its position was imaged twice", "The other image of that position is read."
)


@dataclass(frozen=True)
class _Study:
    scan_id: str
    patient: str
    headers: list[DicomHeader]
    ct_study_count: int
    warnings: tuple[str, ...]


def find_dicom_scans(root: Path, paths: Sequence[Path], discovered: DiscoveredScans) -> None:
    """Read the headers of `paths` under `root`, and add one scan per study to `discovered`."""
    headers, damaged_files = _read_headers(root, paths, discovered)
    studies = list(_group_studies(root, headers))
    study_counts = Counter(
        directory
        for study in studies
        for directory in {header.path.parent for header in study.headers}
    )
    discovered.excluded += [
        _ALL_DAMAGED.to_exclusion("scan", format_relative_path(root, directory))
        for directory in sorted(damaged_files.keys() - study_counts.keys())
    ]
    sources = []
    for study in studies:
        selection = select_series(study.headers)
        discovered.excluded += _list_exclusions(root, study.scan_id, selection)
        if selection.selected:
            source = _build_source(root, study, selection.selected, selection)
            sources.append(_warn_of_damaged_files(source, damaged_files, study_counts))
    discovered.sources += _drop_placeholder_age(sources)


def _read_headers(
    root: Path, paths: Sequence[Path], discovered: DiscoveredScans
) -> tuple[list[DicomHeader], dict[Path, list[str]]]:
    """Return the valid headers, and the names of the damaged files by directory."""
    headers, damaged_files = [], defaultdict[Path, list[str]](list)
    with pydicom.config.disable_value_validation():  # Real exports have harmless violations.
        for path in paths:
            try:
                read_file = partial(read_header, path)
                headers.append(discovered.index.get_or_compute(DicomHeader, [path], read_file))
            except InvalidScanError as error:
                item = format_relative_path(root, path)
                is_archive = isinstance(error, ArchiveError)
                discovered.excluded.append(
                    error.to_exclusion("scan" if is_archive else "file", item)
                )
                if isinstance(error, DamagedFileError):
                    damaged_files[path.parent].append(path.name)
    discovered.patient_names |= {header.patient_name for header in headers}
    return headers, dict(damaged_files)


def _group_studies(root: Path, headers: Sequence[DicomHeader]) -> Iterator[_Study]:
    by_patient: dict[str, list[DicomHeader]] = defaultdict(list)
    for header in headers:
        # The top directory replaces a blank PatientID.
        patient_id = header.patient_id or format_relative_path(root, header.path.parent)
        by_patient[patient_id if header.patient_id else patient_id.partition("/")[0]].append(header)
    for patient_id in sorted(by_patient, key=make_natural_sort_key):
        studies = _split_studies(by_patient[patient_id])
        person_numbers = _number_persons([study[0] for study in studies])
        ct_study_count = sum(any(header.is_ct for header in study) for study in studies)
        is_shared = max(person_numbers) > 1
        warning = (
            f"The id '{patient_id}' is used with different birth dates or sexes, so its scans "
            "count as different patients. If they are one, give a sheet with scan and patient "
            "columns."
        )
        for index, study in enumerate(studies):
            yield _Study(
                scan_id=patient_id if len(studies) == 1 else f"{patient_id}/{index + 1}",
                patient=f"{patient_id}#{person_numbers[index]}" if is_shared else patient_id,
                headers=study,
                ct_study_count=ct_study_count,
                warnings=(warning,) if is_shared else (),
            )


def _split_studies(headers: Sequence[DicomHeader]) -> list[list[DicomHeader]]:
    """Group one patient's files by study, in chronological order.

    Some anonymisers blank StudyInstanceUID or give each file its own. Such files are grouped by
    the first other identifier that they share.
    """

    def list_fallback_keys(header: DicomHeader) -> list[str]:
        acquisition = header.patient_id and header.study_time and str(header.path.parent)
        names = (header.frame_of_reference_uid, header.series_uid, acquisition)
        return [f"{header.study_time} {name}" for name in names if name]

    uid_counts = Counter(header.study_uid for header in headers)
    unassigned = {
        header.path: list_fallback_keys(header)
        for header in headers
        if not header.study_uid or (uid_counts[header.study_uid] == 1 and header.frame_count == 1)
    }
    key_counts = Counter(key for keys in unassigned.values() for key in keys)
    studies: dict[str, list[DicomHeader]] = defaultdict(list)
    for header in headers:
        shared_keys = (key for key in unassigned.get(header.path, ()) if key_counts[key] > 1)
        studies[next(shared_keys, header.study_uid or header.study_time)].append(header)
    keys = sorted(studies, key=lambda key: (studies[key][0].study_time, key))
    return [studies[key] for key in keys]


def _number_persons(study_headers: Sequence[DicomHeader]) -> list[int]:
    """Number, from 1, the person in each study. A placeholder PatientID is shared by many."""

    def is_compatible(first: DicomHeader, second: DicomHeader) -> bool:
        dates = [int(header.birth_date) for header in (first, second) if header.birth_date]
        sexes = {first.demographics.sex, second.demographics.sex} - {None}
        return len(sexes) < 2 and (not dates or max(dates) - min(dates) <= _MAX_BIRTH_DATE_SHIFT)

    persons: list[DicomHeader] = []
    numbers = []
    for header in study_headers:
        matches = (index for index, person in enumerate(persons) if is_compatible(person, header))
        index = next(matches, len(persons))
        if index == len(persons):
            persons.append(header)
        numbers.append(index + 1)
    return numbers


def _list_exclusions(root: Path, scan_id: str, selection: SeriesSelection) -> Iterator[Exclusion]:
    for index, (headers, error) in enumerate(selection.rejected):
        if selection.selected is None and index == 0:
            yield error.to_exclusion("scan", scan_id, count_frames(headers))
        else:
            item = f"{scan_id}, {headers[0].series_title}"
            yield error.to_exclusion("series", item, count_frames(headers))
    if selection.selected:
        stack = selection.selected.stack
        for path in dict.fromkeys(frame.path for frame in stack.copies):
            yield _COPY.to_exclusion("file", format_relative_path(root, path))
        for frame in stack.superseded:
            yield _SUPERSEDED.to_exclusion("file", format_relative_path(root, frame.path), 1)


def _build_source(
    root: Path, study: _Study, series: Series, selection: SeriesSelection
) -> DicomSource:
    first, stack = series.headers[0], series.stack
    directory = _find_common_directory([header.path for header in series.headers])
    parts = directory.relative_to(root).parts if directory.is_relative_to(root) else ()
    series_uids = {header.series_uid for header in series.headers}
    series_numbers = {header.series_number for header in series.headers}
    aliases = (
        *(first.study_uid, first.accession_number, *series_uids, *parts),
        *("/".join(parts[: depth + 1]) for depth in range(len(parts))),
    )
    warnings = list(study.warnings)
    if first.has_contrast:
        warnings.append("It has contrast, which can be mistaken for blood.")
    if first.has_sharp_kernel:
        warnings.append("It has a bone kernel, whose noise can hide a haemorrhage.")
    if stack.superseded:
        warnings.append("Some positions were imaged twice, and one image of each is read.")
    warnings += [
        f"{count_frames(headers)} other images of its series are not read: {error.reason}."
        for headers, error in selection.rejected
        if headers[0].series_uid in series_uids and "localizer" not in error.reason
    ]
    return DicomSource(
        id=study.scan_id,
        patient=study.patient,
        slice_numbers=range(1, len(stack.frames) + 1),
        file_slice_numbers=[frame.instance_number for frame in stack.frames],
        has_positional_numbers=False,
        aliases=frozenset(map(normalize_id, aliases)),
        series_aliases=frozenset(map(normalize_id, series_uids | series_numbers)),
        slice_aliases={
            normalize_id(alias): number
            for number, frame in enumerate(stack.frames, start=1)
            for alias in (frame.uid, frame.path.name, frame.path.name.removesuffix(".dcm"))
            if frame.frame_index is None
        },
        has_alternative_series=selection.has_alternatives,
        has_patient_id=bool(first.patient_id),
        study_count=study.ct_study_count,
        demographics=first.demographics,
        description=f"{series.title}, {stack.describe_spacing()}",
        warnings=tuple(warnings),
        missing_slice_warnings=tuple(stack.describe_gaps()),
        geometry=stack.geometry,
        nominal_thickness_mm=min(frame.thickness or 0 for frame in stack.frames) or None,
        frames=stack.frames,
        mask_files=tuple(
            MaskFile(header.path, read_segmentation) for header in series.segmentations
        ),
    )


def _find_common_directory(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath(list({path.parent for path in paths})))


def _warn_of_damaged_files(
    source: DicomSource, damaged_files: Mapping[Path, list[str]], study_counts: Mapping[Path, int]
) -> DicomSource:
    directory = _find_common_directory([frame.path for frame in source.frames])
    if directory not in damaged_files:
        return source
    names = format_truncated_list(damaged_files[directory])
    warning = f"Damaged files in its directory may be slices of it: {names}."
    # In a directory of many studies, a damaged file is no evidence that this one is incomplete.
    if study_counts.get(directory, 0) > 1:
        return replace(source, warnings=(*source.warnings, warning))
    return replace(source, missing_slice_warnings=(*source.missing_slice_warnings, warning))


def _drop_placeholder_age(sources: list[DicomSource]) -> list[DicomSource]:
    """Remove the age if an anonymiser gave every patient the same one."""
    ages = {source.demographics.age for source in sources} - {None}
    patients = {source.patient for source in sources if source.demographics.age is not None}
    if len(ages) != 1 or len(patients) < _MIN_PATIENTS_FOR_PLACEHOLDER_AGE:
        return sources
    warning = f"Every header gives the same age, {ages.pop():g}, so it is ignored as a placeholder."
    return [
        replace(
            source,
            demographics=replace(source.demographics, age=None),
            warnings=(*source.warnings, warning),
        )
        for source in sources
    ]
