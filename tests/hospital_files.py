"""Synthetic heads written as hospitals store them: NIfTI, DICOM and windowed images.

The writers do not use the readers' geometry code, so they are an independent oracle. A scan's
slices ascend, its nose is at row 0, and the patient's left is at the last column.
"""

import itertools
import zlib  # noqa: F401 (If gdcm is imported first, its bundled zlib shadows this one.)
from dataclasses import dataclass, replace
from pathlib import Path

import gdcm
import nibabel
import numpy as np
import pydicom
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ExplicitVRLittleEndian, generate_uid

from fedmaf_flwr.phantom import render_head, sample_subjects
from fedmaf_flwr.scans.subtypes import SUBTYPES

AXIS_ORDERS = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
)
PATIENT_NAME = "Marker^Zebedee"
LESION_CENTRE, LESION_RADII = np.array([35.0, -20.0, 15.0]), np.array([18.0, 24.0, 28.0])
LESION_ML = 4 / 3 * np.pi * LESION_RADII.prod() / 1000
# In the order of CT-ICH's columns, which differs from the network's.
CT_ICH_SUBTYPES = ("Intraventricular", "Intraparenchymal", "Subarachnoid", "Epidural", "Subdural")
CT_ICH_LABEL_HEADER = (
    f"PatientNumber,SliceNumber,{','.join(CT_ICH_SUBTYPES)},No_Hemorrhage,Fracture_Yes_No"
)


@dataclass(frozen=True)
class SyntheticScan:
    """Voxels and their positions in LPS millimetres."""

    hounsfield: np.ndarray
    mask: np.ndarray
    origins: np.ndarray  # Of each slice.
    row_step: np.ndarray
    column_step: np.ndarray

    def compute_mask_centroid(self):
        """Return the position of the mask's centroid in the patient."""
        slices, rows, columns = np.nonzero(self.mask)
        offsets = np.outer(rows, self.row_step) + np.outer(columns, self.column_step)
        return (self.origins[slices] + offsets).mean(axis=0)


def make_ellipsoid_scan(heights=None, tilt=0.0, shape=(104, 96), pixel=(2.2, 2.0), seed=0):
    """Sample an ellipsoidal skull at `heights`, with a left frontal lesion of volume LESION_ML.

    `tilt` is in degrees, `shape` and `pixel` (mm) are (row, column), and `seed` sets the noise.
    """
    heights = np.arange(-60, 61, 5.0) if heights is None else np.asarray(heights, float)
    angle = np.radians(tilt)
    row_step, column_step = (
        pixel[0] * np.array([0, np.cos(angle), -np.sin(angle)]),
        pixel[1] * np.eye(3)[0],
    )
    origins = np.outer(heights, [0, 0, 1]) - row_step * shape[0] / 2 - column_step * shape[1] / 2
    rows, columns = (indices[..., None] for indices in np.indices(shape))
    positions = origins[:, None, None] + rows * row_step + columns * column_step
    radius = np.linalg.norm(positions / [72, 90, 85], axis=-1)
    mask = np.linalg.norm((positions - LESION_CENTRE) / LESION_RADII, axis=-1) < 1
    values = np.select([mask, radius < 0.92, radius < 1], [70, 30, 1000], -1000)
    noise = np.random.default_rng(seed).integers(-2, 3, values.shape)
    return SyntheticScan((values + noise).astype(np.int16), mask, origins, row_step, column_step)


def generate_phantom_scans(count, slices=6, size=64):
    """Yield (subject, scan) for `count` phantom heads of `slices` images of `size` pixels."""
    for subject in sample_subjects(count, seed=0):
        head = render_head(subject, slices=slices, size=size)
        slice_step, row_step, column_step = np.diag(head.spacing)[:, ::-1]
        origins = np.outer(range(slices), slice_step)
        yield (
            subject,
            SyntheticScan(head.hounsfield, head.lesion_codes, origins, row_step, column_step),
        )


def flip_scan(scan, axes):
    """Return `scan` stored with `axes` reversed, as for a prone or feet-first patient."""
    for axis in axes:
        name = "row_step" if axis == 1 else "column_step"
        step = getattr(scan, name)
        scan = replace(
            scan,
            hounsfield=np.flip(scan.hounsfield, axis),
            mask=np.flip(scan.mask, axis),
            origins=scan.origins + step * (scan.mask.shape[axis] - 1),
            **{name: -step},
        )
    return scan


