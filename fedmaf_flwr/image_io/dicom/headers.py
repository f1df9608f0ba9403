"""The attributes of a DICOM file that determine whether and how it is read as head CT."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydicom import Dataset
from pydicom.errors import InvalidDicomError

from fedmaf_flwr.image_io.dicom.files import (
    PREFIX_LENGTH,
    get_geometry_values,
    get_numbers,
    get_optional_number,
    get_text,
    list_frame_datasets,
    read_dataset,
)
from fedmaf_flwr.image_io.label_sheet import parse_age
from fedmaf_flwr.image_io.source import MAX_SLICES, RECOPY_REMEDY, Demographics, InvalidScanError

CT_SOP_CLASS_UID = "1.2.840.10008.5.1.4.1.1.2"  # The multi-frame classes append .1 and .2.
AXIAL_SERIES_REMEDY = "Export the axial series of the head CT."

_STANDARD_UID_ROOT = "1.2.840.10008."
_NON_SLICE_TYPE_PATTERN = re.compile(
    r"LOCALIZER|SCOUT|TOPOGRAM|SCREEN ?SAVE|\bMIP\b|MINIP|\bVRT?\b|CB[FV]\b|MTT|TTP|TMAX"
    r"|PERFUSION|SUBTRACT|IODINE|EFF_ATOMIC|ELECTRON_DENS|MAT_(FRACTIONAL|SPECIFIC|VALUE)"
)
_OTHER_BODY_PART_PATTERN = re.compile(
    r"CHEST|THORAX|LUNG|HEART|ABDOM|PELVIS|SPINE|EXTREMITY|KNEE|HIP|^NECK$"
)
# Words in several languages, and the kernel names of GE, Canon, Siemens and Philips.
_SHARP_KERNEL_PATTERN = re.compile(
    r"BONE|EDGE|LUNG|SHARP|KNOCHEN|HUESO|\bOSS(O|EO|EUX|EA)\b"
    r"|\bFC[358]\d|\b[HJU][A-Z]?[6-9]\d|\bY[A-F]\b"
)
_CONTRAST_WORD = r"(?:[CK]ONTRAST\w*|KM|MDC|GADO|IOD[EO]|INJ\w*|ENHANCED|CTE?|IV|C)"
_CONTRAST_PATTERN = re.compile(
    r"\b(CTA|CTV|CECT|KM|MDC|INJ\w*|ENHANCED|ARTERIAL|VENOUS)\b|ANGIO|[CK]ONTRAST"
    r"|\+ ?(C|IV)\b|\b(C|IV) ?\+|\b(WITH|W/?|POST|AVEC|CON|COM) ?(IV|C|CE)\b"
)
_NO_CONTRAST_PATTERN = re.compile(
    r"\b(NON?|NOT|PR[EÉ]|UN|WITHOUT|W/? ?O(UT)?|SANS|SIN|SEM|SENZA|S/|OHNE|O\.|VOR|AVANT|ZONDER"
    rf"|UTAN|UDEN|UTEN|BEZ)[ -]*(IV |PRODUIT DE |MEZZO DI |MEDIO DE |MEIO DE )?{_CONTRAST_WORD}"
    r"|KONTRASTSIZ|CONTRAST[ -]?(FREE|\(-\))"
)
_NO_AGENT_PATTERN = re.compile(r"|NO|NONE|N/?A|0|-+|NATIVE?|NEIN|KEINE?|NON|SANS|SIN|SEM")
_DOSE_KEYWORDS = ("ContrastBolusVolume", "ContrastBolusTotalDose", "ContrastFlowRate")
_PLACEHOLDER_ID_PATTERN = re.compile(
    r"(anon(ymous|ymi[sz]ed)?|unknown|removed|none|patient(id)?|x+|0{3,})", re.IGNORECASE
)
_HOUNSFIELD_UNIT_PATTERN = re.compile(r"|US|UNSPECIFIED|H\.? ?[UE]\.?|UH|HO?[UW]?N\w*( UNITS?)?")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_SEXES: dict[str, Literal[0, 1]] = {"M": 1, "F": 0}


class ArchiveError(InvalidScanError):
    """The file is an archive, which can contain entire scans."""


class DamagedFileError(InvalidScanError):
    """The file is unreadable, and may be a slice of the scan in its directory."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"a damaged or unreadable file ({cause})", RECOPY_REMEDY)


