import numpy as np
import pytest
import torch
from training.tiny import build_pixels, build_slice_set, build_weakly_labelled_slice_set

from fedmaf_flwr.scans.subtypes import SUBTYPES


def test_build_batch_returns_requested_rows_in_order(tmp_path):
    slices, first, second = build_slice_set(tmp_path), build_pixels(0, 3), build_pixels(1, 3)
    batch = slices.build_batch([4, 2, 1])
    assert len(slices) == 6
    windows = np.stack([second.windows[1], first.windows[2], first.windows[1]])
    np.testing.assert_allclose(batch.images, windows / 255, rtol=1e-6)
    np.testing.assert_allclose(batch.metadata, [[0, 0, 0], [0.4, 1, 1], [0.4, 1, 0.5]])
    assert batch.has_metadata.tolist() == [False, True, True]
    assert batch.labels.tolist() == [1, 0, 1]
    subdural = SUBTYPES.index("subdural")
    assert batch.subtypes.nonzero().tolist() == [[0, subdural], [2, subdural]]
    assert batch.mask_rows.tolist() == [0, 2]
    np.testing.assert_array_equal(batch.masks[:, 0], [second.masks[1], first.masks[1]])


def test_build_batch_negative_rows_returns_no_masks(tmp_path):
    batch = build_slice_set(tmp_path).build_batch([0, 3])
    assert batch.mask_rows.shape == (0,)
    assert batch.masks.shape == (0, 1, 64, 64)


@pytest.mark.parametrize(("fill", "expected_gate"), [("learned", False), ("zeros", True)])
def test_build_batch_absent_metadata_follows_fill_setting(tmp_path, fill, expected_gate):
    batch = build_slice_set(tmp_path, fill=fill).build_batch([3])
    assert batch.has_metadata.item() is expected_gate


def test_build_batch_returns_copy(tmp_path):
    slices = build_slice_set(tmp_path)
    expected = slices.build_batch([1]).images.clone()
    slices.build_batch([1]).images.zero_()
    assert torch.equal(slices.build_batch([1]).images, expected)


def test_group_negative_scans_only_scan_labels_makes_every_scan_a_bag(tmp_path):
    slices = build_weakly_labelled_slice_set(tmp_path)
    grouped = slices.group_negative_scans()
    assert grouped.list_examples() == [range(6), range(6, 12)]
    assert grouped.build_batch([0, 1, 6, 7]).bags == (slice(0, 2), slice(2, 4))
    assert len(slices.list_examples()) == 7