def write_nifti(path, scan, voxels=None, order=((2, 1, 0), (1, 1, 1))):
    """Write `scan`, or `voxels` on its grid, to `path`. `order` is one of AXIS_ORDERS."""
    voxels = scan.hounsfield if voxels is None else voxels
    slice_step = scan.origins[1] - scan.origins[0] if len(voxels) > 1 else np.array([0, 0, 5.0])
    steps, origin = [slice_step, scan.row_step, scan.column_step], scan.origins[0]
    axes, directions = order
    for axis, direction in enumerate(directions):
        if direction < 0:
            origin = origin + steps[axis] * (voxels.shape[axis] - 1)
            voxels, steps[axis] = np.flip(voxels, axis), -steps[axis]
    affine = np.eye(4)
    affine[:3] = np.column_stack([*(steps[axis] for axis in axes), origin]) * [[-1], [-1], [1]]
    path.parent.mkdir(parents=True, exist_ok=True)
    voxels = voxels.astype(np.uint8) if voxels.dtype == bool else voxels
    nibabel.save(nibabel.Nifti1Image(voxels.transpose(axes), affine), path)
    return path


def write_windowed_image(path, hounsfield, level=40, width=80, **save_options):
    """Write the slice `hounsfield` to `path` in a window, passing `save_options` to Pillow."""
    path.parent.mkdir(parents=True, exist_ok=True)
    greys = np.interp(hounsfield, (level - width / 2, level + width / 2), (0, 255))
    Image.fromarray(greys.round().astype(np.uint8)).save(path, **save_options)
    return path


def write_dicom(
    directory, scan, patient="P1", study="20200101", series=2, numbers=None, syntax=None, **tags
):
    """Write `scan` to `directory` under shuffled names, and return the paths from the base up.

    `patient`, `study` (a date) and `series` determine the UIDs. `numbers` are InstanceNumbers and
    `syntax` is a GDCM transfer syntax. In `tags`, None removes an attribute, and a function is
    called with the slice index.
    """
    directory.mkdir(parents=True, exist_ok=True)
    names, paths = np.random.default_rng(series).permutation(len(scan.origins)), []
    for index, (plane, origin) in enumerate(zip(scan.hounsfield, scan.origins, strict=True)):
        slice_tags = {"ImagePositionPatient": origin.round(4).tolist()}
        slice_tags |= {"InstanceNumber": numbers[index]} if numbers else {}
        slice_tags |= {key: tag(index) if callable(tag) else tag for key, tag in tags.items()}
        dataset = _build_dataset(scan, patient, study, series, slice_tags)
        dataset.set_pixel_data(_to_stored(plane), "MONOCHROME2", 16, generate_instance_uid=False)
        paths.append(directory / f"IM{series}{names[index]:04d}")
        dataset.save_as(paths[-1], enforce_file_format=True)
        if syntax:
            _compress_file(paths[-1], syntax)
    return paths


