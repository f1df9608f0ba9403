"""The site process: it polls the hub for requests and passes them to its worker."""

import importlib
import logging
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import httpx
from flwr.app import Context, Message, RecordDict

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation.protocol import CLIENT_APP
from fedmaf_flwr.networking.directories import lock_service_directory
from fedmaf_flwr.networking.flower import FleetClient, MessageHeader
from fedmaf_flwr.site.audit import append_audit_entry
from fedmaf_flwr.site.connection import (
    diagnose_connection_error,
    is_admission_error,
    open_fleet_client,
)
from fedmaf_flwr.site.dataset import load_dataset
from fedmaf_flwr.site.directory import SITE_DIRECTORY_KEY, SiteDirectory
from fedmaf_flwr.site.policy import Policy
from fedmaf_flwr.site.privacy_records import describe_privacy_spending
from fedmaf_flwr.site.worker import Task, Worker
from fedmaf_flwr.training.device import resolve_device, retain_freed_memory

_POLL_SECONDS = 1.0
# The next request usually follows a reply within seconds, so poll faster during that time.
_FAST_POLL_SECONDS = 0.05
_FAST_POLL_DURATION_SECONDS = 5
# A restarted hub resends within this time any request that it still needs.
_ORPHAN_TIMEOUT_SECONDS = 60
_HEARTBEAT_SECONDS = 5
_MAX_RETRY_DELAY_SECONDS = 10
_log = logging.getLogger("fedmaf.site")


def serve_site(site: SiteDirectory) -> None:
    """Answer the hub's requests for `site` until SIGTERM or Ctrl-C."""
    with lock_service_directory(site.path, "site"), open_fleet_client(site) as client:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        policy = site.read_policy()
        resolve_device(site.read_settings().device)
        _log.info("Policy: %s.", policy)
        _log.info("Privacy: %s.", describe_privacy_spending(site, policy, load_dataset(site)))
        retain_freed_memory()
        module_name, _, attribute = CLIENT_APP.partition(":")
        app = getattr(importlib.import_module(module_name), attribute)
        context = Context(0, 0, {SITE_DIRECTORY_KEY: str(site.path)}, RecordDict(), {})
        worker = Worker(lambda message: app(message, context))
        session = _HubSession(site, client, worker)
        for target in (session.maintain_connection, session.send_heartbeats):
            threading.Thread(target=target, daemon=True).start()
        try:
            worker.process_tasks()
        finally:
            session.is_connected = False
            session.shutdown_event.set()
            client.deactivate_node()
            _log.info("The site has stopped.")


@dataclass
class _PendingRequest:
    header: MessageHeader
    node_id: int  # Changes when the hub restarts.
    task: Task
    policy: Policy | None  # As it was when the task started.
    is_answered: bool = False


class _HubSession:
    def __init__(self, site: SiteDirectory, client: FleetClient, worker: Worker) -> None:
        self.site, self.client, self.worker = site, client, worker
        self.is_connected, self.shutdown_event = False, threading.Event()
        self.request: _PendingRequest | None = None

    def send_heartbeats(self) -> None:
        """Runs in its own thread, because an upload can block polling for minutes."""
        while not self.shutdown_event.wait(_HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, ValueError, RuntimeError):
                if self.is_connected:
                    self.client.send_heartbeat()

    def maintain_connection(self) -> None:
        """Reconnect after any error. The hub then resends its pending request."""
        last_warning, retry_delay = "", 0.0
        while not self.shutdown_event.wait(retry_delay):
            retry_delay = min(retry_delay + 1, _MAX_RETRY_DELAY_SECONDS)
            try:
                self.client.activate_node()
                _log.info("Connected to the hub.")
                self.is_connected, last_warning, retry_delay = True, "", 1.0
                self._poll_requests()
            except Exception as error:
                self.worker.abort_stale_task()
                if is_admission_error(error):
                    self._drop_request()
                warning = self._describe_error(error)
                if warning != last_warning and not self.shutdown_event.is_set():
                    _log.warning("%s Retrying.", last_warning := warning)
                self.is_connected = False

    def _describe_error(self, error: Exception) -> str:
        if not isinstance(error, httpx.HTTPError):
            return f"A message could not be transferred ({type(error).__name__}: {error})."
        if self.is_connected and not is_admission_error(error):
            return "The connection to the hub was lost."
        with suppress(InputError):  # The invitation may be in the middle of an edit.
            return diagnose_connection_error(error, self.site)[1]
        return "The hub cannot be reached."

    def _poll_requests(self) -> None:
        fast_poll_deadline, orphan_deadline = 0.0, time.monotonic() + _ORPHAN_TIMEOUT_SECONDS
        while not self.shutdown_event.is_set():
            self.worker.task_finished.clear()
            if header := self.client.poll_header():
                self._accept_request(header)
            if (request := self.request) and not request.is_answered:
                if request.node_id != self.client.node.node_id:
                    if not request.task.reply and time.monotonic() > orphan_deadline:
                        self._drop_request()
                elif request.task.reply:
                    self._send_reply(request, request.task.reply)
                    fast_poll_deadline = time.monotonic() + _FAST_POLL_DURATION_SECONDS
                elif not self.client.is_run_active(request.header.message.metadata.run_id):
                    self._drop_request()
            self.worker.abort_stale_task()
            is_busy = self.request and not self.request.task.reply
            polls_fast = time.monotonic() < fast_poll_deadline and not is_busy
            self.worker.task_finished.wait(_FAST_POLL_SECONDS if polls_fast else _POLL_SECONDS)

    def _accept_request(self, header: MessageHeader) -> None:
        """A resent request reuses the task that is running or finished, unless that failed."""
        previous, node_id = self.request, self.client.node.node_id
        has_failed = previous and previous.task.reply and previous.task.reply.has_error()
        if previous and previous.header.content_id == header.content_id and not has_failed:
            self.client.acknowledge_message(header)
            append_audit_entry(self.site.path, "asked", previous.task.message)
            self.request = _PendingRequest(header, node_id, previous.task, previous.policy)
            return
        self._drop_request()
        if message := self.client.download_message(header):
            append_audit_entry(self.site.path, "asked", message)
            self._start_task(header, message)

    def _start_task(self, header: MessageHeader, message: Message) -> None:
        node_id = self.client.node.node_id
        self.request = _PendingRequest(header, node_id, Task(message), self._read_policy())
        self.worker.assign_task(self.request.task)

    def _send_reply(self, request: _PendingRequest, reply: Message) -> None:
        if request.policy != self._read_policy():  # The new policy may forbid this reply.
            self._start_task(request.header, request.task.message)
            return
        request.is_answered = True
        append_audit_entry(self.site.path, "sent", reply)
        self.client.upload_reply(reply, request.header)

    def _read_policy(self) -> Policy | None:
        with suppress(InputError):
            return self.site.read_policy()
        return None

    def _drop_request(self) -> None:
        request, self.request = self.request, None
        self.worker.assign_task(None)
        if request and not request.task.reply:
            _log.info("The hub has cancelled its request, so the task is aborted.")
            with suppress(OSError):
                append_audit_entry(self.site.path, "dropped", request.task.message)
