import numpy as np
import pytest
import torch
from training.tiny import build_head_images

from fedmaf_flwr.data.adaptive_windows import (
    apply_adaptive_windows,
    convert_to_hounsfield,
    estimate_tissue_level,
)
from fedmaf_flwr.scans.windows import apply_windows


def test_convert_to_hounsfield_inverts_brain_window():
    hounsfield = np.arange(-20, 101, dtype=np.int16).reshape(1, 11, 11)
    images = torch.from_numpy(apply_windows(hounsfield)) / 255
    np.testing.assert_allclose(convert_to_hounsfield(images)[:, 0], hounsfield, atol=0.25)


@pytest.mark.parametrize("tissue_hu", [22, 32, 45])
def test_estimate_tissue_level_with_large_haematoma_finds_tissue(tissue_hu):
    hounsfield = convert_to_hounsfield(build_head_images(tissue_hu=tissue_hu))
    hounsfield[..., 32:96, 36:60] = tissue_hu + 35
    assert estimate_tissue_level(hounsfield).item() == pytest.approx(tissue_hu, abs=0.5)


def test_apply_adaptive_windows_with_offset_gives_same_input():
    images = build_head_images(tissue_hu=28)
    expected = apply_adaptive_windows(images)
    actual = apply_adaptive_windows(images + 12 / 120 * ((images > 0) & (images < 1)))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_apply_adaptive_windows_shows_blood_and_hides_bone():
    images = build_head_images(tissue_hu=30)
    images[0, 0, 40:44, 40:44] = (66 + 20) / 120
    brain, blood = apply_adaptive_windows(images)[0]
    assert brain[42, 42].item() == pytest.approx(66 / 80, abs=0.01)
    assert blood[42, 42].item() == pytest.approx(39 / 48, abs=0.01)
    assert blood[images[0, 0] == 1].max() == 0


def test_apply_adaptive_windows_without_tissue_gives_black_image():
    assert apply_adaptive_windows(torch.zeros(1, 2, 64, 64)).max() == 0
