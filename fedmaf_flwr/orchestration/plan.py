"""run.json: a run's settings, and what was derived from them before its first round."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from fedmaf_flwr.config.schema import Config, FrozenModel, Recipe, StoredPath, flatten_settings
from fedmaf_flwr.federation.partial_labels import find_unlabelled_sites
from fedmaf_flwr.federation.site_info import AvailableLabels, Federation, SiteCounts
from fedmaf_flwr.model.layout import Layout
from fedmaf_flwr.orchestration.initial_model import Lineage, compute_initial_model_digest
from fedmaf_flwr.privacy.guarantee import Guarantee
from fedmaf_flwr.report.summary import SiteTables
from fedmaf_flwr.server.checkpoint import Progress
from fedmaf_flwr.storage.files import compute_file_digest, write_text
from fedmaf_flwr.storage.formats import StoredFormat

PLAN_FORMAT = StoredFormat("run", max_bytes=2**30)
PLAN_FILE = "run.json"
LOG_DIRECTORY = "logs"
# These two groups may change between launches, since no finished round depends on them.
REPORTING_KEYS = ("rounds", "score_test", "bootstrap_draws", "tracking")
OPERATIONAL_KEYS = ("quorum", "site_timeout", "cache_dir", "device", "ray.address", "ray.gpus")
# A file may move, so its content is compared instead of its path.
FILE_KEYS = ("split.file", "partition.file", "labels", "pretrained", "initial_model")


class RunPlan(FrozenModel):
    """What simulated and deployed runs both store."""

    # A resumed run takes these fields from the stored plan.
    fixed_at_start: ClassVar[tuple[str, ...]] = ("id", "guarantee")

    format: int = PLAN_FORMAT.version
    id: str
    config: Config
    config_dir: StoredPath | None
    file_digests: dict[str, str]  # Of the inputs other than scans, by their names in messages.
    data: dict[str, Any]  # The summary's description of the data.
    notes: tuple[str, ...]
    guarantee: Guarantee | None = None
    lineage: Lineage = Lineage()

    @property
    def recipe(self) -> Recipe:
        mechanism = self.guarantee.mechanism if self.guarantee else None
        return self.config.site_recipe.model_copy(update={"privacy": mechanism})

    @abstractmethod
    def get_site_counts(self) -> dict[str, SiteCounts]:
        """Return each site's declared counts, by name."""

    @abstractmethod
    def get_site_labels(self) -> dict[str, AvailableLabels]:
        """Return the label types of each site, by name. Empty if they share one data set."""

    @abstractmethod
    def describe_sites(self) -> SiteTables:
        """Return the summary's tables of the sites."""

    @abstractmethod
    def read_privacy_spending(self, run_directory: Path) -> dict[str, dict[str, float]]:
        """Return each site's `epsilon_spent` in `run_directory`. Empty without a budget."""

    def check_resumable(self, run_directory: Path, progress: Progress) -> None:
        """Raise InputError if the other files in `run_directory` contradict `progress`."""

    def list_differences(self, requested: Self) -> list[str]:
        """List the reasons why the `requested` plan cannot resume this one."""
        return list(_compare_settings(self.config, requested.config)) or [
            f"{name} has changed"
            for name, digest in self.file_digests.items()
            if requested.file_digests.get(name) != digest
        ]

    def build_federation(self, layout: Layout) -> Federation:
        """Return the sites and the settings with which a model of `layout` is trained."""
        return Federation(
            sites=self.get_site_counts(),
            layout=layout,
            recipe=self.recipe,
            seed=self.config.seed,
            site_fraction=self.config.site_fraction,
            site_timeout=self.config.site_timeout,
            unlabelled_sites=find_unlabelled_sites(self.get_site_labels()),
            secure_aggregation=self.config.secure_aggregation,
        )

    def write_file(self, run_directory: Path) -> None:
        """Write the plan to `run_directory`."""
        write_text(run_directory / PLAN_FILE, self.model_dump_json() + "\n")

    @classmethod
    def from_run_directory(cls, run_directory: Path) -> Self:
        """Read the plan in `run_directory`."""
        remedy = "If it belongs to this kind of run, restore it. Otherwise choose another --out."
        return PLAN_FORMAT.read_file(run_directory / PLAN_FILE, cls, remedy)


def compute_file_digests(config: Config, code_digest: str) -> dict[str, str]:
    """Return the digests of the weights files in `config`, and the strategy's `code_digest`.

    An unreadable weights file is reported later, when the network is built.
    """
    weights_digest = ""
    if isinstance(config.pretrained, Path) and config.pretrained.is_file():
        weights_digest = compute_file_digest(config.pretrained)
    digests = {"the strategy's code": code_digest, "the file of pretrained weights": weights_digest}
    if config.initial_model:
        digests["the initial model"] = compute_initial_model_digest(config.initial_model)
    return digests


def _compare_settings(stored: Config, requested: Config) -> Iterator[str]:
    stored_decays = (*stored.train.earlier_decay_rounds, stored.train.decay_rounds)
    if requested.train.earlier_decay_rounds == stored_decays:  # An extension of the schedule.
        schedule = requested.train.model_dump(include={"decay_rounds", "earlier_decay_rounds"})
        stored = stored.model_copy(update={"train": stored.train.model_copy(update=schedule)})
    old, new = (flatten_settings(config.model_dump(mode="json")) for config in (stored, requested))
    is_same_strategy = old["strategy.name"] == new["strategy.name"]
    for key in old | new:
        old_value, new_value = old.get(key), new.get(key)
        is_moved = key in FILE_KEYS and isinstance(old_value, str) and isinstance(new_value, str)
        is_implied = key.startswith("strategy.") and key != "strategy.name" and not is_same_strategy
        may_change = is_moved or is_implied or key in REPORTING_KEYS + OPERATIONAL_KEYS
        if old_value != new_value and not may_change:
            yield (
                f"{key.removesuffix('.name')}: {_format_value(old_value)} in the run, "
                f"{_format_value(new_value)} now"
            )


def _format_value(value: object) -> str:
    """Format `value` as it is typed on the command line."""
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
