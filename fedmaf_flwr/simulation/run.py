"""One launch of a simulation, from the command line, from Python or from `flwr run`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import override

from fedmaf_flwr.data.datasets import CohortReader
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.orchestration.lifecycle import RunBackend, RunEvaluation, execute_run
from fedmaf_flwr.prediction.membership import record_membership
from fedmaf_flwr.report.summary import RunSummary
from fedmaf_flwr.server.checkpoint import Progress
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.simulation import preparation
from fedmaf_flwr.simulation.attacks import describe_attack
from fedmaf_flwr.simulation.launcher import launch_simulation
from fedmaf_flwr.simulation.plan import SimulationJob, SimulationPlan
from fedmaf_flwr.simulation.resources import ResourceAllocation
from fedmaf_flwr.storage.files import write_json

RoundRunner = Callable[[Path, SimulationPlan, ResourceAllocation, EventListener], None]


@dataclass(frozen=True)
class SimulationResult:
    """A finished simulation."""

    folder: Path  # The run's directory.
    summary: RunSummary  # The content of summary.json.

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def rounds_run(self) -> int:
        return self.summary["rounds_run"]

    @property
    def best_round(self) -> int:
        return self.summary["best_round"]

    @property
    def weights_sha256(self) -> str:
        return self.summary["weights_sha256"]

    @property
    def test_auroc(self) -> float | None:
        """The slice AUROC. None if the test patients were not scored, or are all of one class."""
        test = self.summary.get("test")
        return test["stage1"].get("auroc") if test else None


def run_simulation(
    job: SimulationJob,
    emit_event: EventListener,
    run_rounds: RoundRunner = launch_simulation,
    cohort_reader: CohortReader = read_cohort,
) -> SimulationResult:
    """Run or resume `job`, sending its progress to `emit_event`.

    `run_rounds` brings the checkpoint to its last round, and `cohort_reader` reads the data.
    """
    backend = SimulationBackend(job, run_rounds, cohort_reader)
    return SimulationResult(job.run_directory, execute_run(backend, emit_event, force=job.force))


class SimulationBackend(RunBackend[SimulationPlan]):
    """Sites that are simulated from this machine's data."""

    plan_type = SimulationPlan

    def __init__(
        self, job: SimulationJob, round_runner: RoundRunner, cohort_reader: CohortReader
    ) -> None:
        self.run_directory = job.run_directory
        self._job, self._round_runner, self._cohort_reader = job, round_runner, cohort_reader

    @override
    def create_plan(
        self, stored_plan: SimulationPlan | None, emit_event: EventListener
    ) -> SimulationPlan:
        emit_event(Event(kind="stage", text="Reading the data"))
        stored_config = stored_plan.config if stored_plan else None
        plan, self._datasets = preparation.create_plan(
            self._job, self._cohort_reader, stored_config
        )
        attack_notes = describe_attack(plan.config, plan.assignment)
        return plan.model_copy(update={"notes": (*plan.notes, *attack_notes)})

    @override
    def prepare_inputs(
        self, plan: SimulationPlan, is_complete: bool, emit_event: EventListener
    ) -> SimulationPlan:
        from fedmaf_flwr.training.device import resolve_device

        if plan.config.ray.address is None:
            resolve_device(plan.config.device)  # Refuses a missing GPU before the slow steps.
        emit_event(Event(kind="stage", text="Decoding the scans"))
        site_files = preparation.fill_cache(plan, self._datasets)
        if is_complete:
            return plan
        self._resources = preparation.allocate_resources(self._job, plan, site_files, emit_event)
        return plan.model_copy(update={"threads": plan.threads or self._resources.threads})

    @override
    def write_inputs(self, plan: SimulationPlan, is_new: bool) -> None:
        write_json(self.run_directory / "split.json", plan.assignment.build_split_record())
        train, validation = plan.assignment.train, plan.assignment.validation
        record_membership(plan.id, train, validation, cohort=self._datasets.cohort)
        if is_new:
            plan.create_ledgers(self.run_directory)

    @override
    def run_rounds(self, plan: SimulationPlan, emit_event: EventListener) -> None:
        emit_event(Event(kind="stage", text="Starting Flower and Ray"))
        self._round_runner(self.run_directory, plan, self._resources, emit_event)

    @override
    def evaluate_model(self, plan: SimulationPlan, progress: Progress) -> RunEvaluation:
        from fedmaf_flwr.simulation.final_evaluation import evaluate_saved_model  # Imports torch.

        return evaluate_saved_model(
            self.run_directory, plan, progress.final_evaluation.personalized_sites
        )
