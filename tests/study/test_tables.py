import json

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fedmaf_flwr.study.reporting import write_study_report


def compute_auroc(predictions):
    return roc_auc_score(predictions["label"], predictions["score"])


def test_table_folds_use_their_own_thresholds_and_need_every_fold(study):
    study.run_study("one", "split.folds=2")
    summary_paths = sorted(study.directory.glob("runs/*/summary.json"))
    counts = pd.DataFrame(
        json.loads(path.read_bytes())["test"]["stage1"]["counts"] for path in summary_paths
    ).sum()
    specificity = counts["true_negatives"] / (counts["true_negatives"] + counts["false_positives"])
    assert study.read_table("one").loc["As given", "Specificity"] == pytest.approx(specificity)
    assert "14 test patients and 56 slices, pooled over 2 folds" in study.read_text("tables/one.md")

    summary_paths[1].unlink()
    write_study_report(study.directory)
    assert study.read_table("one").loc["As given", "AUROC"] == "missing"


def test_table_local_only_has_each_site_and_their_mean(study):
    study.define_study("local", "rows: {Alone: {strategy: centralized, only_site: each}}")
    study.run_study("local")
    aurocs = study.read_table("local")["AUROC"]
    site_aurocs = [compute_auroc(study.read_predictions(only_site=site)) for site in "01"]
    assert aurocs[["Alone, site 0", "Alone, site 1"]].tolist() == pytest.approx(site_aurocs)
    assert aurocs["Alone, mean of sites"] == pytest.approx(sum(site_aurocs) / 2)

    study.run_study("local", "score_test=false")
    mean_row = study.read_table("local").loc["Alone, mean of sites"]
    assert pd.isna(mean_row["Specificity"]), "the sites validate on different patients"


def test_table_rows_with_different_test_patients_have_their_own_counts_and_baselines(study):
    study.define_study("sizes", "rows: {A: {}, B: {phantom.patients: 28}}\ncolumns: [accuracy]")
    study.run_study("sizes")
    table = study.read_table("sizes")
    for row_name, run_name in zip("AB", study.trained_runs, strict=True):
        predictions = study.read_predictions(run_name)
        labels = predictions.groupby("patient")["label"].max()
        assert table.loc[row_name, "Patients (positive)"] == f"{len(labels)} ({labels.sum()})"
        baseline = table.loc[f"Baseline: always no, on the patients of {row_name}"]
        assert baseline["Slices (positive)"] == f"{len(predictions)} ({predictions['label'].sum()})"
        assert baseline["Accuracy"] == pytest.approx(1 - predictions["label"].mean())
    assert pd.isna(table.loc["B", "Accuracy against A"]), "a test needs the same patients"
    assert "each gives its own counts" in study.read_text("tables/sizes.md")


def test_table_layouts_give_tests_subtypes_counts_and_run_columns(study):
    layouts = ("tests", "subtypes", "split", "partition")
    for layout in layouts:
        study.define_study(layout, f"layout: {layout}\nrows_from: [mine]\ncolumns: [auroc]")
    columns = "[client_accuracy, gigabytes]"
    study.define_study("set", f"studies: {list(layouts)}\nrows_from: [mine]\ncolumns: {columns}")
    study.separation_by_strategy = {"fedavg": 0, "fedmaf": 9}
    study.run_study("set", "phantom.patients=60")

    test = study.read_table("tests").loc["Weighted"]
    aurocs = [compute_auroc(study.read_predictions(f"{name}-*")) for name in ("fedmaf", "fedavg")]
    assert test["Difference"] == pytest.approx(aurocs[0] - aurocs[1])
    assert test["Verdict"] == "better"
    assert len(study.read_table("subtypes")) == 2 * 5
    assert study.read_table("split").loc["Weighted", "Patients"].sum() == 60
    assert study.read_table("partition").loc["Weighted", "Site"].tolist() == [0, 1]
    assert study.read_table("set").loc["Weighted", "Client accuracy, site 1"] == 0.75
    assert study.read_table("set").loc["Weighted", "GB in all"] == 4


@pytest.mark.slow
def test_table_files_keep_users_text_as_text_and_name_no_path(complete_study, tmp_path):
    study = complete_study
    study.define_study(
        "mine", 'title: "5% & <b>"\nrows: {"=A|B": {}, "$x^\\e\\udce9": {strategy: fedavg}}'
    )
    study.run_study("mine", f"cache_dir={tmp_path}/secret")
    expected_texts = {
        "tables/mine.csv": ["'=A|B", r"$x^\x1b\xe9"],
        "tables/mine.md": [r"=A\|B", r"\$x^\\x1b\\xe9"],
        "tables/mine.tex": [r"5\% \&", r"\$x{\textasciicircum}{\textbackslash}x1b"],
        "report.html": ["5% &amp; &lt;b&gt;", r"$x^\x1b\xe9", "cache_dir=(not shown)"],
    }
    for name, texts in expected_texts.items():
        assert all(text in study.read_text(name) for text in texts), name
        assert "secret" not in study.read_text(name)
