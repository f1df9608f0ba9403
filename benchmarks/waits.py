"""Time everything outside a round, and record the memory of a complete run (Linux).

python -m benchmarks.waits [--data DIR] [--out DIR] [KEY=VALUE ...]
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.timing import measure_median_seconds
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.orchestration.plan import LOG_DIRECTORY
from fedmaf_flwr.simulation.plan import SimulationJob
from fedmaf_flwr.simulation.preparation import create_plan

FEDMAF_COMMAND = (sys.executable, "-c", "from fedmaf_flwr.cli.main import main; main()")
_MEMORY_INTERVAL_SECONDS = 2  # Reading the memory slows the run slightly.


def time_command(*arguments: str, expected_status: int = 0, repeat_count: int = 1) -> float:
    """Return the median seconds of `repeat_count` runs of `fedmaf` with `arguments`.

    Exits if one does not return `expected_status`.
    """

    def run_command() -> None:
        process = subprocess.run([*FEDMAF_COMMAND, *arguments], capture_output=True, text=True)
        if process.returncode != expected_status:
            command = " ".join(arguments)
            raise SystemExit(
                f"`fedmaf {command}` exited with {process.returncode}. {process.stderr}"
            )

    return measure_median_seconds(run_command, repeat_count)


def measure_gigabytes(root: psutil.Process) -> float:
    """Return the proportional set size of `root` and its descendants."""
    byte_count = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                byte_count += process.memory_full_info().pss
    return byte_count / 1e9


def read_round_seconds(run_directory: Path) -> list[float]:
    """Return the duration of each finished round in `run_directory`."""
    path = run_directory / "rounds.csv"
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return [float(row["seconds"]) for row in rows]


def measure_run(arguments: Sequence[str], run_directory: Path) -> dict[str, object]:
    """Return the durations and the memory of a simulation with `arguments` in `run_directory`."""
    start_time, gigabytes_by_round = time.perf_counter(), dict[int, float]()
    command = [*FEDMAF_COMMAND, "simulate", *arguments, "--out", run_directory]
    process = psutil.Popen(command, stdout=sys.stderr)
    while process.poll() is None:
        round_number = len(read_round_seconds(run_directory)) + 1
        gigabytes = round(measure_gigabytes(process), 2)
        gigabytes_by_round[round_number] = max(gigabytes_by_round.get(round_number, 0), gigabytes)
        with suppress(psutil.TimeoutExpired):
            if exit_status := process.wait(_MEMORY_INTERVAL_SECONDS):
                raise SystemExit(exit_status)
    total_seconds = time.perf_counter() - start_time
    round_seconds = read_round_seconds(run_directory)
    return {
        "complete run, cold cache, s": total_seconds,
        "outside the rounds, s": total_seconds - sum(round_seconds),
        "first round, s": round_seconds[0],
        "median round, s": statistics.median(round_seconds),
        "peak memory, GB": max(gigabytes_by_round.values()),
        "memory by round, GB": gigabytes_by_round,
    }


def time_first_step(arguments: Sequence[str], run_directory: Path) -> float:
    """Return the seconds until a simulation with `arguments` in `run_directory` starts training."""
    log_path, start_time = run_directory / LOG_DIRECTORY / "sites.log", time.perf_counter()
    command = [*FEDMAF_COMMAND, "simulate", *arguments, "--out", str(run_directory)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    while not (log_path.exists() and " trains " in log_path.read_text("utf-8")):
        if process.poll() is not None:
            raise SystemExit(f"The run exited with {process.returncode} before its first step.")
        time.sleep(0.05)
    seconds = time.perf_counter() - start_time
    process.terminate()
    process.communicate()
    return seconds


def cache_all_scans(job: SimulationJob, cache_directory: Path) -> None:
    """Read the data of `job`, and decode every scan into `cache_directory`."""
    plan, datasets = create_plan(job)
    cohort = datasets.cohort
    ScanCache(cache_directory, plan.config.network).add_scans(cohort, cohort.scans)


def main() -> None:
    """Run the benchmark, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", help="the scans (default: the phantom)")
    parser.add_argument("--out", type=Path, help="a new directory in which to keep the run")
    options = parser.parse_intermixed_args()
    overrides = options.overrides
    if options.data and not any(override.startswith("recipe=") for override in overrides):
        overrides.append("recipe=paper")
    if options.out and options.out.exists():
        parser.error(f"'{options.out}' exists, and a resumed run's times would be too short.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        arguments = ["--data", options.data] if options.data else []
        arguments += [*overrides, f"cache_dir={scratch / 'cache'}"]
        run_directory = options.out or scratch / "run"
        simulate = ["simulate", *arguments, "--out", str(run_directory)]
        job = SimulationJob.from_arguments(options.data, name, overrides, None, False)
        results = {
            "--help, s": time_command("--help", repeat_count=5),
            "a refused setting, s": time_command(
                *simulate, "alpah=1", expected_status=2, repeat_count=3
            ),
            "partitions, s": time_command("partitions", *arguments, "--out", f"{scratch}/tables"),
            "reading and caching all scans, s": measure_median_seconds(
                partial(cache_all_scans, job, scratch / "other cache")
            ),
            **measure_run(arguments, run_directory),
            "a finished run again, s": time_command(*simulate),
            "to the first step, warm cache, s": time_first_step(arguments, scratch / "second run"),
        }
    for title, value in results.items():
        print(f"{title:36}{f'{value:.2f}' if isinstance(value, float) else json.dumps(value)}")


if __name__ == "__main__":
    main()
