import pytest
import torch
from training.tiny import build_head_batch

from fedmaf_flwr.data.adaptive_windows import convert_to_hounsfield
from fedmaf_flwr.data.scanner_augmentation import simulate_scanner

PARENCHYMA = (slice(None), 0, slice(36, 48), slice(54, 74))


@pytest.fixture(scope="module")
def images():
    torch.manual_seed(0)
    return simulate_scanner(build_head_batch(64), 1.0).images


def test_simulate_scanner_varies_offset_and_noise_between_images(images):
    tissue = convert_to_hounsfield(images)[PARENCHYMA].flatten(1)
    assert 20 < tissue.mean(1).min() < 26
    assert 38 < tissue.mean(1).max() < 44
    assert tissue.std(1).min() < 1
    assert tissue.std(1).max() > 4


def test_simulate_scanner_keeps_clipped_air_and_bone(images):
    assert images[:, 0, :8, :8].max() == 0
    assert images[:, 0, 13:15, 62:66].min() == pytest.approx(1)


def test_simulate_scanner_at_zero_strength_draws_nothing():
    batch, state = build_head_batch(2), torch.get_rng_state()
    assert simulate_scanner(batch, 0) is batch
    assert torch.equal(torch.get_rng_state(), state)
