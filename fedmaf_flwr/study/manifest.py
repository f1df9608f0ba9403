"""study.json: the runs behind each row of each table."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.storage.files import write_json
from fedmaf_flwr.storage.formats import StoredFormat
from fedmaf_flwr.study.definitions import TableLayout
from fedmaf_flwr.study.inherited_defaults import InheritedDefaults

MANIFEST_FILE = "study.json"
RUNS_DIRECTORY = "runs"

FoldRuns = tuple[str, ...]  # The names of the runs whose predictions are pooled, one per fold.


class Row(FrozenModel):
    name: str
    # By seed. A row is the mean of its members: one, or every site of local-only training.
    members: dict[int, tuple[FoldRuns, ...]]
    site: str | None = None  # In a table by site, the only site at which the row appears.
    model_site: str | None = None  # The site whose own model it shows, or None for the global one.
    is_compared: bool = True  # Whether it is tested against the first row by default.
    is_runnable: bool = True  # False if its settings conflict with the study's.


class Table(FrozenModel):
    title: str
    layout: TableLayout
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    # (row, reference row) names. If empty, every row is tested against the first.
    comparisons: tuple[tuple[str, str], ...] = ()
    sites: tuple[str, ...] = ()  # If any, the rows are repeated on each site's patients.

    @property
    def run_names(self) -> set[str]:
        return {
            run_name
            for row in self.rows
            for members in row.members.values()
            for fold_runs in members
            for run_name in fold_runs
        }


def _migrate_manifest_v1(document: dict[str, Any]) -> dict[str, Any]:
    for table in document["tables"].values():
        table["comparisons"] = list(table.pop("against").items())
        for row in table["rows"]:
            row["is_compared"], row["is_runnable"] = row.pop("compared"), not row.pop("fault")
    new_keys = {
        "basis": "base_digest",
        "words": "overrides",
        "draws": "bootstrap_draws",
        "draw_seed": "bootstrap_seed",
    }
    return {new_keys.get(key, key): value for key, value in document.items()}


STUDY_FORMAT = StoredFormat("study", migrations=(_migrate_manifest_v1,))


class Manifest(FrozenModel):
    format: int = STUDY_FORMAT.version
    base_digest: str  # Of the data and the settings that every row starts from.
    overrides: tuple[str, ...]
    part: Literal["test", "validation"]  # The patients that the tables report.
    bootstrap_draws: int
    bootstrap_seed: int
    tables: dict[str, Table]
    inherited_defaults: InheritedDefaults = Field(default_factory=InheritedDefaults)


def write_manifest(study_directory: Path, manifest: Manifest) -> None:
    """Write `manifest` to study.json in `study_directory`."""
    write_json(study_directory / MANIFEST_FILE, manifest.model_dump(mode="json"))


def read_manifest(study_directory: Path) -> Manifest:
    """Read study.json in `study_directory`, migrating an earlier format."""
    return STUDY_FORMAT.read_file(
        study_directory / MANIFEST_FILE,
        Manifest,
        remedy=(
            "Check --out. If the file is damaged, delete it and repeat the `fedmaf study run` "
            "command: finished runs are kept."
        ),
    )
