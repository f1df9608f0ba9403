"""The network that a run starts from: seeded random weights, and a pretrained backbone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError
from torch import Tensor, nn

from fedmaf_flwr.config.schema import DEFAULT_BACKBONE, NetworkSettings
from fedmaf_flwr.data.public_slices import generate_public_slices
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.model.backbone import check_feature_maps, create_timm_model
from fedmaf_flwr.model.head_network import HeadNetwork
from fedmaf_flwr.model.network import Network
from fedmaf_flwr.seeding import derive_seed
from fedmaf_flwr.storage.tensors import read_tensor_file

# The commit of the default backbone's repository, so that a later upload cannot change a result.
PRETRAINED_REVISION = "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"
_WEIGHTS_FILE = "model.safetensors"
# The environment may set any timeout, and above 24 days the HTTP client's poll() overflows.
_MAX_HUB_TIMEOUT_SECONDS = 86_400
_PUBLIC_SCAN_COUNT = 8


def build_network(settings: NetworkSettings) -> Network | HeadNetwork:
    """Return the network that `settings` describes, with weights from torch's global generator."""
    return HeadNetwork(settings) if settings.architecture == "head" else Network(settings)


def initialize_network(
    settings: NetworkSettings, *, pretrained: bool | Path, seed: int
) -> Network | HeadNetwork:
    """Return the network that `settings` describes, with random weights derived from `seed`.

    The backbone gets pretrained weights from the model hub if `pretrained` is true, or from a file
    if it is a path. torch's global generator is left unchanged.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initial weights"))
        network = build_network(settings)
        encoder = network.frozen if isinstance(network, HeadNetwork) else network.encoder
        if encoder is not None and settings.backbone != DEFAULT_BACKBONE:
            check_feature_maps(encoder.backbone, settings)
        if encoder is not None and pretrained:
            _load_pretrained_weights(encoder.backbone, settings, pretrained)
    if isinstance(network, HeadNetwork):
        images, _ = generate_public_slices(settings, _PUBLIC_SCAN_COUNT)
        network.frozen.fit_standardization(images)
    return network


def _load_pretrained_weights(
    backbone: nn.Module, settings: NetworkSettings, source: bool | Path
) -> None:
    """Fill `backbone` from the file `source` or from the model hub, adapted to two channels."""
    config = timm.get_pretrained_cfg(settings.backbone)
    repository = config.hf_hub_id if config else None
    if not (repository or isinstance(source, Path)):
        raise InputError(
            f"'backbone={settings.backbone}' has no pretrained weights on the model hub. "
            "Give a file with pretrained=FILE, or train from random weights with pretrained=false."
        )
    try:
        with _silence_loggers("timm", "huggingface_hub"):
            path = source if isinstance(source, Path) else _fetch_pretrained_file(str(repository))
            file_tensors = _read_state_dict(path)

            def convert_tensors(*, features_only: bool) -> dict[str, Tensor]:
                return create_timm_model(
                    settings,
                    features_only=features_only,
                    pretrained=True,
                    pretrained_cfg_overlay={"state_dict": dict(file_tensors)},
                ).state_dict()

            # timm checks every tensor of a classifier, but not always those of a feature extractor.
            tensors, names = convert_tensors(features_only=False), backbone.state_dict().keys()
            if not names <= tensors.keys():  # Some feature extractors rename their modules.
                tensors = convert_tensors(features_only=True)
            backbone.load_state_dict({name: tensors[name] for name in names})
    except Exception as error:  # huggingface_hub, safetensors and torch share no exception type.
        # huggingface_hub wraps the HTTP or proxy error in a generic one.
        cause = (str(error.__cause__ or error).splitlines() or [type(error).__name__])[0][:200]
        raise InputError(
            f"'pretrained={source if isinstance(source, Path) else 'true'}': the weights of "
            f"{settings.backbone} cannot be loaded ({cause}). Download {_WEIGHTS_FILE} from "
            f"huggingface.co/{repository or 'timm'} and pass pretrained=FILE, or train from random "
            "weights with pretrained=false."
        ) from None


def _fetch_pretrained_file(repository: str) -> Path:
    """Return the weights file of `repository`, with no request if it is cached."""
    revision = PRETRAINED_REVISION if repository == f"timm/{DEFAULT_BACKBONE}" else None

    def get_path(*, local_files_only: bool) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(
                repository, _WEIGHTS_FILE, revision=revision, local_files_only=local_files_only
            )
        )

    with _configure_hub_client():
        with suppress(LocalEntryNotFoundError):
            return get_path(local_files_only=True)
        return get_path(local_files_only=False)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file or a torch checkpoint, whatever the extension of `path`.

    A file in the Hugging Face cache is a symbolic link to a file that has no extension.
    """
    try:
        tensors = read_tensor_file(path, "pt")
    except SafetensorError:
        try:
            tensors = timm.models.load_state_dict(str(path), weights_only=True)
        except Exception:  # torch's message advises unsafe unpickling.
            raise ValueError("it is neither a safetensors file nor a torch checkpoint") from None
    if not tensors:  # timm would ignore an empty dict, and download the weights.
        raise ValueError("it has no tensors")
    return tensors


@contextmanager
def _configure_hub_client() -> Iterator[None]:
    """Disable telemetry and limit the timeouts, which huggingface_hub reads at its import."""
    constants = vars(huggingface_hub.constants)
    settings = {"HF_HUB_DISABLE_TELEMETRY": True} | {
        name: min(constants[name], _MAX_HUB_TIMEOUT_SECONDS)
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
    }
    previous = {name: constants[name] for name in settings}
    constants.update(settings)
    try:
        yield
    finally:
        constants.update(previous)


@contextmanager
def _silence_loggers(*names: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
