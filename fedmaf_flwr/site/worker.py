"""A site's worker: one long-lived thread that passes each message to the installed ClientApp."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from flwr.app import Error, Message

from fedmaf_flwr.errors import RestartRequiredError
from fedmaf_flwr.federation import protocol

_log = logging.getLogger("fedmaf.site")


@dataclass
class Task:
    """A request, and its reply once that has been computed."""

    message: Message
    reply: Message | None = None


class Worker:
    """Runs `handle_message` in the main thread, where SIGALRM can interrupt it."""

    def __init__(self, handle_message: Callable[[Message], Message]) -> None:
        self._handle_message, self._task_changed = handle_message, threading.Condition()
        self._assigned_task: Task | None = None
        self._running_task: Task | None = None
        self.task_finished = threading.Event()

    def assign_task(self, task: Task | None) -> None:
        """Make `task` the only task, and abort any other."""
        with self._task_changed:
            self._assigned_task = task
            self._task_changed.notify()
        self.abort_stale_task()

    def abort_stale_task(self) -> None:
        """Interrupt a task that is no longer assigned.

        Call it repeatedly: a signal is ignored until the ClientApp has installed its handler.
        """
        with self._task_changed:
            if self._running_task and self._running_task is not self._assigned_task:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def process_tasks(self) -> NoReturn:
        """Execute assigned tasks until the process exits."""
        signal.signal(signal.SIGALRM, lambda *_: None)
        needs_restart = False
        while True:
            with self._task_changed:
                self._running_task = None
                while not (task := self._assigned_task) or task.reply:
                    self._task_changed.wait()
                if needs_restart:
                    # The failure has been reported. The hub sends this task to the new process.
                    _log.warning("The site is restarting, since its GPU became unusable.")
                    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
                self._running_task = task
            try:
                task.reply = self._handle_message(task.message)
            except Exception as error:
                needs_restart = isinstance(error, RestartRequiredError)
                _log.exception("The ClientApp raised an error.")
                task.reply = Message(Error(protocol.SITE_FAILED), reply_to=task.message)
            self.task_finished.set()
