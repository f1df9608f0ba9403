import numpy as np
import pytest
from scipy import ndimage

from fedmaf_flwr.config.schema import PreprocessingSettings
from fedmaf_flwr.data.preprocessing import resize_pixels
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.windows import apply_blood_window, apply_windows, describe_windows


def test_blood_window_matches_its_description():
    description = describe_windows("blood")["blood"]
    hounsfield = np.arange(-100, 200, dtype=np.int16)
    brain = apply_windows(hounsfield[:, None, None])[:, 0]
    expected = np.clip((hounsfield - description["level"]) / description["width"] + 0.5, 0, 1)
    expected[hounsfield > description["black_above"]] = 0
    assert description == {"level": 50.5, "width": 47, "black_above": 95}
    assert apply_blood_window(brain).ravel() / 255 == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(("side", "radius"), [(64, 1), (388, 2), (608, 2), (1024, 4)])
def test_blood_window_bone_dilation_matches_scipy(side, radius):
    is_bone = np.random.default_rng(0).random((side, side)) < 0.003
    brain = np.where(is_bone, 255, 200).astype(np.uint8)
    expected = 255 * ~ndimage.maximum_filter(is_bone, 2 * radius + 1)
    assert np.array_equal(apply_blood_window(brain), expected)


def test_blood_window_after_downsampling_shows_thin_haemorrhage_and_not_skull_edge():
    hounsfield = np.full((1, 512, 512), 25, np.int16)
    hounsfield[:, :, :100], hounsfield[:, :, 100] = 1000, 70  # Bone, and its blurred edge.
    hounsfield[:, :256, 100:112] = 70
    pixels = Pixels(apply_windows(hounsfield), np.zeros(hounsfield.shape, bool))
    blood, bone = (
        resize_pixels(
            pixels, PreprocessingSettings(image_size=64, frame="field", second_window=name)
        )["windows"][0]
        for name in ("blood", "bone")
    )
    assert (blood[0] == bone[0]).all()
    assert 150 < blood[0, 50, 12] < 220
    assert blood[1, 10].max() > 150
    assert blood[1, 50].max() == 0
