import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.orchestration.initial_model import load_initial_network, read_lineage

pytestmark = pytest.mark.slow


def read_description(model_directory):
    return json.loads((model_directory / "model.json").read_text())


def hash_weights(model_directory):
    return hashlib.sha256((model_directory / "weights.safetensors").read_bytes()).hexdigest()


@pytest.fixture
def parent(reference_run, tmp_path):
    """A copy of the reference run's model, away from its run directory."""
    return shutil.copytree(reference_run.result.model, tmp_path / "parent")


def test_simulation_initial_model_starts_from_its_weights_and_records_lineage(
    simulate, parent, tmp_path
):
    overrides = (f"initial_model={parent}", "seed=1", "train.learning_rate=1e-7")
    child = simulate(*overrides).model
    actual, initial = (load_file(model / "weights.safetensors") for model in (child, parent))
    change = np.abs(actual["decoder.out.weight"] - initial["decoder.out.weight"]).max()
    assert 0 < change < 1e-5
    assert read_description(child)["run_ids"][:-1] == read_description(parent)["run_ids"]
    assert hash_weights(parent) in (child / "model_card.md").read_text()
    lineage = read_lineage(load_config([f"initial_model={child}"]), tmp_path / "grandchild")
    assert lineage.weights_digests == (hash_weights(parent), hash_weights(child))

    moved = parent.rename(tmp_path / "moved")
    simulate(*overrides, f"initial_model={moved}")
    assert not simulate.grid.requests
    shutil.copy(child / "weights.safetensors", moved)
    with pytest.raises(InputError, match="the initial model has changed"):
        simulate(*overrides, f"initial_model={moved}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["split.folds=2"], "trained or validated on test patients"),
        (["privacy=patient"], "has seen training patients.*ε would not hold"),
    ],
)
def test_simulation_patients_seen_by_initial_model_raise(simulate, parent, overrides, message):
    with pytest.raises(InputError, match=message):
        simulate(f"initial_model={parent}", *overrides)
    assert not simulate.grid.requests


def test_simulation_initial_model_inside_run_directory_raises(copied_run):
    with pytest.raises(InputError, match="is in --out"):
        copied_run(f"initial_model={copied_run.run_directory}", force=True)


def test_load_initial_network_without_masks_drops_only_decoder(parent):
    config = load_config([f"initial_model={parent}"])
    config = config.model_copy(update={"without": ("segmentation",)})
    actual = load_initial_network(parent, config).state_dict()
    expected = load_file(parent / "weights.safetensors")
    assert actual.keys() == {name for name in expected if not name.startswith("decoder.")}
    assert all(np.array_equal(tensor, expected[name]) for name, tensor in actual.items())
