import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hospital_files import write_ct_ich_nifti
from simulator import Simulator
from training.tiny import build_recipe, copy_initial_network

from fedmaf_flwr import SimulationResult
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.model.flat_weights import describe_layout, get_weights
from fedmaf_flwr.model.saved import save_model
from fedmaf_flwr.scans.subtypes import SUBTYPES


@dataclass(frozen=True)
class TrainedRun:
    data: Path
    result: SimulationResult
    split: dict

    def list_scan_paths(self, part):
        return [self.data / f"ct_scans/{patient}.nii" for patient in self.split[part]]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """A federation on CT-ICH 1.3.1's layout, with every scoring setting in use."""
    data = write_ct_ich_nifti(tmp_path_factory.mktemp("data"), 20, slices=5)
    overrides = (
        "frame=head",
        "second_window=blood",
        "scoring.smoothing=1",
        "scoring.outline_at=0.02",
    )
    result = Simulator(tmp_path_factory.mktemp("run"))(*overrides, data=data)
    return TrainedRun(data, result, json.loads((result.folder / "split.json").read_text()))


def save_constant_model(directory, threshold):
    network = copy_initial_network()
    torch.nn.init.constant_(network.decoder.out.bias, 50)
    subtypes = {name: name != "subdural" for name in SUBTYPES}
    thresholds = Thresholds(stage1=threshold, patient=threshold, subtypes=subtypes)
    weights, layout = get_weights(network), describe_layout(network)
    save_model(directory, weights, layout, build_recipe().network, thresholds)
    return directory


@pytest.fixture(scope="session")
def positive_model(tmp_path_factory):
    """Predicts a subdural haemorrhage on every slice, with a mask that covers the whole crop."""
    return save_constant_model(tmp_path_factory.mktemp("model"), threshold=0)


@pytest.fixture(scope="session")
def negative_model(tmp_path_factory):
    """Predicts no haemorrhage on any slice."""
    return save_constant_model(tmp_path_factory.mktemp("model"), threshold=1)
