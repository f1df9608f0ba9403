"""A study's conf file: its rows of settings, and the layout and columns of its table."""

import itertools
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, ValidationError

from fedmaf_flwr.config.compose import CONF_DIRECTORY
from fedmaf_flwr.config.overrides import format_validation_error
from fedmaf_flwr.config.schema import FrozenModel, flatten_settings
from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.storage.formats import read_yaml
from fedmaf_flwr.study.columns import COLUMNS

MAX_ROW_COUNT = 1000

Settings = dict[str, Any]
TableLayout = Literal["methods", "subtypes", "tests", "split", "partition"]


class StudyDefinition(FrozenModel):
    """The content of `study/NAME.yaml`. docs/studies.md describes each key."""

    title: str = ""
    settings: Settings
    seeds: tuple[NonNegativeInt, ...] = Field(min_length=1)
    columns: tuple[str, ...]
    layout: TableLayout = "methods"
    by_site: bool = False
    rows: dict[str, Settings] = Field(default_factory=dict)
    against: dict[str, str | tuple[str, ...]] = Field(default_factory=dict)
    rows_from: tuple[str, ...] = ()
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    studies: tuple[str, ...] = ()

    @property
    def comparisons(self) -> list[tuple[str, str]]:
        """The (row, reference row) pairs that `against` lists."""
        return [
            (row, reference)
            for row, references in self.against.items()
            for reference in ([references] if isinstance(references, str) else references)
        ]


def list_studies(config_dir: Path | None) -> dict[str, Path]:
    """Return the conf file of each built-in study and each study in `config_dir`, by name."""
    paths = {path.stem: path for path in (CONF_DIRECTORY / "study").glob("[!_]*.yaml")}
    for path in config_dir.glob("study/*.yaml") if config_dir else ():
        if path.stem in paths or not re.fullmatch(r"\w[\w-]*", path.stem):
            raise InputError(
                f"'{path}' has the name of a built-in study, or a name that is not letters, "
                "digits, '_' and '-'. Rename it, for example to my_sweep.yaml."
            )
        paths[path.stem] = path
    return {name: paths[name] for name in sorted(paths, key=make_natural_sort_key)}


def read_study(name: str, config_dir: Path | None) -> StudyDefinition:
    """Read and validate the study `name`, from the built-in studies or from `config_dir`."""
    paths = list_studies(config_dir)
    if name not in paths:
        raise InputError(
            f"There is no study '{name}'.{suggest_closest_match(name, paths)} "
            "`fedmaf study list` shows the names."
        )
    path = paths[name]
    defaults, document = read_yaml(CONF_DIRECTORY / "study/_defaults.yaml"), read_yaml(path)
    if not (isinstance(document, dict) and isinstance(document.get("settings", {}), dict)):
        raise InputError(f"'{path}' is not a study. docs/studies.md has an example.")
    settings = defaults["settings"] | flatten_settings(document.get("settings", {}))
    try:
        study = StudyDefinition.model_validate(defaults | document | {"settings": settings})
    except ValidationError as error:
        raise InputError(f"'{path}' cannot be used.\n{format_validation_error(error)}") from None
    if unknown_columns := [column for column in study.columns if column not in COLUMNS]:
        raise InputError(
            f"'{path}' has the unknown column '{unknown_columns[0]}'. "
            f"Choose from: {', '.join(COLUMNS)}."
        )
    return study


def load_tables(
    name: str, config_dir: Path | None, ancestors: tuple[str, ...] = ()
) -> dict[str, StudyDefinition]:
    """Return the study `name` and the studies that it lists, with `rows_from` and `grid` expanded.

    `config_dir` holds the user's studies. `ancestors` are the studies that include this one.
    """
    if name in ancestors:
        raise InputError(f"The study '{name}' includes itself. Remove the cycle from its file.")
    study, ancestors = read_study(name, config_dir), (*ancestors, name)
    rows: dict[str, Settings] = {}
    for source_name in study.rows_from:
        for table in load_tables(source_name, config_dir, ancestors).values():
            rows |= table.rows
    rows |= {row_name: flatten_settings(settings) for row_name, settings in study.rows.items()}
    if study.grid:
        rows = _expand_grid(name, rows, study.grid)
    if unknown_rows := sorted(set(itertools.chain(*study.comparisons)) - rows.keys()):
        raise InputError(
            f"The study '{name}' has no row '{unknown_rows[0]}'. Correct it in `against`."
        )
    tables = {}
    if rows:
        tables[name] = study.model_copy(update={"rows": rows, "title": study.title or name})
    for included_name in study.studies:
        tables |= load_tables(included_name, config_dir, ancestors)
    if not tables:
        raise InputError(f"The study '{name}' has no rows. Add `rows` or `grid` to its file.")
    return tables


def _expand_grid(
    study_name: str, rows: dict[str, Settings], grid: dict[str, list[Any]]
) -> dict[str, Settings]:
    """Repeat each of `rows` at every combination of the values in `grid`."""
    expanded: dict[str, Settings] = {}
    for row_name, settings in (rows or {"": {}}).items():
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            name_parts = [row_name, *(f"{key} = {value}" for key, value in point.items())]
            expanded[", ".join(filter(None, name_parts))] = settings | point
            if len(expanded) > MAX_ROW_COUNT:
                raise InputError(
                    f"The grid of the study '{study_name}' has more than {MAX_ROW_COUNT:,} rows. "
                    "List fewer values."
                )
    return expanded
