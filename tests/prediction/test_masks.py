"""A left-sided lesion is read the same from every format, and written at the same position."""

from functools import partial

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hospital_files import (
    AXIS_ORDERS,
    LESION_ML,
    flip_scan,
    make_ellipsoid_scan,
    write_dicom,
    write_multiframe,
    write_nifti,
)
from training.tiny import build_view

from fedmaf_flwr.data.preprocessing import resize_pixels, restore_masks
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.prediction.masks import write_masks
from fedmaf_flwr.scans.windows import apply_windows

EVEN, TILTED = make_ellipsoid_scan(), make_ellipsoid_scan(tilt=-18.5)
UNEVEN = make_ellipsoid_scan(np.cumsum([-60, *[4.22] * 14, 1.14, *[7.38] * 9]), tilt=18.5)


def read_and_check_scan(path, scan):
    (source,) = find_scans(path).sources
    pixels = source.load_pixels()
    assert np.array_equal(pixels.windows, apply_windows(scan.hounsfield))
    assert np.nonzero(scan.mask)[2].min() > scan.mask.shape[2] / 2, "left is the last column"
    assert source.geometry.compute_volume_ml(scan.mask) == pytest.approx(LESION_ML, rel=0.02)
    return source, pixels


def measure_with_itk(path):
    """Return the centroid and the volume in mL."""
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(sitk.ReadImage(path))
    return statistics.GetCentroid(1), statistics.GetPhysicalSize(1) / 1000


def write_dicom_with_other_files(directory, scan, **options):
    paths = write_dicom(directory / "a/b", scan, **options)
    localizer_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    write_dicom(directory / "a/b", make_ellipsoid_scan([0]), series=1, ImageType=localizer_type)
    (directory / "a/b/notes.txt").write_text("not an image")
    return paths


def write_dicom_without_sop_class(directory, scan):
    for path in (paths := write_dicom(directory, scan)):
        header = pydicom.dcmread(path)
        del header.SOPClassUID
        header.save_as(path)
    return paths


def write_dicom_with_invalid_values(directory, scan):
    with pydicom.config.disable_value_validation():
        return write_dicom(directory, scan, PatientSex="U", PatientBirthDate="00000000")


DICOM_FORMS = {
    "plain": (EVEN, write_dicom),
    "numbered from the top": (EVEN, partial(write_dicom, numbers=range(99, 0, -1))),
    "prone": (EVEN, lambda directory, scan: write_dicom(directory, flip_scan(scan, (1, 2)))),
    "feet first": (EVEN, lambda directory, scan: write_dicom(directory, flip_scan(scan, (2,)))),
    "tilted": (TILTED, partial(write_dicom, SliceThickness=5)),
    "overlapping slices": (EVEN, partial(write_dicom, SliceThickness=10)),
    "multi-frame": (TILTED, lambda directory, scan: write_multiframe(directory / "all", scan)),
    **{
        f"uneven, {syntax}": (UNEVEN, partial(write_dicom_with_other_files, syntax=syntax))
        for syntax in ("JPEGLosslessProcess14_1", "JPEG2000Lossless", "JPEGLSLossless")
    },
    "no SOP class": (EVEN, write_dicom_without_sop_class),
    "no frame of reference": (EVEN, partial(write_dicom, FrameOfReferenceUID=None)),
    "invalid values": (EVEN, write_dicom_with_invalid_values),
}


@pytest.mark.parametrize("order", AXIS_ORDERS, ids=str)
def test_write_masks_for_nifti_in_any_axis_order_matches_source_grid(tmp_path, order):
    write_nifti(tmp_path / "data/head.nii", EVEN, order=order)
    true_mask = write_nifti(tmp_path / "data/head_mask.nii", EVEN, EVEN.mask, AXIS_ORDERS[29])
    source, pixels = read_and_check_scan(tmp_path / "data", EVEN)
    assert np.array_equal(pixels.masks, EVEN.mask)

    assert write_masks(tmp_path, source, pixels.masks, "") == []
    mask, image = (sitk.ReadImage(tmp_path / name) for name in ("mask.nii.gz", "data/head.nii"))
    assert mask.IsSameImageGeometryAs(image, 1e-4, 1e-4)
    hounsfield = sitk.GetArrayFromImage(image)
    assert np.array_equal(sitk.GetArrayFromImage(mask), (hounsfield > 60) & (hounsfield < 80))
    centroid, volume_ml = measure_with_itk(tmp_path / "mask.nii.gz")
    centroids = [centroid, measure_with_itk(true_mask)[0]]
    assert np.allclose(centroids, EVEN.compute_mask_centroid(), atol=1e-3)
    assert volume_ml == pytest.approx(LESION_ML, rel=0.02)


