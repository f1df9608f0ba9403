"""Inspection of every node of an existing Ray cluster, before any training starts."""

import os
import subprocess
import sys
import time
import uuid
from importlib.metadata import version
from pathlib import Path

from fedmaf_flwr.config.schema import Config, FrozenModel, StoredPath
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.simulation.environment import (
    build_module_command,
    build_private_environment,
    check_ray_installed,
    create_scratch_directory,
)
from fedmaf_flwr.simulation.resources import NodeCapacity, detect_local_capacity
from fedmaf_flwr.storage.files import TEMPORARY_SUFFIX

_INSPECTION_TIMEOUT_SECONDS = 120
_IDLE_TIMEOUT_SECONDS = 20
_MATCHING_DISTRIBUTIONS = ("fedmaf-flwr", "flwr", "torch")
_RESULT_FILE = "inspection.json"


class InspectionRequest(FrozenModel):
    probe_path: StoredPath  # A new file in the run directory.
    cache_paths: tuple[StoredPath, ...]
    device: str
    versions: str


class InspectionResult(FrozenModel):
    faults: tuple[str, ...]
    nodes: tuple[NodeCapacity, ...]


def inspect_cluster(
    config: Config, run_directory: Path, cache_paths: list[Path]
) -> list[NodeCapacity]:
    """Return the capacity of each node of the cluster at `config.ray.address`.

    Raises InputError unless every node can write `run_directory` and read `cache_paths`. Ray runs
    in a child process, so that it does not change the state of the caller's.
    """
    check_ray_installed()
    override = f"'ray.address={config.ray.address}'"
    # A node that sees this new file sees the run directory itself, not another of the same name.
    probe_path = run_directory / f".probe.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}"
    request = InspectionRequest(
        probe_path=probe_path,
        cache_paths=tuple(cache_paths),
        device=config.device,
        versions=_format_versions(),
    )
    with create_scratch_directory() as scratch_directory:
        probe_path.touch()
        try:
            process = subprocess.run(
                build_module_command("cluster"),
                input=request.model_dump_json().encode(),
                cwd=scratch_directory,
                env=build_private_environment(scratch_directory, config),
                capture_output=True,
                timeout=_INSPECTION_TIMEOUT_SECONDS,
            )
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_line or f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            cause = f"no response in {_INSPECTION_TIMEOUT_SECONDS} s"
        finally:
            probe_path.unlink()
        if not (result_path := scratch_directory / _RESULT_FILE).exists():
            raise InputError(
                f"{override}: the cluster cannot be used ({cause}). Check it with `ray status`, "
                "and launch from one of its nodes."
            )
        result = InspectionResult.model_validate_json(result_path.read_bytes())
    if result.faults:
        raise InputError("\n".join([f"{override}: the cluster is not ready.", *result.faults]))
    return list(result.nodes)


def inspect_node(request: InspectionRequest, gpu_count: int) -> InspectionResult:
    """Check `request` on the node that runs this call, which has `gpu_count` GPUs in Ray."""
    from fedmaf_flwr.training.device import resolve_device

    faults, device = [], request.device
    if not (os.access(request.probe_path.parent, os.W_OK) and request.probe_path.exists()):
        faults.append(
            "cannot write to the run directory. Put --out on a shared file system, and start Ray "
            "under the account that launches the run."
        )
    if not all(os.access(path, os.R_OK) for path in request.cache_paths):
        faults.append("cannot read the cache. Put cache_dir on a shared file system.")
    if request.versions != (node_versions := _format_versions()):
        faults.append(f"has {node_versions}. Install {request.versions} there.")
    try:
        resolve_device(device if gpu_count or device != "cuda" else "cpu")
    except InputError as error:
        faults.append(f"has a fault: {error}")
        device = "cpu"
    return InspectionResult(faults=tuple(faults), nodes=(detect_local_capacity(device, gpu_count),))


def inspect_all_nodes(request: InspectionRequest) -> InspectionResult:
    """Connect to the cluster that RAY_ADDRESS names, and check `request` on each node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    worker_variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),  # As for the workers of the run.
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # A task that reserves no GPU still sees them.
    }
    ray.init(runtime_env={"env_vars": worker_variables})
    ray_nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    task = ray.remote(num_cpus=0)(inspect_node)
    futures = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(ray_node["NodeID"], soft=False)
        ).remote(request, int(ray_node["Resources"].get("GPU", 0)))
        for ray_node in ray_nodes
    ]
    faults: list[str] = []
    capacities: list[NodeCapacity] = []
    for ray_node, future in zip(ray_nodes, futures, strict=True):
        node_name = f"Node {ray_node['NodeManagerAddress']} ({ray_node['NodeID'][:8]})"
        try:
            result = ray.get(future)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            faults.append(f"{node_name} cannot run the package ({cause}). Install it there.")
            continue
        faults += [f"{node_name} {fault}" for fault in result.faults]
        core_count = int(ray_node["Resources"]["CPU"])
        capacities += [node.model_copy(update={"cores": core_count}) for node in result.nodes]
    if not ray_nodes:
        faults.append("No node has a CPU. Start the nodes with --num-cpus.")
    elif request.device == "cuda" and not any(node.gpus for node in capacities):
        faults.append("'device=cuda' needs a node with a GPU. Add one, or use device=auto.")
    # Flower requests a worker for every CPU, and would wait indefinitely for reserved ones.
    deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    total_cpus = ray.cluster_resources().get("CPU", 0)
    while (free_cpus := ray.available_resources().get("CPU", 0)) < total_cpus:
        if time.monotonic() > deadline:
            faults.append(f"Only {free_cpus:g} of {total_cpus:g} CPUs are free. A run needs all.")
            break
        time.sleep(0.2)
    return InspectionResult(faults=tuple(faults), nodes=tuple(capacities))


def _format_versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in _MATCHING_DISTRIBUTIONS)


if __name__ == "__main__":
    # Imported by name, so that Ray sends the nodes references to this module and not copies.
    from fedmaf_flwr.simulation import cluster

    parsed_request = cluster.InspectionRequest.model_validate_json(sys.stdin.buffer.read())
    Path(_RESULT_FILE).write_bytes(
        cluster.inspect_all_nodes(parsed_request).model_dump_json().encode()
    )
