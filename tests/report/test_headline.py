import subprocess
import sys

from fedmaf_flwr.report.console import print_headline_metrics
from fedmaf_flwr.report.headline import (
    MAIN_METRICS,
    build_headline_table,
    build_site_table,
    list_site_results,
)


def test_build_headline_table_puts_both_baselines_beside_each_metric(run):
    endpoints = run.summary["test"]
    endpoints["stage1"] |= {"auroc": 0.9126, "auroc_interval": {"low": 0.85, "high": 0.96}}
    endpoints["baselines"]["metadata_only"]["auroc"] = 0.8
    endpoints["segmentation"] |= {"dice": None, "dice_interval": None}
    rows = build_headline_table(run.summary)[1:]
    assert rows[0] == ("Slice AUROC", "0.913 (0.850–0.960)", "0.800", "0.500")
    assert ("Dice on bleeds", "–", "–", "–") in rows


def test_build_headline_table_unscored_run_has_no_rows():
    assert build_headline_table({}) == []


def test_build_site_table_lists_the_worst_site_first_with_its_own_counts(multi_site_run):
    (results,) = list_site_results(multi_site_run.summary)
    rows = build_site_table(results.endpoints, MAIN_METRICS)
    assert rows[:3] == [
        ("Metric", "poor", "good", "only positives"),
        ("Patients (positive)", "4 (2)", "6 (3)", "1 (1)"),
        ("Slices (positive)", "120 (18)", "180 (27)", "–"),
    ]


def test_print_headline_metrics_with_sites_prints_each_site(multi_site_run, capsys):
    by_site = multi_site_run.summary["test_by_site"]
    by_site["[red]\x1b"] = by_site["good"]
    print_headline_metrics(multi_site_run.summary)
    output = capsys.readouterr().out
    assert output.index("poor") < output.index("good")
    assert f"{by_site['poor']['stage1']['auroc']:.3f}" in output
    assert r"[red]\x1b" in output


def test_console_and_model_card_import_no_heavy_library():
    code = (
        "import sys, fedmaf_flwr.report.console, fedmaf_flwr.report.model_card;"
        "assert not {'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
