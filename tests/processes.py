"""Starting real launches, and tracking the processes that they start."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.simulation.environment import build_private_environment, create_scratch_directory
from fedmaf_flwr.simulation.supervisor import kill_processes

REPOSITORY_ROOT = Path(__file__).parents[1]
TINY_OVERRIDES = (
    *("phantom.patients=14", "phantom.slices=4", "phantom.size=64"),
    *("sites=3", "threads=1", "device=cpu", "bootstrap_draws=100"),
)
# FedAMP keeps state on the server and at the sites.
STATEFUL_OVERRIDES = (*TINY_OVERRIDES, "strategy=fedamp", "rounds=4")


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class ManagedProcess:
    """A child process and its observed descendants, which are killed when the context exits."""

    def __init__(self, command, **options):
        self.process = psutil.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell's background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
        self.descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_processes([*self.list_descendants(), self.process])
        self.process.wait()
        self.process.stdout.close()

    def list_descendants(self):
        """Return the observed descendants that are still alive."""
        with suppress(psutil.Error):
            self.descendants.update(self.process.children(recursive=True))
        return list(filter(is_alive, self.descendants))

    def wait_for_rounds(self, run_directory, round_count):
        def has_enough_rounds():
            self.list_descendants()
            assert self.process.poll() is None, self.process.stdout.read()
            path = run_directory / "rounds.csv"
            return path.exists() and len(path.read_bytes().splitlines()) > round_count

        wait_until(has_enough_rounds)

    def wait_for_exit(self):
        """Return the exit status and the combined output."""
        while True:
            self.list_descendants()
            with suppress(subprocess.TimeoutExpired):
                output, _ = self.process.communicate(timeout=0.5)
                return self.process.returncode, output


def start_simulation(run_directory, *arguments, **options):
    script = REPOSITORY_ROOT / "run_simulation.py"
    return ManagedProcess([sys.executable, script, "--out", run_directory, *arguments], **options)


@contextmanager
def create_offline_environment():
    """Yield a scratch directory and variables that disable Flower's and Ray's telemetry."""
    with create_scratch_directory() as scratch_directory:
        yield scratch_directory, build_private_environment(scratch_directory, load_config())
