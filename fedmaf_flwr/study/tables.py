"""Building a study's tables from the runs that have finished."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fedmaf_flwr.evaluation.comparison import (
    SIGNIFICANCE_LEVEL,
    Difference,
    Estimate,
    adjust_p_values,
    run_paired_test,
)
from fedmaf_flwr.report.formatting import UNDEFINED, format_label, format_quantity
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.study.columns import COLUMNS, EndpointColumn, EndpointPath, RunColumn
from fedmaf_flwr.study.manifest import Row, Table
from fedmaf_flwr.study.result_table import MISSING, Cell, NumericCell, ResultTable, TableRow
from fedmaf_flwr.study.results import ScoredPatients, StudyResults

BASELINE_PREFIX = "Baseline: "
_OWN_MODEL_SUFFIX = ", own model"
_BASELINE_NAMES = {"metadata_only": "age, sex and position", "always_no": "always no"}


@dataclass
class _PairedTest:
    seed_count: int
    difference: Difference
    adjusted_p: float = 1.0

    @property
    def verdict(self) -> str:
        if self.adjusted_p >= SIGNIFICANCE_LEVEL:
            return "tie"
        return "better" if self.difference.value > 0 else "worse"


@dataclass
class _Section:
    """The rows of a table at one site, or all its rows if the table is not by site."""

    table: Table
    site: str | None
    rows: Sequence[Row]
    results: StudyResults
    # By row name, reference row name and column title.
    tests: dict[tuple[str, str, str], _PairedTest] = field(default_factory=dict)

    @property
    def endpoint_columns(self) -> list[EndpointColumn]:
        columns = (COLUMNS[name] for name in self.table.columns)
        return [column for column in columns if isinstance(column, EndpointColumn)]

    @property
    def pairs(self) -> list[tuple[Row, Row]]:
        """Each row that is tested, with its reference row."""
        if not self.table.comparisons:
            return [(row, self.rows[0]) for row in self.rows[1:] if row.is_compared]
        rows = {row.name: row for row in self.rows}
        return [
            (rows[name + suffix], rows[reference_name])
            for name, reference_name in self.table.comparisons
            for suffix in ("", _OWN_MODEL_SUFFIX)
            if {name + suffix, reference_name} <= rows.keys()
        ]

    @property
    def first_row_by_patients(self) -> dict[ScoredPatients, Row]:
        """For each distinct set of scored patients, the first row that has it."""
        first_rows: dict[ScoredPatients, Row] = {}
        for row in self.rows:
            if patients := self.results.get_patients(row):
                first_rows.setdefault(patients, row)
        return first_rows

    def build_leading_cells(self, method: str, row: Row) -> TableRow:
        """Return the site, `method`, and the counts of `row` unless the caption can give them."""
        cells: TableRow = {} if self.site is None else {"Site": self.site}
        cells["Method"] = method
        if self.site is not None or len(self.first_row_by_patients) > 1:
            cells |= _format_counts(self.results.get_patients(row))
        return cells

    def build_method_cells(self, row: Row) -> TableRow:
        """Return the leading cells of `row`, and how many of its seeds have finished."""
        seeds = f"{len(self.results.get_pools(row))} of {len(row.members)}"
        return self.build_leading_cells(row.name, row) | {"Seeds": seeds}

    def build_metric_cell(self, row: Row, path: EndpointPath) -> Cell:
        """Return the metric at `path`, averaged over the seeds of `row`."""
        seed_count = len(self.results.get_pools(row))
        if estimates := list(self.results.estimate_metric(row, path).values()):
            return _summarize_estimates(estimates, seed_count)
        return UNDEFINED if seed_count else MISSING


def build_result_table(table: Table, results: StudyResults) -> ResultTable:
    """Fill `table` from `results`. The cells of an unfinished row read "missing"."""
    sections = [_Section(table, None, table.rows, results)]
    if table.sites and table.layout not in ("split", "partition"):
        sections = [_build_site_section(table, site, results) for site in table.sites]
    if table.layout in ("methods", "tests"):
        _run_paired_tests(sections, column_count=1 if table.layout == "methods" else None)
    build_rows = {
        "methods": _build_method_rows,
        "subtypes": _build_subtype_rows,
        "tests": _build_test_rows,
    }.get(table.layout, _build_count_rows)
    return ResultTable(
        title=table.title,
        rows=[row for section in sections for row in build_rows(section)],
        caption=_build_caption(sections),
        # The reason may name patients or files, so it stays out of a table that is shared.
        notes=[
            f"{row.name} cannot be run with these settings. Running its study gives the reason."
            for row in table.rows
            if not row.is_runnable
        ],
        has_results=any(map(results.get_pools, table.rows)),
    )


def _build_site_section(table: Table, site: str, results: StudyResults) -> _Section:
    """A personalised method gets a second row, for the model that `site` kept."""
    global_rows = [row for row in table.rows if row.site in (None, site)]
    rows = []
    for row in global_rows:
        own_row = row.model_copy(update={"name": row.name + _OWN_MODEL_SUFFIX, "model_site": site})
        rows += [row, own_row] if results.get_pools(own_row) else [row]
    return _Section(table, site, rows, results.restrict_to_site(site, global_rows))


def _run_paired_tests(sections: Sequence[_Section], column_count: int | None) -> None:
    """Test each pair on the seeds that both rows have. A table's tests are one Holm family."""
    for section in sections:
        for column in section.endpoint_columns[:column_count]:
            for row, reference in section.pairs:
                sides = [section.results.estimate_metric(r, column.path) for r in (row, reference)]
                if not (seeds := sorted(sides[0].keys() & sides[1].keys())):
                    continue
                means = (Estimate.average_estimates([side[s] for s in seeds]) for side in sides)
                if difference := run_paired_test(*means):
                    key = (row.name, reference.name, column.title)
                    section.tests[key] = _PairedTest(len(seeds), difference)
    if tests := [test for section in sections for test in section.tests.values()]:
        adjusted_p_values = adjust_p_values([test.difference.p for test in tests])
        for test, adjusted_p in zip(tests, adjusted_p_values, strict=True):
            test.adjusted_p = adjusted_p


