import json
import os
import shutil
import stat

import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.orchestration.run_directory import (
    begin_run_writes,
    check_run_replaceable,
    lock_run_directory,
)
from fedmaf_flwr.storage.files import write_text


def build_run_files(label, status="finished"):
    files = {
        "run.json": json.dumps({"format": 1, "config": label, "file_digests": {}}),
        "checkpoint.safetensors": label,
        "rounds.csv": label,
    }
    if status == "finished":
        files |= {"model/weights.safetensors": label, "model/model_card.md": label}
    return files | {"summary.json": json.dumps({"status": status})}


def write_files(directory, files):
    for name, text in files.items():
        write_text(directory / name, text)


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def write_run(directory, files, *, is_new_run=True, force=False):
    with lock_run_directory(directory):
        if force:
            check_run_replaceable(directory)
        begin_run_writes(directory, is_new_run=is_new_run, force=force)
        write_files(directory, files)


FIRST_RUN = build_run_files("first")


@pytest.fixture(params=["current", "release 0.1"])
def run_directory(tmp_path, request):
    write_results = write_run if request.param == "current" else write_files
    write_results(tmp_path / "run", FIRST_RUN)
    return tmp_path / "run"


def test_lock_run_directory_existing_run_becomes_private(run_directory):
    run_directory.chmod(0o755)
    with lock_run_directory(run_directory):
        assert stat.S_IMODE(run_directory.stat().st_mode) == 0o700


def test_lock_run_directory_other_programs_run_json_is_refused(tmp_path):
    write_files(tmp_path, {"run.json": "{}", "report.html": "mine"})
    with pytest.raises(InputError, match="is not a run directory"):
        write_run(tmp_path, FIRST_RUN, force=True)


def test_begin_run_writes_force_keeps_finished_run_until_replacement_finishes(run_directory):
    previous_files = {f"previous/{name}": text for name, text in FIRST_RUN.items()}
    for label in ("second", "third"):
        write_run(run_directory, files := build_run_files(label, "failed"), force=True)
        assert read_files(run_directory) == files | previous_files
    write_run(run_directory, files := build_run_files("third"), is_new_run=False)
    assert read_files(run_directory) == files
    assert not (run_directory / "previous").exists()


def test_begin_run_writes_without_checkpoint_or_force_keeps_model(run_directory):
    (run_directory / "checkpoint.safetensors").unlink()
    (run_directory / "rounds.csv").unlink()
    with pytest.raises(InputError, match="cannot be resumed"):
        write_run(run_directory, build_run_files("second"))
    assert (run_directory / "model" / "weights.safetensors").read_text() == "first"


@pytest.mark.parametrize("name", ["model/model_card.md", "report.html"])
@pytest.mark.parametrize("force", [False, True])
def test_begin_run_writes_file_written_by_user_is_never_replaced(run_directory, name, force):
    write_files(run_directory, {name: "edited"})
    edit_time = (run_directory / name).stat().st_mtime + 60
    os.utime(run_directory / name, (edit_time, edit_time))
    with pytest.raises(InputError, match=name):
        write_run(run_directory, build_run_files("second"), is_new_run=force, force=force)
    assert read_files(run_directory) == FIRST_RUN | {name: "edited"}


@pytest.mark.parametrize("name", ["notes.txt", "previous/run.json"])
def test_check_run_replaceable_other_file_blocks_force_but_not_resuming(run_directory, name):
    write_run(run_directory, {}, is_new_run=False)
    write_files(run_directory, {name: "mine"})
    with pytest.raises(InputError, match="also holds"):
        write_run(run_directory, build_run_files("second"), force=True)
    write_run(run_directory, files := build_run_files("extended"), is_new_run=False)
    assert read_files(run_directory) == files | {name: "mine"}


def test_lock_run_directory_after_kill_owns_files_written_before_it(tmp_path):
    with lock_run_directory(tmp_path / "run"):
        begin_run_writes(tmp_path / "run", is_new_run=True, force=False)
        write_files(tmp_path / "run", FIRST_RUN | {".rounds.csv.0123abcd.partial": ""})
        killed_directory = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    write_run(killed_directory, files := build_run_files("second"), force=True)
    assert read_files(killed_directory) == files
    assert not list(killed_directory.glob("*.partial"))


@pytest.mark.parametrize("name", ["rounds.csv", "model/model_card.md", "predictions.csv"])
@pytest.mark.parametrize("force", [False, True])
def test_begin_run_writes_file_edited_after_kill_is_kept(tmp_path, name, force):
    with lock_run_directory(tmp_path / "run"):
        begin_run_writes(tmp_path / "run", is_new_run=True, force=False)
        write_files(tmp_path / "run", FIRST_RUN)
        killed_directory = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    (killed_directory / name).write_text("edited")
    with pytest.raises(InputError, match=name):
        write_run(killed_directory, build_run_files("second"), is_new_run=force, force=force)
    assert (killed_directory / name).read_text() == "edited"
