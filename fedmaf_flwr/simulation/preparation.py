"""From a simulation's arguments to its plan, cache and resources. Invalid input is found here."""

import uuid
from collections import Counter
from pathlib import Path

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.data.assignment import Assignment, get_patient_ids
from fedmaf_flwr.data.cache import ScanCache, evict_withdrawn_scans
from fedmaf_flwr.data.datasets import (
    CohortReader,
    Datasets,
    assign_datasets,
    describe_datasets,
    read_datasets,
)
from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.federation.site_info import AvailableLabels, compute_required_count
from fedmaf_flwr.image_io.cohort_reader import read_cohort
from fedmaf_flwr.orchestration.initial_model import Lineage, read_lineage
from fedmaf_flwr.orchestration.plan import compute_file_digests
from fedmaf_flwr.orchestration.strategy_loading import load_strategy
from fedmaf_flwr.privacy.guarantee import Guarantee, check_delta, check_unit, plan_guarantee
from fedmaf_flwr.privacy.secure_aggregation.messages import MIN_SITES
from fedmaf_flwr.scans.cohort import compute_fingerprint, count_slices
from fedmaf_flwr.server.events import Event, EventListener
from fedmaf_flwr.simulation.plan import SimulationJob, SimulationPlan
from fedmaf_flwr.simulation.resources import (
    ResourceAllocation,
    allocate_cluster_resources,
    allocate_local_resources,
    detect_local_capacity,
)
from fedmaf_flwr.tracking.tracker import check_backend_installed


def load_job_config(job: SimulationJob, stored: Config | None) -> Config:
    """Return the settings of `job`, given the `stored` ones of the run that it would resume."""
    return load_config(job.overrides, demo=not job.data, config_dir=job.config_dir, stored=stored)


def create_plan(
    job: SimulationJob, cohort_reader: CohortReader = read_cohort, stored: Config | None = None
) -> tuple[SimulationPlan, Datasets]:
    """Read the settings of `job`, and its labels through `cohort_reader`. Writes nothing.

    `stored` holds the settings of the run that `job` would resume.
    """
    config = load_job_config(job, stored)
    loaded = load_strategy(config.strategy, job.config_dir)
    config = config.model_copy(update={"strategy": loaded.settings})
    check_backend_installed(config.tracking)
    datasets = read_datasets(job.data, config, cohort_reader)
    cohort, assignment = datasets.cohort, assign_datasets(datasets, config)
    config, label_notes = AvailableLabels.from_scans(assignment.train).restrict_config(config)
    lineage = read_lineage(config, job.run_directory)
    lineage_notes = _check_seen_patients(config, lineage, datasets, assignment)
    plan = SimulationPlan(
        id=uuid.uuid4().hex,
        config=config,
        config_dir=job.config_dir,
        cache_folder=config.cache_directory.resolve(),
        assignment=assignment.pool_sites() if loaded.strategy.pools_sites else assignment,
        threads={},
        scan_digests={scan.id: compute_fingerprint([scan]) for scan in cohort.scans},
        file_digests=compute_file_digests(config, loaded.code_digest),
        data=describe_datasets(datasets, assignment),
        notes=(*cohort.warnings, *cohort.notes, *assignment.notes, *label_notes, *lineage_notes),
        lineage=lineage,
        guarantee=_plan_privacy(config, assignment),
    )
    training_count = compute_required_count(config.site_fraction, len(plan.assignment.sites))
    if config.secure_aggregation and training_count < MIN_SITES:
        raise InputError(
            f"'secure_aggregation=true' needs {MIN_SITES} sites to train in each round, and this "
            f"run has {training_count}. Raise sites or site_fraction."
        )
    return plan, datasets


def fill_cache(plan: SimulationPlan, datasets: Datasets) -> list[Path]:
    """Cache the scans of `datasets` that `plan` uses, and return the files that the sites read.

    Scans that have been withdrawn from `datasets` are deleted from the cache.
    """
    evict_withdrawn_scans(plan.cache_folder, datasets.scans_by_path, plan.config.labels)
    cache, assignment = ScanCache(plan.cache_folder, plan.config.network), plan.assignment
    site_scans = assignment.train + assignment.validation
    test_scans = assignment.test if plan.config.score_test else ()
    cache.add_scans(datasets.cohort, site_scans + test_scans)
    return [cache.get_path(scan) for scan in site_scans]


def allocate_resources(
    job: SimulationJob, plan: SimulationPlan, site_files: list[Path], emit_event: EventListener
) -> ResourceAllocation:
    """Divide the machine of `job`, or the cluster of `plan`, among the sites.

    A cluster's nodes must be able to read `site_files`. Progress goes to `emit_event`.
    """
    config = plan.config
    slice_counts = {name: count_slices(site.train) for name, site in plan.assignment.sites.items()}
    if config.ray.address is None:
        capacity = detect_local_capacity(config.device, config.ray.gpus)
        return allocate_local_resources(
            capacity.divide_capacity(job.concurrent_run_count), slice_counts, config
        )
    from fedmaf_flwr.simulation.cluster import inspect_cluster

    emit_event(Event(kind="stage", text="Checking the cluster"))
    nodes = inspect_cluster(config, job.run_directory, site_files)
    return allocate_cluster_resources(nodes, slice_counts, config)


def _check_seen_patients(
    config: Config, lineage: Lineage, datasets: Datasets, assignment: Assignment
) -> list[str]:
    """Raise InputError if the initial model has seen patients that `assignment` must keep unseen.

    Returns notes on overlaps that cannot be excluded, or that affect only validation.
    """
    if config.initial_model is None:
        return []
    from fedmaf_flwr.model.saved import find_model_directory
    from fedmaf_flwr.prediction.membership import find_seen_patients

    model_directory = find_model_directory(config.initial_model)
    # Site by site, because one site's match by id must not extend to another site's ids.
    matches = [
        find_seen_patients(model_directory, lineage.run_ids, cohort)
        for cohort in list(datasets.site_cohorts.values()) or [datasets.cohort]
    ]
    seen_parts = {patient: part for match in matches for patient, part in match.parts.items()}
    train, validation, test = (
        [patient for patient in get_patient_ids(scans) if patient in seen_parts]
        for scans in (assignment.train, assignment.validation, assignment.test)
    )
    if test:
        raise InputError(
            "The initial model was trained or validated on test patients "
            f"{format_truncated_list(test)}. Use the split of its run, with the same split.seed "
            "or with split.file=RUN/split.json, or list other test patients in split.file."
        )
    if train and config.privacy.unit != "none":
        raise InputError(
            f"The initial model has seen training patients {format_truncated_list(train)}, so this "
            "run's ε would not hold for them. Drop initial_model, or train on other patients."
        )
    notes = []
    if trained := [patient for patient in validation if seen_parts[patient] == "train"]:
        notes.append(
            f"The initial model was trained on validation patients {format_truncated_list(trained)}"
            ", so validation metrics and thresholds are optimistic."
        )
    if not all(match.has_record for match in matches):
        notes.append(
            "This machine has no record of the initial model's training patients, so an overlap "
            "with the test patients cannot be checked."
        )
    return notes


def _plan_privacy(config: Config, assignment: Assignment) -> Guarantee | None:
    if config.privacy.unit == "none":
        return None
    check_unit(config.privacy.unit, assignment.train)
    slice_counts = Counter(scan.patient for scan in assignment.train for _ in scan.slices)
    unit_count = len(slice_counts) if config.privacy.unit == "patient" else slice_counts.total()
    check_delta(config.privacy, unit_count)
    return plan_guarantee(config.privacy, config.rounds, max(slice_counts.values()))
