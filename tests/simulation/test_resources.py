import types

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.simulation.resources import (
    NodeCapacity,
    allocate_cluster_resources,
    allocate_local_resources,
    detect_memory_limit,
    estimate_round_duration,
    plan_threads,
)

GIGABYTE = 10**9
PAPER_CONFIG = load_config(["recipe=paper"])


def name_sites(*slice_counts):
    return {str(index): slice_count for index, slice_count in enumerate(slice_counts)}


def create_node(cores, gpus=0, memory=256, gpu_memory=80):
    gpu_bytes = gpu_memory * GIGABYTE if gpus else 0
    return NodeCapacity(cores=cores, memory=memory * GIGABYTE, gpus=gpus, gpu_memory=gpu_bytes)


@pytest.mark.parametrize(
    ("slice_counts", "cores", "expected"),
    [
        (name_sites(400, 400, 400, 400), 2, [1, 1, 1, 1]),
        (name_sites(150, 1400, 150), 2, [1, 2, 1]),
        (name_sites(1700), 2, [2]),
        (name_sites(400, 400, 400, 400), 8, [2, 2, 2, 2]),
    ],
)
def test_plan_threads_larger_sites_get_more_threads(slice_counts, cores, expected):
    plan = plan_threads(slice_counts, cores=cores, workers=min(cores, len(slice_counts)))
    assert [plan[site] for site in slice_counts] == expected


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.integers(1, 2000), min_size=1, max_size=8), st.integers(1, 16), st.integers(1, 8)
)
def test_plan_threads_any_sites_fits_cores_and_beats_single_threads(sizes, cores, workers):
    slice_counts, limits = name_sites(*sizes), {"cores": cores, "workers": min(workers, cores)}
    plan = plan_threads(slice_counts, **limits)
    baseline = estimate_round_duration(slice_counts, dict.fromkeys(plan, 1), **limits)
    assert all(1 <= thread_count <= cores for thread_count in plan.values())
    assert estimate_round_duration(slice_counts, plan, **limits) <= baseline


@pytest.mark.parametrize(
    ("site_count", "gpus", "expected_workers", "expected_fraction"),
    [(4, 1, 4, 0.25), (3, 1, 3, 0.33), (4, 2, 4, 0.5), (40, 2, 8, 0.25), (1, 8, 1, 1)],
)
def test_allocate_local_resources_workers_share_gpus(
    site_count, gpus, expected_workers, expected_fraction
):
    sites = name_sites(*[100] * site_count)
    allocation = allocate_local_resources(create_node(16, gpus), sites, PAPER_CONFIG)
    assert allocation.workers == expected_workers
    assert allocation.worker_gpus == expected_fraction
    # Flower's worker count, after the fraction has passed through a protobuf float.
    assert int(gpus / float(np.float32(expected_fraction))) >= expected_workers


@pytest.mark.parametrize(
    ("node", "expected"), [(create_node(16, memory=16), 4), (create_node(16, 1, gpu_memory=4), 1)]
)
def test_allocate_local_resources_memory_limits_workers(node, expected):
    assert allocate_local_resources(node, name_sites(*[100] * 40), PAPER_CONFIG).workers == expected


@pytest.mark.parametrize(
    ("nodes", "expected_fraction"),
    [([create_node(16)] * 2, 0), ([create_node(4), create_node(16, 1), create_node(16, 1)], 0.5)],
)
def test_allocate_cluster_resources_gives_one_worker_per_site(nodes, expected_fraction):
    allocation = allocate_cluster_resources(nodes, name_sites(100, 100, 100, 100), PAPER_CONFIG)
    assert allocation.workers == 4
    assert allocation.worker_cpus == 8
    assert allocation.worker_gpus == expected_fraction
    assert allocation.ray_cpus is None


@pytest.mark.parametrize(
    ("membership", "limit_files", "variables", "expected"),
    [
        ("0::/", {"memory.max": "max"}, {}, 2**40),
        ("0::/", {"memory.max": "500"}, {}, 500),
        ("0::/job/step", {"job/memory.max": "600", "job/step/memory.max": "max"}, {}, 600),
        ("5:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "700"}, {}, 700),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "800"}, {}, 800),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "32"}, 32 * 2**20),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "4", "SLURM_CPUS_ON_NODE": "3"}, 12 * 2**20),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "0"}, 2**40),
    ],
)
def test_detect_memory_limit_cgroups_and_slurm_give_smallest(
    tmp_path, monkeypatch, membership, limit_files, variables, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limit_files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=2**40))
    assert detect_memory_limit(tmp_path) == expected
