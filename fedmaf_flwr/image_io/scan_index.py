"""A private on-disk index of what was read from each file, so that only changed files are decoded.

    CACHE/index/DIGEST.sqlite     DICOM headers and scan summaries of one data path
    CACHE/index/DIGEST.source     that path

The index is only an optimisation: if it is damaged, locked or unwritable, the files are read.
"""

import hashlib
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic import ConfigDict, TypeAdapter

from fedmaf_flwr.versions import get_package_version

# Increment it whenever a header or a summary would be computed differently.
INDEX_FORMAT = 3
# A file can change again within the resolution of its timestamp, so a recent one is not indexed.
_TIMESTAMP_RESOLUTION_NS, _COARSE_TIMESTAMP_RESOLUTION_NS = 50 * 10**6, 2 * 10**9
_LOCK_TIMEOUT_SECONDS = 2


class ScanIndex:
    """Values computed from files, keyed by each file's path, size, timestamps and inode.

    With no `connection`, nothing is stored. The methods are thread-safe.
    """

    def __init__(self, connection: sqlite3.Connection | None = None) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._used_keys: set[bytes] = set()
        self._new_rows: list[tuple[bytes, str, bytes]] = []

    def get_or_compute[Value](
        self,
        value_type: type[Value],
        paths: Sequence[Path],
        compute_value: Callable[[], Value],
        parameters: str = "",
    ) -> Value:
        """Return the `value_type` stored for `paths` and `parameters`, or call `compute_value`."""
        if self._connection is None or (key := _make_key(paths, parameters)) is None:
            return compute_value()
        adapter, kind = _get_adapter(cast(Hashable, value_type)), value_type.__name__
        with self._lock, suppress(sqlite3.Error, zlib.error, TypeError, ValueError):
            self._used_keys.add(key)
            query = "SELECT value FROM entries WHERE key = ? AND kind = ?"
            if row := self._connection.execute(query, (key, kind)).fetchone():
                stored: Value = adapter.validate_json(zlib.decompress(row[0]))[0]
                return stored
        value = compute_value()
        with suppress(ValueError):  # A path that is not UTF-8 has no JSON form.
            # zlib's checksum also detects a damaged row.
            self._new_rows.append((key, kind, zlib.compress(adapter.dump_json((value,)), 1)))
        return value

    def save_entries(self) -> None:
        """Store the new entries, and erase those of files that were changed, removed or unused."""
        if (connection := self._connection) is None:
            return
        with self._lock, connection:
            stored_keys = {key for (key,) in connection.execute("SELECT key FROM entries")}
            connection.executemany(
                "DELETE FROM entries WHERE key = ?",
                ((key,) for key in stored_keys - self._used_keys),
            )
            connection.executemany("REPLACE INTO entries VALUES (?, ?, ?)", self._new_rows)


@contextmanager
def open_scan_index(cache_directory: Path | None, data_path: Path) -> Iterator[ScanIndex]:
    """Yield the index of `data_path` under `cache_directory`, and save it on a normal exit."""
    connection = None
    if cache_directory is not None:
        source = os.fsencode(os.path.realpath(data_path))
        path = cache_directory / "index" / f"{hashlib.sha256(source).hexdigest()}.sqlite"
        with _discard_damaged_index(path):
            connection = _connect_database(path, source)
    if connection is None:
        yield ScanIndex()
        return
    with closing(connection):
        yield (index := ScanIndex(connection))
        with _discard_damaged_index(path):
            index.save_entries()


@contextmanager
def _discard_damaged_index(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError):  # Unwritable, full or locked.
        pass
    except sqlite3.DatabaseError:
        with suppress(OSError):
            path.unlink()


def _connect_database(path: Path, source: bytes) -> sqlite3.Connection:
    # Headers contain patients' names.
    path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    _delete_orphaned_indices(path.parent)
    if not (source_path := path.with_suffix(".source")).exists():
        source_path.write_bytes(source)
    path.touch(mode=0o600)
    connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
    try:
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute(
            "CREATE TABLE IF NOT EXISTS entries (key BLOB, kind TEXT, value BLOB, "
            "PRIMARY KEY (key, kind))"
        )
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _delete_orphaned_indices(directory: Path) -> None:
    for source_path in directory.glob("*.source"):
        if not os.path.exists(source_path.read_bytes()):  # noqa: PTH110 - the path is bytes.
            source_path.with_suffix(".sqlite").unlink(missing_ok=True)
            source_path.unlink(missing_ok=True)


def _make_key(paths: Sequence[Path], parameters: str) -> bytes | None:
    """Hash the identity of `paths`. None means that one is missing or has only just changed."""
    identities, now_ns = [], time.time_ns()
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            return None
        is_coarse = status.st_ctime_ns % 10**9 == 0
        resolution_ns = _COARSE_TIMESTAMP_RESOLUTION_NS if is_coarse else _TIMESTAMP_RESOLUTION_NS
        if abs(now_ns - status.st_ctime_ns) < resolution_ns:
            return None
        # Tools can restore mtime after an edit, but not ctime.
        identities.append(
            (str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        )
    return hashlib.sha256(ascii((_get_code_version(), parameters, identities)).encode()).digest()


@cache
def _get_code_version() -> str:
    return f"{get_package_version()} {INDEX_FORMAT}"


@cache
def _get_adapter(value_type: Any) -> TypeAdapter[Any]:
    """The tuple lets the configuration apply to a plain dataclass."""
    config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    return TypeAdapter(tuple[value_type], config=config)
