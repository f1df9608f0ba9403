"""The messages between the launcher and the Simulation Runtime's process.

They travel as JSON over one socket pair, which has no address and works on a full disk:
RayParameters to the runtime, an empty acknowledgement back once Ray has started,
LaunchParameters to the runtime, and then the ServerApp's events back.
"""

from fedmaf_flwr.config.schema import FrozenModel, StoredPath

LAUNCH_VARIABLE = "FEDMAF_LAUNCH"  # Holds the LaunchParameters in the ServerApp's process.
APP_COMPONENTS = {"serverapp": "fedmaf_flwr.server_app:app", "clientapp": "clients.app:app"}


class RayParameters(FrozenModel):
    """The resources of a private Ray instance. The counts are None for an existing cluster."""

    cpu_count: int | None
    gpu_count: int | None
    visible_gpus: str | None = None  # A value for CUDA_VISIBLE_DEVICES.


class LaunchParameters(FrozenModel):
    """The run to execute, and its resources."""

    run_directory: StoredPath
    log_path: StoredPath
    connection_descriptor: int
    worker_count: int
    worker_cpus: int
    worker_gpus: float
    core_count: int
    hung_requests: tuple[tuple[int, str], ...]  # Rounds and sites that hung in earlier launches.
