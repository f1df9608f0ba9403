"""Listing of data directories, with symbolic links, hidden files and letter case handled once."""

import os
from pathlib import Path

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.source import InvalidScanError
from fedmaf_flwr.scans.cohort import Exclusion
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.storage.ownership import list_unedited_results

MAX_DEPTH = 64

_NOT_A_FILE = InvalidScanError("a broken link, or not a regular file", "Fix or remove it.")
_LINK_TO_ANCESTOR = InvalidScanError(
    "a link to a directory that contains the data directory", "Link to the scans themselves."
)
_OWN_RESULTS = InvalidScanError(
    "unedited results of fedmaf, which are neither scans nor labels",
    "To use a predicted mask that you have checked, copy it beside its scan.",
)


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory` that are not hidden, in natural order."""
    paths = (path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(paths, key=lambda path: make_natural_sort_key(path.name))


def find_child(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` called `name` in any letter case, if there is one."""
    if not directory.is_dir():
        return None
    with os.scandir(directory) as entries:
        matches = sorted(entry.name for entry in entries if entry.name.lower() == name.lower())
    if len(matches) > 1:
        first, second = (directory / match for match in matches[:2])
        raise InputError(f"'{first}' and '{second}' differ only in case. Keep only one.")
    return directory / matches[0] if matches else None


def list_files(root: Path, excluded: list[Exclusion]) -> list[Path]:
    """Return the regular files under `root`, depth first, and add other entries to `excluded`.

    Symbolic links are followed, and each directory is entered once. The unedited files of an
    output directory below `root` are excluded, so that a predicted mask never becomes a label.
    """
    files: list[Path] = []
    real_root = root.resolve()
    visited, results = {real_root}, set[Path]()

    def visit_directory(directory: Path, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(
                f"'{root}' has directories nested over {MAX_DEPTH} deep. "
                "Move the scans up, or name a subdirectory."
            )
        for path in list_directory(directory):
            if path in results:
                continue
            if path.is_file():
                files.append(path)
            elif not path.is_dir():
                excluded.append(_NOT_A_FILE.to_exclusion("file", format_relative_path(root, path)))
            elif (target := path.resolve()) in real_root.parents:
                item = format_relative_path(root, path)
                excluded.append(_LINK_TO_ANCESTOR.to_exclusion("file", item))
            elif target not in visited:
                visited.add(target)
                if unedited_paths := list_unedited_results(path):
                    results.update(unedited_paths)
                    item = format_relative_path(root, path)
                    excluded.append(_OWN_RESULTS.to_exclusion("file", item))
                visit_directory(path, depth + 1)

    visit_directory(root, 0)
    return files


def format_relative_path(root: Path, path: Path) -> str:
    """Return `path` relative to `root`, or the name of `root` if `path` is not below it."""
    is_below = len(path.parts) > len(root.parts)
    return "/".join(path.parts[len(root.parts) :]) if is_below else root.name
