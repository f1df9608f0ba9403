import gzip

import nibabel
import numpy as np
import pytest
from hospital_files import make_ellipsoid_scan, write_nifti
from reader_helpers import get_slice_labels, read_data

from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.scans.windows import apply_windows

HEAD = make_ellipsoid_scan(np.arange(-60, 61, 12), shape=(48, 48), pixel=(4.5, 4.5))
HOUNSFIELD = HEAD.hounsfield
LABELS = HEAD.mask.any(axis=(1, 2)).tolist()


def edit_header(path, edit):
    image = nibabel.load(path, mmap=False)
    image = nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header)
    edit(image.header)
    nibabel.save(image, path)


@pytest.mark.parametrize(
    ("scan_name", "mask_name", "scan_id", "patient"),
    [
        ("images/a.nii", "masks/a.nii.gz", "a", "a"),
        ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz", "a_0000", "a_0000"),
        ("label_192/images/a.nii", "label_192/ground truths/a.nii", "a", "a"),
        ("a.nii", "a_seg.nii", "a", "a"),
        ("ct_7.nii", "mask_007.nii", "ct_7", "ct_7"),
        ("p1/ct.nii", "p1/mask.nii", "p1", "p1"),
        ("p1/day2/CT.NII", "p1/day2/Label.NII", "p1/day2", "p1"),
        ("sub-3_ses-1_ct.nii", "ground truths/sub-3_ses-1.nii", "sub-3_ses-1_ct", "sub-3"),
    ],
)
def test_nifti_mask_is_paired_by_name(tmp_path, scan_name, mask_name, scan_id, patient):
    write_nifti(tmp_path / scan_name, HEAD)
    write_nifti(tmp_path / mask_name, HEAD, HEAD.mask)
    cohort = read_data(tmp_path)
    assert get_slice_labels(cohort) == {scan_id: LABELS}
    assert cohort.scans[0].patient == patient
    assert not cohort.excluded
    assert not cohort.warnings


def test_nifti_scan_without_mask_is_excluded_not_negative(tmp_path):
    for name in "ab":
        write_nifti(tmp_path / f"{name}.nii", HEAD)
    for name in "ac":
        write_nifti(tmp_path / f"{name}_mask.nii", HEAD, HEAD.mask)
    excluded = read_data(tmp_path).excluded
    assert {item.item: item.kind for item in excluded} == {"c_mask.nii": "file", "b": "scan"}


def test_nifti_mask_values_are_subtypes_only_if_declared(tmp_path):
    write_nifti(tmp_path / "a.nii", HEAD)
    write_nifti(tmp_path / "a_mask.nii", HEAD, HEAD.mask * np.uint8(2))
    assert read_data(tmp_path).scans[0].subtypes == []
    (scan,) = read_data(tmp_path, mask_values=("epidural", "intraparenchymal")).scans
    assert scan.subtypes == ["intraparenchymal"] * sum(LABELS)


@pytest.mark.parametrize(
    ("mask", "warning", "is_used"),
    [
        (HEAD.mask[:-1], "10 × 48 × 48 voxels", False),
        (HEAD.mask * 0.6, "not non-negative integers", False),
        (~HEAD.mask, "covers too much", False),
        (np.roll(HEAD.mask, 14, axis=2), "on air, fat or bone", True),
    ],
)
def test_nifti_implausible_mask_gives_warning(tmp_path, mask, warning, is_used):
    write_nifti(tmp_path / "a.nii", HEAD)
    write_nifti(tmp_path / "a_mask.nii", HEAD, mask)
    cohort = read_data(tmp_path)
    assert warning in cohort.warnings[0]
    assert bool(cohort.scans) is is_used


def test_nifti_displaced_mask_is_not_used(tmp_path):
    write_nifti(tmp_path / "a.nii", HEAD)
    mask_path = write_nifti(tmp_path / "a_mask.nii", HEAD, HEAD.mask)
    edit_header(mask_path, lambda header: header.set_sform(np.eye(4)))
    assert "mm from the scan" in read_data(tmp_path).warnings[0]


NON_HOUNSFIELD_VOLUMES = {
    "offset": HOUNSFIELD + 1024,
    "offset and padded": np.where(np.arange(48) < 3, -2000, HOUNSFIELD + 1024).astype(np.int16),
    "0 to 1": (HOUNSFIELD + 1024) / 4095,
    "z-scores": (HOUNSFIELD - HOUNSFIELD.mean()) / HOUNSFIELD.std(),
    "windowed": HOUNSFIELD.clip(0, 80),
    "clipped": HOUNSFIELD.clip(max=100),
    "skull-stripped": np.where(abs(HOUNSFIELD) < 100, HOUNSFIELD, 0),
    "one offset slice": HOUNSFIELD[5:6] + 1024,
}


@pytest.mark.parametrize("name", NON_HOUNSFIELD_VOLUMES)
def test_nifti_not_in_hounsfield_units_is_excluded(tmp_path, name):
    path = write_nifti(tmp_path / "a.nii", HEAD, NON_HOUNSFIELD_VOLUMES[name])
    (exclusion,) = read_data(path).excluded
    assert "not a head CT in Hounsfield units" in exclusion.reason


