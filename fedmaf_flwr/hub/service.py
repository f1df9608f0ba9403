"""The hub process: the gateway, the SuperLink, and one job at a time."""

import logging
import signal
import threading
import time
from contextlib import suppress

from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.hub.directory import HubDirectory
from fedmaf_flwr.hub.gateway import serve_gateway
from fedmaf_flwr.hub.job_queue import (
    POLL_SECONDS,
    HubJob,
    HubStatus,
    JobQueue,
    check_strategy_directory,
)
from fedmaf_flwr.hub.queries import SiteQuery, describe_sites, evaluate_at_sites
from fedmaf_flwr.hub.run import run_on_hub
from fedmaf_flwr.image_io.spreadsheet import read_text
from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.directories import lock_service_directory
from fedmaf_flwr.networking.flower import SuperLink, SuperLinkGrid, serialize_public_key
from fedmaf_flwr.server.events import Event

# A busy site checks once a second whether its run is active, and needs time to learn that it isn't.
_SHUTDOWN_GRACE_SECONDS = 4
_log = logging.getLogger("fedmaf.hub")


class _JobInterrupted(BaseException):
    """Not an Exception, since the run has not failed and can resume."""


def serve_hub(hub: HubDirectory) -> None:
    """Run `hub` until `fedmaf hub stop`, SIGTERM or Ctrl-C."""
    with lock_service_directory(hub.path, "hub"):
        invitation = hub.build_invitation()
        identity = read_text(hub.identity_file)
        keys.verify_identity(identity, invitation.authority, invitation.host, hub.path)
        service = _HubService(hub)
        with serve_gateway(hub, service.link):
            _log.info("The hub is listening for %s.", invitation.address)
            service.process_jobs()
        _log.info("The hub has stopped.")
    if service.stop_signal == signal.SIGINT:
        raise KeyboardInterrupt


class _HubService:
    def __init__(self, hub: HubDirectory) -> None:
        self.hub, self.queue, self.link = hub, JobQueue(hub.path), SuperLink()
        self.stop_signal: int | None = None
        self.active: tuple[HubJob, SuperLinkGrid] | None = None
        self.cancelled_grid: SuperLinkGrid | None = None
        self.status: HubStatus | None = None
        self.queue.stop_file.unlink(missing_ok=True)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda number, _: setattr(self, "stop_signal", number))
        self._synchronize_directory()

    def process_jobs(self) -> None:
        """Execute queued jobs until the hub is stopped."""
        threading.Thread(target=self._monitor_directory, daemon=True).start()
        earliest_exit_time = 0.0
        while self.stop_signal is None:
            if job := self.queue.read_job():
                self._run_job(job)
                earliest_exit_time = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
            else:
                time.sleep(POLL_SECONDS)
        time.sleep(max(0, earliest_exit_time - time.monotonic()))

    def _monitor_directory(self) -> None:
        last_error = ""
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self._synchronize_directory()
            except Exception as error:  # Such as a full disk, which may be transient.
                if str(error) != last_error:
                    _log.error("%s", last_error := str(error))

    def _synchronize_directory(self) -> None:
        """Apply stop requests, cancellations and admissions, and publish the status."""
        if self.queue.stop_file.exists():
            self.stop_signal = signal.SIGTERM
        if active := self.active:
            (job, grid), queued = active, self.queue.read_job()
            if not (grid.send_heartbeat() and queued and queued.id == job.id):
                self.cancelled_grid = grid
        self.link.set_admitted_keys(
            {name: serialize_public_key(key) for name, key in self.hub.read_site_keys().items()}
        )
        online = {name for name, node in self.link.get_site_nodes().items() if node.online}
        for name in online.symmetric_difference(self.status.online if self.status else ()):
            _log.info("Site %s is %s.", name, "online" if name in online else "offline")
        status = HubStatus(online=tuple(sorted(online)), job=active[0].id if active else None)
        if status != self.status:
            self.queue.write_status(status)
            self.status = status

    def _run_job(self, job: HubJob) -> None:
        def emit_event(event: Event) -> None:
            if event.kind == "rounds" and job.force:  # A restart must now resume, not replace.
                self.queue.replace_job(job, job.model_copy(update={"force": False}))
            self.queue.append_event(job, event)
            if event.text:
                _log.info("%s", event.text)
            elif event.rounds:
                _log.info("Rounds finished: %d of %d.", len(event.rounds), event.planned)

        def check_cancelled() -> None:
            if self.stop_signal is not None or self.cancelled_grid is grid:
                raise _JobInterrupted

        grid = SuperLinkGrid(self.link, emit_event, check_cancelled)
        self.active = (job, grid)
        _log.info("Starting the job for '%s'.", job.out)
        with suppress(_JobInterrupted):
            emit_event(_execute_job(job, grid))
            self.queue.replace_job(job, None)
        grid.stop_run()
        self.active = None


def _execute_job(job: HubJob, grid: SuperLinkGrid) -> Event:
    """Return the event that ends `job`."""
    try:
        query = SiteQuery(grid, job.sites, job.config)
        if job.kind == "describe":
            describe_sites(query, job.out, force=job.force)
        elif job.kind == "evaluate" and job.model:
            evaluate_at_sites(query, job.model, job.out, force=job.force)
        else:
            check_strategy_directory(job.config_dir)
            run_on_hub(job.out, job.config, job.config_dir, job.sites, grid, force=job.force)
    except InputError as error:
        return Event(kind="refused", text=str(error))
    except RunError as error:
        return Event(kind="failed", text=str(error))
    except Exception as error:
        _log.exception("The job failed.")
        text = f"{type(error).__name__}: {error}. hub.log has the traceback."
        return Event(kind="failed", text=text)
    return Event(kind="finished", text="The job has finished.")
