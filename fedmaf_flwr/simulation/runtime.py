"""The process that starts Ray and runs the ServerApp in Flower's Simulation Runtime.

This is what `flwr run` starts on a SuperLink. It is called directly, because a SuperLink accepts
code from every account that can reach its port. Flower therefore listens on no socket.
Usage: python -m fedmaf_flwr.simulation.runtime DESCRIPTOR, in the launch's scratch directory.
"""

import importlib
import logging
import os
import sys
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import ray
import tomli_w
from flwr.app import Context, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.telemetry import EventType

from fedmaf_flwr.simulation.launch_protocol import (
    APP_COMPONENTS,
    LAUNCH_VARIABLE,
    LaunchParameters,
    RayParameters,
)

# Each worker imports these as soon as it starts, instead of on its first message.
_WORKER_MODULES = "torch,timm,flwr.simulation.ray_transport.ray_actor"


def run_runtime(connection: Connection) -> None:
    """Start Ray, acknowledge that on `connection`, and run the launch that it then describes."""
    print("Starting Ray and Flower's Simulation Runtime.")
    _start_ray(RayParameters.model_validate_json(connection.recv_bytes()))
    importlib.import_module(APP_COMPONENTS["serverapp"].partition(":")[0])
    connection.send_bytes(b"")
    os.environ[LAUNCH_VARIABLE] = connection.recv_bytes().decode()
    parameters = LaunchParameters.model_validate_json(os.environ[LAUNCH_VARIABLE])
    with parameters.log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    _run_app(parameters)


def _start_ray(parameters: RayParameters) -> None:
    initialize_ray = partial(ray.init, include_dashboard=False, logging_level=logging.WARNING)
    if parameters.cpu_count is None:
        # The nodes of a cluster do not inherit this process's environment.
        runtime_environment = {"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}}
        initialize_ray(runtime_env=runtime_environment)
        return
    if parameters.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = parameters.visible_gpus
    # Ray would set OMP_NUM_THREADS only after the workers have imported their modules.
    worker_variables = {"OMP_NUM_THREADS": "1", "RAY_preload_python_modules": _WORKER_MODULES}
    inherited_variables = dict(os.environ)
    os.environ.update(worker_variables | inherited_variables)
    try:
        initialize_ray(num_cpus=parameters.cpu_count, num_gpus=parameters.gpu_count)
    except Exception as error:
        # Ray reports only a timeout when one of its daemons fails.
        for log_path in Path().glob("ray/session_latest/logs/*.err"):
            if log_text := log_path.read_text(encoding="utf-8", errors="replace").strip():
                print(f"{log_path.name}:\n{log_text}")
                error.add_note(f"({log_path.name}: {log_text.splitlines()[0]})")
        raise
    for name in worker_variables.keys() - inherited_variables.keys():
        del os.environ[name]


def _run_app(parameters: LaunchParameters) -> None:
    run = Run.create_empty(run_id=1)
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    run.override_config = {"out": str(parameters.run_directory)}
    TaskIdentity.run_id, TaskIdentity.task_id = run.run_id, run.primary_task_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    client_resources = {"num_cpus": parameters.worker_cpus, "num_gpus": parameters.worker_gpus}
    _run_simulation(
        num_supernodes=parameters.worker_count,
        server_app_attr=APP_COMPONENTS["serverapp"],
        client_app_attr=APP_COMPONENTS["clientapp"],
        server_app_context=Context(
            run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), dict(run.override_config)
        ),
        backend_config={"client_resources": {**client_resources}},
        app_dir=str(_write_app_directory()),
        is_app=True,
        run=run,
        exit_event=EventType.FLWR_SIMULATION_RUN_LEAVE,
    )


def _write_app_directory() -> Path:
    """The Flower app names the installed code, and contains none."""
    app_settings = {"publisher": "fedmaf", "components": APP_COMPONENTS, "config": {"out": ""}}
    project = {
        "project": {"name": "fedmaf-flwr", "version": "1.0.0"},
        "tool": {"flwr": {"app": app_settings}},
    }
    app_directory = Path("app").resolve()
    app_directory.mkdir()
    (app_directory / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return app_directory


def _format_root_cause(error: BaseException) -> str:
    notes = getattr(error, "__notes__", [])
    while error.__cause__:
        error = error.__cause__
    return " ".join([f"{type(error).__name__}:", *str(error).split(), *notes])


if __name__ == "__main__":
    # Ray's processes must not keep the connection open after this one has exited.
    os.set_inheritable(int(sys.argv[1]), False)
    launcher_connection = Connection(int(sys.argv[1]))
    try:
        run_runtime(launcher_connection)
    except Exception as failure:
        traceback.print_exc()
        print(_format_root_cause(failure))  # The launcher quotes the last line.
        os._exit(1)  # The ServerApp's thread would block a normal exit.