def write_multiframe(path, scan, series=2, **shared_groups):
    """Write `scan` to `path` as Enhanced CT with shuffled frames, plus any `shared_groups`."""
    dataset = _build_dataset(
        scan, "P1", "20200101", series, {"SOPClassUID": EnhancedCTImageStorage}
    )

    def pop_attributes(*keywords):
        return {keyword: dataset.pop(keyword).value for keyword in keywords}

    order = np.random.default_rng(0).permutation(len(scan.origins))
    dataset.SharedFunctionalGroupsSequence = [
        build_functional_groups(
            PlaneOrientation=pop_attributes("ImageOrientationPatient"),
            PixelMeasures=pop_attributes("PixelSpacing") | {"SliceThickness": 5},
            PixelValueTransformation=pop_attributes("RescaleSlope", "RescaleIntercept"),
            **shared_groups,
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        build_functional_groups(PlanePosition={"ImagePositionPatient": origin.round(4).tolist()})
        for origin in scan.origins[order]
    ]
    dataset.set_pixel_data(_to_stored(scan.hounsfield[order]), "MONOCHROME2", 16)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return [path]


def build_functional_groups(**groups):
    """Return a dataset with a one-item sequence of attributes for each of `groups`."""
    container = Dataset()
    for name, attributes in groups.items():
        item = Dataset()
        item.update(attributes)
        setattr(container, f"{name}Sequence", [item])
    return container


def write_dicom_export(root: Path, patients=12, prefix="P", **size) -> Path:
    """Write `patients` phantoms of `size` under `root`, with ids from `prefix` and scan labels."""
    rows = ["Patient ID,Bleed,Subtype"]
    for subject, scan in generate_phantom_scans(patients, **size):
        name, age = f"{prefix}{subject.id}", f"{max(1, round(subject.age)):03d}Y"
        write_dicom(root / name / "head", scan, name, PatientAge=age, PatientSex="FM"[subject.male])
        rows.append(f"{name},{'yes' if subject.subtypes else 'no'},{' '.join(subject.subtypes)}")
    (root / "labels.csv").write_text("\n".join(rows) + "\n")
    return root


def write_ct_ich_nifti(root: Path, patients=12, **size) -> Path:
    """Write `patients` phantoms of `size` as CT-ICH 1.3.1. Odd scans are stored top down."""
    label_rows = [CT_ICH_LABEL_HEADER]
    demographics_rows = [
        'Patient Number,"Age\n(years)",Gender,Hemorrhage type based on the radiologists diagnosis '
        ",,,,,Fracture (yes 1/no 0),Note1",
        f",,,{CT_ICH_SUBTYPES[0]} ,{','.join(CT_ICH_SUBTYPES[1:])},,",
        "1,30,Male,,,,,,,",  # This patient has no scan.
    ]
    for patient, (subject, scan) in enumerate(generate_phantom_scans(patients, **size), start=49):
        direction = (-1) ** patient
        order = ((2, 1, 0), (direction, -1, 1))
        write_nifti(root / f"ct_scans/{patient:03d}.nii", scan, order=order)
        write_nifti(root / f"masks/{patient:03d}.nii", scan, (scan.mask > 0) * 254.0, order)
        for number, plane in enumerate(scan.mask[::direction], start=1):
            label_rows.append(format_ct_ich_row(patient, number, plane))
        sex = "Male" if subject.male else "Female"
        demographics_rows.append(f"{patient},{subject.age},{sex},,,,,,,")
    demographics_rows += [",27.84373269,46,,,,,,,", ",19.52089016,36,,,,,,,"]
    sheets = {"hemorrhage_diagnosis_raw_ct": label_rows, "Patient_demographics": demographics_rows}
    for name, rows in sheets.items():
        (root / f"{name}.csv").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    return root


def format_ct_ich_row(patient, number, subtype_codes):
    """Return CT-ICH's label row for slice `number` of `patient`, from its `subtype_codes` map."""
    flags = [int(1 + SUBTYPES.index(name.lower()) in subtype_codes) for name in CT_ICH_SUBTYPES]
    return ",".join(map(str, [patient, number, *flags, int(not any(flags)), 0]))


def _build_dataset(scan, patient, study, series, tags):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    defaults = {
        "SOPClassUID": CTImageStorage,
        "SOPInstanceUID": generate_uid(),
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientID": patient,
        "PatientName": PATIENT_NAME,
        "OtherPatientNames": "Alias^Quentin",
        "StudyInstanceUID": generate_uid(entropy_srcs=[patient, study]),
        "SeriesInstanceUID": generate_uid(entropy_srcs=[patient, study, str(series)]),
        "FrameOfReferenceUID": generate_uid(entropy_srcs=["frame", patient, study]),
        "SeriesNumber": series,
        "StudyDate": study,
        "RescaleIntercept": -1024,
        "RescaleSlope": 1,
        "PixelSpacing": [
            round(float(np.linalg.norm(step)), 6) for step in (scan.row_step, scan.column_step)
        ],
        "ImageOrientationPatient": [
            round(float(value), 6)
            for step in (scan.column_step, scan.row_step)
            for value in step / np.linalg.norm(step)
        ],
    }
    dataset.update({key: value for key, value in (defaults | tags).items() if value is not None})
    return dataset


def _to_stored(hounsfield):
    return (hounsfield.astype(int) + 1024).clip(0).astype(np.uint16)


def _compress_file(path, syntax):
    reader = gdcm.ImageReader()
    reader.SetFileName(str(path))
    assert reader.Read()
    transcoder = gdcm.ImageChangeTransferSyntax()
    transcoder.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    transcoder.SetInput(reader.GetImage())
    assert transcoder.Change()
    writer = gdcm.ImageWriter()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(transcoder.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
