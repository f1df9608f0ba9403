"""Simulations from a script or a notebook."""

from collections.abc import Sequence
from pathlib import Path

from fedmaf_flwr.api.invocation import Overrides, collect_overrides, preserve_global_state

with preserve_global_state():
    from fedmaf_flwr.orchestration.progress_display import open_progress_display, print_result
    from fedmaf_flwr.orchestration.run_directory import is_run_finished, read_stored_config
    from fedmaf_flwr.server.events import EventListener
    from fedmaf_flwr.simulation.launcher import prestart_runtime
    from fedmaf_flwr.simulation.plan import SimulationJob
    from fedmaf_flwr.simulation.preparation import load_job_config
    from fedmaf_flwr.simulation.run import SimulationResult, run_simulation

__all__ = ["SimulationResult", "simulate"]


def simulate(
    *,
    data: str | Path | Sequence[str | Path] | None = None,
    out: str | Path | None = None,
    overrides: Overrides = (),
    config_dir: str | Path | None = None,
    force: bool = False,
    quiet: bool = False,
    **settings: object,
) -> SimulationResult:
    """Run a simulation to its end, or resume it, as `fedmaf simulate` does.

    Args:
        data: A directory of scans, or several, each of which is then a site. Without it, the
            phantom is used.
        out: The run directory.
        overrides: Settings with dotted keys: `{"strategy.beta": 2}` or `["strategy.beta=2"]`.
        config_dir: A directory of the user's conf files and strategy code.
        force: Whether to replace the run in `out` instead of resuming it.
        quiet: Whether to print nothing.
        settings: Settings as keyword arguments, such as `rounds=10`.

    Raises:
        InputError: An argument, a setting or the data is invalid.
        RunError: The run started and could not finish.
    """
    all_overrides = collect_overrides(overrides, settings, quiet=quiet)
    job = SimulationJob.from_arguments(data, out, all_overrides, config_dir, force)
    with preserve_global_state():
        if quiet:
            return _run_job(job, lambda event: None)
        with open_progress_display() as emit_event:
            result = _run_job(job, emit_event)
        print_result(result.summary, result.report)
        return result


def _run_job(job: SimulationJob, emit_event: EventListener) -> SimulationResult:
    """If rounds are left to run on this machine, Flower and Ray start while the data is read."""
    stored = None if job.force else read_stored_config(job.run_directory)
    config = load_job_config(job, stored)
    is_finished = stored and config.rounds <= stored.rounds and is_run_finished(job.run_directory)
    if is_finished or config.ray.address:
        return run_simulation(job, emit_event)
    with prestart_runtime(config, len(job.data)) as run_rounds:
        return run_simulation(job, emit_event, run_rounds)
