"""A finding as a DICOM Structured Report, in the TID 1500 measurement template."""

from typing import TypedDict

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from fedmaf_flwr.image_io.dicom.stack import DicomSource
from fedmaf_flwr.prediction.dicom_seg import (
    HAEMORRHAGE,
    read_source_headers,
    tolerate_source_values,
)
from fedmaf_flwr.prediction.findings import Finding
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.versions import get_package_version

# pydicom's code dictionary takes seconds to import, so the few codes are spelled out.
_DEVICE = Code("121007", "DCM", "Device")
_HEAD_CT = Code("24725-4", "LN", "CT Head")
_BRAIN = Code("12738006", "SCT", "Brain")
_VOLUME = Code("118565006", "SCT", "Volume")
_PROBABILITY = Code("122157", "DCM", "Probability")
_COMMENT = Code("121106", "DCM", "Comment")
_MILLILITRE, _NO_UNITS = Code("mL", "UCUM", "milliliter"), Code("1", "UCUM", "no units")
_ANSWERS = {
    True: Code("373066001", "SCT", "Yes"),
    False: Code("373067005", "SCT", "No"),
    None: Code("82334004", "SCT", "Indeterminate"),
}
_SUBTYPES = {
    "epidural": Code("82999001", "SCT", "Epidural intracranial hemorrhage"),
    "subdural": Code("35486000", "SCT", "Subdural intracranial hemorrhage"),
    "subarachnoid": Code("21454007", "SCT", "Subarachnoid intracranial hemorrhage"),
    "intraparenchymal": Code("274100004", "SCT", "Cerebral hemorrhage"),
    "intraventricular": Code("23276006", "SCT", "Ventricular hemorrhage"),
}
_ASSOCIATED_MORPHOLOGY = Code("116676008", "SCT", "Associated morphology")
_MeasurementGroup = (
    sr.MeasurementsAndQualitativeEvaluations | sr.VolumetricROIMeasurementsAndQualitativeEvaluations
)


class _GroupContent(TypedDict):
    """The keyword arguments that both types of measurement group take."""

    tracking_identifier: sr.TrackingIdentifier
    finding_type: Code | None
    finding_sites: list[sr.FindingSite]
    measurements: list[sr.Measurement]
    qualitative_evaluations: list[sr.QualitativeEvaluation]


def build_structured_report(
    source: DicomSource,
    finding: Finding,
    segmentation: Dataset | None,
    model_digest: str,
    title: str,
) -> Dataset:
    """Return the `finding` of `source` as an unverified SR with the series `title`.

    The measurements refer to `segmentation`, if any. `model_digest` identifies the observer.
    """
    images = list({image.SOPInstanceUID: image for image in read_source_headers(source)}.values())
    observer = sr.DeviceObserverIdentifyingAttributes(
        uid=generate_uid(entropy_srcs=[model_digest]),
        name="FedMAF",
        serial_number=model_digest[:16],
    )
    with tolerate_source_values():
        report = sr.MeasurementReport(
            observation_context=sr.ObservationContext(
                observer_device_context=sr.ObserverContext(
                    sr.CodedConcept.from_code(_DEVICE), observer
                )
            ),
            procedure_reported=_HEAD_CT,
            imaging_measurements=[_build_measurement_group(finding, segmentation, images[0])],
        )
        document = sr.ComprehensiveSR(
            evidence=[*images, *([segmentation] if segmentation else [])],
            content=report[0],
            series_instance_uid=generate_uid(None),
            series_number=901,
            series_description=title,
            sop_instance_uid=generate_uid(None),
            instance_number=1,
            manufacturer="FedMAF",
            manufacturer_model_name="fedmaf-flwr",
            software_versions=get_package_version(),
            is_complete=True,
            specific_character_set="ISO_IR 192",
        )
    return document


def _build_measurement_group(
    finding: Finding, segmentation: Dataset | None, image: Dataset
) -> _MeasurementGroup:
    assert finding.score is not None
    measurements = [sr.Measurement(_PROBABILITY, round(finding.score, 6), _NO_UNITS)]
    if finding.volume_ml is not None:
        measurements.insert(0, sr.Measurement(_VOLUME, finding.volume_ml, _MILLILITRE))
    evaluations = [
        sr.QualitativeEvaluation(HAEMORRHAGE, _ANSWERS[finding.bleed]),
        *(
            sr.QualitativeEvaluation(_ASSOCIATED_MORPHOLOGY, _SUBTYPES[name])
            for name in finding.subtypes
        ),
    ]
    content: _GroupContent = {
        "tracking_identifier": sr.TrackingIdentifier(
            generate_uid(None), "FedMAF, research use only"
        ),
        "finding_type": HAEMORRHAGE if finding.bleed else None,
        "finding_sites": [sr.FindingSite(_BRAIN)],
        "measurements": measurements,
        "qualitative_evaluations": evaluations,
    }
    group: _MeasurementGroup
    if segmentation is None:
        group = sr.MeasurementsAndQualitativeEvaluations(**content)
    else:
        segment = sr.ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            segment_number=1,
            source_series=sr.SourceSeriesForSegmentation(image.SeriesInstanceUID),
        )
        group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            referenced_segment=segment, **content
        )
    for text in (RESEARCH_ONLY, finding.verdict, *finding.notes):
        group[0].ContentSequence.append(sr.TextContentItem(_COMMENT, text, "CONTAINS"))
    return group
