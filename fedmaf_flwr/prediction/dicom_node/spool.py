"""Received instances and their answers on disk, from which a killed node resumes.

    studies/spool/STUDY/INSTANCE.dcm    received, and not yet answered
    studies/spool/STUDY/.released       the last association that sent to the study ended normally
    studies/outbox/STUDY-N/             the study's Nth answer, not yet delivered
    studies/results/STUDY-N/            delivered

STUDY and INSTANCE are hashes, so no value from the network becomes a path.
"""

import errno
import hashlib
import itertools
import shutil
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fedmaf_flwr.storage.files import sync_directory, write_atomically

SPOOL_DIRECTORY, OUTBOX_DIRECTORY, RESULTS_DIRECTORY = "spool", "outbox", "results"
_WORK_DIRECTORY = ".work"
_RELEASED_FILE = ".released"


@dataclass
class _Study:
    is_released: bool
    last_activity: float = field(default_factory=time.monotonic)
    senders: set[Hashable] = field(default_factory=set)  # Open associations.
    version: int = 0  # Counts the instances received.
    incomplete_version: int | None = None  # The version that was found incomplete.


@dataclass(frozen=True)
class ReadyStudy:
    """A study to which nothing has been sent for long enough."""

    key: str
    directory: Path
    version: int
    has_timed_out: bool  # If true, it is answered even if it is incomplete.


class Spool:
    """The state under `directory`, which holds at most `max_bytes` of undelivered data."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory, self._max_bytes = directory / "studies", max_bytes
        self._spool, self._outbox, self._results, self._work = (
            self._directory / name
            for name in (SPOOL_DIRECTORY, OUTBOX_DIRECTORY, RESULTS_DIRECTORY, _WORK_DIRECTORY)
        )
        shutil.rmtree(self._work, ignore_errors=True)
        for path in (self._spool, self._outbox, self._results, self._work):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        sync_directory(self._directory)
        self._lock = threading.Lock()
        self._studies = {
            path.name: _Study(is_released=(path / _RELEASED_FILE).exists())
            for path in self._spool.iterdir()
            if path.is_dir()
        }
        self._byte_count = _measure_size(self._spool) + _measure_size(self._outbox)

    def store_instance(
        self, sender: Hashable, study_id: str, instance_id: str, content: bytes
    ) -> None:
        """Durably store `content`, the instance `instance_id` of `study_id`, from `sender`.

        Raises OSError if the spool or the disk is full. A repeated instance replaces the first.
        """
        key = _hash_identifier(study_id)
        path = self._spool / key / f"{_hash_identifier(instance_id)}.dcm"
        with self._lock:
            added_bytes = len(content) - (path.stat().st_size if path.exists() else 0)
            if self._byte_count + added_bytes > self._max_bytes:
                if study := self._studies.get(key):  # Its sender has more to send.
                    study.senders.discard(sender)
                    self._mark_unreleased(key, study)
                raise OSError(errno.ENOSPC, f"The spool has reached {self._max_bytes:,} bytes")
            if key not in self._studies:
                path.parent.mkdir(mode=0o700, exist_ok=True)
                sync_directory(self._spool)
            study = self._studies.setdefault(key, _Study(is_released=False))
            study.senders.add(sender)
            study.version += 1
            self._mark_unreleased(key, study)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
            self._byte_count += added_bytes

    def end_association(self, sender: Hashable, *, is_released: bool) -> None:
        """Record the end of `sender`'s association: a release if `is_released`, else an abort."""
        with self._lock:
            for key, study in self._studies.items():
                if sender in study.senders:
                    study.senders.remove(sender)
                    study.last_activity, study.is_released = time.monotonic(), is_released
                    if is_released:
                        (self._spool / key / _RELEASED_FILE).touch()

    def find_ready_study(self, idle_seconds: float, incomplete_seconds: float) -> ReadyStudy | None:
        """Return the study that has been idle longest, if it is due.

        A released study is due after `idle_seconds`. One that is unreleased or was found
        incomplete is due after `incomplete_seconds`.
        """
        with self._lock:
            for key, study in sorted(self._studies.items(), key=lambda item: item[1].last_activity):
                idle_time = time.monotonic() - study.last_activity
                has_timed_out = idle_time >= max(incomplete_seconds, idle_seconds)
                is_settled = study.is_released and not study.senders and idle_time >= idle_seconds
                if has_timed_out or (is_settled and study.incomplete_version != study.version):
                    return ReadyStudy(key, self._spool / key, study.version, has_timed_out)
        return None

    def postpone_study(self, ready: ReadyStudy) -> None:
        """Wait for more instances of the study `ready`, or for its timeout."""
        with self._lock:
            study = self._studies[ready.key]
            study.incomplete_version = ready.version
            if ready.has_timed_out:
                study.last_activity = time.monotonic()

    def list_answers(self, key: str) -> list[Path]:
        """Return the directories of the study `key`'s answers so far."""
        answers = []
        for number in itertools.count(1):
            paths = (parent / f"{key}-{number}" for parent in (self._outbox, self._results))
            if (path := next(filter(Path.exists, paths), None)) is None:
                break
            answers.append(path)
        return answers

    @contextmanager
    def lock_answers(self) -> Iterator[None]:
        """Keep the answers in place while the caller reads them."""
        with self._lock:
            yield

    def create_answer_directory(self) -> Path:
        """Return an empty directory for `finish_study`."""
        directory = self._work / "answer"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        return directory

    def finish_study(self, ready: ReadyStudy, answer_directory: Path | None) -> Path | None:
        """Queue `answer_directory`, if any, and delete the instances of the study `ready`.

        Return the answer's new path. Nothing changes if an instance has arrived meanwhile.
        """
        queued_path, deleted_path = None, self._work / ready.key
        with self._lock:
            if self._studies[ready.key].version != ready.version:
                return None
            if answer_directory:
                queued_path = self._outbox / f"{ready.key}-{len(self.list_answers(ready.key)) + 1}"
                answer_directory.rename(queued_path)
                sync_directory(self._outbox)
                self._byte_count += _measure_size(queued_path)
            ready.directory.rename(deleted_path)
            del self._studies[ready.key]
            self._byte_count -= _measure_size(deleted_path)
        shutil.rmtree(deleted_path)
        return queued_path

    def list_outbox(self) -> list[Path]:
        """Return the undelivered answers, oldest first."""
        with self._lock:
            return sorted(self._outbox.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)

    def archive_answer(self, answer_directory: Path) -> None:
        """Move `answer_directory` from the outbox to the results."""
        with self._lock:
            self._byte_count -= _measure_size(answer_directory)
            answer_directory.rename(self._results / answer_directory.name)
            sync_directory(self._results)

    def _mark_unreleased(self, key: str, study: _Study) -> None:
        study.last_activity, study.is_released = time.monotonic(), False
        (self._spool / key / _RELEASED_FILE).unlink(missing_ok=True)


def _hash_identifier(identifier: str) -> str:
    return hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:24]


def _measure_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
