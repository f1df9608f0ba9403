"""Ownership of a run directory: its locks, its files, and their replacement by `--force`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.orchestration.plan import PLAN_FILE, PLAN_FORMAT
from fedmaf_flwr.storage.formats import read_json
from fedmaf_flwr.storage.output_directory import (
    OutputDirectory,
    OutputKind,
    acquire_lock,
    exclude_newer_files,
    open_output_directory,
)
from fedmaf_flwr.storage.ownership import remove_unused_directory
from fedmaf_flwr.storage.paths import list_files

PREVIOUS_RUN_DIRECTORY = "previous"
SITE_MODEL_DIRECTORY = "site_models"
_PREVIOUS_RUN_MARKER = ".replaced-by-force"
_SUMMARY_FILE = "summary.json"
_SERVER_LOCK_FILE = ".server.lock"
_SERVER_LOCK_TIMEOUT_SECONDS = 30
# A copy that does not preserve modification times writes the files in an arbitrary order.
_COPY_TOLERANCE_SECONDS = 2
_RESULT_PATTERN = (
    r"split\.json|(rounds|sites|predictions|personalized_predictions)\.csv|report\.html"
    r"|site_models/site-[^/]*/(weights\.safetensors|model\.json)"
    r"|model/(weights\.safetensors|model\.json|model_card\.md)"
)
_STATE_PATTERN = (
    r"(run|summary)\.json|checkpoint\.safetensors|logs/(flower|sites)\.log"
    r"|ledgers/site-[^/]*\.(json|reply|lock)"
    r"|site_states/site-[^/]*/round-\d+\.safetensors"
    r"|site_states/site-[^/]*/masking/(session|(input|weights)-[0-9a-f]{64})\.(json|safetensors)"
    r"|tracking/(tensorboard|wandb|mlflow)[./].*"
)
_TRAINED_FILE_PATTERN = re.compile(r"checkpoint\.safetensors|report\.html|model/.*")


def _find_legacy_files(run_directory: Path) -> list[str]:
    # Other programs write a run.json too.
    if not {"format", "config", "file_digests"} <= _read_object(run_directory / PLAN_FILE).keys():
        return []
    names = list_files(run_directory)
    results = [name for name in names if re.fullmatch(_RESULT_PATTERN, name)]
    if is_run_finished(run_directory):
        results = exclude_newer_files(
            run_directory, results, _SUMMARY_FILE, _COPY_TOLERANCE_SECONDS
        )
    return results + [name for name in names if re.fullmatch(_STATE_PATTERN, name)]


RUN_OUTPUT = OutputKind(
    "run",
    find_legacy_files=_find_legacy_files,
    result_pattern=_RESULT_PATTERN,
    state_pattern=_STATE_PATTERN,
    nested_directory=PREVIOUS_RUN_DIRECTORY,
)


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Make `run_directory` private, and hold it against other commands.

    A command that is refused before `begin_run_writes` leaves no new directory behind.
    """
    with open_output_directory(run_directory, RUN_OUTPUT, record_writes=False) as output:
        with hold_server_lock(run_directory):  # A killed launcher's server may still be exiting.
            output.remove_temporary_files()
        yield
        if is_run_finished(run_directory):
            _delete_previous_run(run_directory)


@contextmanager
def hold_server_lock(run_directory: Path) -> Iterator[None]:
    """Hold the lock of the process that writes the checkpoint in `run_directory`."""
    with acquire_lock(run_directory, _SERVER_LOCK_FILE, _SERVER_LOCK_TIMEOUT_SECONDS):
        yield


def format_site_directory_name(site: str) -> str:
    """Return the name of a subdirectory for `site`, whose own name may hold any character."""
    return f"site-{quote(site, safe='')}"


def is_run_finished(run_directory: Path) -> bool:
    """Return whether the summary in `run_directory` has the status `finished`."""
    return _read_object(run_directory / _SUMMARY_FILE).get("status") == "finished"


def read_stored_config(run_directory: Path) -> Config | None:
    """Return the settings of the run in `run_directory`, or None if there is no readable one."""
    try:
        return Config.model_validate(_read_object(run_directory / PLAN_FILE).get("config"))
    except ValidationError:  # Reading the whole plan reports the cause.
        return None


def check_run_replaceable(run_directory: Path) -> None:
    """Raise InputError unless `--force` may replace every file in `run_directory`."""
    output = OutputDirectory(run_directory, RUN_OUTPUT)
    other_files = output.list_other_files()
    if (run_directory / PREVIOUS_RUN_DIRECTORY).exists() and not has_previous_run(run_directory):
        other_files.append(f"{PREVIOUS_RUN_DIRECTORY}/")
    if other_files:
        raise InputError(
            f"--force removes only a run's own files, and '{run_directory}' also holds "
            f"{format_truncated_list(other_files)}. Move those away, or choose another --out."
        )
    output.check_unmodified()


def begin_run_writes(run_directory: Path, *, is_new_run: bool, force: bool) -> None:
    """Prepare the locked `run_directory` to be written, or raise InputError.

    If `is_new_run`, an earlier run needs `force`. It is moved to previous/, and is deleted only
    when the new run has finished.
    """
    output = OutputDirectory(run_directory, RUN_OUTPUT)
    output.check_unmodified()
    own_files = output.list_own_files() if is_new_run else []
    trained_files = list(filter(_TRAINED_FILE_PATTERN.fullmatch, own_files))
    if trained_files and not force:
        raise InputError(
            f"'{run_directory}' holds {format_truncated_list(trained_files, 4)} of a run that "
            "cannot be resumed, since its run.json or checkpoint is missing. Restore that file, "
            "choose another --out, or add --force to replace the run."
        )
    output.start_recording()
    if trained_files and is_run_finished(run_directory):
        _delete_previous_run(run_directory)
    # An unfinished replacement is discarded, so that it never displaces the run that it replaces.
    if trained_files and not has_previous_run(run_directory):
        if (run_directory / PREVIOUS_RUN_DIRECTORY).exists():
            check_run_replaceable(run_directory)
        output.copy_to_nested_directory(_PREVIOUS_RUN_MARKER)
    # The summary is removed first, since the run counts as finished while it exists.
    output.remove_files(sorted(own_files, key=lambda name: name != _SUMMARY_FILE))


def has_previous_run(run_directory: Path) -> bool:
    """Return whether `run_directory` still holds the run that `--force` is replacing."""
    return (run_directory / PREVIOUS_RUN_DIRECTORY / _PREVIOUS_RUN_MARKER).exists()


def _delete_previous_run(run_directory: Path) -> None:
    """Files that the user added or edited in previous/ remain."""
    if has_previous_run(run_directory):
        previous_directory = run_directory / PREVIOUS_RUN_DIRECTORY
        output = OutputDirectory(previous_directory, RUN_OUTPUT)
        names = output.list_unmodified_files()
        output.remove_files(sorted(names, key=lambda name: name == _PREVIOUS_RUN_MARKER))
        remove_unused_directory(previous_directory, [previous_directory])


def _read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing or damaged."""
    with suppress(InputError):
        if isinstance(document := read_json(path, PLAN_FORMAT.max_bytes), dict):
            return document
    return {}
