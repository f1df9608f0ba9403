"""A predicted mask as a DICOM Segmentation that refers to its source images."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import groupby

import highdicom
import numpy as np
import pydicom.config
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.sr.coding import Code
from pydicom.uid import UID, CTImageStorage, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import DA, TM, DSfloat

from fedmaf_flwr.image_io.dicom.files import get_text, read_dataset
from fedmaf_flwr.image_io.dicom.headers import DicomFrame
from fedmaf_flwr.image_io.dicom.stack import DicomSource
from fedmaf_flwr.versions import get_package_version

HAEMORRHAGE = Code("50960005", "SCT", "Hemorrhage")
_ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_INHERITED_TEXT = ("PatientID", "PatientName", "StudyID", "AccessionNumber")
_INHERITED_TIMES = {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}
_THICKNESS_TOLERANCE_MM = 1e-3


@contextmanager
def tolerate_source_values() -> Iterator[None]:
    """Copy a source's identifiers as they are, even where they violate the standard."""
    with warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        yield


def read_source_headers(source: DicomSource) -> list[Dataset]:
    """Return, for each frame of `source`, only the attributes that a derived object inherits."""
    with tolerate_source_values():
        by_path = {
            path: _copy_inherited_attributes(read_dataset(path, stop_before_pixels=True))
            for path in {frame.path for frame in source.frames}
        }
    return [by_path[frame.path] for frame in source.frames]


def build_segmentation(
    source: DicomSource, mask: NDArray[np.bool_], model_digest: str, title: str
) -> Dataset:
    """Return `mask`, in the canonical axis order of `source`, as a SEG with the series `title`.

    `model_digest` identifies the model in the algorithm and device attributes.
    """
    headers, thicknesses = read_source_headers(source), source.geometry.slice_thicknesses
    if thicknesses is None:
        thicknesses = np.ones(len(headers))
    segment = highdicom.seg.SegmentDescription(
        segment_number=1,
        segment_label="Haemorrhage (research use only)",
        segmented_property_category=_ABNORMAL_STRUCTURE,
        segmented_property_type=HAEMORRHAGE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "FedMAF", _ARTIFICIAL_INTELLIGENCE, model_digest[:16]
        ),
    )
    with tolerate_source_values():
        # highdicom accepts only one regular series, which real exports often are not. So it gets
        # placeholder images with the readers' geometry, and the references are corrected below.
        placeholders = [
            _build_placeholder_image(headers[0], source.frames[0], frame, index)
            for index, frame in enumerate(source.frames)
        ]
        segmentation = highdicom.seg.Segmentation(
            source_images=placeholders,
            pixel_array=source.geometry.to_file_order(mask).T,
            omit_empty_frames=bool(mask.any()),  # A SEG needs at least one frame.
            segmentation_type="BINARY",
            segment_descriptions=[segment],
            series_instance_uid=generate_uid(None),
            series_number=900,
            series_description=title,
            sop_instance_uid=generate_uid(None),
            instance_number=1,
            manufacturer="FedMAF",
            manufacturer_model_name="fedmaf-flwr",
            software_versions=get_package_version(),
            device_serial_number=model_digest[:16],
            specific_character_set="ISO_IR 192",
        )
        segmentation.ContentCreatorName = ""  # Older editions of the standard require it.
        indices = _replace_references(segmentation, source.frames, headers)
        _set_frame_thicknesses(segmentation, thicknesses, indices)
    return segmentation


