import numpy as np
import pytest
from hospital_files import make_ellipsoid_scan

from fedmaf_flwr.data.image_statistics import measure_image_statistics
from fedmaf_flwr.scans.windows import apply_windows


@pytest.mark.parametrize(("offset", "noise"), [(0, 3), (30, 3), (-30, 3), (0, 15)])
def test_measure_image_statistics_recovers_tissue_level_and_noise(offset, noise):
    hounsfield = make_ellipsoid_scan([-40, -30], shape=(256, 256), pixel=(0.9, 0.9)).hounsfield
    changed = hounsfield + np.random.default_rng(0).normal(offset, noise, hounsfield.shape)
    brain_window = apply_windows(changed.round().astype(np.int16))[:, 0]
    actual_level, actual_noise = measure_image_statistics(brain_window)
    assert actual_level == pytest.approx(30 + offset, abs=1)
    assert actual_noise == pytest.approx(np.hypot(noise, 2**0.5), rel=0.12)


def test_measure_image_statistics_without_soft_tissue_is_nan():
    assert np.isnan(measure_image_statistics(np.zeros((1, 64, 64), np.uint8))).all()
