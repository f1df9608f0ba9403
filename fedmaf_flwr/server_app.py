"""The ServerApp. It runs the round loop, and under `flwr run` the whole lifecycle."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmaf_flwr.config.overrides import resolve_repeated_keys
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.hub.enrolment import enrol_late_sites
from fedmaf_flwr.hub.plan import HubPlan
from fedmaf_flwr.hub.transport import DeploymentTransport
from fedmaf_flwr.networking.grid import HubGrid
from fedmaf_flwr.networking.run_parameters import compute_layout_digest
from fedmaf_flwr.orchestration.plan import RunPlan
from fedmaf_flwr.orchestration.progress_display import PlainProgressDisplay, print_result
from fedmaf_flwr.orchestration.run_directory import hold_server_lock
from fedmaf_flwr.orchestration.strategy_loading import extend_import_path, load_strategy
from fedmaf_flwr.server.checkpoint import read_checkpoint, read_progress
from fedmaf_flwr.server.events import EventListener
from fedmaf_flwr.server.round_loop import RoundLoop
from fedmaf_flwr.server.transport import Transport
from fedmaf_flwr.simulation.launch_protocol import LAUNCH_VARIABLE, LaunchParameters
from fedmaf_flwr.simulation.launcher import serve_launcher
from fedmaf_flwr.simulation.plan import SimulationJob, SimulationPlan
from fedmaf_flwr.simulation.run import run_simulation
from fedmaf_flwr.simulation.transport import SimulationTransport

app = ServerApp()


@app.main()
def serve_run(grid: Grid, context: Context) -> None:
    """Run the rounds of the run that `context` names, on the sites of `grid`."""
    job = SimulationJob.from_run_config(context.run_config)
    if isinstance(grid, HubGrid):
        _run_deployed_rounds(grid, job.run_directory)
    elif LAUNCH_VARIABLE in os.environ:
        parameters = LaunchParameters.model_validate_json(os.environ[LAUNCH_VARIABLE])
        serve_launcher(parameters, partial(_run_launched_rounds, grid, parameters))
    else:
        result = run_simulation(
            replace(job, overrides=tuple(resolve_repeated_keys(job.overrides))),
            PlainProgressDisplay(),
            lambda run_directory, plan, resources, emit_event: run_simulated_rounds(
                grid, run_directory, plan, resources.cores, emit_event
            ),
        )
        print_result(result.summary, result.report)


def run_simulated_rounds(
    grid: Grid,
    run_directory: Path,
    plan: SimulationPlan,
    core_count: int,
    emit_event: EventListener,
    hung: Collection[tuple[int, str]] = (),
) -> None:
    """Complete the checkpoint in `run_directory`, with the sites of `plan` simulated on `grid`.

    The sites share `core_count` cores. `hung` lists the rounds and sites that count as timed out.
    Progress is reported to `emit_event`.
    """
    transport = SimulationTransport(grid, plan.threads, core_count, hung)
    _run_round_loop(run_directory, plan, transport, emit_event)


def _run_deployed_rounds(grid: HubGrid, run_directory: Path) -> None:
    plan = HubPlan.from_run_directory(run_directory)
    layout = read_progress(run_directory).layout
    layout_digest = compute_layout_digest(layout)

    def update_federation(round_number: int) -> Federation:
        nonlocal plan
        plan = enrol_late_sites(plan, grid, layout_digest, run_directory, round_number)
        return plan.build_federation(layout)

    transport = DeploymentTransport(
        grid, lambda site: plan.build_run_parameters(layout_digest, site)
    )
    _run_round_loop(run_directory, plan, transport, grid.emit_event, update_federation)


def _run_round_loop(
    run_directory: Path,
    plan: RunPlan,
    transport: Transport,
    emit_event: EventListener,
    update_federation: Callable[[int], Federation] | None = None,
) -> None:
    config = plan.config
    # A user's strategy may import other modules from its directory in any round.
    with hold_server_lock(run_directory), extend_import_path(plan.config_dir):
        # One expression, so that no local variable keeps the first checkpoint's arrays alive.
        RoundLoop(
            strategy=load_strategy(config.strategy, plan.config_dir).strategy,
            federation=plan.build_federation(read_progress(run_directory).layout),
            transport=transport,
            config=config,
            run_directory=run_directory,
            checkpoint=read_checkpoint(run_directory),
            emit_event=emit_event,
            evaluation_needs_quorum=not isinstance(plan, HubPlan),
            update_federation=update_federation,
        ).run_rounds()


def _run_launched_rounds(
    grid: Grid, parameters: LaunchParameters, emit_event: EventListener
) -> None:
    run_directory = parameters.run_directory
    plan = SimulationPlan.from_run_directory(run_directory)
    run_simulated_rounds(
        grid, run_directory, plan, parameters.core_count, emit_event, parameters.hung_requests
    )
