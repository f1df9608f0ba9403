"""A run that continues from the saved model in `initial_model`: its weights and its lineage."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedmaf_flwr.config.schema import Config, FrozenModel
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.files import compute_file_digest

if TYPE_CHECKING:
    from torch import nn

# fedmaf_flwr.model.saved imports torch, so each function imports it only when it has a model.


class Lineage(FrozenModel):
    """The models that a run descends from, oldest first. Empty without an initial model."""

    weights_digests: tuple[str, ...] = ()  # SHA-256 of each weights file.
    run_ids: tuple[str, ...] = ()  # They lead to the records of the patients that were seen.


def compute_initial_model_digest(directory: Path) -> str:
    """Return the SHA-256 of the weights file of the model in `directory`."""
    from fedmaf_flwr.model.saved import WEIGHTS_FILE, find_model_directory

    if not (path := find_model_directory(directory) / WEIGHTS_FILE).is_file():
        raise InputError(
            f"'initial_model={directory}' has no {WEIGHTS_FILE}. "
            "Copy the whole model directory again."
        )
    return compute_file_digest(path)


def read_lineage(config: Config, run_directory: Path) -> Lineage:
    """Return the lineage of a run with `config`, whose results go to `run_directory`."""
    if (directory := config.initial_model) is None:
        return Lineage()
    from fedmaf_flwr.model.saved import read_model_description

    if directory.is_relative_to(run_directory):
        raise InputError(
            f"'initial_model={directory}' is in --out, where the new run would replace it. "
            "Choose another --out. To extend that run instead, drop initial_model and raise rounds."
        )
    description = read_model_description(directory)
    return Lineage(
        weights_digests=(*description.lineage, compute_initial_model_digest(directory)),
        run_ids=description.run_ids,
    )


def load_initial_network(directory: Path, config: Config) -> nn.Module:
    """Return the network of `config` with the weights of the model in `directory`.

    A run without masks has no decoder, so the model's decoder is then dropped.
    """
    import torch

    from fedmaf_flwr.model.initialization import build_network
    from fedmaf_flwr.model.saved import load_model

    tensors = load_model(directory).network.state_dict()
    with torch.random.fork_rng(devices=[]):
        network = build_network(config.network)
    network.load_state_dict({name: tensors[name] for name in network.state_dict()})
    return network


def inherit_patient_records(directory: Path, run_id: str, lineage: Lineage) -> None:
    """Record under `run_id` the patients that the model in `directory`, of `lineage`, has seen."""
    from fedmaf_flwr.model.saved import find_model_directory
    from fedmaf_flwr.prediction.membership import inherit_membership

    inherit_membership(run_id, find_model_directory(directory), lineage.run_ids)
