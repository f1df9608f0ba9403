"""Complete simulations with the real ClientApp and network, on a grid that needs no Ray."""

from flwr.app import Context, RecordDict
from toy import LocalGrid

from clients import app, simulated
from fedmaf_flwr.server_app import run_simulated_rounds
from fedmaf_flwr.simulation.plan import SimulationJob
from fedmaf_flwr.simulation.run import run_simulation

TINY_OVERRIDES = (
    *("phantom.patients=14", "phantom.slices=4", "phantom.size=64"),
    *("sites=2", "threads=1"),
)
DEMO_OVERRIDES = (*TINY_OVERRIDES, "recipe=demo", "bootstrap_draws=100", "rounds=1")


class Simulator:
    """Calling it runs, resumes or extends the simulation in `run_directory`."""

    def __init__(self, run_directory, base_overrides=DEMO_OVERRIDES):
        self.run_directory, self.base_overrides = run_directory, base_overrides

    def __call__(self, *overrides, data=None, config_dir=None, force=False):
        context = Context(1, 1, {}, RecordDict(), {"out": str(self.run_directory)})
        self.grid, self.events = LocalGrid(lambda message: [app.app(message, context)]), []
        simulated._load_sites.cache_clear()
        overrides = [*self.base_overrides, *overrides]
        job = SimulationJob.from_arguments(data, self.run_directory, overrides, config_dir, force)
        return run_simulation(job, self.events.append, self._run_rounds)

    def _run_rounds(self, run_directory, plan, resources, emit_event):
        run_simulated_rounds(self.grid, run_directory, plan, 2, emit_event)

    def read_modification_times(self):
        paths = (path for path in self.run_directory.rglob("*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in paths if path.suffix != ".lock"}
