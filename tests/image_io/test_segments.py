"""DICOM SEG masks written by highdicom, and .seg.nrrd masks in 3D Slicer's layout."""

import highdicom
import nrrd
import numpy as np
import pydicom
import pytest
from hospital_files import flip_scan, make_ellipsoid_scan, write_dicom, write_nifti
from pydicom.sr.coding import Code
from reader_helpers import get_slice_labels, read_data

HEIGHTS = range(-60, 61, 15)
HEAD = make_ellipsoid_scan(HEIGHTS, shape=(40, 36), pixel=(5, 4.5))
LABELS = HEAD.mask.any(axis=(1, 2)).tolist()
OEDEMA = np.roll(HEAD.mask, 12, axis=1)
TISSUE = Code("85756007", "SCT", "Tissue")


def write_seg(path, source_paths, segments, segmentation_type="BINARY", manufacturer="Editor"):
    """Write `segments`, a mask by name, as a SEG of the files `source_paths`."""
    sources = [pydicom.dcmread(source_path) for source_path in source_paths]
    for source in sources:
        source.SliceThickness = 5
        for keyword in (
            "PatientBirthDate",
            "PatientSex",
            "AccessionNumber",
            "StudyID",
            "StudyTime",
        ):
            source.setdefault(keyword, "")
    highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=np.stack(list(segments.values()), axis=-1).astype(np.uint8),
        segmentation_type=segmentation_type,
        segment_descriptions=[
            highdicom.seg.SegmentDescription(number, name, TISSUE, TISSUE, "MANUAL")
            for number, name in enumerate(segments, start=1)
        ],
        series_instance_uid=highdicom.UID(),
        series_number=300,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer=manufacturer,
        manufacturer_model_name="Test",
        software_versions="1",
        device_serial_number="1",
    ).save_as(path)


def write_seg_nrrd(path, scan, segments, *, is_layered=False, space="left-posterior-superior"):
    """Write `segments`, a mask by name, on the grid of `scan` and cropped to their extent."""
    masks = np.stack(list(segments.values()))
    indices = np.argwhere(masks.any(axis=0))
    masks = masks[:, *map(slice, indices.min(axis=0), indices.max(axis=0) + 1, strict=True)]
    steps = np.array([scan.origins[1] - scan.origins[0], scan.row_step, scan.column_step])
    signs = np.array([1, 1, 1] if space.startswith("left") else [-1, -1, 1])
    header = {
        "space": space,
        "space directions": steps[::-1] * signs,
        "space origin": (scan.origins[0] + indices.min(axis=0) @ steps) * signs,
    }
    for index, name in enumerate(segments):
        header[f"Segment{index}_Name"] = name
        header[f"Segment{index}_Layer"] = str(index if is_layered else 0)
        header[f"Segment{index}_LabelValue"] = str(1 if is_layered else index + 3)
    voxels = np.tensordot(np.arange(len(masks)) + 3, masks, 1).T
    if is_layered:
        voxels = masks.transpose(0, 3, 2, 1)
        header["space directions"] = np.vstack([[np.nan] * 3, header["space directions"]])
    path.parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), voxels.astype(np.uint8), header)
    return path


def assert_reads_mask(cohort, scan=HEAD):
    (scan_id,) = cohort.loaders
    assert not cohort.excluded
    assert np.array_equal(cohort.loaders[scan_id]().masks, scan.mask)
    assert get_slice_labels(cohort) == {scan_id: scan.mask.any(axis=(1, 2)).tolist()}


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_seg_reads_haemorrhage_and_ignores_other_segments(tmp_path, segmentation_type):
    segments = {"Perihematomal edema": OEDEMA, "Subdural haematoma": HEAD.mask}
    write_seg(tmp_path / "seg.dcm", write_dicom(tmp_path, HEAD), segments, segmentation_type)
    cohort = read_data(tmp_path)
    assert_reads_mask(cohort)
    assert cohort.scans[0].subtypes == ["subdural"] * sum(LABELS)
    assert "'Perihematomal edema' are not named as a haemorrhage" in cohort.warnings[0]


