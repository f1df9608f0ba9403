from copy import deepcopy

import pytest
import timm
import torch
from training.tiny import build_random_batch, compute_relative_error

from fedmaf_flwr.model import cpu_backbone

IMAGES = build_random_batch().images.flip(3).contiguous(memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def timm_backbone():
    """A backbone whose BatchNorms are not the identity, and have realistic running statistics."""
    torch.manual_seed(0)
    backbone = timm.create_model("efficientnet_b0", in_chans=2, features_only=True)
    norms = [module for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(std=0.3)
            norm.momentum = 1.0
        backbone(build_random_batch().images)
    for norm in norms:
        norm.momentum = 0.1
    return backbone.to(memory_format=torch.channels_last)


def concatenate_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize(
    ("training", "folding_threshold"),
    [(True, 0), (True, 10**9), (False, 0)],
    ids=["folded", "not folded", "frozen statistics"],
)
def test_run_backbone_maps_gradients_and_statistics_match_timm(
    timm_backbone, monkeypatch, training, folding_threshold
):
    monkeypatch.setattr(cpu_backbone, "_MIN_PIXELS_PER_COVARIANCE_ENTRY", folding_threshold)
    backbone, reference = (deepcopy(timm_backbone).train(training) for _ in range(2))
    actual_maps, expected_maps = cpu_backbone.run_backbone(backbone, IMAGES), reference(IMAGES)
    for actual, expected in zip(actual_maps, expected_maps, strict=True):
        assert compute_relative_error(actual, expected) < 1e-3
    concatenate_tensors(actual_maps).sin().sum().backward()
    concatenate_tensors(expected_maps).sin().sum().backward()

    total_norm = concatenate_tensors(parameter.grad for parameter in reference.parameters()).norm()
    for name, parameter in backbone.named_parameters():
        expected = reference.get_parameter(name).grad
        # A bias that the next BatchNorm cancels has only rounding error as its gradient.
        assert (parameter.grad - expected).norm() < 1e-2 * expected.norm() + 1e-6 * total_norm, name
    torch.testing.assert_close(backbone.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("uses_onednn", [True, False])
def test_run_backbone_in_inference_matches_timm(timm_backbone, monkeypatch, uses_onednn):
    if not uses_onednn:
        monkeypatch.setattr(cpu_backbone, "has_onednn", lambda _: False)
    backbone = deepcopy(timm_backbone).eval()
    with torch.inference_mode():
        actual_maps, expected_maps = cpu_backbone.run_backbone(backbone, IMAGES), backbone(IMAGES)
    for actual, expected in zip(actual_maps, expected_maps, strict=True):
        assert compute_relative_error(actual, expected) < 1e-3