@dataclass(frozen=True, slots=True)
class DicomFrame:
    """One slice: a single-frame file, or one frame of a multi-frame file."""

    path: Path
    frame_index: int | None
    uid: str
    instance_number: int | None
    position: tuple[float, ...]  # Of the first pixel, in LPS millimetres.
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    shape: tuple[int, int]
    thickness: float | None
    slope: float
    intercept: float

    def matches_grid(self, other: Self) -> bool:
        """Return whether `other` has this frame's orientation, pixel spacing and size."""
        first, second = (frame.orientation + frame.spacing + frame.shape for frame in (self, other))
        return first == second or np.allclose(first, second, rtol=0, atol=0.002)


@dataclass(frozen=True, slots=True)
class DicomHeader:
    """The attributes of one file that grouping and series selection use."""

    path: Path
    patient_id: str
    patient_name: str
    birth_date: str
    demographics: Demographics
    study_uid: str
    study_time: str  # StudyDate followed by StudyTime.
    accession_number: str
    series_uid: str
    series_number: str
    series_description: str
    frame_of_reference_uid: str
    is_ct: bool
    other_body_part: str  # BodyPartExamined, if that is not the head.
    has_contrast: bool
    has_sharp_kernel: bool
    is_derived: bool
    frame_count: int
    frames: tuple[DicomFrame, ...]  # Empty if the file is rejected.
    rejection: tuple[str, str] | None  # The reason and the remedy.
    segmented_series_uids: tuple[str, ...]  # The series that a SEG refers to.

    @property
    def series_title(self) -> str:
        description = f" '{self.series_description}'" if self.series_description else ""
        return f"series {self.series_number or 'with no number'}{description}"


def read_header(path: Path) -> DicomHeader:
    """Read the header of the file at `path`. Raises InvalidScanError if it is not valid DICOM."""
    try:
        return _parse_header(path, read_dataset(path, stop_before_pixels=True))
    except InvalidScanError:
        raise
    except InvalidDicomError:
        suffix = path.suffix.casefold()
        if suffix in _ARCHIVE_SUFFIXES:
            raise ArchiveError("an archive", "If it holds scans, unpack it.") from None
        if suffix == ".dcm" or not (suffix or path.stat().st_size > PREFIX_LENGTH):
            raise DamagedFileError("no DICOM header") from None
        raise InvalidScanError(
            "neither DICOM nor NIfTI", "If it is a scan, export it as one of those."
        ) from None
    except Exception as error:  # pydicom parses values lazily, and raises unrelated types.
        raise DamagedFileError(type(error).__name__) from None


