"""What hub and site directories share: TOML settings, private access, a lock and a log."""

import logging
import logging.handlers
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.formats import StoredFormat, read_toml
from fedmaf_flwr.text import escape_multiline_text

# Of the TOML files. Users edit them, so they are never rewritten: a new key has a default.
SETTINGS_FORMAT = StoredFormat("settings")
_LOCK_FILE = "running.lock"
_MAX_LOG_BYTES = 10 * 2**20
_LOG_LEVELS = {"fedmaf": logging.INFO, "flwr": logging.CRITICAL, "uvicorn": logging.ERROR}


def read_settings[Settings: BaseModel](path: Path, schema: type[Settings]) -> Settings:
    """Read the TOML file at `path` and validate it against `schema`."""
    remedy = "Correct it, or copy it again."
    values = SETTINGS_FORMAT.migrate_document(read_toml(path, remedy), path, remedy)
    return validate_settings(schema, values, f"'{path}'")


def validate_settings[Settings: BaseModel](
    schema: type[Settings], values: dict[str, object], source: str
) -> Settings:
    """Validate `values` against `schema`. The error lists every problem and names `source`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            key, message = ".".join(map(str, detail["loc"])), detail["msg"].split("error, ")[-1]
            problems.append(f"{key}: {message}" if key else message)
        raise InputError(f"{source} cannot be used. {'. '.join(problems)}.") from None


@contextmanager
def create_private_directory(directory: Path) -> Iterator[None]:
    """Create `directory` with mode 0700, and undo that if the block raises."""
    existed = directory.exists()
    if existed and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"'{directory}' exists already, and may hold keys. Name a new directory.")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    check_owner(directory)
    directory.chmod(0o700)
    try:
        yield
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        if existed:
            directory.mkdir(mode=0o700, exist_ok=True)
        raise


def check_owner(directory: Path) -> None:
    """Refuse a `directory` of another account, whose process could not read our files."""
    if (owner := directory.stat().st_uid) != os.geteuid():
        raise InputError(
            f"'{directory}' belongs to another account. Run the command as that account: "
            f"`sudo -u '#{owner}' fedmaf ...`."
        )


def check_private(directory: Path) -> None:
    """Refuse a `directory` that another account can open or replace."""
    check_owner(directory)
    if directory.stat().st_mode & 0o077:
        raise InputError(f"Other accounts can open '{directory}'. Run `chmod 700` on it.")
    check_write_protected(directory)


def check_write_protected(path: Path) -> None:
    """Refuse a `path` that another account can modify, or replace through a parent directory."""
    resolved = path.resolve()
    for entry in (resolved, *resolved.parents):
        status = entry.stat()
        # Many distributions give each account a group of its own, and umask 002.
        write_bits = stat.S_IWOTH | (0 if _is_personal_group(status.st_gid) else stat.S_IWGRP)
        is_sticky_parent = entry != resolved and status.st_mode & stat.S_ISVTX
        if status.st_mode & write_bits and not is_sticky_parent:
            raise InputError(
                f"Other accounts can write to '{entry}', and so could replace '{path}'. "
                f"Run `chmod go-w` on the former, or move the latter."
            )


def _is_personal_group(group_id: int) -> bool:
    return group_id == 0 or group_id == os.getegid() == os.geteuid()


def is_service_running(directory: Path) -> bool:
    """Return whether a hub or site process holds the lock of `directory`."""
    try:
        with FileLock(directory / _LOCK_FILE, blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def lock_service_directory(directory: Path, service_name: str) -> Iterator[None]:
    """Lock `directory` for this process, and log to stdout and to `service_name`.log in it."""
    check_private(directory)
    os.umask(0o077)
    lock = FileLock(directory / _LOCK_FILE, timeout=1)  # `is_service_running` holds it briefly.
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"The {service_name} in '{directory}' is running already.") from None
    _configure_logging(directory / f"{service_name}.log")
    try:
        yield
    finally:
        lock.release()


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, which file names and a peer's messages may contain."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_multiline_text(super().format(record))


def _configure_logging(log_path: Path) -> None:
    handlers: list[logging.Handler] = [
        logging.handlers.RotatingFileHandler(
            log_path, maxBytes=_MAX_LOG_BYTES, backupCount=5, encoding="utf-8"
        ),
        logging.StreamHandler(sys.stdout),
    ]
    for handler in handlers:
        handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in _LOG_LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = handlers, False
        logger.setLevel(level)