def _copy_inherited_attributes(original: Dataset) -> Dataset:
    header = Dataset()
    header.Modality, header.ReferringPhysicianName = "CT", ""
    for keyword in (*_INHERITED_TEXT, "LossyImageCompression"):
        setattr(header, keyword, get_text([original], keyword))
    header.LossyImageCompression = "01" if header.LossyImageCompression == "01" else "00"
    sex = get_text([original], "PatientSex").upper()
    header.PatientSex = sex if sex in ("M", "F", "O") else ""
    for keyword, parse_value in _INHERITED_TIMES.items():
        setattr(header, keyword, "")
        with suppress(ValueError):
            text = get_text([original], keyword).translate(str.maketrans("", "", ":-/"))
            text = text.replace(".", "") if parse_value is DA else text
            parse_value(text)
            setattr(header, keyword, text)
    sop_class = UID(get_text([original], "SOPClassUID"))
    header.SOPClassUID = sop_class if sop_class.type == "SOP Class" else CTImageStorage
    series_uid = get_text([original], "SeriesInstanceUID")
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        substitute = generate_uid(entropy_srcs=[keyword, series_uid, header.PatientID])
        setattr(header, keyword, get_text([original], keyword) or substitute)
    header.SOPInstanceUID = get_text([original], "SOPInstanceUID") or generate_uid(None)
    return header


def _build_placeholder_image(
    header: Dataset, first_frame: DicomFrame, frame: DicomFrame, index: int
) -> Dataset:
    image = deepcopy(header)
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SOPClassUID, image.SOPInstanceUID = CTImageStorage, f"2.25.{index}"
    image.Rows, image.Columns = frame.shape
    image.ImagePositionPatient = _format_decimals(frame.position)
    image.ImageOrientationPatient = _format_decimals(first_frame.orientation)
    image.PixelSpacing = _format_decimals(first_frame.spacing)
    image.SliceThickness = 1
    return image


def _format_decimals(values: Sequence[float]) -> list[DSfloat]:
    return [DSfloat(value, auto_format=True) for value in values]


def _replace_references(
    segmentation: Dataset, frames: Sequence[DicomFrame], headers: Sequence[Dataset]
) -> list[int]:
    """Point `segmentation` at the real images. Return the source index of each of its frames."""
    indices = []
    for group in segmentation.PerFrameFunctionalGroupsSequence:
        (reference,) = group.DerivationImageSequence[0].SourceImageSequence
        index = int(reference.ReferencedSOPInstanceUID.rpartition(".")[2])
        reference.update(_build_reference(headers[index]))
        if (frame_index := frames[index].frame_index) is not None:
            reference.ReferencedFrameNumber = frame_index + 1
        indices.append(index)
    instances = list({header.SOPInstanceUID: header for header in headers}.values())
    segmentation.SourceImageSequence = [_build_reference(header) for header in instances]
    segmentation.ReferencedSeriesSequence = []
    by_series = sorted(instances, key=lambda header: header.SeriesInstanceUID)
    for series_uid, members in groupby(by_series, key=lambda header: header.SeriesInstanceUID):
        series = Dataset()
        series.SeriesInstanceUID = series_uid
        series.ReferencedInstanceSequence = [_build_reference(header) for header in members]
        segmentation.ReferencedSeriesSequence.append(series)
    return indices


def _build_reference(header: Dataset) -> Dataset:
    reference = Dataset()
    reference.ReferencedSOPClassUID = header.SOPClassUID
    reference.ReferencedSOPInstanceUID = header.SOPInstanceUID
    return reference


def _set_frame_thicknesses(
    segmentation: Dataset, thicknesses: NDArray[np.float64], indices: Sequence[int]
) -> None:
    """Give each frame the thickness behind `volume_ml`, so that a viewer measures the same."""
    (shared,) = segmentation.SharedFunctionalGroupsSequence
    (measures,) = shared.PixelMeasuresSequence
    if np.ptp(thicknesses) < _THICKNESS_TOLERANCE_MM:
        measures.SliceThickness = measures.SpacingBetweenSlices = f"{thicknesses.mean():.6g}"
        return
    del shared.PixelMeasuresSequence
    for group, index in zip(segmentation.PerFrameFunctionalGroupsSequence, indices, strict=True):
        frame_measures = Dataset()
        frame_measures.PixelSpacing = measures.PixelSpacing
        frame_measures.SliceThickness = f"{thicknesses[index]:.6g}"
        group.PixelMeasuresSequence = [frame_measures]
