from dataclasses import replace
from html.parser import HTMLParser

import pandas as pd
import pytest

from fedmaf_flwr.evaluation.endpoints import score_endpoints
from fedmaf_flwr.report.formatting import format_with_interval
from fedmaf_flwr.report.headline import build_headline_table
from fedmaf_flwr.report.page import write_report, write_shareable_report

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

DETECTION_CHARTS = {"ROC curve", "Precision and recall"}
SITE_CHARTS = {"Aggregation weight", "Weight minus fraction of slices", "Divergence"}
TRAINING_CHARTS = {"Validation", "Training loss"}


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text, self.tags = " ".join(self.texts), {tag for tag, _ in self.elements}
        alt_texts = self.get_attribute_values("alt")
        self.charts = {alt.removeprefix("Chart: ") for alt in alt_texts if "Chart: " in alt}

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def render_report(run):
    return ParsedPage(write_report(run.directory, run.summary, run.overlays))


def clear_columns(path, *columns):
    pd.read_csv(path).assign(**dict.fromkeys(columns)).to_csv(path, index=False)


def remove_tables(run):
    for path in run.directory.glob("*.csv"):
        path.unlink()


def test_write_report_complete_run_has_every_section_and_needs_no_other_file(run):
    page = render_report(run)
    assert page.charts == DETECTION_CHARTS | SITE_CHARTS | TRAINING_CHARTS
    sources = page.get_attribute_values("src")
    assert len(sources) == len(page.charts) + len(run.overlays)
    assert all(source.startswith("data:image/") for source in sources)
    assert not {"script", "link"} & page.tags
    assert {cell for row in build_headline_table(run.summary) for cell in row} <= set(page.texts)
    for expected in [
        "Research use only",
        "The data is synthetic",
        "Default: validation lacked",
        "its weights are not finite",
        "patient 084, slice 36",
        "Patient 071 was moved",
        "strategy.beta",
        "0.917",
    ]:
        assert expected in page.text
    assert "optimistic" not in page.text


def test_write_report_validation_metrics_without_tables_are_called_optimistic(run):
    remove_tables(run)
    run.summary["validation"] = run.summary.pop("test")
    run.summary["data"]["synthetic"] = False
    page = render_report(run)
    assert page.charts == set()
    assert {"results", "endpoints"} <= set(page.get_attribute_values("id"))
    assert "optimistic" in page.text
    assert "13 validation patients" in page.text
    assert "synthetic" not in page.text


def test_write_report_without_scores_or_weights_omits_their_sections(run):
    del run.summary["test"]
    run.overlays = []
    (run.directory / "predictions.csv").unlink()
    clear_columns(run.directory / "rounds.csv", "validation_auroc", "validation_average_precision")
    clear_columns(run.directory / "sites.csv", "weight", "divergence")
    page = render_report(run)
    assert page.charts == {"Training loss"}
    assert page.get_attribute_values("id") == ["training", "sites", "data", "settings"]
    assert "No patients were scored" in page.text
    assert not {"nan", "None"} & set(page.texts)


def test_write_report_one_round_and_no_positive_slice_has_no_chart(create_run):
    run = create_run(round_count=1)
    negatives = run.predictions[run.predictions["label"] == 0]
    negatives.to_csv(run.directory / "predictions.csv", index=False)
    run.summary["test"] = score_endpoints(negatives, run.thresholds, draws=10, seed=0)
    page = render_report(run)
    assert page.charts == set()
    assert "No interval" in page.text


def test_write_report_one_site_has_no_chart_that_compares_sites(create_run):
    assert render_report(create_run(site_names=["0"])).charts == DETECTION_CHARTS | TRAINING_CHARTS


@pytest.mark.parametrize("has_pooled_metrics", [True, False])
def test_write_report_with_sites_gives_every_endpoint_worst_site_first(
    multi_site_run, has_pooled_metrics
):
    remove_tables(multi_site_run)
    summary = multi_site_run.summary
    summary["config"]["holdout_site"] = "poor"
    if not has_pooled_metrics:  # As on a hub.
        del summary["test"]
    page = render_report(multi_site_run)
    assert page.charts == {"Slice AUROC by site", "Patient AUROC by site"}
    assert "Metric poor good only positives" in page.text
    assert "poor was held out" in page.text
    assert "No patients were scored" not in page.text
    poor_section = page.text.split("every endpoint, on ")[1]
    assert poor_section.startswith("4 test patients (2 with haemorrhage) and 120 slices (18 with")
    for group, name in [("six_categories", "macro_recall"), ("segmentation", "pooled_dice")]:
        assert f"{summary['test_by_site']['poor'][group][name]:.3f}" in poor_section


@pytest.mark.parametrize("has_site_patients", [True, False])
def test_write_report_personalised_run_puts_each_own_model_beside_the_global_one(
    multi_site_run, has_site_patients
):
    remove_tables(multi_site_run)
    summary, own = multi_site_run.summary, multi_site_run.score_site(4, 3)
    own["patient"]["out_of_distribution_scans"] = 2
    summary["personalized_test_by_site"] = {"poor": own}
    by_site = summary.pop("test_by_site")
    if has_site_patients:
        summary["test_by_site"] = {"poor": by_site["poor"]}
    shared = by_site["poor"] if has_site_patients else summary["test"]
    text = render_report(multi_site_run).text
    cells = [format_with_interval(endpoints["stage1"], "auroc") for endpoints in (own, shared)]
    assert "Metric poor: own model poor: global model" in text
    assert f"Slice AUROC {' '.join(cells)}" in text
    assert "Scans out of distribution 2 0" in text


@pytest.mark.parametrize("other_site_count", [0, 5], ids=["lines", "heat maps"])
def test_write_report_users_text_stays_text(create_run, other_site_count):
    markup = "<script>x</script>"
    names = [markup, r"$\nothing$", "NA", "007", "=北京", *map(str, range(other_site_count))]
    run = create_run(site_names=names, round_count=3)
    for name in ("predictions.csv", "rounds.csv"):
        (run.directory / name).unlink()
    endpoints = run.summary["test"] | {"patient": run.score_site(1, 0)["patient"]}
    run.summary["test_by_site"] = dict.fromkeys([*names[:2], "caf\udce9\x1b"], endpoints)
    run.summary["notes"] = [markup]
    run.summary["config"]["pretrained"] = run.summary["data"]["name"] = markup
    run.overlays[0] = replace(run.overlays[0], caption=markup)

    page = render_report(run)

    assert "script" not in page.tags
    assert page.charts >= SITE_CHARTS
    assert page.texts.count("0.917") == len(names)  # Every name matches its client accuracy.
    assert {*names, r"caf\xe9\x1b"} <= set(page.texts)


def test_write_shareable_report_has_metrics_and_nothing_about_a_patient(run):
    run.summary["data"]["name"] = "Jane Doe"
    summary = run.summary | {"model": {"sha256": "ef" * 32, "image_size": 64}}
    write_shareable_report(path := run.directory / "shared.html", summary)
    page = ParsedPage(path)
    assert build_headline_table(summary)[1][1] in page.texts
    assert "img" not in page.tags
    for private_text in ("Jane", "patient 084", "Patient 071", "abab"):
        assert private_text not in page.text