def _build_method_rows(section: _Section) -> Iterator[TableRow]:
    columns = section.endpoint_columns
    run_cells = [_build_run_cells(section, row) for row in section.rows]
    run_headings = dict.fromkeys(heading for cells in run_cells for heading in cells)
    for row, row_run_cells in zip(section.rows, run_cells, strict=True):
        placeholder = UNDEFINED if section.results.get_pools(row) else MISSING
        cells = section.build_method_cells(row)
        cells |= {column.title: section.build_metric_cell(row, column.path) for column in columns}
        cells |= {heading: row_run_cells.get(heading, placeholder) for heading in run_headings}
        if columns and section.pairs:
            cells |= _build_verdict_cell(section, row, columns[0].title)
        yield cells
    if any(column.path[0] == "stage1" for column in columns):
        yield from _build_baseline_rows(section)


def _build_verdict_cell(section: _Section, row: Row, title: str) -> TableRow:
    verdicts = {
        reference_name: f"{test.verdict} (p = {test.adjusted_p:.2g})"
        for (row_name, reference_name, _), test in section.tests.items()
        if row_name == row.name
    }
    if not section.table.comparisons:
        first_name = section.rows[0].name
        return {f"{title} against {first_name}": verdicts.get(first_name, UNDEFINED)}
    text = "; ".join(f"{verdict} against {name}" for name, verdict in verdicts.items())
    return {f"Test of {title}": text or UNDEFINED}


def _build_baseline_rows(section: _Section) -> Iterator[TableRow]:
    """Yield both baselines for each distinct set of scored patients."""
    first_rows = section.first_row_by_patients.values()
    for row in first_rows:
        suffix = f", on the patients of {row.name}" if len(first_rows) > 1 else ""
        for key, name in _BASELINE_NAMES.items():
            cells = section.build_leading_cells(BASELINE_PREFIX + name + suffix, row)
            for column in section.endpoint_columns:
                # A baseline does not depend on the seed.
                estimates = [*section.results.estimate_metric(row, (key, *column.path)).values()][
                    :1
                ]
                cells[column.title] = _summarize_estimates(estimates) if estimates else UNDEFINED
            yield cells


def _build_run_cells(section: _Section, row: Row) -> TableRow:
    pools_by_seed, cells = section.results.get_pools(row), TableRow()
    for column in (COLUMNS[name] for name in section.table.columns):
        if not isinstance(column, RunColumn):
            continue
        values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed, pools in pools_by_seed.items():
            for value in (column.read_value(run) for pool in pools for run in pool.runs):
                if isinstance(value, Mapping):
                    for site, site_value in value.items():
                        values[f"{column.title}, site {site}"][seed].append(site_value)
                elif value is not None:
                    values[column.title][seed].append(value)
        for heading in sorted(values, key=make_natural_sort_key):
            means = [statistics.fmean(seed_values) for seed_values in values[heading].values()]
            cells[heading] = NumericCell.from_values(
                means, None, len(pools_by_seed), column.decimal_places
            )
    return cells


