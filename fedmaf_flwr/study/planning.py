"""From a study's name and the user's overrides to its tables and the runs that they need."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fedmaf_flwr.config.overrides import format_overrides, parse_override
from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.study.configurations import Configuration, ConfigurationLoader, compute_json_digest
from fedmaf_flwr.study.definitions import StudyDefinition, load_tables, read_study
from fedmaf_flwr.study.manifest import FoldRuns, Manifest, Row, Table

Overrides = dict[str, str]

_PAPER_STUDY = "all"  # Its tables are always written, since they share runs with other studies.
_COMMAND_ONLY_KEYS = ("seed", "score_test", "bootstrap_draws")
_SITE_KEYS = ("only_site", "holdout_site")
_EACH_SITE = "each"
_MEAN_SUFFIX = ", mean of sites"


@dataclass(frozen=True)
class PlannedRun:
    name: str  # Of its directory under runs/.
    row_name: str
    overrides: Overrides
    config: Config
    configuration: Configuration  # Shared by its seeds and folds.

    @property
    def digest(self) -> str:
        return self.configuration.digest

    @property
    def label(self) -> str:
        fold = f", fold {self.config.split.fold}" if self.config.split.folds else ""
        return f"{self.row_name}, seed {self.config.seed}{fold}"


@dataclass
class Planner:
    loader: ConfigurationLoader
    _runs: dict[str, PlannedRun] = field(default_factory=dict)

    def plan_study(
        self, name: str, overrides: Sequence[str], previous: Manifest | None = None
    ) -> tuple[Manifest, list[PlannedRun]]:
        """Return the directory's new manifest, and the runs that the study `name` needs.

        `overrides` are the user's KEY=VALUE settings. The seeds and tables of the `previous`
        manifest are kept if its data and settings were the same.
        """
        config_dir = self.loader.config_dir
        user_overrides = dict(map(parse_override, overrides))
        seeds = _pop_seeds(user_overrides)
        requested = load_tables(name, config_dir)
        _check_overrides_apply(name, requested.values(), user_overrides)
        common_overrides, row_options = _split_row_options(user_overrides)
        defaults = _convert_to_overrides(read_study(_PAPER_STUDY, None).settings)
        base = self.loader.load_configuration(defaults | common_overrides, is_base=True)
        if base.config.split.folds and not base.config.score_test:
            raise InputError("split.folds pools the test patients, so it needs score_test=true.")

        requested_tables = [
            self._plan_table(study, user_overrides, seeds or study.seeds, is_required=True)
            for study in requested.values()
        ]
        run_names = set[str]().union(*(table.run_names for table in requested_tables))
        runs = [run for run in self._runs.values() if run.name in run_names]
        for key in row_options:
            if not any(key in run.overrides for run in runs):
                raise InputError(f"No row of the study '{name}' has '{key}'. Remove it.")

        base_digest = compute_json_digest(
            [base.digest, sorted(row_options.items()), user_overrides.get("split.fold", False)]
        )
        kept_tables = previous.tables if previous and previous.base_digest == base_digest else {}
        all_seeds = {
            seed
            for table in (*kept_tables.values(), *requested_tables)
            for row in table.rows
            for seed in row.members
        }
        tables = {
            table_name: self._plan_table(
                study, user_overrides, sorted(all_seeds), is_required=False
            )
            for table_name, study in (load_tables(_PAPER_STUDY, None) | requested).items()
        }
        other_tables = {key: table for key, table in kept_tables.items() if key not in tables}
        study_overrides = (
            _convert_to_overrides(read_study(name, config_dir).settings) | user_overrides
        )
        manifest = Manifest(
            base_digest=base_digest,
            overrides=tuple(format_overrides(study_overrides)),
            part="test" if base.config.score_test else "validation",
            bootstrap_draws=base.config.bootstrap_draws,
            bootstrap_seed=base.config.split.seed,
            tables={key: tables[key] for key in requested} | other_tables | tables,
            inherited_defaults=self.loader.inherited_defaults,
        )
        # Seed by seed, so that an interrupted study has complete tables for its first seeds.
        return manifest, sorted(runs, key=lambda run: run.config.seed)

    def _plan_table(
        self,
        study: StudyDefinition,
        user_overrides: Overrides,
        seeds: Sequence[int],
        *,
        is_required: bool,
    ) -> Table:
        """Plan each row of `study`. Unless `is_required`, an invalid row is marked, not raised."""
        rows: list[Row] = []
        sites: dict[str, None] = {}
        compared_names = {}
        for row_name, row_settings in study.rows.items():
            try:
                overrides = self._merge_overrides(
                    study, user_overrides, _convert_to_overrides(row_settings)
                )
                new_rows = self._plan_rows(row_name, overrides, seeds, by_site=study.by_site)
                if study.by_site:
                    sites |= dict.fromkeys(self._list_sites(overrides))
            except InputError as error:
                if is_required:
                    raise InputError(f"{study.title}, row '{row_name}': {error}") from None
                new_rows = [Row(name=row_name, members=dict.fromkeys(seeds, ()), is_runnable=False)]
            compared_names[row_name] = new_rows[0].name
            rows += new_rows
        return Table(
            title=study.title,
            layout=study.layout,
            columns=study.columns,
            rows=tuple(rows),
            comparisons=tuple(
                (compared_names[row_name], compared_names[reference_name])
                for row_name, reference_name in study.comparisons
            ),
            sites=tuple(sites),
        )

    def _merge_overrides(
        self, study: StudyDefinition, user_overrides: Overrides, row_overrides: Overrides
    ) -> Overrides:
        """A row's overrides take precedence over the user's, and the user's over the study's."""
        for key in _COMMAND_ONLY_KEYS:
            if key in row_overrides or key in study.settings:
                raise InputError(f"A study's file cannot set {key}. Give it in the command.")
        common_overrides, row_options = _split_row_options(user_overrides)
        if row_overrides.get("privacy") == "none":
            common_overrides = {
                key: value
                for key, value in common_overrides.items()
                if not key.startswith("privacy.")
            }
        if "without" in row_overrides and "without" in common_overrides:
            components = f"{common_overrides['without'].strip('[]')},{row_overrides['without']}"
            row_overrides = row_overrides | {"without": components}
        overrides = _convert_to_overrides(study.settings) | common_overrides | row_overrides
        config = self.loader.load_configuration(overrides).config
        applicable_options = {
            key: value
            for key, value in row_options.items()
            if key.removeprefix("strategy.") in config.strategy
            or (key.startswith("attack.") and config.attack.type != "none")
        }
        return overrides | applicable_options | row_overrides

    def _plan_rows(
        self, name: str, overrides: Overrides, seeds: Sequence[int], *, by_site: bool
    ) -> list[Row]:
        """Return one row, or a row per site if `only_site` or `holdout_site` is "each"."""

        def plan_row(row_name: str, row_overrides: Overrides) -> Row:
            members = {seed: (self._plan_folds(row_name, row_overrides, seed),) for seed in seeds}
            return Row(name=row_name, members=members)

        site_key = next((key for key in _SITE_KEYS if overrides.get(key) == _EACH_SITE), None)
        if site_key is None:
            return [plan_row(name, overrides)]
        site_rows = {
            site: plan_row(f"{name}, site {site}", overrides | {site_key: site})
            for site in self._list_sites(overrides)
        }
        if by_site:
            return [
                row.model_copy(update={"name": name, "site": site})
                for site, row in site_rows.items()
            ]
        rows = [row.model_copy(update={"is_compared": False}) for row in site_rows.values()]
        if site_key == "holdout_site":  # Each has other test patients, so there is no mean.
            return rows
        members = {seed: tuple(row.members[seed][0] for row in rows) for seed in seeds}
        return [Row(name=name + _MEAN_SUFFIX, members=members), *rows]

    def _list_sites(self, overrides: Overrides) -> list[str]:
        """Return the names of the sites that train under `overrides`, with "each" unset."""
        unset = {key: "null" for key in _SITE_KEYS if overrides.get(key) == _EACH_SITE}
        config = self.loader.load_configuration(overrides | unset).config
        return list(self.loader.assign_scans(config).sites)

    def _plan_folds(self, row_name: str, overrides: Overrides, seed: int) -> FoldRuns:
        """Register a run for each fold, and return their names."""
        configuration = self.loader.load_configuration(overrides)
        config, split = configuration.config, configuration.config.split
        runs_every_fold = split.folds is not None and "split.fold" not in overrides
        strategy_name = re.sub(r"\W", "_", config.strategy["name"])
        run_names = []
        for fold in range(split.folds or 0) if runs_every_fold else [split.fold]:
            run_name = f"{strategy_name}-{configuration.digest[:12]}-seed{seed}"
            run_overrides = configuration.overrides | {"seed": str(seed)}
            if split.folds:
                run_name += f"-fold{fold}"
                run_overrides["split.fold"] = str(fold)
            run_config = config.model_copy(
                update={"seed": seed, "split": split.model_copy(update={"fold": fold})}
            )
            self._runs.setdefault(
                run_name,
                PlannedRun(run_name, row_name, run_overrides, run_config, configuration),
            )
            run_names.append(run_name)
        return tuple(run_names)


def _split_row_options(overrides: Overrides) -> tuple[Overrides, Overrides]:
    """Return the `overrides` for every row, and the options of a row's own strategy or attack."""
    prefixes = ("strategy.",) if "attack.type" in overrides else ("strategy.", "attack.")
    options = {key: value for key, value in overrides.items() if key.startswith(prefixes)}
    return {key: value for key, value in overrides.items() if key not in options}, options


