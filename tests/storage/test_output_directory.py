import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.output_directory import (
    OutputKind,
    exclude_newer_files,
    open_output_directory,
    stage_output_directory,
    stage_output_file,
)

PREDICTION = OutputKind("prediction")
TABLES = OutputKind("partition", allows_other_files=True)
STUDY = OutputKind("study", state_pattern=r"study\.json", nested_directory="runs")
OLD_RESULTS = {"findings.csv": "old", "a/mask": "old a", "b/mask": "old b"}
NEW_RESULTS = {"findings.csv": "new", "a/mask": "new a", "c/mask": "new c"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }


def write_results(directory, files, kind=PREDICTION, force=False, **options):
    with stage_output_directory(directory, kind, force=force, **options) as staging_directory:
        write_files(staging_directory, files)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def output_directory(tmp_path):
    write_results(tmp_path / "out", OLD_RESULTS)
    return tmp_path / "out"


def test_stage_output_directory_force_replaces_results_and_removes_stale_ones(output_directory):
    with pytest.raises(InputError, match=r"earlier results.*--force"):
        write_results(output_directory, NEW_RESULTS)
    write_results(output_directory, NEW_RESULTS, force=True)
    assert read_files(output_directory) == NEW_RESULTS
    assert not (output_directory / "b").exists()
    assert get_mode(output_directory) == 0o700


def test_stage_output_directory_user_files_with_result_names_are_untouched(tmp_path):
    write_files(tmp_path, OLD_RESULTS)
    tmp_path.chmod(0o755)
    with pytest.raises(InputError, match="is not a prediction directory"):
        write_results(tmp_path, NEW_RESULTS, force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "findings.csv"]
    assert get_mode(tmp_path) == 0o755


@pytest.mark.parametrize("name", ["a/mask", "b/mask", "c/mask", "notes.txt"])
@pytest.mark.parametrize("is_concurrent", [False, True])
def test_stage_output_directory_edited_or_added_file_is_kept(output_directory, name, is_concurrent):
    if not is_concurrent:
        write_files(output_directory, {name: "drawn by hand"})
    try:
        with stage_output_directory(output_directory, PREDICTION, force=True) as staging_directory:
            write_files(staging_directory, NEW_RESULTS)
            write_files(output_directory, {name: "drawn by hand"})
        expected = NEW_RESULTS
    except InputError as error:
        assert name in str(error)
        expected = OLD_RESULTS
    assert read_files(output_directory) == expected | {name: "drawn by hand"}


def test_stage_output_directory_result_replaced_by_link_keeps_link_target(output_directory):
    target = output_directory.parent / "elsewhere"
    (output_directory / "a").rename(target)
    (output_directory / "a").symlink_to(target)
    with pytest.raises(InputError, match="did not write"):
        write_results(output_directory, NEW_RESULTS, force=True)
    assert read_files(target) == {"mask": "old a"}


@pytest.mark.parametrize("keep_partial", [False, True])
def test_stage_output_directory_interrupted_keeps_earlier_results(output_directory, keep_partial):
    with (
        pytest.raises(KeyboardInterrupt),
        stage_output_directory(
            output_directory, PREDICTION, force=True, keep_partial=keep_partial
        ) as staging_directory,
    ):
        write_files(staging_directory, NEW_RESULTS)
        raise KeyboardInterrupt
    assert read_files(output_directory) == OLD_RESULTS


@pytest.mark.parametrize(("keep_partial", "expected"), [(False, {}), (True, NEW_RESULTS)])
def test_stage_output_directory_interrupted_first_write_follows_keep_partial(
    tmp_path, keep_partial, expected
):
    path = tmp_path / "new" / "out"
    with (
        pytest.raises(KeyboardInterrupt),
        stage_output_directory(path, PREDICTION, force=False, keep_partial=keep_partial) as staging,
    ):
        write_files(staging, NEW_RESULTS)
        raise KeyboardInterrupt
    assert read_files(path) == expected
    assert path.parent.exists() == keep_partial


def test_open_output_directory_after_kill_at_any_rename_has_old_or_new_results(
    output_directory, tmp_path, monkeypatch
):
    snapshots, replace_path = [], Path.replace

    def snapshot_and_replace(source, target):
        snapshots.append(shutil.copytree(output_directory, tmp_path / str(len(snapshots))))
        return replace_path(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_and_replace)
        write_results(output_directory, NEW_RESULTS, force=True)
    recovered = []
    for snapshot in snapshots:
        with open_output_directory(snapshot, PREDICTION) as output:
            output.check_unmodified()
            output.check_no_other_files()
        recovered.append(read_files(snapshot))
    assert recovered == [OLD_RESULTS] + [NEW_RESULTS] * 4


