import http.server
import threading

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import save_file
from training.tiny import build_recipe, copy_initial_network

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.model import initialization
from fedmaf_flwr.model.flat_weights import get_weights
from fedmaf_flwr.model.initialization import PRETRAINED_REVISION, initialize_network

REPOSITORY = "timm/efficientnet_b0.ra_in1k"
TENSOR_NAME = "blocks.3.0.conv_dw.weight"


def initialize_default_network(pretrained=False, seed=0):
    return initialize_network(build_recipe().network, pretrained=pretrained, seed=seed)


@pytest.fixture(scope="module")
def imagenet_tensors():
    """Random tensors with the names and shapes of the published file."""
    torch.manual_seed(1)
    return timm.create_model("efficientnet_b0").state_dict()


@pytest.fixture
def prebuilt_network(monkeypatch):
    """Skips the random initialization, for tests of the pretrained weights alone."""
    network = copy_initial_network()
    monkeypatch.setattr(initialization, "build_network", lambda settings: network)


@pytest.fixture
def cached_file(imagenet_tensors, tmp_path):
    """The symbolic link of a Hugging Face cache, whose target has no extension."""
    repository = tmp_path / "hub" / f"models--{REPOSITORY.replace('/', '--')}"
    (snapshot := repository / "snapshots" / PRETRAINED_REVISION).mkdir(parents=True)
    (repository / "blobs").mkdir()
    save_file(imagenet_tensors, repository / "blobs" / "d5698997")
    (link := snapshot / "model.safetensors").symlink_to("../../blobs/d5698997")
    return link


@pytest.fixture
def hub_requests(monkeypatch, tmp_path):
    """The (path, user agent) of each request to a local model hub that has no files."""
    requests = []

    class NotFoundHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.path, self.headers["User-Agent"]))
            self.send_error(404)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = hub_constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            hub_constants.ENDPOINT, endpoint
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub_constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # Overflows poll.
        monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", False)
        monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield requests
        server.shutdown()


def assert_backbone_is_loaded(network, imagenet_tensors):
    actual = network.encoder.backbone.state_dict()[TENSOR_NAME]
    assert torch.equal(actual, imagenet_tensors[TENSOR_NAME])


def test_initialize_network_depends_only_on_seed_and_keeps_global_generator():
    expected = get_weights(copy_initial_network())
    torch.rand(1)
    generator_state = torch.get_rng_state()
    assert np.array_equal(get_weights(initialize_default_network()), expected)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert not np.array_equal(get_weights(initialize_default_network(seed=1)), expected)


def test_initialize_network_linked_file_loads_only_backbone(imagenet_tensors, cached_file):
    network = initialize_default_network(cached_file.resolve())  # As the config resolves it.
    tensors = network.encoder.backbone.state_dict()
    # Two input channels get the first two of the three filters, scaled by 3 / 2.
    stem = tensors.pop("conv_stem.weight")
    torch.testing.assert_close(stem, 1.5 * imagenet_tensors["conv_stem.weight"][:, :2])
    assert all(torch.equal(tensor, imagenet_tensors[name]) for name, tensor in tensors.items())
    assert torch.equal(network.encoder.positions, copy_initial_network().encoder.positions)


@pytest.mark.usefixtures("prebuilt_network")
def test_initialize_network_torch_checkpoint_loads_backbone(imagenet_tensors, tmp_path):
    torch.save(imagenet_tensors, path := tmp_path / "pytorch_model.bin")
    assert_backbone_is_loaded(initialize_default_network(path), imagenet_tensors)


@pytest.mark.usefixtures("prebuilt_network")
@pytest.mark.parametrize("fault", ["absent", "garbage", "empty", "incomplete", "wrong shape"])
def test_initialize_network_invalid_file_raises(imagenet_tensors, hub_requests, tmp_path, fault):
    path = tmp_path / "b0.safetensors"
    if fault == "garbage":
        path.write_bytes(b"not weights")
    elif fault == "empty":
        save_file({}, path)
    elif fault == "incomplete":
        names = imagenet_tensors.keys() - {TENSOR_NAME}
        save_file({name: imagenet_tensors[name] for name in names}, path)
    elif fault == "wrong shape":
        save_file(imagenet_tensors | {TENSOR_NAME: torch.zeros(3)}, path)
    with pytest.raises(InputError, match=r"b0\.safetensors.*pretrained=FILE.*pretrained=false"):
        initialize_default_network(path)
    assert not hub_requests


@pytest.mark.usefixtures("prebuilt_network", "cached_file")
def test_initialize_network_cached_weights_send_no_request(imagenet_tensors, hub_requests):
    assert_backbone_is_loaded(initialize_default_network(True), imagenet_tensors)
    assert not hub_requests


@pytest.mark.usefixtures("prebuilt_network")
def test_initialize_network_failed_download_raises_after_pinned_request(hub_requests):
    with pytest.raises(InputError, match=r"'pretrained=true'.*404.*pretrained=FILE"):
        initialize_default_network(True)
    expected_path = f"/{REPOSITORY}/resolve/{PRETRAINED_REVISION}/model.safetensors"
    assert {path for path, _ in hub_requests} == {expected_path}
    assert not any("torch/" in user_agent for _, user_agent in hub_requests), "telemetry"
    assert not hub_constants.HF_HUB_DISABLE_TELEMETRY, "the caller's setting is restored"
