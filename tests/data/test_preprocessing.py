import numpy as np
import pytest
import torch
from data.builders import build_scans
from training.tiny import build_view

from fedmaf_flwr.data.preprocessing import encode_metadata, resize_pixels
from fedmaf_flwr.scans.cohort import Pixels


def test_resize_pixels_keeps_mask_area_and_subpixel_lesion():
    masks = np.zeros((3, 256, 256), bool)
    masks[0, 64:128, 32:64] = masks[1, 101, 201] = True
    pixels = Pixels(np.zeros((3, 2, 256, 256), np.uint8), masks)
    resized = resize_pixels(pixels, build_view(64, "field"))["masks"]
    assert resized.sum(dim=(1, 2)).tolist() == [16 * 8, 1, 0]
    assert resized[0, 16:32, 8:16].all()
    assert resized[1, 25, 50]


def test_encode_metadata_returns_age_sex_and_position():
    (scan,) = build_scans([[(), (), ()]])
    values, gate = encode_metadata(scan, "learned")
    assert torch.allclose(values, torch.tensor([[0.4, 1, 0], [0.4, 1, 0.5], [0.4, 1, 1]]))
    assert gate.all()


@pytest.mark.parametrize(("fill", "expected_gate"), [("learned", False), ("zeros", True)])
def test_encode_metadata_without_age_returns_zeros(fill, expected_gate):
    (scan,) = build_scans([[(), (), ()]])
    values, gate = encode_metadata(scan.drop_metadata(), fill)
    assert not values.any()
    assert gate.tolist() == [expected_gate] * 3
