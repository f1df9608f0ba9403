import pytest
import timm
import torch
from safetensors.torch import save_file
from training.tiny import build_random_batch, build_recipe

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.model.backbone import build_backbone, compute_feature_maps
from fedmaf_flwr.model.flat_weights import describe_layout, get_trainable_parameters
from fedmaf_flwr.model.initialization import initialize_network
from fedmaf_flwr.model.losses import compute_total_loss
from fedmaf_flwr.training.forward import run_forward_pass

BATCH = build_random_batch(2)
# With all five strides, without stride 2, and with NHWC maps and a fixed input size.
RESNET, CONVNEXT, SWIN = "resnet10t", "convnext_atto", "swin_tiny_patch4_window7_224"


def initialize_with_backbone(name, *overrides, pretrained=False):
    settings = build_recipe(f"backbone={name}", "without=transformer", *overrides).network
    return initialize_network(settings, pretrained=pretrained, seed=0)


@pytest.mark.parametrize("name", [RESNET, CONVNEXT, pytest.param(SWIN, marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_network_with_other_backbone_segments_and_trains_every_parameter(name, precision):
    network = initialize_with_backbone(name)
    output = run_forward_pass(network, BATCH, BATCH.mask_rows, precision)
    assert output.mask_logits.shape == (1, 1, 64, 64)
    compute_total_loss(output, BATCH, build_recipe()).backward()
    parameters = get_trainable_parameters(network)
    assert all(parameter.grad.isfinite().all() for parameter in parameters)
    assert describe_layout(network).parameters.stop == sum(map(torch.numel, parameters))


@torch.no_grad()
def test_compute_feature_maps_missing_stride_gets_empty_map_and_rest_match_timm():
    backbone = build_backbone(build_recipe(f"backbone={CONVNEXT}").network).eval()
    empty_map, *maps = compute_feature_maps(backbone, BATCH.images)
    assert empty_map.shape == (2, 0, 32, 32)
    torch.testing.assert_close(maps, backbone((BATCH.images - 0.45) / 0.225), atol=1e-4, rtol=0)


def test_head_network_with_other_backbone_uses_its_stride_16_channels():
    network = initialize_with_backbone(RESNET, "architecture=head")
    assert network.frozen(BATCH.images).shape == (2, 256)
    assert run_forward_pass(network, BATCH, None, "float32").subtype_logits.shape == (2, 5)


def test_initialize_network_pretrained_file_fills_renamed_modules(tmp_path):
    tensors = timm.create_model(CONVNEXT).state_dict()
    save_file(tensors, path := tmp_path / "weights.safetensors")
    actual = initialize_with_backbone(CONVNEXT, pretrained=path).encoder.backbone.state_dict()
    name = "blocks.0.conv_dw.weight"
    assert torch.equal(actual[f"stages_3.{name}"], tensors[f"stages.3.{name}"])
    with pytest.raises(InputError, match=f"the weights of {RESNET} cannot be loaded"):
        initialize_with_backbone(RESNET, pretrained=path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", "not a timm network. Did you mean 'resnet18'"),
        ("resnet18.no_such_tag", "cannot be built"),
        ("test_vit", r"feature maps at strides \[16\]"),
        ("legacy_xception", "cannot be used at image_size=64: its map at stride 2 has shape"),
        ("hf-hub:someone/model", "must be the name of a timm network"),
    ],
)
def test_initialize_network_unusable_backbone_raises(name, message):
    with pytest.raises(InputError, match=message):
        initialize_with_backbone(name)
