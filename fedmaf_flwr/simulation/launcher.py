"""Launching a simulation's rounds on Flower and Ray, and relaunching if a Ray worker is lost."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

import psutil

from fedmaf_flwr.config.schema import Config, FrozenModel
from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.orchestration.lifecycle import describe_write_failure
from fedmaf_flwr.orchestration.plan import LOG_DIRECTORY
from fedmaf_flwr.server.checkpoint import read_progress
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.simulation.environment import (
    build_module_command,
    build_private_environment,
    check_ray_installed,
    create_scratch_directory,
    format_visible_gpus,
)
from fedmaf_flwr.simulation.launch_protocol import LaunchParameters, RayParameters
from fedmaf_flwr.simulation.plan import SimulationPlan
from fedmaf_flwr.simulation.resources import (
    ResourceAllocation,
    allocate_local_resources,
    detect_local_capacity,
)
from fedmaf_flwr.simulation.supervisor import kill_processes
from fedmaf_flwr.simulation.transport import WorkerLostError
from fedmaf_flwr.text import escape_multiline_text

_MAX_CONSECUTIVE_LOSSES = 3  # With no round finished between them.
_EXIT_TIMEOUT_SECONDS = 10
_LOG_TAIL_BYTES = 4096
_SIGNAL_STATUS_OFFSET = 128


class RuntimeProcess:
    """A supervised process of `simulation.runtime`. Leaving the context kills it and Ray."""

    def __init__(self, config: Config) -> None:
        check_ray_installed()
        self.ray_parameters: RayParameters | None = None
        self._device = config.device
        self._descendants: set[psutil.Process] = set()
        with ExitStack() as stack:
            scratch_directory = stack.enter_context(create_scratch_directory())
            # The run directory may not exist yet, so start-up output is appended to its log later.
            self._startup_log = stack.enter_context(
                tempfile.TemporaryFile(buffering=0, dir=scratch_directory)
            )
            self._connection, child_connection = multiprocessing.Pipe()
            stack.enter_context(self._connection)
            self._descriptor = child_connection.fileno()
            with child_connection:
                self._supervisor = psutil.Popen(
                    [
                        *build_module_command("supervisor"),
                        *(str(os.getpid()), str(self._descriptor)),
                        *(*build_module_command("runtime"), str(self._descriptor)),
                    ],
                    cwd=scratch_directory,
                    env=build_private_environment(scratch_directory, config),
                    stdin=subprocess.DEVNULL,
                    stdout=self._startup_log,
                    stderr=self._startup_log,
                    pass_fds=[self._descriptor],
                    start_new_session=True,  # Only the launcher receives Ctrl-C.
                )
            stack.callback(self._stop_processes)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_runtime()

    def stop_runtime(self) -> None:
        """Kill the processes and delete their files. A second call does nothing."""
        self._cleanup.close()

    def start_ray(self, resources: ResourceAllocation) -> None:
        """Start Ray with `resources`, without waiting for it."""
        self.ray_parameters = _get_ray_parameters(resources)
        visible_gpus = None
        if resources.ray_gpus and self._device in ("auto", "cuda"):
            from fedmaf_flwr.training.device import list_usable_gpus

            # Ray assigns the first GPUs, including any that PyTorch has no kernels for.
            visible_gpus = format_visible_gpus(list_usable_gpus())
        self._send_message(self.ray_parameters.model_copy(update={"visible_gpus": visible_gpus}))

    def run_app(
        self,
        run_directory: Path,
        resources: ResourceAllocation,
        hung_requests: list[tuple[int, str]],
    ) -> Iterator[Event]:
        """Run the ServerApp on `run_directory` with `resources`, and yield its events.

        The last event is `lost` if the process exits. Raises RunError if it never started.
        `hung_requests` is as in LaunchParameters.
        """
        log_path = run_directory / LOG_DIRECTORY / "flower.log"
        has_started = self._receive_message() is not None
        self._move_startup_log(log_path)
        if not has_started:
            raise RunError(
                f"Flower and Ray could not start: {self._describe_exit(log_path)} See '{log_path}'."
            )
        self._send_message(
            LaunchParameters(
                run_directory=run_directory,
                log_path=log_path,
                connection_descriptor=self._descriptor,
                worker_count=resources.workers,
                worker_cpus=resources.worker_cpus,
                worker_gpus=resources.worker_gpus,
                core_count=resources.cores,
                hung_requests=tuple(hung_requests),
            )
        )
        while (message := self._receive_message()) is not None:
            yield Event.model_validate_json(message)
        yield Event(kind="lost", text=f"Flower stopped: {self._describe_exit(log_path)}")

    def _move_startup_log(self, log_path: Path) -> None:
        self._startup_log.seek(0)
        with log_path.open("ab") as log_file:
            log_file.write(self._startup_log.read())
        self._startup_log.seek(0)
        self._startup_log.truncate()

    def _send_message(self, message: FrozenModel) -> None:
        with suppress(ConnectionError):  # The next receive reports that the process has exited.
            self._connection.send_bytes(message.model_dump_json().encode())

    def _receive_message(self) -> bytes | None:
        """Return the next message, or None once the runtime or its supervisor has exited."""
        while True:
            is_supervised = self._supervisor.poll() is None
            with suppress(psutil.Error):
                self._descendants.update(self._supervisor.children(recursive=True))
            try:
                if self._connection.poll(1 if is_supervised else 0):
                    return self._connection.recv_bytes()
            except EOFError, OSError:
                return None
            if not is_supervised:
                return None

    def _describe_exit(self, log_path: Path) -> str:
        exit_status = 0
        with suppress(psutil.TimeoutExpired):
            exit_status = self._supervisor.wait(_EXIT_TIMEOUT_SECONDS) or 0
        self._move_startup_log(log_path)
        if exit_status in (-signal.SIGKILL, _SIGNAL_STATUS_OFFSET + signal.SIGKILL):
            return "its process was killed with SIGKILL, which the system does when out of memory."
        return f"{_read_last_log_line(log_path).rstrip('.')} (exit status {int(exit_status)})."

    def _stop_processes(self) -> None:
        with suppress(psutil.Error):
            self._supervisor.terminate()
        self._supervisor.wait()
        kill_processes(self._descendants)  # In case the supervisor itself was killed.


def launch_simulation(
    run_directory: Path,
    plan: SimulationPlan,
    resources: ResourceAllocation,
    emit_event: EventListener,
    started_runtime: RuntimeProcess | None = None,
) -> None:
    """Run the rounds of `plan` with `resources` until the checkpoint in `run_directory` is final.

    Progress goes to `emit_event`. `started_runtime` is used for the first launch if its Ray
    instance matches `resources`. Raises RunError if the run fails.
    """
    if started_runtime and started_runtime.ray_parameters != _get_ray_parameters(resources):
        started_runtime.stop_runtime()
        started_runtime = None
    loss_count, round_count = 0, len(read_progress(run_directory).rounds)
    hung_requests: list[tuple[int, str]] = []
    while True:
        with started_runtime or RuntimeProcess(plan.config) as runtime:
            started_runtime = None
            if runtime.ray_parameters is None:
                runtime.start_ray(resources)
            for event in runtime.run_app(run_directory, resources, hung_requests):
                if event.kind in ("finished", "failed", "lost"):
                    break
                if len(event.rounds) > round_count:
                    loss_count, round_count = 0, len(event.rounds)
                emit_event(event)
        if event.kind == "finished":
            return
        if event.kind == "failed":
            raise RunError(event.text)
        if event.hung:
            hung_requests.append(event.hung)
        elif (loss_count := loss_count + 1) == _MAX_CONSECUTIVE_LOSSES:
            log_path = run_directory / LOG_DIRECTORY / "flower.log"
            raise RunError(
                f"{event.text} That happened {loss_count} times in a row. See '{log_path}'."
            )
        emit_event(Event(kind="warning", text=f"{event.text} Restarting from the last checkpoint."))


@contextmanager
def prestart_runtime(
    config: Config, dataset_count: int = 1
) -> Iterator[Callable[[Path, SimulationPlan, ResourceAllocation, EventListener], None]]:
    """Start Flower and Ray for `config` on this machine, without waiting.

    Yields a `launch_simulation` that uses them, so that they start while the data is checked.
    A `dataset_count` above 1 is the number of sites.
    """
    if config.device.startswith("cuda"):
        from fedmaf_flwr.training.device import resolve_device

        resolve_device(config.device)  # Refuses a GPU that does not exist.
    with RuntimeProcess(config) as runtime:
        capacity = detect_local_capacity(config.device, config.ray.gpus)
        # The data may give another number of sites. If Ray is then the wrong size, it restarts.
        site_count = dataset_count if dataset_count > 1 else config.sites
        site_count = 1 if config.only_site else max(1, site_count - bool(config.holdout_site))
        equal_sites = dict.fromkeys(map(str, range(min(site_count, capacity.cores))), 1)
        runtime.start_ray(allocate_local_resources(capacity, equal_sites, config))
        yield partial(launch_simulation, started_runtime=runtime)


def serve_launcher(
    parameters: LaunchParameters, run_rounds: Callable[[EventListener], None]
) -> None:
    """Call `run_rounds` in the ServerApp, and send its events and its outcome to the launcher.

    `parameters` holds the descriptor of the connection to the launcher.
    """
    with Connection(os.dup(parameters.connection_descriptor)) as connection:

        def send_event(event: Event) -> None:
            escaped_event = event.model_copy(update={"text": escape_multiline_text(event.text)})
            connection.send_bytes(escaped_event.model_dump_json().encode())

        try:
            run_rounds(send_event)
        except Exception as error:
            with suppress(OSError):  # The log may be on a full disk.
                traceback.print_exc()
            send_event(_create_failure_event(error, parameters))
        else:
            send_event(Event(kind="finished"))


def _create_failure_event(error: Exception, parameters: LaunchParameters) -> Event:
    if isinstance(error, WorkerLostError):
        return Event(kind="lost", text=str(error), hung=error.hung)
    if isinstance(error, RunError | InputError):
        return Event(kind="failed", text=str(error))
    if isinstance(error, OSError):
        return Event(kind="failed", text=describe_write_failure(parameters.run_directory, error))
    text = f"{type(error).__name__}: {error}. '{parameters.log_path}' has the traceback."
    return Event(kind="failed", text=text)


def _get_ray_parameters(resources: ResourceAllocation) -> RayParameters:
    return RayParameters(cpu_count=resources.ray_cpus, gpu_count=resources.ray_gpus)


def _read_last_log_line(log_path: Path) -> str:
    with log_path.open("rb") as log_file:
        log_file.seek(max(0, log_path.stat().st_size - _LOG_TAIL_BYTES))
        return log_file.read().decode(errors="replace").strip().rpartition("\n")[2]
