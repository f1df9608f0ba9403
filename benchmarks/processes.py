"""Running a framework's processes until a condition holds, and then killing all of them."""

import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.task import BenchmarkError, Task
from fedmaf_flwr.simulation.supervisor import kill_processes

_PR_SET_CHILD_SUBREAPER = 36
_POLL_INTERVAL_SECONDS = 0.5


def run_processes(
    task: Task,
    commands: Sequence[tuple[Sequence[str], Mapping[str, str]]],
    is_done: Callable[[], object] = lambda: False,
    *,
    cwd: Path | None = None,
    grace_seconds: float = 0,
) -> None:
    """Run the (command, environment) pairs in `commands` until `is_done()` or they exit.

    They run in `cwd`, or else in the directory of `task`. Afterwards they get SIGINT and
    `grace_seconds` to exit, and then every descendant of this process is killed.
    """
    if sys.platform == "linux":  # Detached daemons then remain descendants of this process.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    processes: list[subprocess.Popen[bytes]] = []
    try:
        with task.log_path.open("wb") as log_file:
            for command, environment in commands:
                processes.append(
                    subprocess.Popen(
                        command,
                        cwd=cwd or task.directory,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log_file,
                        stderr=log_file,
                        start_new_session=True,
                    )
                )
        _wait_until_done(processes, is_done, task.timeout_seconds)
    finally:
        try:
            for process in processes if grace_seconds else ():
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace_seconds)
        finally:
            while descendants := psutil.Process().children(recursive=True):
                kill_processes(descendants)
                psutil.wait_procs(descendants, timeout=0.05)


def _wait_until_done(
    processes: Sequence[subprocess.Popen[bytes]],
    is_done: Callable[[], object],
    timeout_seconds: float,
) -> None:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        exit_statuses = [process.poll() for process in processes]
        if is_done() or all(status == 0 for status in exit_statuses):
            return
        if any(exit_statuses):
            raise BenchmarkError(f"it exited with status {next(filter(None, exit_statuses))}")
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise BenchmarkError(f"it had not finished after {timeout_seconds:g} s (--timeout)")
