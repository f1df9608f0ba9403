import re

import pytest

from fedmaf_flwr.report.headline import build_headline_table
from fedmaf_flwr.report.model_card import render_model_card


def render_unpadded_card(summary):
    return re.sub(" +", " ", render_model_card(summary))


def test_render_model_card_gives_metrics_thresholds_and_caveats(run):
    run.summary["data"]["credit"] = "Doe & Roe"
    card = render_unpadded_card(run.summary)
    for expected in [
        " | ".join(build_headline_table(run.summary)[1]),
        "| Subdural | 0.500 | Default",
        "13 test patients (7 with haemorrhage) and 390 slices (63 with haemorrhage)",
        "Research use only",
        "The data is synthetic",
        "without differential privacy",
        "Doe & Roe",
    ]:
        assert expected in card


def test_render_model_card_names_no_patient_or_path(create_run):
    summary = create_run(site_names=["secret site", "0"]).summary
    summary["config"] |= {"pretrained": "secret/b0.safetensors", "split": {"file": "secret.json"}}
    summary["notes"] = ["secret patient"]
    summary["data"]["excluded"] = [{"item": "secret patient", "reason": "secret.jpg is broken"}]
    assert "secret" not in render_model_card(summary)


def test_render_model_card_with_sites_gives_every_endpoint_of_the_larger_ones(multi_site_run):
    by_site = multi_site_run.summary["test_by_site"]
    card = render_unpadded_card(multi_site_run.summary)
    assert "| Metric | poor | good |\n" in card
    for title, group, name in [
        ("Slice AUROC", "stage1", "auroc"),
        ("Patient specificity", "patient", "specificity"),
        ("Six-category macro F1", "six_categories", "macro_f1"),
        ("Pooled Dice", "segmentation", "pooled_dice"),
    ]:
        assert f"| {title} | {by_site['poor'][group][name]:.3f}" in card
    assert "only positives" not in card
    assert "fewer than 3 test patients: 1 site" in card


def test_render_model_card_users_text_stays_text(multi_site_run):
    summary, name = multi_site_run.summary, "<b>a|b\n# c\udce9"
    summary["data"]["name"] = summary["config"]["strategy"]["name"] = name
    summary["test_by_site"][name] = summary["test_by_site"]["good"]
    assert render_model_card(summary).count(r"\<b\>a\|b \# c\\xe9") == 3


@pytest.mark.parametrize(
    ("changes", "expected", "unexpected"),
    [
        ({}, "| Brain and bone |", "synthetic lesions"),
        ({"second_window": "blood"}, "| Brain and blood |", "and bone"),
        ({"augment": {"paint": 0.4}}, "synthetic lesions", "no segmentation mask"),
        ({"without": ["bone_window"]}, "| Windows | Brain |", "Brain and"),
        ({"without": ["image"]}, "no segmentation mask", "Windows"),
        ({"without": ["image"], "augment": {"paint": 0.4}}, "Seed", "synthetic lesions"),
    ],
)
def test_render_model_card_describes_the_networks_inputs(run, changes, expected, unexpected):
    run.summary["config"] |= changes
    card = render_model_card(run.summary)
    assert expected in card
    assert unexpected not in card


def test_render_model_card_private_run_omits_all_that_the_guarantee_does_not_cover(multi_site_run):
    summary = multi_site_run.summary
    summary["privacy"] = {"unit": "slice", "epsilon": 8, "epsilon_spent": 6.5, "delta": 1e-5}
    summary["privacy"] |= {"patient_slices": 30, "patient_epsilon": 89.2}
    card = render_model_card(summary)
    assert "ε = 6.50 spent of 8.00" in card
    assert "a patient with 30 slices, the plan gives only ε = 89.2" in card
    for unprotected in ("AUROC", "Threshold", "with haemorrhage", "poor |", "abab"):
        assert unprotected not in card


def test_render_model_card_unscored_run_has_no_metrics(run):
    del run.summary["test"]
    card = render_model_card(run.summary)
    assert "## Metrics" not in card
    assert "No patients were scored" in card