def _convert_to_overrides(settings: Mapping[str, object]) -> Overrides:
    return dict(map(parse_override, format_overrides(settings)))


def _check_overrides_apply(
    study_name: str, studies: Iterable[StudyDefinition], overrides: Overrides
) -> None:
    """Refuse a key of `overrides` that every row of `studies` would ignore."""
    rows = [row for study in studies for row in study.rows.values()]
    for key, value in overrides.items():
        if key != "without" and all(key in row for row in rows):  # `without` is merged.
            raise InputError(
                f"'{key}={value}' has no effect, because every row of the study '{study_name}' "
                f"sets {key} itself. Remove it, or use the study 'one'."
            )


def _pop_seeds(overrides: Overrides) -> list[int]:
    """Remove `seeds` or `seed` from `overrides`, and return its values, or [] if it is absent."""
    texts = [overrides.pop(key) for key in ("seeds", "seed") if key in overrides]
    if len(texts) > 1:
        raise InputError("'seeds' and 'seed' are both given. List every seed in one: seeds=0,1,2.")
    items = re.findall(r"[^\[\], ]+", "".join(texts))
    if texts and not (items and all(item.isdecimal() for item in items)):
        raise InputError(f"'seeds={texts[0]}' cannot be used. List integers: seeds=0,1,2.")
    return sorted(set(map(int, items)))