def _parse_header(path: Path, dataset: Dataset) -> DicomHeader:
    def read_text(keyword: str) -> str:
        return _intern_text(get_text([dataset], keyword))

    if "DirectoryRecordSequence" in dataset:
        raise InvalidScanError("a DICOMDIR index, which is not needed", "The images are read.")
    # RSNA's files have no SOPClassUID, and some anonymisers hash it.
    sop_class = read_text("SOPClassUID") or get_text([dataset.file_meta], "MediaStorageSOPClassUID")
    is_ct_class = f"{sop_class}.".startswith(f"{CT_SOP_CLASS_UID}.")
    is_image_class = is_ct_class or not sop_class.startswith(_STANDARD_UID_ROOT)
    is_identified = read_text("StudyInstanceUID") or "Columns" in dataset
    if not is_identified or ((is_ct_class or not sop_class) and "Columns" not in dataset):
        raise DamagedFileError("its header is incomplete")
    modality = read_text("Modality") or ("CT" if is_ct_class else "")
    image_type = read_text("ImageType").upper()
    frame_count = 0
    if "Rows" in dataset:
        frame_count = max(1, int(get_optional_number([dataset], "NumberOfFrames") or 1))
    frames, rejection = tuple[DicomFrame, ...](), None
    try:
        _check_image_kind(dataset, modality, image_type, is_image_class=is_image_class)
        frames = _parse_frames(path, dataset, frame_count)
    except InvalidScanError as error:
        rejection = (error.reason, error.remedy)
    datasets = list_frame_datasets(dataset, frames[0].frame_index if frames else None)
    description, body_part = read_text("SeriesDescription"), read_text("BodyPartExamined").upper()
    words = description.upper().replace("_", " ")
    kernel = get_text(datasets, "ConvolutionKernel").upper()
    patient_id = read_text("PatientID")
    is_other_body_part = _OTHER_BODY_PART_PATTERN.search(body_part) and "HEAD" not in body_part
    return DicomHeader(
        path=path,
        patient_id="" if _PLACEHOLDER_ID_PATTERN.fullmatch(patient_id) else patient_id,
        patient_name=read_text("PatientName"),
        birth_date=_parse_birth_date(read_text("PatientBirthDate")),
        demographics=_parse_demographics(
            *map(read_text, ("PatientAge", "PatientBirthDate", "StudyDate", "PatientSex"))
        ),
        study_uid=read_text("StudyInstanceUID"),
        study_time=_intern_text(read_text("StudyDate") + read_text("StudyTime")),
        accession_number=read_text("AccessionNumber"),
        series_uid=read_text("SeriesInstanceUID"),
        series_number=_format_number(get_optional_number([dataset], "SeriesNumber")),
        series_description=description,
        frame_of_reference_uid=read_text("FrameOfReferenceUID"),
        is_ct=modality == "CT",
        other_body_part=body_part if is_other_body_part else "",
        has_contrast=_detect_contrast(datasets, words),
        has_sharp_kernel=bool(_SHARP_KERNEL_PATTERN.search(f"{kernel} {words}")),
        is_derived=image_type.startswith("DERIVED") or not is_image_class,
        frame_count=frame_count,
        frames=frames,
        rejection=rejection,
        segmented_series_uids=_list_segmented_series(dataset) if modality == "SEG" else (),
    )


@lru_cache(maxsize=256)
def _intern_text(text: str) -> str:
    """Share one string among the files of a series, because an export can have 750,000 files."""
    return text


def _format_number(number: float | None) -> str:
    return "" if number is None else f"{number:.0f}"


def _check_image_kind(
    dataset: Dataset, modality: str, image_type: str, *, is_image_class: bool
) -> None:
    # A secondary capture is accepted if it kept the CT's values and geometry.
    has_ct_values = dataset.get("BitsAllocated") == 16 and all(
        keyword in dataset for keyword in ("RescaleIntercept", "ImagePositionPatient")
    )
    if modality != "CT":
        reason = f"it is not a CT: its modality is {modality or 'not given'}"
    elif "Columns" not in dataset or not (is_image_class or has_ct_values):
        reason = "it is a screenshot or a report, not a CT slice"
    elif match := _NON_SLICE_TYPE_PATTERN.search(image_type):
        reason = f"it is a localizer or a derived map: its type is {match[0]}"
    elif dataset.get("SamplesPerPixel", 1) != 1:
        reason = "it is a colour image, not a CT slice"
    else:
        return
    raise InvalidScanError(reason, AXIAL_SERIES_REMEDY)


def _parse_frames(path: Path, dataset: Dataset, frame_count: int) -> tuple[DicomFrame, ...]:
    if frame_count > MAX_SLICES:
        raise InvalidScanError(
            f"it has {frame_count:,} frames, and the limit is {MAX_SLICES:,}", AXIAL_SERIES_REMEDY
        )
    if "PerFrameFunctionalGroupsSequence" not in dataset and frame_count == 1:
        return (_parse_frame(path, dataset, None),)
    if len(dataset.get("PerFrameFunctionalGroupsSequence", [])) != frame_count:
        raise InvalidScanError(
            "its frames have no positions", "Export it again, with its geometry."
        )
    return tuple(_parse_frame(path, dataset, index) for index in range(frame_count))


