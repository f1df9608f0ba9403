"""A study's directory: which files in it are the study's own, and its locks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.report.page import REPORT_FILE
from fedmaf_flwr.storage.formats import read_json
from fedmaf_flwr.storage.output_directory import (
    OutputDirectory,
    OutputKind,
    acquire_lock,
    exclude_newer_files,
    open_output_directory,
)
from fedmaf_flwr.storage.ownership import check_directory_kind
from fedmaf_flwr.study.manifest import MANIFEST_FILE, RUNS_DIRECTORY, Manifest, read_manifest

TABLES_DIRECTORY = "tables"
LATEX_DOCUMENT = "_all.tex"
_EXECUTION_LOCK_FILE = ".study.lock"
_WRITE_TIMEOUT_SECONDS = 600
_COPY_TOLERANCE_SECONDS = 60  # Copying a directory changes the order of its modification times.


def _find_legacy_files(directory: Path) -> list[str]:
    """Recognise the files that release 0.1 wrote in `directory`, unless they were edited later."""
    names = []
    with suppress(InputError, TypeError):
        if {"format", "tables", "part"} <= set(read_json(directory / MANIFEST_FILE)):
            names.append(MANIFEST_FILE)
    with suppress(OSError):
        if b"<title>FedMAF study</title>" in (directory / REPORT_FILE).read_bytes():
            table_files = [
                f"{TABLES_DIRECTORY}/{path.stem}{suffix}"
                for path in directory.glob(f"{TABLES_DIRECTORY}/*.md")
                if b"This is not a medical device" in path.read_bytes()
                for suffix in (".md", ".csv", ".tex")
            ]
            results = [REPORT_FILE, f"{TABLES_DIRECTORY}/{LATEX_DOCUMENT}", *table_files]
            names += exclude_newer_files(directory, results, REPORT_FILE, _COPY_TOLERANCE_SECONDS)
    return names


_STUDY_OUTPUT = OutputKind(
    "study",
    find_legacy_files=_find_legacy_files,
    state_pattern=MANIFEST_FILE.replace(".", r"\."),
    nested_directory=RUNS_DIRECTORY,
)


def read_previous_manifest(study_directory: Path) -> Manifest | None:
    """Return the manifest in `study_directory`, or None if it is new. Writes nothing.

    Raises InputError if the directory holds something other than a study.
    """
    if study_directory.exists() and not study_directory.is_dir():
        raise InputError(f"--out '{study_directory}' is a file. Name a directory.")
    check_directory_kind(study_directory, _STUDY_OUTPUT)
    return read_manifest(study_directory) if (study_directory / MANIFEST_FILE).exists() else None


@contextmanager
def lock_execution(study_directory: Path) -> Iterator[None]:
    """Exclude other `study run` commands from `study_directory`. `study tables` may still run."""
    with acquire_lock(study_directory, _EXECUTION_LOCK_FILE):
        yield


@contextmanager
def open_study_directory(study_directory: Path) -> Iterator[OutputDirectory]:
    """Lock the private `study_directory` for a write, waiting for another command's write."""
    with open_output_directory(
        study_directory, _STUDY_OUTPUT, lock_timeout_seconds=_WRITE_TIMEOUT_SECONDS
    ) as output:
        output.check_unmodified()
        yield output
