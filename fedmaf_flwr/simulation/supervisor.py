"""A process that runs the Simulation Runtime, and then kills every process that it started.

It does so even if the launcher is killed with SIGKILL, and deletes its working directory.
Usage: python -m fedmaf_flwr.simulation.supervisor LAUNCHER_PID DESCRIPTOR COMMAND...
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_INTERVAL_SECONDS = 0.1


def kill_processes(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL to `processes`. All state is in the checkpoint, so none needs a clean exit."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def supervise_command(command: Sequence[str], descriptor: int, launcher_pid: int) -> int:
    """Run `command`, which inherits `descriptor`, and return its exit status as a shell would.

    It is killed, with its descendants, once this process gets a termination signal or is no
    longer a child of `launcher_pid`.
    """
    if sys.platform == "linux":
        # Ray's daemons detach. As a subreaper, this process becomes their parent when they do.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    received_signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: received_signals.append(number))
    try:
        child = subprocess.Popen(command, pass_fds=[descriptor])
        os.close(descriptor)  # The launcher sees end-of-file as soon as the child exits.
        while child.poll() is None and os.getppid() == launcher_pid and not received_signals:
            time.sleep(_POLL_INTERVAL_SECONDS)
        exit_status = child.poll() or 0
        return 128 - exit_status if exit_status < 0 else exit_status
    finally:
        while descendants := psutil.Process().children(recursive=True):
            kill_processes(descendants)
            psutil.wait_procs(descendants, timeout=0.05)


if __name__ == "__main__":
    try:
        sys.exit(supervise_command(sys.argv[3:], int(sys.argv[2]), int(sys.argv[1])))
    finally:
        shutil.rmtree(Path.cwd(), ignore_errors=True)
