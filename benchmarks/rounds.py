"""Time a federated round on the CPU, in FedMAF and in its peers. `make bench ARGS=...` runs this.

Each repetition is saved when it ends. The same command resumes, and --repeats 0 only prints.
"""

import argparse
import hashlib
import platform
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from benchmarks.frameworks import FRAMEWORKS, PEERS_PYTHON, REPOSITORY_ROOT
from benchmarks.results import BenchmarkResults, Repetition, format_results
from benchmarks.task import BenchmarkError, Task
from fedmaf_flwr.data.assignment import Assignment
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import compute_fingerprint, count_slices
from fedmaf_flwr.simulation.environment import create_scratch_directory
from fedmaf_flwr.simulation.plan import SimulationJob
from fedmaf_flwr.simulation.preparation import create_plan, fill_cache
from fedmaf_flwr.simulation.resources import detect_local_capacity, estimate_round_duration
from fedmaf_flwr.storage.files import write_text
from fedmaf_flwr.training.device import resolve_precision


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="settings, as for fedmaf simulate")
    add("--data", type=Path, help="the scans (default: the phantom)")
    add("--out", type=Path, default=Path("runs/bench"), help="for results and logs (%(default)s)")
    add("--image-size", type=int, help="the same as image_size=N")
    add("--repeats", type=int, default=3, help="repetitions of each framework (%(default)s)")
    add("--minutes", type=float, help="a time limit for the repetitions after the first of each")
    add("--only", type=_parse_names, default=list(FRAMEWORKS), help=",".join(FRAMEWORKS))
    add("--peer-threads", type=int, help="threads for each peer worker (default: best estimate)")
    add("--timeout", type=float, default=900, help="seconds for one repetition (%(default)s)")
    return parser.parse_intermixed_args()


def _parse_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in FRAMEWORKS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(FRAMEWORKS)}")
    return list(dict.fromkeys(text.split(",")))


def create_task(arguments: argparse.Namespace) -> Task:
    """Plan the workload that `arguments` describe, and fill the cache so that it is not timed."""
    overrides = [
        *(["recipe=paper"] if arguments.data else []),
        *arguments.overrides,
        *([f"image_size={arguments.image_size}"] if arguments.image_size else []),
        *("device=cpu", "ray.address=null", "score_test=false"),
    ]
    job = SimulationJob.from_arguments(arguments.data, arguments.out, overrides, None, force=False)
    plan, datasets = create_plan(job)
    fill_cache(plan, datasets)
    core_count = detect_local_capacity("cpu").cores
    return Task(
        data=arguments.data and arguments.data.resolve(),
        overrides=job.overrides,
        config=plan.config,
        cache_directory=plan.cache_folder,
        assignment=plan.assignment,
        core_count=core_count,
        thread_count=arguments.peer_threads or choose_peer_threads(plan.assignment, core_count),
        timeout_seconds=arguments.timeout,
    )


def choose_peer_threads(assignment: Assignment, core_count: int) -> int:
    """Return the thread count, equal for all workers, that is fastest for `assignment`.

    The estimate is that of FedMAF's own scheduler, on `core_count` cores.
    """
    slice_counts = {name: count_slices(site.train) for name, site in assignment.sites.items()}
    largest_first = sorted(slice_counts, key=lambda name: -slice_counts[name])
    return min(
        range(1, core_count + 1),
        key=lambda count: estimate_round_duration(
            slice_counts, dict.fromkeys(largest_first, count), cores=core_count, workers=core_count
        ),
    )