def check_segmentation(path, source_paths, scan, expected_volume_ml):
    """With pydicom alone: each frame covers the blood in the image that it refers to."""
    images = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, source_paths)}
    segmentation, points, volume_ml = pydicom.dcmread(path), [], 0
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    across, down = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    groups = segmentation.PerFrameFunctionalGroupsSequence
    for frame, group in zip(segmentation.pixel_array, groups, strict=True):
        reference = group.DerivationImageSequence[0].SourceImageSequence[0]
        hounsfield = images[reference.ReferencedSOPInstanceUID].pixel_array.astype(int) - 1024
        if hounsfield.ndim == 3:
            hounsfield = hounsfield[reference.ReferencedFrameNumber - 1]
        assert np.array_equal(frame, (hounsfield > 60) & (hounsfield < 80))
        (measures,) = group.get("PixelMeasuresSequence") or shared.PixelMeasuresSequence
        height, width = measures.PixelSpacing
        origin = np.array(group.PlanePositionSequence[0].ImagePositionPatient)
        points += list(origin + np.argwhere(frame) @ [height * down, width * across])
        volume_ml += frame.sum() * height * width * measures.SliceThickness / 1000
    assert len(points) == scan.mask.sum()
    assert np.allclose(np.mean(points, axis=0), scan.compute_mask_centroid(), atol=0.01)
    assert volume_ml == pytest.approx(expected_volume_ml, rel=1e-3)
    assert highdicom.seg.segread(path).number_of_segments == 1


def check_nifti_mask(path, scan):
    image = nibabel.load(path)
    voxels = np.argwhere(np.asarray(image.dataobj))
    centroid = nibabel.affines.apply_affine(image.affine, voxels).mean(axis=0) * [-1, -1, 1]
    volume_ml = len(voxels) * abs(np.linalg.det(image.affine)) / 1000
    assert volume_ml == pytest.approx(LESION_ML, rel=0.02)
    assert (b"Resampled" in image.header["descrip"].item()) == (scan is UNEVEN)
    if scan is UNEVEN:  # Resampling weights each slice by its thickness.
        assert np.allclose(centroid, [35, -20, 15], atol=0.7)
    else:
        assert len(voxels) == scan.mask.sum()
        assert np.allclose(centroid, scan.compute_mask_centroid(), atol=0.01)
    if scan is EVEN:  # ITK reads no sheared grid.
        assert np.allclose(measure_with_itk(path)[0], scan.compute_mask_centroid(), atol=0.01)


@pytest.mark.parametrize("form", DICOM_FORMS)
def test_write_masks_for_dicom_keeps_position_and_volume(tmp_path, form):
    scan, write_scan = DICOM_FORMS[form]
    paths = write_scan(tmp_path / "data", scan)
    source, _ = read_and_check_scan(tmp_path / "data", scan)
    notes = write_masks(tmp_path, source, scan.mask, "0123")
    assert ["resampled" in note for note in notes] == [True] * (scan is UNEVEN)
    volume_ml = source.geometry.compute_volume_ml(scan.mask)
    check_segmentation(tmp_path / "mask.dcm", paths, scan, volume_ml)
    check_nifti_mask(tmp_path / "mask.nii.gz", scan)


def test_write_masks_with_empty_mask_writes_empty_seg_without_warning(tmp_path, caplog):
    write_dicom(tmp_path / "scan", EVEN)
    source, _ = read_and_check_scan(tmp_path / "scan", EVEN)
    assert write_masks(tmp_path, source, np.zeros_like(EVEN.mask), "0123") == []
    assert not pydicom.dcmread(tmp_path / "mask.dcm").pixel_array.any()
    assert not caplog.records


def test_write_masks_for_sheared_nifti_keeps_true_volume(tmp_path):
    path = write_nifti(tmp_path / "head.nii.gz", TILTED, order=AXIS_ORDERS[13])
    write_masks(tmp_path, read_and_check_scan(path, TILTED)[0], TILTED.mask, "")
    check_nifti_mask(tmp_path / "mask.nii.gz", TILTED)


@pytest.mark.parametrize("crop_mode", ["release", "head", "field"])
@pytest.mark.parametrize("shape", [(104, 96), (240, 260)])
def test_restore_masks_inverts_crop_and_resize(tmp_path, crop_mode, shape):
    scan = make_ellipsoid_scan(range(-60, 61, 10), shape=shape)
    write_nifti(tmp_path / "a.nii", scan)
    write_nifti(tmp_path / "a_seg.nii", scan, scan.mask)
    (source,) = find_scans(tmp_path).sources
    resized = resize_pixels(source.load_pixels(), build_view(512, crop_mode))
    restored = restore_masks(resized["masks"] - 0.5, resized["frame"], shape)
    assert (restored != scan.mask).sum() < 0.01 * scan.mask.sum()

    head = resized["windows"][6, 0].numpy() > 127
    height, width = (np.ptp(np.flatnonzero(head.any(axis=axis))) + 1 for axis in (1, 0))
    assert width / height == pytest.approx(72 / 90, abs=0.03), "pixels are square"
    fractions = {"release": 0.79, "head": 0.97, "field": 180 / max(shape[0] * 2.2, shape[1] * 2)}
    assert height / 512 == pytest.approx(fractions[crop_mode], abs=0.04)
