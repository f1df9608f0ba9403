import json
import shutil

import pytest
from ct_ich_layout import write_ct_ich
from filelock import FileLock

from fedmaf_flwr.errors import InputError

pytestmark = pytest.mark.slow


def test_resume_finished_run_writes_nothing(reference_run):
    before = reference_run.read_modification_times()
    result = reference_run("rounds=2", "strategy.beta=1", "quorum=1")
    assert result.summary == reference_run.result.summary
    assert reference_run.read_modification_times() == before


def test_resume_more_rounds_equals_uninterrupted_run(simulate, reference_run):
    simulate("rounds=1")
    assert simulate("rounds=2").weights_sha256 == reference_run.result.weights_sha256
    assert {request.round for request in simulate.grid.requests if request.rule} == {2}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed: 0 in the run, 1 now"),
        ("strategy=fedavg", "strategy: fedmaf in the run, fedavg now"),
        ("strategy.beta=2", "strategy.beta: 1.0 in the run, 2.0 now"),
        ("augment.flip=false", "augment.flip: true in the run, false now"),
        ("rounds=1", "'rounds=1' is fewer than the 2"),
    ],
)
def test_resume_changed_setting_is_named_and_writes_nothing(reference_run, override, message):
    before = reference_run.read_modification_times()
    with pytest.raises(InputError, match="--force") as caught:
        reference_run("rounds=2", override)
    assert message in str(caught.value)
    assert reference_run.read_modification_times() == before


def test_resume_moved_data_is_accepted_and_changed_data_refused(simulate, tmp_path):
    data, split = write_ct_ich(tmp_path / "data"), tmp_path / "split.json"
    ids = sorted(path.name for path in (data / "Patients_CT").iterdir())
    split.write_text(json.dumps({"train": ids[:8], "validation": ids[8:10], "test": ids[10:]}))
    first = simulate(f"split.file={split}", data=data)
    data, split = data.rename(tmp_path / "moved"), split.rename(tmp_path / "moved.json")
    assert simulate(f"split.file={split}", data=data).summary == first.summary

    split.write_text(json.dumps({"train": ids[:8], "validation": ids[10:], "test": ids[8:10]}))
    with pytest.raises(InputError, match=f"{ids[8]} from validation at site . to test"):
        simulate(f"split.file={split}", data=data)
    brain = data / "Patients_CT" / ids[3] / "brain"
    shutil.copy(brain / "1.jpg", brain / "2.jpg")
    with pytest.raises(InputError, match=f"other images, labels, age or sex: {ids[3]}\n"):
        simulate(f"split.file={split}", data=data)


@pytest.mark.parametrize(
    "deleted_names",
    [
        ["checkpoint.safetensors"],
        ["checkpoint.safetensors", "rounds.csv"],
        ["checkpoint.safetensors", "rounds.csv", "sites.csv", "predictions.csv"],
    ],
)
def test_resume_finished_run_without_checkpoint_keeps_model(
    copied_run, reference_run, deleted_names
):
    for name in deleted_names:
        (copied_run.run_directory / name).unlink()
    before = copied_run.read_modification_times()
    assert copied_run("rounds=2").summary == reference_run.result.summary
    with pytest.raises(InputError, match=r"no checkpoint\.safetensors"):
        copied_run("rounds=3")
    with pytest.raises(InputError, match="holds another run"):
        copied_run("seed=1")
    assert copied_run.read_modification_times() == before


def test_resume_only_model_and_plan_left_keeps_model(copied_run):
    for path in copied_run.run_directory.glob("[!.]*.*"):
        if path.name != "run.json":
            path.unlink()
    before = copied_run.read_modification_times()
    with pytest.raises(InputError, match=r"no checkpoint\.safetensors"):
        copied_run("rounds=2")
    assert copied_run.read_modification_times() == before


def test_resume_deleted_results_are_regenerated_without_training(copied_run, reference_run):
    directory = copied_run.run_directory
    for name in ("report.html", "rounds.csv", "sites.csv", "summary.json"):
        (directory / name).unlink()
    temporary_files = [directory / ".tmpAb3xYz", directory / ".rounds.csv.0a1b2c3d.partial"]
    for path in temporary_files:
        path.touch()
    assert copied_run("rounds=2").report.exists()
    assert copied_run.grid.requests == []
    assert not any(path.exists() for path in temporary_files)
    expected = (reference_run.run_directory / "rounds.csv").read_text()
    assert (directory / "rounds.csv").read_text() == expected


def test_force_foreign_file_or_invalid_setting_keeps_run(copied_run, reference_run):
    notes = copied_run.run_directory / "model" / "notes.txt"
    notes.write_text("user's notes")
    before = copied_run.read_modification_times()
    with pytest.raises(InputError, match=r"model/notes\.txt"):
        copied_run(force=True)
    assert copied_run.read_modification_times() == before

    notes.unlink()
    with pytest.raises(InputError, match="pretrained=false"):
        copied_run("pretrained=absent.safetensors", force=True)
    assert copied_run("rounds=2").summary == reference_run.result.summary
    assert copied_run("seed=1", force=True).rounds_run == 1


@pytest.mark.parametrize("name", ["thesis.tex", "run.json", "summary.json"])
@pytest.mark.parametrize("force", [False, True])
def test_simulate_foreign_directory_is_untouched(simulate, name, force):
    simulate.run_directory.mkdir()
    (simulate.run_directory / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        simulate(force=force)
    assert [path.name for path in simulate.run_directory.iterdir()] == [name]


def test_simulate_locked_directory_is_refused(reference_run):
    lock = FileLock(reference_run.run_directory / ".launch.lock")
    with lock, pytest.raises(InputError, match="Another"):
        reference_run("rounds=3")
