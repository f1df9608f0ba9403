"""How a simulated site finds its patients: in the plan in the run's directory."""

import logging
import os
import sys
from functools import lru_cache
from pathlib import Path

import ray
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message

from clients.site import Site
from clients.site_state import STATE_DIRECTORY
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import Request
from fedmaf_flwr.federation.site_info import SiteCounts
from fedmaf_flwr.orchestration.plan import LOG_DIRECTORY
from fedmaf_flwr.orchestration.run_directory import SITE_MODEL_DIRECTORY, format_site_directory_name
from fedmaf_flwr.privacy.secure_aggregation.messages import Limits
from fedmaf_flwr.privacy.secure_aggregation.participant import Participant
from fedmaf_flwr.seeding import derive_seed
from fedmaf_flwr.simulation.attacks import create_attackers
from fedmaf_flwr.simulation.plan import SimulationJob, SimulationPlan
from fedmaf_flwr.training.device import resolve_device, resolve_precision, retain_freed_memory

_logger = logging.getLogger("fedmaf.site")


def parse_request(message: Message) -> Request:
    """Parse the JSON part of `message`."""
    return Request.model_validate_json(protocol.get_json(message))


def find_site(message: Message, request: Request, context: Context) -> Site:
    """Return the site that `request` names, in the run of `context`. `message` is unused."""
    run_directory = SimulationJob.from_run_config(context.run_config).run_directory
    site = _load_sites(run_directory)[request.site]
    _logger.info("Site %s: %s; %s", request.site, site.hardware, _describe_ray_worker())
    return site


@lru_cache(maxsize=1)
def _load_sites(run_directory: Path) -> dict[str, Site]:
    """Runs once in each worker, since a worker serves a single Flower run."""
    handler = logging.FileHandler(run_directory / LOG_DIRECTORY / "sites.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s pid=%(process)d %(message)s"))
    _logger.handlers, _logger.propagate = [handler], False
    _logger.setLevel(logging.INFO)
    retain_freed_memory()
    plan = SimulationPlan.from_run_directory(run_directory)
    if plan.config_dir and str(plan.config_dir) not in sys.path:
        sys.path.append(str(plan.config_dir))  # It may hold the user's client algorithm.
    # Ray exposes only the assigned GPU to a worker, so cuda:N is plain cuda here.
    device = resolve_device(plan.config.device.partition(":")[0])
    precision = resolve_precision(device, plan.config.precision)
    ledgers = plan.get_ledgers(run_directory)
    attackers = create_attackers(plan.config, plan.assignment)
    participants = _create_participants(plan) if plan.config.secure_aggregation else {}
    return {
        name: Site(
            attackers[name].poison_scans(scans) if name in attackers else scans,
            SiteCounts.from_scans(scans),
            plan.cache_folder,
            device,
            precision,
            plan.threads[name],
            ledgers.get(name),
            state_directory=run_directory / STATE_DIRECTORY / format_site_directory_name(name),
            model_directory=run_directory / SITE_MODEL_DIRECTORY / format_site_directory_name(name),
            run_id=plan.id,
            allowed_algorithms=None,
            participant=participants.get(name),
            attacker=attackers.get(name),
        )
        for name, scans in plan.assignment.sites.items()
    }


def _create_participants(plan: SimulationPlan) -> dict[str, Participant]:
    """Every worker derives the same identity keys, since a simulation has no secrets to keep."""
    keys = {
        name: ec.derive_private_key(1 + derive_seed(0, "identity", plan.id, name), ec.SECP384R1())
        for name in plan.assignment.sites
    }
    roster = [key.public_key() for key in keys.values()]
    return {name: Participant(key, roster, Limits()) for name, key in keys.items()}


def _describe_ray_worker() -> str:
    if not ray.is_initialized():
        return "outside Ray"
    runtime = ray.get_runtime_context()
    return (
        f"node={runtime.get_node_id()[:8]} "
        f"gpu_share={runtime.get_assigned_resources().get('GPU', 0):g} "
        f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}"
    )
