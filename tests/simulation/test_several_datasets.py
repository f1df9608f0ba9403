"""Simulations in which each data set is a site. Both sites have patients 049 to 056."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from ct_ich_layout import write_ct_ich
from safetensors.numpy import load_file
from simulator import Simulator
from sklearn.metrics import roc_auc_score

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.simulation.plan import SimulationJob

OVERRIDES = ("strategy=fedavg", "split.folds=2")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Site north has masks and subtypes. Site south has images with a label for each."""
    root = tmp_path_factory.mktemp("data")
    north = write_ct_ich(root / "north", patients=8, slices=4)
    source, rows = write_ct_ich(root / "source", patients=8, slices=4, seed=1), []
    (south := root / "south").mkdir()
    for image in sorted(source.glob("Patients_CT/*/brain/?.jpg")):
        patient = image.parents[1].name
        shutil.copy(image, south / f"{patient}-{image.name}")
        is_positive = image.with_name(f"{image.stem}_HGE_Seg.jpg").exists()
        rows.append(f"{patient}-{image.name},{patient},{image.stem},{is_positive:d},40,120\n")
    header = "file,patient,slice,any,window_level,window_width\n"
    (south / "labels.csv").write_text(header + "".join(rows))
    return [north, south]


@pytest.fixture(scope="module")
def federated_run(data, tmp_path_factory):
    return Simulator(tmp_path_factory.mktemp("federated"))(*OVERRIDES, data=data)


@pytest.fixture(scope="module")
def holdout_run(data, tmp_path_factory):
    simulate = Simulator(tmp_path_factory.mktemp("holdout"))
    return simulate(*OVERRIDES, "holdout_site=south", data=data)


def read_predictions(run):
    return pd.read_csv(run.folder / "predictions.csv")


@pytest.mark.slow
def test_simulation_reports_each_site_from_its_own_predictions(federated_run):
    summary, predictions = federated_run.summary, read_predictions(federated_run)
    assert [row["site"] for row in summary["partition"]] == ["north", "south"]
    assert list(summary["test_by_site"]) == list(summary["data"]["sites"]) == ["north", "south"]
    assert predictions["patient"].nunique() == 8
    for site, rows in predictions.groupby("site"):
        assert rows["patient"].str.startswith(f"{site}/").all()
        expected = roc_auc_score(rows["label"], rows["score"])
        assert summary["test_by_site"][site]["stage1"]["auroc"] == pytest.approx(expected)


@pytest.mark.slow
def test_simulation_site_without_masks_or_subtypes_does_not_dilute(federated_run, holdout_run):
    """After one round, north's update is the same whether or not south trained."""
    federated, north_alone = (
        load_file(run.model / "weights.safetensors") for run in (federated_run, holdout_run)
    )
    equal_names = {name for name in federated if np.array_equal(federated[name], north_alone[name])}
    undiluted_names = {name for name in federated if name.startswith(("decoder.", "heads.subt"))}
    assert len(undiluted_names) > 20
    assert undiluted_names <= equal_names
    assert "heads.bleed.weight" not in equal_names


@pytest.mark.slow
def test_simulation_holdout_site_tests_all_its_patients(holdout_run):
    assert [row["site"] for row in holdout_run.summary["partition"]] == ["north"]
    patient_counts = read_predictions(holdout_run).groupby("site")["patient"].nunique()
    assert patient_counts.to_dict() == {"north": 4, "south": 8}


@pytest.mark.slow
def test_simulation_resumes_in_any_order_and_refuses_other_sites(federated_run, data, simulate):
    shutil.copytree(federated_run.folder, simulate.run_directory)
    assert simulate(*OVERRIDES, data=data[::-1]).weights_sha256 == federated_run.weights_sha256
    assert not simulate.grid.requests
    with pytest.raises(InputError, match=r"data: north \+ south in the run, CT-ICH.* now"):
        simulate(*OVERRIDES, data=data[0])
    with pytest.raises(InputError, match="holdout_site: null in the run, south now"):
        simulate(*OVERRIDES, "holdout_site=south", data=data)


@pytest.mark.slow
def test_simulation_evicts_withdrawn_patient_from_cache(data, simulate, tmp_path):
    north, cache = shutil.copytree(data[0], tmp_path / "north"), tmp_path / "cache"
    overrides = (f"cache_dir={cache}", "without=image", "sites=1")
    simulate(*overrides, data=north)
    assert len(list(cache.glob("v*/*.safetensors"))) == 8
    shutil.rmtree(north / "Patients_CT" / "049")
    simulate(*overrides, data=north, force=True)
    assert len(list(cache.glob("v*/*.safetensors"))) == 7


def test_from_run_config_splits_data_as_path_unless_it_exists(tmp_path):
    def get_data(value):
        return SimulationJob.from_run_config({"data": value, "out": str(tmp_path / "run")}).data

    assert get_data(f"{tmp_path}/a{os.pathsep}{tmp_path}/b") == (tmp_path / "a", tmp_path / "b")
    (directory := tmp_path / f"10{os.pathsep}30").mkdir()
    assert get_data(str(directory)) == (directory,)
    assert get_data("") == ()


@pytest.mark.parametrize("value", [[], "", ["north", ""]])
def test_from_arguments_empty_data_raises(value, tmp_path):
    with pytest.raises(InputError, match="empty"):
        SimulationJob.from_arguments(value, tmp_path, [], None, False)
