"""An image cohort of single slices through simulate, predict and evaluate."""

import pandas as pd
import pytest
from hospital_files import generate_phantom_scans, write_windowed_image
from simulator import Simulator

import fedmaf_flwr


@pytest.mark.slow
def test_image_cohort_scores_agree_in_simulate_predict_and_evaluate(tmp_path):
    data_path, rows = tmp_path / "data", ["file,patient,any,window_level,window_width"]
    for subject, scan in generate_phantom_scans(14, slices=4):
        for index, level, width in ((1, "", 80), (3, 40, 150)):
            name = f"images/{subject.id}_{index}.png"
            write_windowed_image(data_path / name, scan.hounsfield[index], level or 36, width)
            rows.append(f"{name},{subject.id},{int(scan.mask[index].any())},{level},{width}")
    (data_path / "labels.csv").write_text("\n".join(rows))

    Simulator(tmp_path / "run")(data=data_path)
    model_path = tmp_path / "run/model"
    fedmaf_flwr.predict(model_path, data_path, out=tmp_path / "findings", quiet=True)
    fedmaf_flwr.evaluate(
        model_path, data_path, out=tmp_path / "evaluation", quiet=True, bootstrap_draws=100
    )

    expected, evaluated, predicted = (
        pd.read_csv(tmp_path / name, index_col="scan")["score"].to_dict()
        for name in ("run/predictions.csv", "evaluation/predictions.csv", "findings/findings.csv")
    )
    assert len(expected) == 4
    assert len(predicted) == 28
    assert evaluated == pytest.approx(expected, abs=1e-4)
    assert {name: predicted[name] for name in expected} == pytest.approx(expected, abs=1e-4)
