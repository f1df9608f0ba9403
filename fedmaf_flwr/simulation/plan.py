"""A simulation's arguments, and its run.json, which the server and the sites read."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, override

from fedmaf_flwr.config.schema import StoredPath
from fedmaf_flwr.data.assignment import Assignment
from fedmaf_flwr.data.tables import build_partition_table, build_split_table
from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.federation.site_info import AvailableLabels, SiteCounts
from fedmaf_flwr.orchestration.plan import RunPlan
from fedmaf_flwr.privacy.ledger import Account, Ledger
from fedmaf_flwr.report.summary import SiteTables
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.server.checkpoint import Progress
from fedmaf_flwr.storage.paths import resolve_user_path

DEMO_DIRECTORY = "runs/demo"

PathLike = str | Path | None
DataPaths = PathLike | Sequence[str | Path]


@dataclass(frozen=True)
class SimulationJob:
    """The arguments of one launch."""

    data: tuple[Path, ...]  # One for each data set. Empty for the phantom.
    run_directory: Path
    overrides: tuple[str, ...]
    config_dir: Path | None
    force: bool
    concurrent_run_count: int = 1  # The runs that share this machine.

    @classmethod
    def from_arguments(
        cls, data: DataPaths, out: PathLike, overrides: list[str], config_dir: PathLike, force: bool
    ) -> Self:
        """Resolve the user's `data`, `out` and `config_dir`, and keep `overrides` and `force`."""
        if data is not None and out is None:
            raise InputError("A run on your own data needs a directory. Add --out runs/NAME.")
        if "" in (out, config_dir):
            raise InputError("A path is empty. Give --out or --config-dir a directory.")
        return cls(
            data=resolve_data_paths(data),
            run_directory=resolve_user_path(out or DEMO_DIRECTORY),
            overrides=tuple(overrides),
            config_dir=resolve_user_path(config_dir) if config_dir else None,
            force=force,
        )

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, object]) -> Self:
        """Read Flower's `run_config`, in which an empty string stands for null."""
        values = {key: str(value) for key, value in run_config.items() if value}
        try:
            overrides = shlex.split(values.get("overrides", ""))
        except ValueError as error:
            raise InputError(f"'overrides' cannot be parsed: {error}. Check its quotes.") from None
        if "strategy" in values:
            overrides.insert(0, f"strategy={values['strategy']}")
        force, data = run_config.get("force") is True, values.get("data")
        # A run config has no lists, so several data sets are separated as in PATH.
        is_list = data and not os.path.lexists(data)
        return cls.from_arguments(
            data.split(os.pathsep) if data and is_list else data,
            values.get("out"),
            overrides,
            values.get("config-dir"),
            force,
        )


def resolve_data_paths(data: DataPaths) -> tuple[Path, ...]:
    """Return `data`, which is None, a path or several paths, as absolute paths."""
    if data is None:
        return ()
    paths = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not paths:  # Usually a pattern that matched nothing.
        raise InputError("The list of data sets is empty. Name one, or omit data for the phantom.")
    # A symbolic link among several data sets names its site, so it is not followed yet.
    return tuple(resolve_user_path(path, follow_symlinks=len(paths) == 1) for path in paths)


