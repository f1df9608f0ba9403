"""The number of Ray workers of a run, and their shares of the cores, memory and GPUs."""

import heapq
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import joblib
import psutil

from fedmaf_flwr.config.schema import Config, FrozenModel
from fedmaf_flwr.simulation.environment import check_ray_installed
from fedmaf_flwr.training.memory import GIGABYTE, PROCESS_BYTES, estimate_training_bytes

_MAX_WORKERS_PER_GPU = 4
# Training speed grows with this power of the thread count: two threads are 1.75 times as fast.
_THREAD_SCALING_EXPONENT = 0.8
# The duration is a rough estimate, so more threads are used only if they shorten it by 2%.
_MAX_DURATION_RATIO = 0.98


class NodeCapacity(FrozenModel):
    cores: int
    memory: int  # In bytes.
    gpus: int
    gpu_memory: int  # Of the smallest GPU, or 0 if Ray's GPUs are only logical.

    def divide_capacity(self, run_count: int) -> Self:
        """Return the cores and memory for each of `run_count` concurrent runs."""
        return self.model_copy(
            update={"cores": max(1, self.cores // run_count), "memory": self.memory // run_count}
        )


@dataclass(frozen=True)
class ResourceAllocation:
    workers: int
    worker_cpus: int  # Ray's logical CPUs.
    worker_gpus: float
    cores: int  # The limit on the sum of the running sites' threads.
    ray_cpus: int | None  # None on a cluster, which has its own counts.
    ray_gpus: int | None
    threads: dict[str, int]  # By site. A resumed run keeps its stored counts instead.


def detect_local_capacity(device: str, gpu_count: int | None = None) -> NodeCapacity:
    """Return what this process may use with `device`. `gpu_count` overrides the detected count."""
    check_ray_installed()
    gpu_sizes = [] if device in ("cpu", "mps") else _list_gpu_sizes(device)
    return NodeCapacity(
        cores=joblib.cpu_count(only_physical_cores=True),
        memory=detect_memory_limit(),
        gpus=len(gpu_sizes) if gpu_count is None or device in ("cpu", "mps") else gpu_count,
        gpu_memory=min(gpu_sizes, default=0),
    )


def detect_memory_limit(root: Path = Path("/")) -> int:
    """Return the smallest of the physical memory, the cgroup limits and the Slurm allocation.

    `root` is the directory that contains proc/ and sys/.
    """
    return min(psutil.virtual_memory().total, *_read_cgroup_limits(root), _read_slurm_limit())


def count_concurrent_runs(capacity: NodeCapacity, config: Config) -> int:
    """Return how many single-worker runs with `config` fit in `capacity`.

    Such runs keep every core busy, which the unequal sites of one run seldom do.
    """
    max_count = capacity.gpus or capacity.cores // (config.threads or 1)
    feasible_counts = (
        count
        for count in range(1, 1 if config.device == "mps" else max_count + 1)
        if _count_workers_in_memory(capacity.divide_capacity(count), config, capacity.gpus > 0) > 0
    )
    return max(feasible_counts, default=1)


def allocate_local_resources(
    capacity: NodeCapacity, slice_counts: Mapping[str, int], config: Config
) -> ResourceAllocation:
    """Divide `capacity` between sites with `slice_counts` training slices, under `config`."""
    uses_gpus = capacity.gpus > 0 and capacity.gpu_memory > 0
    worker_count = min(
        len(slice_counts),
        capacity.cores // (config.threads or 1),
        _count_workers_in_memory(capacity, config, uses_gpus),
    )
    if capacity.gpus:
        worker_count = min(worker_count, capacity.gpus * _count_workers_per_gpu(capacity, config))
    worker_count = 1 if config.device == "mps" else max(1, worker_count)
    if config.threads or uses_gpus:
        thread_counts = dict.fromkeys(slice_counts, config.threads or 1)
    else:
        thread_counts = plan_threads(slice_counts, cores=capacity.cores, workers=worker_count)
    workers_per_gpu = math.ceil(worker_count / capacity.gpus) if capacity.gpus else 0
    return ResourceAllocation(
        workers=worker_count,
        worker_cpus=1,
        worker_gpus=_compute_gpu_fraction(workers_per_gpu),
        cores=capacity.cores,
        ray_cpus=worker_count,
        ray_gpus=capacity.gpus,
        threads=thread_counts,
    )


def allocate_cluster_resources(
    nodes: Sequence[NodeCapacity], slice_counts: Mapping[str, int], config: Config
) -> ResourceAllocation:
    """Divide `nodes` between the sites of `slice_counts`, under `config`.

    Flower fills a cluster with equal workers, so they get the most CPUs that leave one per site.
    """
    site_count, workers_per_gpu = len(slice_counts), 0
    if gpu_nodes := [node for node in nodes if node.gpus]:
        workers_per_gpu = min(
            math.ceil(site_count / sum(node.gpus for node in gpu_nodes)),
            *(_count_workers_per_gpu(node, config) for node in gpu_nodes),
        )
    usable_nodes = gpu_nodes or nodes

    def count_node_workers(node: NodeCapacity, worker_cpus: int) -> int:
        return min(node.cores // worker_cpus, node.gpus * workers_per_gpu or node.cores)

    def count_busy_workers(worker_cpus: int) -> int:
        return min(site_count, sum(count_node_workers(node, worker_cpus) for node in usable_nodes))

    cpu_counts = range(1, max(node.cores for node in usable_nodes) + 1)
    feasible_cpu_counts = [
        cpus
        for cpus in cpu_counts
        if all(
            count_node_workers(node, cpus) <= _count_workers_in_memory(node, config, node.gpus > 0)
            for node in usable_nodes
        )
    ] or [cpu_counts[-1]]
    worker_cpus = max(feasible_cpu_counts, key=lambda cpus: (count_busy_workers(cpus), cpus))
    worker_count = count_busy_workers(worker_cpus)
    return ResourceAllocation(
        workers=worker_count,
        worker_cpus=worker_cpus,
        worker_gpus=_compute_gpu_fraction(workers_per_gpu),
        cores=worker_count * 1024,  # No limit, since Ray reserves each worker's cores.
        ray_cpus=None,
        ray_gpus=None,
        threads=dict.fromkeys(slice_counts, config.threads or worker_cpus),
    )


def plan_threads(slice_counts: Mapping[str, int], *, cores: int, workers: int) -> dict[str, int]:
    """Return thread counts for the sites of `slice_counts` that shorten a round.

    A round lasts as long as its slowest site, so threads are added greedily to that site, and the
    best plan for `cores` and `workers` is kept.
    """

    def estimate_duration(thread_counts: Mapping[str, int]) -> float:
        return estimate_round_duration(slice_counts, thread_counts, cores=cores, workers=workers)

    sites = sorted(slice_counts, key=lambda site: (-slice_counts[site], site))
    thread_counts = dict.fromkeys(sites, 1)
    best_plan, best_duration = dict(thread_counts), estimate_duration(thread_counts)
    while candidates := [site for site in sites[:workers] if thread_counts[site] < cores]:
        slowest_site = max(
            candidates,
            key=lambda site: _estimate_site_duration(slice_counts[site], thread_counts[site]),
        )
        thread_counts[slowest_site] += 1
        if (duration := estimate_duration(thread_counts)) < _MAX_DURATION_RATIO * best_duration:
            best_plan, best_duration = dict(thread_counts), duration
    # With few workers, the sites that start later need threads as much as the first ones.
    uniform_plan = dict.fromkeys(sites, max(1, cores // workers))
    is_uniform_faster = estimate_duration(uniform_plan) < _MAX_DURATION_RATIO * best_duration
    return uniform_plan if is_uniform_faster else best_plan


def estimate_round_duration(
    slice_counts: Mapping[str, int], thread_counts: Mapping[str, int], *, cores: int, workers: int
) -> float:
    """Return the duration of a round over `slice_counts`, in single-threaded slices.

    Sites start in the order of `thread_counts`, once one of `workers` and enough `cores` are free.
    """
    running_sites: list[tuple[float, int]] = []  # End times and thread counts.
    current_time, busy_cores = 0.0, 0
    for site, thread_count in thread_counts.items():
        while running_sites and (
            len(running_sites) >= workers or busy_cores + thread_count > cores
        ):
            current_time, freed_cores = heapq.heappop(running_sites)
            busy_cores -= freed_cores
        end_time = current_time + _estimate_site_duration(slice_counts[site], thread_count)
        heapq.heappush(running_sites, (end_time, thread_count))
        busy_cores += thread_count
    return max(running_sites)[0]


def _estimate_site_duration(slice_count: int, thread_count: int) -> float:
    return float(slice_count / thread_count**_THREAD_SCALING_EXPONENT)


def _list_gpu_sizes(device: str) -> list[int]:
    """Querying a GPU's properties creates no CUDA context."""
    import torch

    from fedmaf_flwr.training.device import list_usable_gpus

    indices = [int(device[5:])] if device.startswith("cuda:") else list_usable_gpus()
    return [torch.cuda.get_device_properties(index).total_memory for index in indices]


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, in cgroup v1 and v2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:  # Not Linux.
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file_name = (
            ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        )
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            with suppress(OSError, ValueError):  # No file, or "max".
                yield int((root / "sys/fs/cgroup" / mount / ancestor / file_name).read_bytes())


def _read_slurm_limit() -> int:
    """Slurm can enforce a job's memory by polling, without a cgroup. Zero means the whole node."""

    def read_variable(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    mebibytes = read_variable("MEM_PER_NODE") or (
        read_variable("MEM_PER_CPU") * read_variable("CPUS_ON_NODE")
    )
    return mebibytes * 2**20 or psutil.virtual_memory().total


def _count_workers_in_memory(node: NodeCapacity, config: Config, uses_gpus: bool) -> int:
    """Memory is reserved for the server and for the user's other processes."""
    training_bytes = estimate_training_bytes(config.train.batch_size, config.image_size)
    worker_bytes = 2 * GIGABYTE if uses_gpus else PROCESS_BYTES + training_bytes
    return int((0.9 * node.memory - 2 * GIGABYTE) // worker_bytes)


def _count_workers_per_gpu(node: NodeCapacity, config: Config) -> int:
    if not node.gpu_memory:
        return _MAX_WORKERS_PER_GPU
    training_bytes = estimate_training_bytes(config.train.batch_size, config.image_size)
    worker_count = int(0.8 * node.gpu_memory // (GIGABYTE + training_bytes))
    return max(1, min(worker_count, _MAX_WORKERS_PER_GPU))


def _compute_gpu_fraction(workers_per_gpu: int) -> float:
    """Rounded down, since Flower divides by it: a third that is rounded up would lose a worker."""
    return math.floor(100 / workers_per_gpu) / 100 if workers_per_gpu else 0
