"""Tables by site, on data sets whose patient ids collide."""

from dataclasses import replace
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

from fedmaf_flwr.phantom.cohort import generate_phantom_cohort
from fedmaf_flwr.study import configurations

PHANTOM_BY_SITE = {"east": {"seed": 1, "patients": 26}, "west": {"seed": 2, "patients": 20}}
DATA_PATHS = tuple(Path("/data", site) for site in PHANTOM_BY_SITE)


@pytest.fixture
def hospitals(study, monkeypatch):
    def generate_site_cohort(path, config):
        settings = config.phantom.model_copy(update=PHANTOM_BY_SITE[path.name])
        return replace(generate_phantom_cohort(settings), signatures={})

    monkeypatch.setattr(configurations, "read_cohort", generate_site_cohort)
    return study


def compute_auroc(predictions, patients):
    rows = predictions[predictions["patient"].isin(patients)]
    return roc_auc_score(rows["label"], rows["score"])


@pytest.mark.slow
def test_hospitals_study_compares_methods_on_the_same_test_patients_of_each_site(hospitals):
    hospitals.run_study("hospitals", data=DATA_PATHS)
    table, tests, holdout = (
        hospitals.read_table(name, ["Site", "Method"])
        for name in ("hospitals", "hospitals_tests", "hospitals_holdout")
    )
    for site, settings in PHANTOM_BY_SITE.items():
        predictions = {
            "Training alone": hospitals.read_predictions("centralized-*", only_site=site),
            "FedAvg": hospitals.read_predictions("fedavg-*"),
            "FedMAF": hospitals.read_predictions("fedmaf-*", holdout_site=None),
            "Centralised": hospitals.read_predictions("centralized-*", only_site=None),
            "FedMAF without the site": hospitals.read_predictions(holdout_site=site),
        }
        site_rows = predictions["FedAvg"].query("site == @site")
        patients = set(site_rows["patient"])
        aurocs = {name: compute_auroc(rows, patients) for name, rows in predictions.items()}
        assert table.loc[site].loc[list(aurocs), "AUROC"].to_dict() == pytest.approx(aurocs)
        slice_counts = f"{len(site_rows)} ({site_rows['label'].sum()})"
        assert set(table.loc[site]["Slices (positive)"]) == {slice_counts}
        assert table.loc[site].loc["Baseline: always no", "AUROC"] == 0.5

        differences = tests.loc[site].loc["FedMAF"].set_index("Against")["Difference"].to_dict()
        expected = {name: aurocs["FedMAF"] - aurocs[name] for name in aurocs if name != "FedMAF"}
        assert differences == pytest.approx(expected)

        own_auroc = 1 - table.loc[site].loc["FedBN", "AUROC"]
        assert table.loc[site].loc["FedBN, own model", "AUROC"] == pytest.approx(own_auroc)
        assert table.loc[site].loc["FedBN, own model", "Sensitivity"] == 0
        own_difference = tests.loc[site].loc["FedBN, own model", "Difference"]
        assert own_difference == pytest.approx(own_auroc - aurocs["FedAvg"])
        assert "MOON, own model" not in table.loc[site].index

        unseen = predictions["FedMAF without the site"].query("site == @site")
        row = holdout.loc[site].loc["FedMAF without the site"]
        assert row["Patients (positive)"].startswith(f"{settings['patients']} (")
        assert row["AUROC"] == pytest.approx(compute_auroc(unseen, unseen["patient"]))
    assert "east/" not in hospitals.read_text("report.html"), "it names a patient"


def test_table_by_site_with_folds_counts_each_held_out_patient_once(hospitals):
    hospitals.run_study("hospitals_holdout", "split.folds=2", data=DATA_PATHS)
    counts = hospitals.read_table("hospitals_holdout", ["Site", "Method"])["Slices (positive)"]
    assert counts["west", "FedMAF without the site"].startswith(f"{20 * 4} (")


def test_table_by_site_with_drawn_sites_uses_the_shared_test_patients(study):
    rows = "{Alone: {only_site: each}, Unseen: {holdout_site: each}}"
    study.define_study("drawn", f"by_site: true\nrows: {rows}\ncolumns: [specificity]")
    study.run_study("drawn")
    slice_count = len(study.read_predictions(only_site="0"))
    counts = study.read_table("drawn")["Slices (positive)"]
    assert {text.split()[0] for text in counts} == {str(slice_count)}
