"""A hub's run.json. It holds each site's counts, and nothing about any patient."""

from pathlib import Path
from typing import Self, override

from fedmaf_flwr.federation.site_info import AvailableLabels, SiteCounts, compute_required_count
from fedmaf_flwr.networking.run_parameters import PrivacyBudget, RunParameters, SiteInfo
from fedmaf_flwr.orchestration.plan import RunPlan
from fedmaf_flwr.report.summary import SiteTables
from fedmaf_flwr.server.checkpoint import CHECKPOINT_FILE, read_progress

_PARTITION_COLUMNS = ("patients", "slices", "metadata_slices", "validation_slices")


class HubPlan(RunPlan):
    """A run's plan, with what each real site declared at its start."""

    fixed_at_start = (
        *RunPlan.fixed_at_start,
        "notes",
        "invited_count",
        "offline_sites",
        "late_sites",
    )

    asked: tuple[str, ...]  # The sites named with --site. Empty for all.
    offers: dict[str, SiteInfo]  # Of the sites that accepted the run.
    invited_count: int = 0  # The number of sites that were queried at the start.
    offline_sites: tuple[str, ...] = ()  # Not yet queried. Each may join at a later round.
    late_sites: tuple[str, ...] = ()  # Those of `offers` that joined after the start.

    @override
    def get_site_counts(self) -> dict[str, SiteCounts]:
        return {site: info.declared for site, info in self.offers.items()}

    @override
    def get_site_labels(self) -> dict[str, AvailableLabels]:
        return {site: info.teaches for site, info in self.offers.items()}

    def build_run_parameters(self, layout_digest: str, site: str) -> RunParameters:
        """Return what accompanies each request to `site`, for the model with `layout_digest`."""
        budget = None
        if (guarantee := self.guarantee) and guarantee.epsilon is not None:
            budget = PrivacyBudget(
                epsilon=guarantee.epsilon, delta=guarantee.delta, steps=guarantee.planned_steps
            )
        counts = self.get_site_counts().get(site)
        masked_count = compute_required_count(self.config.site_fraction, self.invited_count)
        return RunParameters(
            run=self.id,
            model=layout_digest,
            budget=budget,
            declared=counts,
            masked_site_count=masked_count if self.config.secure_aggregation else None,
        )

    @override
    def describe_sites(self) -> SiteTables:
        rows = [
            {"site": site} | {name: getattr(counts, name) for name in _PARTITION_COLUMNS}
            for site, counts in self.get_site_counts().items()
        ]
        return {"deployed": True, "partition": rows}

    def read_privacy_spending(self, run_directory: Path) -> dict[str, dict[str, float]]:
        """Return the ε that each site last reported in `run_directory`. Its ledger is exact."""
        if self.guarantee is None or self.guarantee.epsilon is None:
            return {}
        reported: dict[str, float] = {}
        if (run_directory / CHECKPOINT_FILE).exists():
            progress = read_progress(run_directory)
            reported = {row.site: row.epsilon_spent for row in progress.sites if row.epsilon_spent}
            reported |= progress.closing.epsilon_spent if progress.closing else {}
        return {site: {"epsilon_spent": reported.get(site, 0.0)} for site in self.offers}

    @override
    def list_differences(self, requested: Self) -> list[str]:
        differences = super().list_differences(requested)
        old_sites, new_sites = (", ".join(plan.asked) or "all" for plan in (self, requested))
        if old_sites != new_sites:
            differences.append(f"sites: {old_sites} in the run, {new_sites} now")
        return differences
