"""The files through which commands submit a job to the running hub and follow its events."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import ValidationError

from fedmaf_flwr.config.schema import Config, FrozenModel
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.networking.directories import check_write_protected, is_service_running
from fedmaf_flwr.server.events import Event
from fedmaf_flwr.storage.files import write_text
from fedmaf_flwr.storage.formats import StoredFormat, parse_json

POLL_SECONDS = 0.2
JOB_FORMAT = StoredFormat("job")
_JOB_REMEDY = "Delete it, and repeat the `fedmaf hub run` command: finished rounds are kept."


class HubJob(FrozenModel):
    """The content of job.json."""

    format: int = JOB_FORMAT.version
    id: str
    out: Path
    config: Config
    config_dir: Path | None
    sites: tuple[str, ...]  # Empty for all admitted sites.
    force: bool
    kind: Literal["run", "describe", "evaluate"] = "run"
    model: Path | None = None  # The model to evaluate.


class HubStatus(FrozenModel):
    """The content of status.json."""

    online: tuple[str, ...] = ()  # The connected sites.
    job: str | None = None  # The id of the job being executed.


@dataclass(frozen=True)
class JobQueue:
    """A queue of at most one job, in the hub directory `directory`."""

    directory: Path

    @property
    def stop_file(self) -> Path:
        return self.directory / "stop"

    @property
    def _job_file(self) -> Path:
        """It exists until the job ends, so a restarted hub resumes the job."""
        return self.directory / "job.json"

    @property
    def _status_file(self) -> Path:
        return self.directory / "status.json"

    @property
    def _lock(self) -> FileLock:
        return FileLock(self.directory / "job.lock")

    def read_job(self) -> HubJob | None:
        """Return the queued job, if there is one."""
        path = self._job_file
        try:
            with path.open("rb") as file:
                owner, content = os.fstat(file.fileno()).st_uid, file.read()
        except FileNotFoundError:
            return None
        # A job can name strategy code, and the directory's mode may have changed since the start.
        if owner != os.geteuid():
            raise InputError(f"'{path}' was written by another account. {_JOB_REMEDY}")
        document = JOB_FORMAT.migrate_document(
            parse_json(content, path, _JOB_REMEDY), path, _JOB_REMEDY
        )
        try:
            return HubJob.model_validate(document)
        except ValidationError:
            raise InputError(f"'{path}' is damaged. {_JOB_REMEDY}") from None

    def submit_job(self, job: HubJob) -> HubJob:
        """Queue `job` and return it, or return the queued job if that is equivalent."""
        with self._lock:
            if queued := self.read_job():
                if queued.model_copy(update={"id": job.id, "force": False}) == job:
                    return queued
                raise InputError(
                    f"The hub is busy with '{queued.out}'. Wait, or run `fedmaf hub cancel`."
                )
            for path in self.directory.glob("events-*.jsonl"):
                path.unlink()
            self._get_event_file(job).touch()
            write_text(self._job_file, job.model_dump_json())
        return job

    def replace_job(self, job: HubJob, successor: HubJob | None) -> None:
        """Replace `job` with `successor`, or remove it. Does nothing if it was cancelled."""
        with self._lock:
            if (queued := self.read_job()) and queued.id == job.id:
                if successor:
                    write_text(self._job_file, successor.model_dump_json())
                else:
                    self._job_file.unlink()

    def append_event(self, job: HubJob, event: Event) -> None:
        """Publish `event` to the commands that follow `job`."""
        with suppress(OSError), self._get_event_file(job).open("a", encoding="utf-8") as file:
            print(f"\n{event.model_dump_json()}", file=file)  # A kill may have cut the last line.

    def follow_events(self, job: HubJob) -> Iterator[Event]:
        """Yield the events of `job` until it leaves the queue, across restarts of the hub."""
        was_running, partial_line = True, b""
        with self._get_event_file(job).open("rb") as file:
            while True:
                queued, is_running = self.read_job(), is_service_running(self.directory)
                *lines, partial_line = (partial_line + file.read()).split(b"\n")
                for line in filter(None, lines):
                    with suppress(ValidationError):
                        yield Event.model_validate_json(line)
                if queued is None or queued.id != job.id:
                    return
                if was_running and not is_running:
                    if self.stop_file.exists():
                        return
                    text = "The hub is down. The run resumes when it starts."
                    yield Event(kind="warning", text=text)
                was_running = is_running
                time.sleep(POLL_SECONDS)

    def write_status(self, status: HubStatus) -> None:
        """Publish the running hub's `status`."""
        write_text(self._status_file, status.model_dump_json())

    def read_status(self) -> HubStatus:
        """Return the running hub's status, or an empty status if it is not running."""
        with suppress(FileNotFoundError):
            if is_service_running(self.directory):
                return HubStatus.model_validate_json(self._status_file.read_bytes())
        return HubStatus()

    def _get_event_file(self, job: HubJob) -> Path:
        return self.directory / f"events-{job.id}.jsonl"


def check_strategy_directory(config_dir: Path | None) -> None:
    """Refuse a `config_dir` through which another account could make the hub run its code."""
    if config_dir and config_dir.exists():
        for path in (config_dir, *config_dir.rglob("*.py"), *config_dir.rglob("*.yaml")):
            check_write_protected(path)
