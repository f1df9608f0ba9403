import numpy as np
import pytest
from hospital_files import make_ellipsoid_scan, write_dicom

from fedmaf_flwr.config.schema import PreprocessingSettings
from fedmaf_flwr.data.preprocessing import resize_pixels
from fedmaf_flwr.image_io.discovery import find_scans
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.thickness import average_thin_slices
from fedmaf_flwr.scans.windows import apply_windows

TISSUE = np.random.default_rng(0).integers(-10, 90, (10, 8, 8)).astype(np.int16)


def build_pixels(hounsfield, step_mm, nominal_thickness_mm=None):
    return Pixels(
        apply_windows(hounsfield),
        hounsfield > 80,
        slice_steps_mm=step_mm and np.full(len(hounsfield), float(step_mm)),
        nominal_thickness_mm=nominal_thickness_mm,
    )


def compute_brain_window(hounsfield):
    return np.interp(hounsfield, (-20, 100), (0, 255))


@pytest.mark.parametrize(
    ("step_mm", "index", "weights"),
    [
        (1, 4, [0, 0, 1, 1, 1, 1, 1, 0, 0, 0]),
        (1, 0, [1, 1, 1, 0, 0, 0, 0, 0, 0, 0]),
        (2.5, 4, [0, 0, 0, 1, 2, 1, 0, 0, 0, 0]),
    ],
)
def test_average_thin_slices_is_slab_mean_in_hounsfield_units(step_mm, index, weights):
    pixels = build_pixels(TISSUE, step_mm)
    averaged = average_thin_slices(pixels, 5)
    expected = compute_brain_window(np.average(TISSUE, axis=0, weights=weights))
    assert averaged.windows[index, 0] == pytest.approx(expected, abs=1.6)  # Rounding to 1 HU.
    assert np.array_equal(averaged.masks, pixels.masks)


def test_average_thin_slices_bone_has_partial_volume_effect():
    hounsfield = np.array([30, 30, 30, 30, 230], np.int16).reshape(5, 1, 1)
    actual = average_thin_slices(build_pixels(hounsfield, 1), 5).windows[2, 0, 0, 0]
    assert actual == pytest.approx(compute_brain_window(70), abs=4)


@pytest.mark.parametrize(
    ("step_mm", "nominal_thickness_mm", "thickness_mm"),
    [(4, None, 5), (2.5, 5, 5), (None, None, 5), (1, 1, None)],
    ids=["thick", "overlapping", "no geometry", "disabled"],
)
def test_average_thin_slices_other_scans_are_unchanged(step_mm, nominal_thickness_mm, thickness_mm):
    pixels = build_pixels(TISSUE, step_mm, nominal_thickness_mm)
    assert average_thin_slices(pixels, thickness_mm) is pixels


def test_resize_pixels_thin_dicom_noise_falls_by_root_of_slab_count(tmp_path):
    scan = make_ellipsoid_scan(range(-50, -41), shape=(64, 64), pixel=(3, 3))
    scan.hounsfield[:] += np.random.default_rng(1).normal(0, 8, (9, 64, 64)).astype(np.int16)
    write_dicom(tmp_path, scan, SliceThickness=1)
    pixels = find_scans(tmp_path).sources[0].load_pixels()
    noise = {}
    for thickness_mm in (None, 5):
        settings = PreprocessingSettings(
            image_size=64, frame="field", second_window="bone", slice_thickness=thickness_mm
        )
        windows = resize_pixels(pixels, settings)["windows"]
        assert len(windows) == 9
        noise[thickness_mm] = windows[4, 0, 22:42, 22:42].float().std().item()
    assert noise[None] / noise[5] == pytest.approx(np.sqrt(5), rel=0.15)
