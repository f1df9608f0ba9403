"""Resolution of user-supplied paths, and directory listings."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from fedmaf_flwr.errors import InputError


def resolve_user_path(path: str | Path, *, follow_symlinks: bool = True) -> Path:
    """Return `path` as an absolute path with `~` expanded, resolving links if `follow_symlinks`."""
    if path == "":  # Usually an unset shell variable. Path("") is the working directory.
        raise InputError("A path is empty. Name a file or a directory.")
    try:
        expanded_path = Path(path).expanduser()
        if follow_symlinks:
            return expanded_path.resolve()
        return Path(os.path.normpath(expanded_path.absolute()))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"'{path}' cannot be used: {error} Write the path in full.") from None


def list_files(directory: Path, excluded_directories: tuple[str, ...] = ()) -> list[str]:
    """Return the sorted relative names of the files and symbolic links under `directory`.

    Direct subdirectories that are named in `excluded_directories` are not searched.
    """
    names: list[str] = []
    for parent, subdirectory_names, file_names in directory.walk():
        if parent == directory:
            subdirectory_names[:] = set(subdirectory_names) - set(excluded_directories)
        names += [(parent / name).relative_to(directory).as_posix() for name in file_names]
    return sorted(names)


def restrict_to_owner(path: Path) -> None:
    """Remove every permission that the group and other accounts have on `path`."""
    # FAT and some network file systems have no modes, and only the owner may change a mode.
    with suppress(PermissionError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)
