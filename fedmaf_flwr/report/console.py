"""Printing a model's main metrics on the terminal."""

from rich import box
from rich.table import Column, Table

from fedmaf_flwr.report.headline import (
    SLICE_METRICS,
    TextTable,
    build_headline_table,
    build_site_table,
    list_personalized_results,
    list_site_results,
)
from fedmaf_flwr.report.statements import describe_scored_patients
from fedmaf_flwr.report.summary import EvaluationResults
from fedmaf_flwr.terminal import create_console
from fedmaf_flwr.text import escape_text

_SITES_PER_TABLE = 3  # As many as fit in 80 columns.


def print_headline_metrics(summary: EvaluationResults) -> None:
    """Print the overall metrics of `summary`, and those of each site."""
    console = create_console()
    if rows := build_headline_table(summary):
        console.print(describe_scored_patients(summary), build_console_table(rows))
    for results in list_site_results(summary)[:1]:
        console.print(results.title)
        sites = list(results.endpoints.items())
        for start in range(0, len(sites), _SITES_PER_TABLE):
            rows = build_site_table(dict(sites[start : start + _SITES_PER_TABLE]), SLICE_METRICS)
            console.print(build_console_table(rows))
    if personalized_results := list_personalized_results(summary):
        console.print("Each site's own model, worst first")
    for _, columns in personalized_results:
        console.print(build_console_table(build_site_table(columns, SLICE_METRICS)))


def build_console_table(rows: TextTable) -> Table:
    """Return `rows`, of which the first holds the headings, as a table for the terminal."""
    columns = (Column(escape_text(heading), overflow="fold") for heading in rows[0])
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False)
    for row in rows[1:]:
        table.add_row(*row)
    return table
