"""Each row of the study's Tables 6 and 10 changes what its name says."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from training.tiny import build_random_batch, build_recipe, copy_initial_network

from fedmaf_flwr.config.overrides import format_overrides
from fedmaf_flwr.model.losses import compute_total_loss
from fedmaf_flwr.study.definitions import load_tables
from fedmaf_flwr.training.forward import run_forward_pass

BATCH = build_random_batch(2)
TRANSFORMER_MODULES = {"attn", "encoder.transformer.3"}
FUSION_PASSES = {"fusion.first_pass", "fusion.second_pass"}
OPTIONAL_MODULES = {"encoder", "decoder", "metadata.mlp"} | TRANSFORMER_MODULES | FUSION_PASSES


@cache
def load_row_overrides():
    tables = load_tables("table6", None) | load_tables("table10", None)
    rows = tables["table6"].rows | tables["table10"].rows
    return {name: ("dropout=0", *format_overrides(settings)) for name, settings in rows.items()}


def build_row_recipe(row):
    return build_recipe(*load_row_overrides()[row])


@cache
def build_row_network(row):
    return copy_initial_network(*load_row_overrides()[row])


def run_row_network(row, batch=BATCH):
    return run_forward_pass(build_row_network(row), batch, batch.mask_rows, "float32")


@pytest.fixture(scope="module", autouse=True)
def release_networks():
    yield
    build_row_network.cache_clear()


@pytest.mark.parametrize(
    ("row", "removed"),
    [
        ("Metadata only", OPTIONAL_MODULES - {"metadata.mlp"}),
        ("Plain concatenation", FUSION_PASSES),
        ("Without the Transformer", TRANSFORMER_MODULES),
        ("Without pass 1", {"fusion.first_pass"}),
        ("Without pass 2", {"fusion.second_pass"}),
        ("Without segmentation", {"decoder"}),
    ],
)
def test_ablation_removes_named_modules_and_trains_the_rest(row, removed):
    network = build_row_network(row)
    parameter_names = " ".join(dict(network.named_parameters()))
    assert {module for module in OPTIONAL_MODULES if module not in parameter_names} == removed
    compute_total_loss(run_row_network(row), BATCH, build_row_recipe(row)).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize(
    ("row", "expected_inputs"),
    [
        ("FedMAF", {"brain", "bone", "metadata"}),
        ("Metadata only", {"metadata"}),
        ("Brain window only", {"brain", "metadata"}),
        ("Plain concatenation", {"brain", "bone", "metadata"}),
    ],
)
@torch.no_grad()
def test_ablation_score_depends_on_expected_inputs(row, expected_inputs):
    def flip_channel(channel):
        images = BATCH.images.clone()
        images[:, channel] = images[:, channel].flip(-1)
        return replace(BATCH, images=images)

    perturbed_batches = {
        "brain": flip_channel(0),
        "bone": flip_channel(1),
        "metadata": replace(BATCH, metadata=1 - BATCH.metadata),
    }
    logits = run_row_network(row).detection_logits
    actual_inputs = {
        name
        for name, batch in perturbed_batches.items()
        if not torch.equal(run_row_network(row, batch).detection_logits, logits)
    }
    assert actual_inputs == expected_inputs


def test_ablation_image_only_disables_metadata():
    assert not build_row_recipe("Image only").network.use_metadata


@torch.no_grad()
def test_ablation_of_loss_term_changes_loss_by_that_term():
    def compute_focal_reduction(logits, labels):
        entropy = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return (entropy * (1 - (logits.sigmoid() - labels) ** 2)).mean().item()

    output = run_row_network("FedMAF")
    full_loss, without_alignment, without_focal = (
        compute_total_loss(output, BATCH, build_row_recipe(row)).item()
        for row in ("FedMAF", "Without alignment", "Without focal loss")
    )
    difference = (output.image_embedding - output.metadata_embedding)[BATCH.has_metadata]
    alignment_loss = difference.square().mean().item()
    assert full_loss - without_alignment == pytest.approx(0.1 * alignment_loss, abs=1e-5)
    expected = compute_focal_reduction(output.detection_logits, BATCH.labels)
    expected += compute_focal_reduction(output.subtype_logits[1], BATCH.subtypes[1])
    assert without_focal - full_loss == pytest.approx(expected, abs=1e-5)
