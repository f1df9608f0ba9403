"""How each framework is started, and how its timings are read and checked."""

import csv
import json
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.processes import run_processes
from benchmarks.task import TASK_VARIABLE, TIMED_ROUND, BenchmarkError, Task, Timings
from fedmaf_flwr.config.overrides import parse_override
from fedmaf_flwr.config.schema import Precision
from fedmaf_flwr.simulation.environment import build_private_environment
from fedmaf_flwr.simulation.plan import SimulationPlan

REPOSITORY_ROOT = Path(__file__).parents[1]
PEERS_PYTHON = REPOSITORY_ROOT / ".venv-peers/bin/python"
_MESSAGE_ROUND_COUNT = 3


def time_fedmaf(task: Task, overrides: tuple[str, ...] = ()) -> Timings:
    """Time `fedmaf simulate` on `task` with `overrides`. Its timed round validates and trains."""
    row = _run_simulation(task, task.data, [*task.overrides, *overrides], TIMED_ROUND)[-1]
    task.check_slice_count("train", int(row["train_slices"]))
    threads = SimulationPlan.from_run_directory(task.directory / "run").threads
    sites = [site for site in _read_rows(task, "sites.csv") if site["round"] == row["round"]]
    core_seconds = sum(float(site["seconds"]) * threads[site["site"]] for site in sites)
    return {"seconds": float(row["seconds"]), "core_seconds": core_seconds}


def time_fedmaf_messages(task: Task) -> Timings:
    """Time rounds with the sites of `task` and a few 64 px slices each: training cannot be off."""
    site_count = task.site_count
    overrides = [f"sites={site_count}", f"phantom.patients={3 * site_count}", "phantom.slices=4"]
    rows = _run_simulation(
        task, None, [*overrides, "alpha=inf", "device=cpu"], 1 + _MESSAGE_ROUND_COUNT
    )
    return {"message_seconds": statistics.median(float(row["seconds"]) for row in rows[1:])}


def time_flower(task: Task, *, uses_fedmaf_step: bool) -> Timings:
    """Time stock Flower on `task`, with the tutorial's step unless `uses_fedmaf_step`."""
    round_count = TIMED_ROUND + 1 + (0 if uses_fedmaf_step else _MESSAGE_ROUND_COUNT)
    task = task.model_copy(
        update={"round_count": round_count, "uses_fedmaf_step": uses_fedmaf_step}
    )
    # Ray's workers import the ClientApp by its module's name, so that cannot be __main__.
    command = [sys.executable, "-c", "from benchmarks.peers.flower_app import main; main()"]
    run_processes(
        task, [(command, _build_environment(task))], partial(task.read_entries, round_count)
    )
    timings = _read_journal_timings(task)
    if empty_rounds := range(TIMED_ROUND + 1, round_count):
        timings["message_seconds"] = statistics.median(map(task.read_round_seconds, empty_rounds))
    return timings


def time_nvflare(task: Task) -> Timings:
    """Time NVFlare's simulator on `task`."""
    command = [_get_peers_python(), "-m", "benchmarks.peers.nvflare_job"]
    is_done = partial(task.read_entries, task.round_count)
    run_processes(task, [(command, _build_environment(task))], is_done)
    # Its sites time-share the cores, so their durations do not measure its scheduling.
    return {"seconds": _read_journal_timings(task)["seconds"]}