def test_stage_output_directory_second_writer_is_refused(tmp_path):
    with stage_output_directory(tmp_path, PREDICTION, force=True) as staging_directory:
        write_files(staging_directory, OLD_RESULTS)
        with pytest.raises(InputError, match="Another command is using"):
            write_results(tmp_path, NEW_RESULTS, force=True)
    assert read_files(tmp_path) == OLD_RESULTS


@pytest.mark.parametrize("name", ["a/mask", "a", "."])
def test_stage_output_directory_input_among_results_is_refused(output_directory, name):
    with pytest.raises(InputError, match="would remove the input"):
        write_results(output_directory, NEW_RESULTS, force=True, inputs=[output_directory / name])


def test_stage_output_directory_results_of_other_kind_are_refused(output_directory):
    with pytest.raises(InputError, match=r"another command \(prediction\)"):
        write_results(output_directory, NEW_RESULTS, OutputKind("evaluation"), force=True)


def test_stage_output_directory_full_disk_names_cause_and_keeps_results(output_directory):
    with (
        pytest.raises(InputError, match="No space left"),
        stage_output_directory(output_directory, PREDICTION, force=True),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert read_files(output_directory) == OLD_RESULTS


def test_stage_output_directory_legacy_results_are_replaced_unless_newer(tmp_path):
    kind = OutputKind(
        "prediction", lambda directory: exclude_newer_files(directory, OLD_RESULTS, "findings.csv")
    )
    write_files(tmp_path, OLD_RESULTS)
    for name, time in {"findings.csv": 100, "a/mask": 99, "b/mask": 101}.items():
        os.utime(tmp_path / name, (time, time))
    with pytest.raises(InputError, match="holds b/mask"):
        write_results(tmp_path, NEW_RESULTS, kind, force=True)
    os.utime(tmp_path / "b/mask", (99, 99))
    write_results(tmp_path, NEW_RESULTS, kind, force=True)
    assert read_files(tmp_path) == NEW_RESULTS


def test_stage_output_directory_shared_directory_replaces_only_own_files(tmp_path):
    write_files(tmp_path, {"notes.txt": "mine"})
    tmp_path.chmod(0o755)
    write_results(tmp_path, {"table": "1"}, TABLES)
    write_results(tmp_path, {"table": "1"}, TABLES)
    with pytest.raises(InputError, match="earlier results"):
        write_results(tmp_path, {"table": "2"}, TABLES)
    with pytest.raises(InputError, match=r"notes\.txt"):
        write_results(tmp_path, {"notes.txt": "2"}, TABLES, force=True)
    write_results(tmp_path, {"table": "2"}, TABLES, force=True)
    assert read_files(tmp_path) == {"notes.txt": "mine", "table": "2"}
    assert get_mode(tmp_path) == 0o755
    assert get_mode(tmp_path / "table") == 0o600


def test_open_output_directory_staged_results_keep_state_nested_and_user_files(tmp_path):
    kept_files = {"study.json": "{}", "runs/a/run.json": "{}", "tables/all.pdf": "mine"}
    for results in ({"tables/old": "1"}, {"tables/new": "2"}):
        with open_output_directory(tmp_path, STUDY) as output:
            write_files(tmp_path, kept_files)
            with output.stage_results() as staging_directory:
                write_files(staging_directory, results)
        assert read_files(tmp_path) == kept_files | results


def write_page(path, text, force=True, **options):
    with stage_output_file(path, force=force, **options) as temporary_path:
        temporary_path.write_text(text)


def test_stage_output_file_replaces_only_own_unedited_file(tmp_path):
    write_page(path := tmp_path / "page.html", "first")
    with pytest.raises(InputError, match="earlier results"):
        write_page(path, "second", force=False)
    write_page(path, "second")
    assert path.read_text() == "second"
    assert get_mode(path) == 0o600
    path.write_text("edited")
    with pytest.raises(InputError, match="changed afterwards"):
        write_page(path, "third", is_legacy_file=lambda _: True)
    assert path.read_text() == "edited"


def test_stage_output_file_without_record_needs_legacy_content(tmp_path):
    (path := tmp_path / "page.html").write_text("old")
    with pytest.raises(InputError, match="did not write"):
        write_page(path, "new")
    write_page(path, "new", is_legacy_file=lambda path: path.read_text() == "old")
    assert path.read_text() == "new"