def _build_subtype_rows(section: _Section) -> Iterator[TableRow]:
    for row in section.rows:
        for subtype in SUBTYPES:
            cells = section.build_method_cells(row) | {"Subtype": format_label(subtype)}
            for metric in ("precision", "recall", "f1"):
                path = ("stage2", "classes", subtype, metric)
                cells[format_label(metric)] = section.build_metric_cell(row, path)
            yield cells


def _build_test_rows(section: _Section) -> Iterator[TableRow]:
    for column in section.endpoint_columns:
        for row, reference in section.pairs:
            cells = section.build_leading_cells(row.name, row)
            cells |= {"Against": reference.name, "Measure": column.title}
            if test := section.tests.get((row.name, reference.name, column.title)):
                difference, seed_count = test.difference, test.seed_count
                yield cells | {
                    "Seeds": str(seed_count),
                    "Difference": NumericCell(
                        difference.value, None, difference.interval, seed_count
                    ),
                    "p": f"{difference.p:.2g}",
                    "p after Holm": f"{test.adjusted_p:.2g}",
                    "Verdict": test.verdict,
                }
            else:
                get_pools = section.results.get_pools
                seeds = get_pools(row).keys() & get_pools(reference).keys()
                yield cells | {
                    "Seeds": str(len(seeds)),
                    "Difference": UNDEFINED if seeds else MISSING,
                }


def _build_count_rows(section: _Section) -> Iterator[TableRow]:
    """Yield the split or the partition of each row, which is the same for every seed."""
    for row in section.rows:
        method: TableRow = {"Method": row.name} if len(section.rows) > 1 else {}
        if not (pools := next(iter(section.results.get_pools(row).values()), None)):
            yield method | {"Counts": MISSING}
            continue
        runs = pools[0].runs
        for run in runs:
            fold = {"fold": run.summary["config"]["split"]["fold"]} if len(runs) > 1 else {}
            is_split = section.table.layout == "split"
            for counts in run.summary["split"] if is_split else run.summary["partition"]:
                yield method | {
                    format_label(key): _format_value(value)
                    for key, value in (fold | counts).items()
                }


def _build_caption(sections: Sequence[_Section]) -> str:
    """Describe the data, the patients and the main settings of every finished row."""
    part = sections[0].results.manifest.part
    pools = [
        pool
        for section in sections
        for row in section.rows
        for seed_pools in section.results.get_pools(row).values()
        for pool in seed_pools
    ]
    if not pools:
        return "No run has finished."
    summaries = [pool.runs[0].summary for pool in pools]
    data_names = _join_distinct(
        summary["data"]["name"] + " (synthetic)" * summary["data"]["synthetic"]
        for summary in summaries
    )
    distinct_patients = list(sections[0].first_row_by_patients)
    if sections[0].site is not None:
        patients = f"at each site, all methods are scored on the same {part} patients"
    elif len(distinct_patients) == 1:
        patient_count = len(distinct_patients[0].patient_ids)
        patients = (
            f"{format_quantity(patient_count, f'{part} patient')} and "
            f"{format_quantity(distinct_patients[0].slice_count, 'slice')}"
        )
    else:
        patients = f"the rows have different {part} patients, and each gives its own counts"
    if fold_counts := [len(pool.runs) for pool in pools if len(pool.runs) > 1]:
        patients += f", pooled over {_join_distinct(fold_counts)} folds"
    recipes, sizes, rounds = (
        _join_distinct(summary["config"][key] for summary in summaries)
        for key in ("recipe", "image_size", "rounds")
    )
    caption = f"{data_names}: {patients}. Recipe {recipes}, {sizes} px, rounds: up to {rounds}."
    if part == "validation":
        caption += (
            " The round and the thresholds were selected on these patients, so the metrics are "
            "optimistic. A site that trains alone is scored on its own validation patients."
        )
    return caption


def _summarize_estimates(estimates: Sequence[Estimate], seed_count: int | None = None) -> Cell:
    interval = Estimate.average_estimates(estimates).interval
    return NumericCell.from_values([estimate.value for estimate in estimates], interval, seed_count)


def _format_counts(patients: ScoredPatients | None) -> TableRow:
    headings = ("Patients (positive)", "Slices (positive)")
    if patients is None:
        return dict.fromkeys(headings, UNDEFINED)
    patient_counts = f"{len(patients.patient_ids):,} ({patients.positive_patient_count:,})"
    slice_counts = f"{patients.slice_count:,} ({patients.positive_slice_count:,})"
    return dict(zip(headings, (patient_counts, slice_counts), strict=True))


def _format_value(value: object) -> str:
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)


def _join_distinct(values: Iterable[object]) -> str:
    return " or ".join(dict.fromkeys(map(str, values)))