def time_pfl(task: Task, precision: Precision) -> Timings:
    """Time pfl-research on `task` in `precision`, with one process per worker."""
    task = task.model_copy(update={"peer_precision": precision})
    environment = _build_environment(task) | {
        "TORCHELASTIC_RUN_ID": "bench",
        "WORLD_SIZE": str(task.worker_count),
        "LOCAL_WORLD_SIZE": str(task.worker_count),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PFL_PYTORCH_DEVICE": "cpu",
    }
    command = [_get_peers_python(), "-m", "benchmarks.peers.pfl_worker"]
    commands = [
        (command, environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(task.worker_count)
    ]
    run_processes(task, commands, lambda: len(task.read_entries(task.round_count)) == len(commands))
    return _read_journal_timings(task)


def time_single_process(task: Task) -> Timings:
    """Time plain training steps and both data pipelines on `task`, without federation."""
    environment = _build_environment(task) | {"OMP_NUM_THREADS": str(task.core_count)}
    run_processes(task, [([sys.executable, "-m", "benchmarks.single_process"], environment)])
    return dict(json.loads((task.directory / "timings.json").read_bytes()))


@dataclass(frozen=True)
class Framework:
    label: str
    time_task: Callable[[Task], Timings]
    is_peer: bool = False


FRAMEWORKS = {
    "ours": Framework("FedMAF", time_fedmaf),
    "flower": Framework(
        "Stock Flower with Ray", partial(time_flower, uses_fedmaf_step=False), is_peer=True
    ),
    "plain": Framework("Plain steps, scaled to a round's training", time_single_process),
    "pfl": Framework("pfl-research", partial(time_pfl, precision="float32"), is_peer=True),
    "pfl-bfloat16": Framework(
        "pfl-research in bfloat16", partial(time_pfl, precision="bfloat16"), is_peer=True
    ),
    "centralized": Framework(
        "FedMAF, centralised", partial(time_fedmaf, overrides=("strategy=centralized",))
    ),
    "nvflare": Framework("NVFlare's simulator", time_nvflare, is_peer=True),
    "flower-tuned": Framework(
        "Stock Flower with FedMAF's step", partial(time_flower, uses_fedmaf_step=True)
    ),
    "float32": Framework(
        "FedMAF in float32", partial(time_fedmaf, overrides=("precision=float32",))
    ),
    "messages": Framework("FedMAF on a few slices", time_fedmaf_messages),
}


def _run_simulation(
    task: Task, data: Path | None, overrides: list[str], round_count: int
) -> list[dict[str, str]]:
    """Simulate `round_count` rounds on `data` with `overrides`, and return rounds.csv."""
    script = str(REPOSITORY_ROOT / "run_simulation.py")
    fixed = [f"rounds={round_count}", "patience=null", "pretrained=false", "score_test=false"]
    # The command refuses a repeated key, so a later override replaces an earlier one here.
    settings = dict(map(parse_override, [*overrides, *fixed]))
    command = [sys.executable, script, "--out", str(task.directory / "run")]
    command += ["--data", str(data)] if data else []
    command += [f"{key}={value}" for key, value in settings.items()]
    run_processes(
        task,
        [(command, os.environ)],
        lambda: len(_read_rows(task, "rounds.csv")) == round_count,
        cwd=Path.cwd(),  # The overrides may hold relative paths.
        grace_seconds=20,
    )
    if len(rows := _read_rows(task, "rounds.csv")) < round_count:
        raise BenchmarkError(f"it stopped after {len(rows)} of {round_count} rounds")
    return rows


def _read_rows(task: Task, file_name: str) -> list[dict[str, str]]:
    path = task.directory / "run" / file_name
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def _get_peers_python() -> str:
    if not PEERS_PYTHON.exists():
        raise BenchmarkError(".venv-peers is missing. `make bench` creates it")
    return str(PEERS_PYTHON)


def _build_environment(task: Task) -> dict[str, str]:
    """Write `task` to its directory, and return an environment without telemetry that names it."""
    task_path = task.directory / "task.json"
    task_path.write_text(task.model_dump_json(), encoding="utf-8")
    environment = build_private_environment(task.directory, task.config)
    return environment | {
        TASK_VARIABLE: str(task_path),
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY_ROOT), environment["PYTHONPATH"]]),
        "TMPDIR": str(task.directory),
        "OMP_NUM_THREADS": str(task.thread_count),
        "CUDA_VISIBLE_DEVICES": "",
    }


def _read_journal_timings(task: Task) -> Timings:
    if not task.read_entries(task.round_count):
        raise BenchmarkError(f"it stopped before round {task.round_count}")
    entries = task.read_entries(TIMED_ROUND)
    for part in ("train", "validation"):
        task.check_slice_count(part, sum(item.slice_count for item in entries if item.part == part))
    return {
        "seconds": task.read_round_seconds(TIMED_ROUND),
        "core_seconds": task.thread_count * sum(entry.seconds for entry in entries),
    }
