"""A model directory: the weights, and all the settings that scoring a new scan needs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field
from safetensors import SafetensorError
from safetensors.numpy import save_file
from safetensors.torch import load
from torch import nn

from fedmaf_flwr.config.schema import FrozenModel, NetworkSettings
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.evaluation.calibration import Calibration
from fedmaf_flwr.evaluation.distribution import REFERENCE_RANGE, ImageRange
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.model.initialization import build_network
from fedmaf_flwr.model.layout import FlatWeights, Layout
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.scans.windows import describe_windows
from fedmaf_flwr.storage.files import write_atomically, write_json
from fedmaf_flwr.storage.formats import StoredFormat

WEIGHTS_FILE, DESCRIPTION_FILE, MODEL_CARD_FILE = (
    "weights.safetensors",
    "model.json",
    "model_card.md",
)
_REMEDY = "Copy the whole model directory again."

RunId = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{1,64}$")]


def _migrate_model_v1(document: dict[str, Any]) -> dict[str, Any]:
    """Format 2 adds `calibration`, which a reader of format 1 would ignore without an error."""
    return document | {"calibration": None}


MODEL_FORMAT = StoredFormat("model", migrations=(_migrate_model_v1,))


class ModelDescription(FrozenModel):
    """The fields of model.json that the code reads."""

    model_config = ConfigDict(extra="ignore")

    network: NetworkSettings
    thresholds: Thresholds
    calibration: Calibration | None = None
    image_range: ImageRange = REFERENCE_RANGE
    run_ids: tuple[RunId, ...] = ()
    """Random ids of the runs and calibrations behind the model. They reveal no patient."""
    lineage: tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")], ...] = ()
    """SHA-256 of the weights file of each initial model that it descends from, oldest first."""

    def build_document(self) -> dict[str, Any]:
        """Return the content of model.json, which also describes the network's inputs."""
        return {
            "format": MODEL_FORMAT.version,
            **self.model_dump(mode="json"),
            "preprocessing": {
                "windows": describe_windows(self.network.second_window),
                "metadata": ["age / 100", "sex (1 is male)", "slice position from 0 to 1"],
            },
            "subtypes": SUBTYPES,
        }


@dataclass(frozen=True)
class SavedModel:
    """A network in evaluation mode, with its description."""

    network: nn.Module
    description: ModelDescription
    sha256: str  # Of the weights file.

    @property
    def settings(self) -> NetworkSettings:
        return self.description.network

    @property
    def thresholds(self) -> Thresholds:
        return self.description.thresholds


def save_model(
    model_directory: Path,
    weights: FlatWeights,
    layout: Layout,
    settings: NetworkSettings,
    thresholds: Thresholds,
    *,
    image_range: ImageRange | None = None,
    run_ids: tuple[str, ...] = (),
    lineage: tuple[str, ...] = (),
) -> None:
    """Write `weights`, which `layout` divides into tensors, to `model_directory`.

    `settings`, `thresholds`, `image_range`, `run_ids` and `lineage` go to model.json.
    """
    description = ModelDescription(
        network=settings,
        thresholds=thresholds,
        image_range=image_range or REFERENCE_RANGE,
        run_ids=run_ids,
        lineage=lineage,
    )
    tensors = {spec.name: weights[span].reshape(spec.shape) for spec, span in layout.spans()}
    with write_atomically(model_directory / WEIGHTS_FILE) as temporary_path:
        save_file(tensors, temporary_path, metadata={"fedmaf_format": "1"})
    write_json(model_directory / DESCRIPTION_FILE, description.build_document())


def find_model_directory(directory: Path) -> Path:
    """Return the model directory, given `directory`: itself or its run's directory."""
    for candidate in (directory / "model", directory):
        if (candidate / DESCRIPTION_FILE).is_file():
            return candidate
    raise InputError(
        f"'{directory}' has no model.json. Name a finished run's directory, or its model directory."
    )


def read_model_description(directory: Path) -> ModelDescription:
    """Read model.json of the model in `directory`, which is a model's or a run's."""
    path = find_model_directory(directory) / DESCRIPTION_FILE
    return MODEL_FORMAT.read_file(path, ModelDescription, remedy=_REMEDY)


def load_model(directory: Path) -> SavedModel:
    """Load the model in `directory`, which is a model's or a run's."""
    directory = find_model_directory(directory)
    description = read_model_description(directory)
    with torch.random.fork_rng(devices=[]):
        network = build_network(description.network)
    try:
        content = (directory / WEIGHTS_FILE).read_bytes()
        tensors = load(content)
        network.load_state_dict(tensors)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(
            f"The model in '{directory}' is damaged or incomplete: {WEIGHTS_FILE} cannot be loaded "
            f"({type(error).__name__}). {_REMEDY}"
        ) from None
    # A NaN score compares below every threshold, so it would be reported as a negative.
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"The model in '{directory}' has non-finite weights. {_REMEDY}")
    return SavedModel(network.eval(), description, hashlib.sha256(content).hexdigest())
