"""A study's finished runs, with their predictions pooled over folds and bootstrapped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fedmaf_flwr.data.tables import build_slice_table
from fedmaf_flwr.evaluation.baselines import build_baseline_statistics, compute_metadata_scores
from fedmaf_flwr.evaluation.bootstrap import PatientIndex, Statistic, resample_statistics
from fedmaf_flwr.evaluation.comparison import Estimate
from fedmaf_flwr.evaluation.endpoints import build_endpoint_statistics
from fedmaf_flwr.evaluation.scans import select_labelled_slices
from fedmaf_flwr.report.headline import BASELINES
from fedmaf_flwr.simulation.plan import SimulationPlan
from fedmaf_flwr.study.columns import EndpointPath
from fedmaf_flwr.study.finished_run import FinishedRun, read_finished_run
from fedmaf_flwr.study.manifest import RUNS_DIRECTORY, FoldRuns, Manifest, Row


@dataclass(frozen=True)
class ScoredPatients:
    """The patients behind a row's metrics. Two rows are comparable only if these are equal."""

    fingerprint: str  # Of the data, which includes the labels.
    patient_ids: frozenset[str]
    positive_patient_count: int
    slice_count: int
    positive_slice_count: int


@dataclass
class PooledRuns:
    """The predictions of one run, or of one run per fold. Each keeps its own thresholds."""

    runs: list[FinishedRun]
    manifest: Manifest
    patient_filter: frozenset[str] | None = None
    model_site: str | None = None  # As in Row.
    _estimates: dict[EndpointPath, Estimate | None] = field(default_factory=dict)

    @cached_property
    def _predictions_by_run(self) -> list[pd.DataFrame]:
        """Each patient appears once. Every fold scores a held-out site, so the folds alternate."""
        run_indices: dict[str, list[int]] = {}
        tables = [
            run.personalized_predictions[self.model_site] if self.model_site else run.predictions
            for run in self.runs
        ]
        for run_index, table in enumerate(tables):
            for patient in table["patient"].unique():
                run_indices.setdefault(patient, []).append(run_index)
        run_index_by_patient = {
            patient: indices[patient_index % len(indices)]
            for patient_index, (patient, indices) in enumerate(sorted(run_indices.items()))
            if self.patient_filter is None or patient in self.patient_filter
        }
        return [
            table[table["patient"].map(run_index_by_patient) == run_index]
            for run_index, table in enumerate(tables)
        ]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return pd.concat(self._predictions_by_run, ignore_index=True)

    @cached_property
    def patients(self) -> ScoredPatients:
        table = self.predictions
        return ScoredPatients(
            fingerprint=self.runs[0].summary["data"]["fingerprint"] or "",
            patient_ids=frozenset(table["patient"]),
            # A slice's label is NaN if its scan is positive and has no slice labels.
            positive_patient_count=table["patient"][table["label"] != 0].nunique(),
            slice_count=len(table),
            positive_slice_count=int((table["label"] == 1).sum()),
        )

    def get_site_patients(self, site: str) -> frozenset[str]:
        """Return the ids of the scored patients of `site`, or for "" those of no site."""
        return frozenset(self.predictions["patient"][self.predictions["site"] == site])

    def estimate_metric(self, path: EndpointPath) -> Estimate | None:
        """Bootstrap the metric at `path`, which may start with the name of a baseline.

        Returns None if these patients leave it undefined.
        """
        if self.predictions.empty:
            return None
        if path not in self._estimates:
            node: Any = self._baselines if path[0] in BASELINES else self._endpoints
            for key in path:
                node = node.get(key) if isinstance(node, Mapping) else None
            self._estimates[path] = (
                self._bootstrap_statistic(node) if isinstance(node, Statistic) else None
            )
        return self._estimates[path]

    @cached_property
    def _patient_index(self) -> PatientIndex:
        return PatientIndex(self.predictions["patient"])

    @cached_property
    def _endpoints(self) -> dict[str, Any]:
        return build_endpoint_statistics(self.predictions)

    @cached_property
    def _baselines(self) -> dict[str, Any]:
        """Each fold's metadata model is fitted on the training patients of that fold."""
        if not self._endpoints["stage1"]:
            return {}
        tables = []
        for run, predictions in zip(self.runs, self._predictions_by_run, strict=True):
            training_scans = SimulationPlan.from_run_directory(run.directory).assignment.train
            training_slices = select_labelled_slices(build_slice_table(training_scans))
            slices = select_labelled_slices(predictions)
            tables.append(slices.assign(**compute_metadata_scores(training_slices, slices)))
        baselines = build_baseline_statistics(self._patient_index, pd.concat(tables))
        return {name: {"stage1": statistics} for name, statistics in baselines.items()}

    def _bootstrap_statistic(self, statistic: Statistic) -> Estimate | None:
        (draws,) = resample_statistics(
            [statistic],
            self._patient_index,
            draws=self.manifest.bootstrap_draws,
            seed=self.manifest.bootstrap_seed,
        )
        return Estimate.from_statistic(
            statistic, self._patient_index, draws, self.patients.fingerprint
        )


