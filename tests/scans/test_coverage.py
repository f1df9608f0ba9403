from dataclasses import replace

import numpy as np
import pytest
from hospital_files import generate_phantom_scans, make_ellipsoid_scan, write_nifti
from reader_helpers import find_shared_data

from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.coverage import describe_missing_anatomy
from fedmaf_flwr.scans.cropping import compute_crop_box
from fedmaf_flwr.scans.windows import apply_windows

HEAD = make_ellipsoid_scan(range(-80, 81, 10), shape=(48, 48), pixel=(4.5, 4.5))


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        (np.s_[:], ""),
        (np.s_[8:9], "single slice"),
        (np.s_[6:10], "covers only 40 mm"),
        (np.s_[:10], "ends below the vertex"),
        (np.s_[7:], "starts above the skull base"),
        (np.s_[:, :, 24:], "not a complete head"),
        (np.s_[:, 12:], "not a complete head"),
    ],
)
def test_incomplete_reason_names_missing_part(tmp_path, region, expected):
    path = write_nifti(tmp_path / "a.nii", HEAD, HEAD.hounsfield[region])
    (source,) = find_scans(path).sources
    reason = source.get_incomplete_reason(source.load_pixels())
    assert expected in reason
    assert bool(reason) is bool(expected)


@pytest.mark.parametrize("slice_count", [4, 6, 12])
def test_missing_anatomy_phantoms_are_complete(slice_count):
    for _, scan in generate_phantom_scans(8, slices=slice_count):
        assert describe_missing_anatomy(apply_windows(scan.hounsfield)[:, 0]) == ""


def test_missing_anatomy_doubled_slice_spacing_is_reported():
    brain = apply_windows(HEAD.hounsfield)[:, 0]
    assert "mm tall" in describe_missing_anatomy(brain, np.full(len(brain), 20.0))


@pytest.mark.parametrize("scale", [2, 0.1])
def test_incomplete_reason_wrong_pixel_spacing_is_reported(tmp_path, scale):
    scan = replace(HEAD, row_step=scale * HEAD.row_step, column_step=scale * HEAD.column_step)
    (source,) = find_scans(write_nifti(tmp_path / "a.nii", scan)).sources
    assert "pixel spacing" in source.get_incomplete_reason(source.load_pixels())


def test_missing_anatomy_real_scan_is_complete_and_its_halves_are_not():
    (source,) = find_scans(find_shared_data("ct-ich") / "Patients_CT/049").sources
    brain = source.load_pixels().windows[:, 0]
    assert describe_missing_anatomy(brain) == ""
    assert all(map(describe_missing_anatomy, np.array_split(brain, 2)))


def test_crop_box_ignores_shoulders():
    head = make_ellipsoid_scan(range(-60, 61, 20), shape=(96, 96), pixel=(4.5, 4.5)).hounsfield
    shoulders = np.full((5, 96, 96), -1000, np.int16)
    shoulders[:, 30:66, 4:92] = 50
    expected, actual = (
        compute_crop_box(Pixels(apply_windows(voxels), voxels > 2000, is_cropped=False), "head")
        for voxels in (head, np.concatenate([shoulders, head]))
    )
    assert actual == expected
