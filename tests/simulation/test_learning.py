from dataclasses import replace

import pandas as pd
import pytest
from scipy.ndimage import binary_dilation
from torch import nn

from clients import client
from fedmaf_flwr.model import encoder
from fedmaf_flwr.phantom import cohort


@pytest.mark.slow
def test_simulate_real_network_learns_to_detect_haemorrhages(simulate, monkeypatch, tmp_path):
    def load_enlarged_lesions(*arguments, load_pixels=cohort._load_pixels):
        """The phantom's own lesions take hundreds of steps to learn."""
        pixels = load_pixels(*arguments)
        masks = binary_dilation(pixels.masks, iterations=12, axes=(1, 2))
        windows = pixels.windows.copy()
        windows[:, 0][masks] = 255
        return replace(pixels, windows=windows, masks=masks)

    def get_adaptive_network(*arguments, get_network=client.get_cached_network):
        """At the default momentum, running statistics take some 60 steps to forget their start."""
        network = get_network(*arguments)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                monkeypatch.setattr(module, "momentum", 0.35)
        return network

    def build_zero_residual_backbone(*arguments, build_backbone=encoder.build_backbone):
        """In place of pretrained weights. A deep network with random ones learns far too slowly."""
        backbone = build_backbone(*arguments)
        for block in backbone.modules():
            if getattr(block, "has_skip", False):
                nn.init.zeros_(block.bn3.weight)
        return backbone

    monkeypatch.setattr(encoder, "build_backbone", build_zero_residual_backbone)
    monkeypatch.setattr(client, "get_cached_network", get_adaptive_network)
    monkeypatch.setattr(cohort, "_load_pixels", load_enlarged_lesions)
    result = simulate(
        *("phantom.patients=40", "train.batch_size=14", "rounds=4", "train.learning_rate=2e-4"),
        *("without=[segmentation]", f"cache_dir={tmp_path / 'cache'}"),
    )
    rounds = pd.read_csv(simulate.run_directory / "rounds.csv")
    # With a learning rate near 0, the first three are about 1.0, 0.65 and 0.6.
    assert rounds.train_loss.iloc[-1] / rounds.train_loss.iloc[0] < 0.85
    assert rounds.validation_auroc.max() > 0.8
    assert min(result.summary["client_accuracy"].values()) > 0.7
    assert result.test_auroc > 0.7