@dataclass
class StudyResults:
    """Reads each run in `study_directory` once, and keeps each bootstrap estimate."""

    study_directory: Path
    manifest: Manifest
    patient_filter: frozenset[str] | None = None
    _runs: dict[str, FinishedRun | None] = field(default_factory=dict)
    _pools: dict[tuple[object, ...], PooledRuns] = field(default_factory=dict)

    @property
    def finished_runs(self) -> list[FinishedRun]:
        """Those that have been read so far."""
        return [run for run in self._runs.values() if run]

    def get_pools(self, row: Row) -> dict[int, list[PooledRuns]]:
        """Return the members of `row` for each seed of which every run has finished."""
        pools_by_seed = {}
        for seed, members in row.members.items():
            pools = [
                pool for fold_runs in members if (pool := self._get_pool(fold_runs, row.model_site))
            ]
            if members and len(pools) == len(members):
                pools_by_seed[seed] = pools
        return pools_by_seed

    def get_patients(self, row: Row) -> ScoredPatients | None:
        """Return the patients of `row`, or None if it has none or its members differ in them."""
        patients = {pool.patients for pools in self.get_pools(row).values() for pool in pools}
        return next((item for item in patients if len(patients) == 1 and item.patient_ids), None)

    def estimate_metric(self, row: Row, path: EndpointPath) -> dict[int, Estimate]:
        """Return the metric at `path` for each seed of `row` that defines it."""
        estimates_by_seed = {}
        for seed, pools in self.get_pools(row).items():
            estimates = [estimate for pool in pools if (estimate := pool.estimate_metric(path))]
            # Sites that train alone validate on different patients, and have no mean there.
            if len(estimates) == len(pools) and len({pool.patients for pool in pools}) == 1:
                estimates_by_seed[seed] = Estimate.average_estimates(estimates)
        return estimates_by_seed

    def restrict_to_site(self, site: str, rows: Sequence[Row]) -> Self:
        """Return a view of the patients of `site` that all of `rows` have scored.

        Sites that were drawn from one data set have no test patients of their own. They use the
        shared ones.
        """
        pools = [pool for row in rows for pools in self.get_pools(row).values() for pool in pools]
        if any(pool.get_site_patients("") and not pool.get_site_patients(site) for pool in pools):
            site = ""
        # A held-out site has no validation patients, which must not empty the other rows.
        patient_sets = [patients for pool in pools if (patients := pool.get_site_patients(site))]
        common_patients = frozenset.intersection(*patient_sets) if patient_sets else frozenset()
        return replace(self, patient_filter=common_patients)

    def _get_pool(self, fold_runs: FoldRuns, model_site: str | None) -> PooledRuns | None:
        for name in set(fold_runs) - self._runs.keys():
            run_directory = self.study_directory / RUNS_DIRECTORY / name
            self._runs[name] = read_finished_run(run_directory, self.manifest.part)
        runs = [run for name in fold_runs if (run := self._runs[name])]
        if len(runs) < len(fold_runs):
            return None
        if model_site and not all(model_site in run.personalized_predictions for run in runs):
            return None
        pool = PooledRuns(runs, self.manifest, self.patient_filter, model_site)
        return self._pools.setdefault((fold_runs, self.patient_filter, model_site), pool)
