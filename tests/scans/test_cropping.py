import numpy as np
import pytest

from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.cropping import compute_crop_box


def build_square_head(slice_count, side):
    windows = np.zeros((slice_count, 2, 100, 100), np.uint8)
    windows[:, 0, 10 : 10 + side, 10 : 10 + side] = 110
    return Pixels(windows, np.zeros((slice_count, 100, 100), bool))


def test_compute_crop_box_bounded_head_does_not_magnify_single_vertex_slice():
    box = compute_crop_box(build_square_head(1, 30), "bounded_head")
    assert box.width == box.height == 65
    assert box.left + box.width / 2 == pytest.approx(25, abs=1)


@pytest.mark.parametrize(("slice_count", "side"), [(1, 80), (12, 30)])
def test_compute_crop_box_bounded_head_otherwise_equals_head(slice_count, side):
    pixels = build_square_head(slice_count, side)
    assert compute_crop_box(pixels, "bounded_head") == compute_crop_box(pixels, "head")