def compute_code_digest() -> str:
    """Return the SHA-256 of the product's and the benchmarks' source."""
    packages = ("fedmaf_flwr", "strategies", "clients", "benchmarks")
    paths = sorted(path for name in packages for path in (REPOSITORY_ROOT / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def describe_setup(task: Task) -> dict[str, Any]:
    """Return the hardware, versions, code and workload on which timings of `task` depend."""
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu_model = re.search(r"model name\s*: (.*)", cpu_info)
    peer_paths = [str(path) for path in PEERS_PYTHON.parents[1].glob("lib/*/site-packages")]
    peer_versions = {package.name: package.version for package in distributions(path=peer_paths)}
    versions = {"Python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "flwr", "ray")}
    versions |= {name: peer_versions[name] for name in ("nvflare", "pfl") if name in peer_versions}
    site_sizes = ", ".join(str(task.count_site_slices(index)) for index in range(task.site_count))
    hardware = [
        cpu_model[1] if cpu_model else platform.machine(),
        f"{task.core_count} cores",
        torch.backends.cpu.get_cpu_capability(),
        f"{detect_local_capacity('cpu').memory / 2**30:.0f} GiB",
        f"native precision {resolve_precision(torch.device('cpu'))}",
    ]
    return {
        "hardware": ", ".join(hardware),
        "versions": ", ".join(f"{name} {number}" for name, number in versions.items()),
        "workload": (
            f"Sites of {site_sizes} training slices, {task.count_round_slices('validation')} "
            f"validation slices, {task.config.image_size} px, "
            f"batch {task.config.train.batch_size}. "
            f"Peers' workers × threads: {task.worker_count} × {task.thread_count}"
        ),
        "overrides": " ".join(task.overrides),
        "data": compute_fingerprint(task.assignment.train),
        "code": compute_code_digest(),
        "cores": task.core_count,
        "train_slices": task.count_round_slices("train"),
    }


def load_results(path: Path, setup: dict[str, Any]) -> BenchmarkResults:
    """Return the results in `path`, which must have the same `setup`, or empty results."""
    if not path.exists():
        if path.parent.exists() and any(path.parent.iterdir()):
            raise InputError(f"'{path.parent}' holds other files. Choose another --out.")
        return BenchmarkResults(setup=setup)
    try:
        results = BenchmarkResults.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"'{path}' is not from this benchmark. Choose another --out.") from None
    if changed := [key for key in setup if results.setup.get(key) != setup[key]]:
        raise InputError(f"'{path}' differs in its {', '.join(changed)}. Choose another --out.")
    print(
        f"Resuming after the {len(results.repetitions)} repetitions in '{path}'.", file=sys.stderr
    )
    return results


def schedule_repetitions(
    results: BenchmarkResults, names: Sequence[str], repeat_count: int, deadline: float
) -> Iterator[str]:
    """Yield each of `names` once, and then in rotation up to `repeat_count` times.

    Only the repetitions that fit before `deadline`, by the durations in `results`, are added.
    A framework that failed is not repeated.
    """
    yield from [name for name in names if repeat_count and not results.list_successes(name)]
    # The frameworks of the main ratios get the time first.
    priority = ["ours", results.find_fastest_peer(), "plain", "centralized", "messages"]
    remaining_seconds, extra_counts = deadline - time.monotonic(), dict.fromkeys(names, 0)
    for name in dict.fromkeys([*priority, "flower-tuned", *names]):
        if name in extra_counts and (successes := results.list_successes(name)):
            seconds = successes[-1].total_seconds
            while (
                len(successes) + extra_counts[name] < repeat_count and seconds <= remaining_seconds
            ):
                extra_counts[name] += 1
                remaining_seconds -= seconds
    for index in range(repeat_count):
        yield from (name for name in names if extra_counts[name] > index)


def run_repetition(task: Task, name: str, log_path: Path) -> Repetition:
    """Time `task` once in the framework `name`, with its output in `log_path`."""
    start_time = time.monotonic()
    with create_scratch_directory() as directory:
        task = task.model_copy(update={"directory": directory, "log_path": log_path})
        try:
            timings, failure = FRAMEWORKS[name].time_task(task), ""
        except (BenchmarkError, OSError) as error:
            log_text = log_path.read_text(errors="replace") if log_path.exists() else ""
            last_error = re.findall(r"\w+Error: .*", log_text)[-1:]
            timings, failure = {}, "; ".join([str(error), *last_error, f"see logs/{log_path.name}"])
    total_seconds = time.monotonic() - start_time
    return Repetition(framework=name, total_seconds=total_seconds, timings=timings, failure=failure)


def main() -> int:
    """Run the benchmark, and print its results."""
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * (arguments.minutes or float("inf"))
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    task, output_directory = create_task(arguments), arguments.out.resolve()
    results_path = output_directory / "results.json"
    results = load_results(results_path, describe_setup(task))
    write_text(results_path, results.model_dump_json(indent=1) + "\n")
    (output_directory / "logs").mkdir(exist_ok=True)
    exit_status = 0
    try:
        for name in schedule_repetitions(results, arguments.only, arguments.repeats, deadline):
            log_path = output_directory / f"logs/{len(results.repetitions) + 1:02}-{name}.log"
            results.repetitions.append(repetition := run_repetition(task, name, log_path))
            write_text(results_path, results.model_dump_json(indent=1) + "\n")
            timings = ", ".join(f"{key} {value:.2f}" for key, value in repetition.timings.items())
            outcome = repetition.failure or timings
            print(f"{name} ({repetition.total_seconds:.0f} s in all): {outcome}", file=sys.stderr)
            exit_status = 1 if repetition.failure else exit_status
    except KeyboardInterrupt:
        exit_status = 130
    write_text(output_directory / "results.md", markdown := format_results(results))
    print(markdown, end="")
    return exit_status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