@pytest.mark.parametrize("tissue_hu", [1000, 40, -1000], ids=["vertex", "neck", "above the head"])
def test_nifti_single_slice_without_brain_is_read(tmp_path, tissue_hu):
    voxels = np.where(HOUNSFIELD[-1:] > -500, tissue_hu, -1000).astype(np.int16)
    cohort = read_data(write_nifti(tmp_path / "a.nii", HEAD, voxels))
    assert cohort.loaders["a"]().windows.shape == (1, 2, 48, 48)


def test_nifti_scaling_floats_and_nan_give_same_pixels(tmp_path):
    write_nifti(tmp_path / "a.nii", HEAD)
    write_nifti(tmp_path / "b.nii", HEAD, np.where(HOUNSFIELD == -1002, np.nan, HOUNSFIELD))
    path = write_nifti(tmp_path / "c.nii", HEAD, (HOUNSFIELD + 1024).astype(np.uint16) * 2)
    edit_header(path, lambda header: header.set_slope_inter(0.5, -1024))
    expected, *others = (source.load_pixels().windows for source in find_scans(tmp_path).sources)
    assert len(others) == 2
    assert all(np.array_equal(expected, actual) for actual in others)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda header: header.set_sform(None, 0), "left and right are unknown"),
        (
            lambda header: header.set_qform(np.diag([-1, 1, 1, 1]) @ header.get_sform(), 1),
            "different orientations",
        ),
        (lambda header: header.set_sform(np.diag([1, 6, 1, 1])), "sagittal or coronal"),
    ],
)
def test_nifti_ambiguous_orientation_is_excluded(tmp_path, edit, reason):
    edit_header(write_nifti(tmp_path / "a.nii", HEAD), edit)
    assert reason in read_data(tmp_path).excluded[0].reason


def test_nifti_identity_affine_is_excluded_or_has_no_volume(tmp_path):
    nibabel.Nifti1Image(HOUNSFIELD, np.eye(4)).to_filename(tmp_path / "slices_first.nii")
    nibabel.Nifti1Image(HOUNSFIELD.T, np.diag([-1, -1, 1, 1])).to_filename(
        tmp_path / "slices_last.nii"
    )
    discovered = find_scans(tmp_path)
    (exclusion,), (source,) = discovered.excluded, discovered.sources
    assert exclusion.item == "slices_first"
    assert "affine is the identity" in source.get_warnings()[0]
    assert source.geometry.compute_volume_ml(HEAD.mask) is None


def test_nifti_dcm2niix_copies_are_one_patient(tmp_path):
    names = ("a", "a_Tilt_1", "b_Tilt_1", "b_Tilt_Eq_1", "c_Eq_1")
    for seed, name in enumerate(names):
        write_nifti(tmp_path / f"{name}.nii", make_ellipsoid_scan([0, 5], seed=seed))
    assert [scan.patient for scan in read_data(tmp_path).scans] == ["a", "a", "b", "b", "c_Eq_1"]


def test_nifti_version_2_and_big_endian_are_read(tmp_path):
    image = nibabel.load(write_nifti(tmp_path / "a.nii", HEAD))
    voxels = np.asarray(image.dataobj)
    nibabel.Nifti2Image(voxels, image.affine).to_filename(tmp_path / "b.nii.gz")
    swapped = nibabel.Nifti1Image(voxels, image.affine, image.header.as_byteswapped(">"))
    swapped.to_filename(tmp_path / "c.nii")
    windows = [source.load_pixels().windows for source in find_scans(tmp_path).sources]
    assert np.array_equal(windows, [apply_windows(HOUNSFIELD)] * 3)


def test_nifti_header_extension_is_not_read(tmp_path):
    image = nibabel.load(write_nifti(tmp_path / "a.nii", HEAD), mmap=False)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"text"))
    content = image.to_bytes()
    (tmp_path / "a.nii").write_bytes(content[:352] + np.int32(2**31 - 16).tobytes() + content[356:])
    (source,) = find_scans(tmp_path).sources
    assert np.array_equal(source.load_pixels().windows, apply_windows(HOUNSFIELD))


def test_nifti_oversized_or_truncated_file_is_excluded(tmp_path):
    content = write_nifti(tmp_path / "a.nii", HEAD).read_bytes()
    (tmp_path / "a.nii").write_bytes(content[:42] + np.int16([4000] * 3).tobytes() + content[48:])
    (tmp_path / "b.nii").write_bytes(content[:-10])
    oversized, truncated = read_data(tmp_path).excluded
    assert "the limits are" in oversized.reason
    assert "truncated" in truncated.reason


@pytest.mark.parametrize("name", ["a.nii", "a_mask.nii"])
def test_nifti_gzip_with_flipped_bit_is_not_used(tmp_path, name):
    write_nifti(tmp_path / "a.nii", HEAD)
    write_nifti(tmp_path / "a_mask.nii", HEAD, HEAD.mask)
    path = tmp_path / name
    # Level 0 stores the bytes, so only the CRC can reveal the change.
    content = bytearray(gzip.compress(path.read_bytes(), compresslevel=0))
    content[len(content) // 2] ^= 1
    path.unlink()
    path.with_suffix(".nii.gz").write_bytes(content)
    cohort = read_data(tmp_path)
    assert not cohort.scans
    assert "corrupt" in " ".join([*cohort.warnings, cohort.excluded[0].reason])