class SimulationPlan(RunPlan):
    """A run's plan, with each simulated site's scans."""

    fixed_at_start = (*RunPlan.fixed_at_start, "threads")

    cache_folder: StoredPath
    assignment: Assignment
    threads: dict[str, int]  # By site. Results are reproducible only at the same thread counts.
    scan_digests: dict[str, str]  # Of each scan's pixels, labels and metadata.

    @override
    def get_site_counts(self) -> dict[str, SiteCounts]:
        return {name: SiteCounts.from_scans(scans) for name, scans in self.assignment.sites.items()}

    @override
    def get_site_labels(self) -> dict[str, AvailableLabels]:
        sites = self.assignment.sites if "sites" in self.data else {}
        return {name: AvailableLabels.from_scans(scans.train) for name, scans in sites.items()}

    @override
    def describe_sites(self) -> SiteTables:
        return {
            "split": build_split_table(self.assignment),
            "partition": build_partition_table(self.assignment),
            "threads": self.threads,
        }

    def list_differences(self, requested: Self) -> list[str]:
        """Name the likely cause only: one change to `requested` often implies others."""
        setting_changes = super().list_differences(requested)
        old_name, new_name = self.data["name"], requested.data["name"]
        if old_name != new_name:
            return [f"data: {old_name} in the run, {new_name} now", *setting_changes]
        scan_changes = list(_list_changed_scans(self.scan_digests, requested.scan_digests))
        # These two settings are derived from the labels that the scans have.
        derived_keys = ("without:", "use_metadata:")
        if scan_changes and all(line.startswith(derived_keys) for line in setting_changes):
            return scan_changes
        return setting_changes or _list_moved_scans(self.assignment, requested.assignment)

    def get_ledgers(self, run_directory: Path) -> dict[str, Ledger]:
        """Return each site's ledger in `run_directory`. Empty without a privacy budget."""
        if self.guarantee is None or self.guarantee.epsilon is None:
            return {}
        sites = self.assignment.sites
        return {site: Ledger.from_run_directory(run_directory, site) for site in sites}

    def create_ledgers(self, run_directory: Path) -> None:
        """Write each site's empty ledger to `run_directory`."""
        if (guarantee := self.guarantee) and guarantee.epsilon is not None:
            unit = guarantee.mechanism.unit
            account = Account(unit=unit, epsilon=guarantee.epsilon, delta=guarantee.delta)
            for ledger in self.get_ledgers(run_directory).values():
                ledger.write_account(account)

    @override
    def read_privacy_spending(self, run_directory: Path) -> dict[str, dict[str, float]]:
        ledgers = self.get_ledgers(run_directory)
        accounts = {site: ledger.read_account() for site, ledger in ledgers.items()}
        return {
            site: {"steps": account.steps, "epsilon_spent": account.epsilon_spent}
            for site, account in accounts.items()
        }

    def check_resumable(self, run_directory: Path, progress: Progress) -> None:
        """Refuse a ledger in `run_directory` that is older than `progress`: it would refund ε."""
        used_rows = [row for row in progress.sites if row.status == "used"]
        for site, ledger in self.get_ledgers(run_directory).items():
            trained_rounds = {row.round for row in used_rows if row.site == site}
            charged_rounds = {charge.round for charge in ledger.read_account().charges}
            if uncharged_rounds := trained_rounds - charged_rounds:
                raise InputError(
                    f"The ledger '{ledger.path}' lacks round {min(uncharged_rounds)}, in which its "
                    "site trained. It is an older copy, so start over with --force."
                )


def _list_changed_scans(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    """Compare the `old` and `new` digests, which are keyed by scan id."""
    changes = {
        "are missing": old.keys() - new.keys(),
        "are new": new.keys() - old.keys(),
        "have other images, labels, age or sex": {
            scan_id for scan_id in old.keys() & new.keys() if old[scan_id] != new[scan_id]
        },
    }
    for change, scan_ids in changes.items():
        if scan_ids:
            names = format_truncated_list(sorted(scan_ids, key=make_natural_sort_key))
            yield f"data: these scans {change}: {names}"


def _list_moved_scans(stored: Assignment, requested: Assignment) -> list[str]:
    old, new = _describe_scan_roles(stored), _describe_scan_roles(requested)
    moves = [
        f"{scan_id} from {old.get(scan_id, 'unused')} to {new.get(scan_id, 'unused')}"
        for scan_id in sorted(old.keys() | new.keys(), key=make_natural_sort_key)
        if old.get(scan_id) != new.get(scan_id)
    ]
    return [f"the split or the partition moves {format_truncated_list(moves, 4)}"] if moves else []


def _describe_scan_roles(assignment: Assignment) -> dict[str, str]:
    roles = {scan.id: "test" for scan in assignment.test}
    for name, site in assignment.sites.items():
        roles |= {scan.id: f"training at site {name}" for scan in site.train}
        roles |= {scan.id: f"validation at site {name}" for scan in site.validation}
    return roles
