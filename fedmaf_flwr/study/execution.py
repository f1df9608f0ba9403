"""`fedmaf study run`, from the plan to the tables."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fedmaf_flwr.errors import RunError, format_truncated_list
from fedmaf_flwr.report.formatting import format_quantity
from fedmaf_flwr.simulation.launcher import launch_simulation
from fedmaf_flwr.simulation.run import RoundRunner
from fedmaf_flwr.study.configurations import ConfigurationLoader
from fedmaf_flwr.study.directory import lock_execution, open_study_directory, read_previous_manifest
from fedmaf_flwr.study.finished_run import read_finished_run
from fedmaf_flwr.study.inherited_defaults import InheritedDefaults
from fedmaf_flwr.study.manifest import RUNS_DIRECTORY, Manifest, write_manifest
from fedmaf_flwr.study.planning import PlannedRun, Planner
from fedmaf_flwr.study.reporting import describe_outputs, write_study_report
from fedmaf_flwr.study.scheduler import Scheduler, allocate_slots


def run_study(
    name: str,
    data_paths: tuple[Path, ...],
    study_directory: Path,
    overrides: Sequence[str],
    config_dir: Path | None,
    print_line: Callable[[str], None],
    *,
    plan_only: bool = False,
    run_rounds: RoundRunner = launch_simulation,
) -> None:
    """Train the unfinished runs of the study `name` in `study_directory`, and write its tables.

    Args:
        data_paths: The data sets. Each of several is a site, and none means the phantom.
        overrides: The user's KEY=VALUE settings.
        config_dir: The user's own conf files.
        print_line: Receives the plan and the progress.
        plan_only: Stop after printing the plan.
        run_rounds: Trains one run, as for `run_simulation`.

    Raises:
        RunError: If a run failed. The tables of the others are written first.
    """
    runs_directory = study_directory / RUNS_DIRECTORY
    previous = read_previous_manifest(study_directory)
    defaults = previous.inherited_defaults if previous else InheritedDefaults()
    loader = ConfigurationLoader(
        data_paths, config_dir, defaults.include_stored_runs(runs_directory)
    )
    manifest, runs = Planner(loader).plan_study(name, overrides, previous)
    pending_runs = [
        run for run in runs if not read_finished_run(runs_directory / run.name, manifest.part)
    ]
    slots = allocate_slots(pending_runs) if pending_runs else []
    for line in _describe_plan(manifest, runs, pending_runs, len(slots)):
        print_line(line)
    if previous and previous.base_digest != manifest.base_digest:
        print_line(
            "The last study in this directory had other data or settings. "
            "Its runs are kept, and are not used in these tables."
        )
    if plan_only:
        return
    failures = []
    with lock_execution(study_directory):
        with open_study_directory(study_directory):
            write_manifest(study_directory, manifest)
        if pending_runs:
            scheduler = Scheduler(
                loader, runs_directory, pending_runs, slots, print_line, run_rounds
            )
            failures = scheduler.execute_runs()
        print_line("Writing the tables.")
        write_study_report(study_directory)
    for line in describe_outputs(study_directory):
        print_line(line)
    if failures:
        raise RunError(
            f"{len(failures)} of the study's {len(runs)} runs failed, and are missing from its "
            f"tables: {format_truncated_list(failures, 4, '; ')}."
        )


def _describe_plan(
    manifest: Manifest,
    runs: Sequence[PlannedRun],
    pending_runs: Sequence[PlannedRun],
    slot_count: int,
) -> Iterator[str]:
    yield f"Settings: {' '.join(manifest.overrides)}"
    inherited = {
        f"{key}={value}"
        for run in runs
        for key, value in run.configuration.inherited_overrides.items()
    }
    if inherited:
        yield f"Kept from the release that started this study: {' '.join(sorted(inherited))}"
    runs_by_digest: dict[str, list[PlannedRun]] = {}
    for run in runs:
        runs_by_digest.setdefault(run.digest, []).append(run)
    pending_names = {run.name for run in pending_runs}
    for group in runs_by_digest.values():
        pending_count = sum(run.name in pending_names for run in group)
        run_count = format_quantity(len(group), "run")
        yield f"  {group[0].row_name}: {pending_count} of {run_count} to train"
    concurrency = f", {slot_count} at a time" if pending_runs else ""
    yield (
        f"{format_quantity(len(runs_by_digest), 'configuration')}, "
        f"{format_quantity(len(runs), 'run')}: {len(runs) - len(pending_runs)} finished, "
        f"{len(pending_runs)} to train{concurrency}."
    )
