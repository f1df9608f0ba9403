"""Phantom heads written in the layout of CT-ICH 1.0.0, with its file names and sheet formats."""

from pathlib import Path

import numpy as np
from hospital_files import CT_ICH_LABEL_HEADER, CT_ICH_SUBTYPES, format_ct_ich_row
from numpy.typing import NDArray
from PIL import Image

from fedmaf_flwr.phantom import Subject, render_head, sample_subjects
from fedmaf_flwr.scans.windows import apply_windows

FIRST_PATIENT = 49
_DEMOGRAPHICS_HEADER = ",".join(
    f'"{name}"'
    for name in (
        *("Patient Number", "Age\n(years)", "Gender", *CT_ICH_SUBTYPES),
        *("Fracture (Yes/No)", "Condition on file", "Note"),
    )
)


def write_ct_ich(
    root: Path, *, patients: int = 12, slices: int = 6, size: int = 64, seed: int = 0
) -> Path:
    """Write `patients` phantoms from `seed`, of `slices` images of `size` pixels, under `root`."""
    label_rows, demographics_rows = [CT_ICH_LABEL_HEADER], [_DEMOGRAPHICS_HEADER]
    for patient, subject in enumerate(sample_subjects(patients, seed=seed), start=FIRST_PATIENT):
        head = render_head(subject, slices=slices, size=size)
        directory = root / "Patients_CT" / f"{patient:03d}"
        for index, (brain, bone) in enumerate(apply_windows(head.hounsfield)):
            number, subtype_codes = index + 1, head.lesion_codes[index]
            _write_jpeg(directory / "brain" / f"{number}.jpg", brain)
            _write_jpeg(directory / "bone" / f"{number}.jpg", bone)
            if subtype_codes.any():
                mask = (subtype_codes > 0).astype(np.uint8) * 255
                _write_jpeg(directory / "brain" / f"{number}_HGE_Seg.jpg", mask)
            label_rows.append(format_ct_ich_row(patient, number, subtype_codes))
        demographics_rows.append(_format_demographics_row(patient, subject))
    _write_sheet(root / "hemorrhage_diagnosis.csv", label_rows, "utf-8-sig", "\r\n")
    _write_sheet(root / "patient_demographics.csv", demographics_rows, "utf-8", "\n")
    return root


def _format_demographics_row(patient: int, subject: Subject) -> str:
    sex = "Male" if subject.male else "Female"
    flags = ",".join("1" if name.lower() in subject.subtypes else "" for name in CT_ICH_SUBTYPES)
    condition = "Intracranial HGE " if subject.subtypes else "Normal CT"
    return f'{patient},{subject.age:g},"{sex}",{flags},,"{condition}",'


def _write_jpeg(path: Path, image: NDArray[np.uint8]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, quality=90)


def _write_sheet(path: Path, rows: list[str], encoding: str, line_ending: str) -> None:
    path.write_bytes("".join(row + line_ending for row in rows).encode(encoding))