def _parse_frame(path: Path, dataset: Dataset, frame_index: int | None) -> DicomFrame:
    datasets = list_frame_datasets(dataset, frame_index)
    if not _HOUNSFIELD_UNIT_PATTERN.fullmatch(unit := get_text(datasets, "RescaleType").upper()):
        raise InvalidScanError(
            f"it is a derived map: its values are in {unit}, not HU", AXIAL_SERIES_REMEDY
        )
    slope, intercept = (get_numbers(datasets, f"Rescale{name}") for name in ("Slope", "Intercept"))
    if slope is None or intercept is None:
        raise InvalidScanError("its RescaleSlope or RescaleIntercept is malformed", RECOPY_REMEDY)
    number = get_optional_number([dataset], "InstanceNumber")
    instance_number = None if number is None else int(number)
    thickness = get_optional_number(datasets, "SliceThickness")
    return DicomFrame(
        path=path,
        frame_index=frame_index,
        uid=get_text([dataset], "SOPInstanceUID"),
        instance_number=instance_number if frame_index is None else frame_index + 1,
        position=get_geometry_values(datasets, "ImagePositionPatient", 3),
        orientation=get_geometry_values(datasets, "ImageOrientationPatient", 6),
        spacing=get_geometry_values(datasets, "PixelSpacing", 2),
        shape=(int(dataset.Rows), int(dataset.Columns)),
        thickness=thickness if thickness and thickness > 0 else None,
        slope=slope[0] if slope else 1.0,
        intercept=intercept[0] if intercept else 0.0,
    )


def _detect_contrast(datasets: list[Dataset], description: str) -> bool:
    if administered := get_text(datasets, "ContrastBolusAgentAdministered"):
        return administered.upper() == "YES"
    agent, route = (
        _NO_CONTRAST_PATTERN.sub("", get_text(datasets, f"ContrastBolus{name}").upper())
        for name in ("Agent", "Route")
    )
    doses = (get_optional_number(datasets, keyword) for keyword in _DOSE_KEYWORDS)
    return bool(
        not _NO_AGENT_PATTERN.fullmatch(agent)
        or any(dose and dose > 0 for dose in doses)
        # A protocol can state the route for all its series, so the description overrides it.
        or not (_NO_AGENT_PATTERN.fullmatch(route) or _NO_CONTRAST_PATTERN.search(description))
        or datasets[-1].get("ContrastBolusAgentSequence")
        or _CONTRAST_PATTERN.search(_NO_CONTRAST_PATTERN.sub("", description))
    )


def _list_segmented_series(dataset: Dataset) -> tuple[str, ...]:
    # The SEG that `fedmaf predict` writes must never become a training label.
    if get_text([dataset], "Manufacturer") == "FedMAF":
        return ()
    references = dataset.get("ReferencedSeriesSequence", [])
    return tuple(get_text([reference], "SeriesInstanceUID") for reference in references)


def _parse_birth_date(text: str) -> str:
    """Anonymisers replace the date with 1 January 1900."""
    return text if re.fullmatch(r"(19|20)[0-9]{6}", text) and text > "19000101" else ""


@lru_cache(maxsize=256)
def _parse_demographics(age_text: str, birth_text: str, study_date: str, sex: str) -> Demographics:
    age = None if age_text == "000Y" else parse_age(age_text)  # Anonymisers write 000Y.
    birth_date = _parse_birth_date(birth_text)
    if age is None and birth_date and birth_date < study_date and study_date.isdecimal():
        age = parse_age(str((int(study_date[:8]) - int(birth_date)) // 10_000))
    is_known = age is not None or sex.upper() in _SEXES
    return Demographics(age, _SEXES.get(sex.upper()), "DICOM headers" if is_known else "")