def test_dicom_seg_of_tilted_uneven_flipped_series_is_canonical(tmp_path):
    scan = make_ellipsoid_scan([-40, -10, 0, 5, 20, 50], 15, shape=(40, 36), pixel=(5, 4.5))
    stored = flip_scan(scan, (1, 2))
    write_seg(tmp_path / "seg.dcm", write_dicom(tmp_path, stored), {"Segment_1": stored.mask})
    assert_reads_mask(read_data(tmp_path), scan)


def test_dicom_seg_selects_segmented_series(tmp_path):
    write_dicom(tmp_path, make_ellipsoid_scan(range(-60, 61, 10), shape=(40, 36), pixel=(5, 4.5)))
    write_seg(tmp_path / "seg.dcm", write_dicom(tmp_path, HEAD, series=3), {"ICH": HEAD.mask})
    assert get_slice_labels(read_data(tmp_path)) == {"P1": LABELS}


def test_dicom_seg_written_by_predict_is_not_a_label(tmp_path):
    paths = write_dicom(tmp_path, HEAD)
    write_seg(tmp_path / "mask.dcm", paths, {"Haemorrhage": HEAD.mask}, manufacturer="FedMAF")
    assert not read_data(tmp_path).labelled


@pytest.mark.parametrize(
    ("name", "shift_mm", "warning"),
    [
        ("Tumour", 0, "none of its segments is a haemorrhage"),
        ("ICH", 7, "7.0 mm from the nearest slice"),
    ],
)
def test_dicom_seg_that_does_not_fit_is_not_used(tmp_path, name, shift_mm, warning):
    write_seg(tmp_path / "seg.dcm", write_dicom(tmp_path, HEAD), {name: HEAD.mask})
    write_dicom(
        tmp_path,
        HEAD,
        ImagePositionPatient=lambda index: (HEAD.origins[index] + [0, 0, shift_mm]).tolist(),
    )
    cohort = read_data(tmp_path)
    assert not cohort.scans
    assert warning in cohort.warnings[-1]


@pytest.mark.parametrize("is_layered", [False, True])
@pytest.mark.parametrize("space", ["left-posterior-superior", "right-anterior-superior"])
def test_seg_nrrd_reads_haemorrhage_and_ignores_other_segments(tmp_path, is_layered, space):
    write_nifti(tmp_path / "a.nii", HEAD, order=((1, 0, 2), (-1, 1, -1)))
    segments = {"Oedema": OEDEMA, "EDH": HEAD.mask}
    write_seg_nrrd(tmp_path / "a.seg.nrrd", HEAD, segments, is_layered=is_layered, space=space)
    cohort = read_data(tmp_path)
    assert_reads_mask(cohort)
    assert set(cohort.scans[0].subtypes) == {"epidural"}


@pytest.mark.parametrize(
    "name", ["P1.seg.nrrd", "masks/P1_seg.seg.nrrd", "x/Segmentation.seg.nrrd", "x/dr a.seg.nrrd"]
)
def test_seg_nrrd_is_paired_with_dicom_by_name_or_directory(tmp_path, name):
    write_dicom(tmp_path / "x/dicom", HEAD)
    write_dicom(tmp_path / "y/dicom", make_ellipsoid_scan([0], seed=1), "P2")
    write_seg_nrrd(tmp_path / name, HEAD, {"Segment_1": HEAD.mask})
    assert get_slice_labels(read_data(tmp_path)) == {"P1": LABELS}


@pytest.mark.parametrize(
    ("edit_content", "warning"),
    [
        (lambda content: content[:-6], "truncated"),
        (
            lambda content: content.replace(b"space origin: (", b"space origin: (9"),
            "lie on the scan",
        ),
        (lambda content: content.replace(b"sizes: ", b"sizes: 9999999"), "voxels"),
        (lambda content: content.replace(b"encoding:", b"data file: a.nii\nencoding:"), "one raw"),
    ],
)
def test_seg_nrrd_invalid_is_not_used(tmp_path, edit_content, warning):
    write_nifti(tmp_path / "a.nii", HEAD)
    path = write_seg_nrrd(tmp_path / "a.seg.nrrd", HEAD, {"ICH": HEAD.mask})
    path.write_bytes(edit_content(path.read_bytes()))
    cohort = read_data(tmp_path)
    assert not cohort.scans
    assert warning in cohort.warnings[0]
