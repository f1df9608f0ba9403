"""`fedmaf study`."""

from typing import Annotated

import typer

from fedmaf_flwr.cli.options import (
    TYPER_SETTINGS,
    ConfigDirectoryOption,
    DatasetsOption,
    LabelsOption,
    OverridesArgument,
    append_labels_override,
    resolve_optional_path,
)
from fedmaf_flwr.storage.paths import resolve_user_path
from fedmaf_flwr.text import escape_multiline_text, escape_text

app = typer.Typer(help="Run grids of simulations, and compare them in tables.", **TYPER_SETTINGS)

StudyDirectoryOption = Annotated[
    str, typer.Option("--out", metavar="DIR", help="The study's directory.")
]


@app.command("list")
def print_studies(config_dir: ConfigDirectoryOption = None) -> None:
    """Show the studies that can be run."""
    from fedmaf_flwr.study.definitions import list_studies, read_study

    config_directory = resolve_optional_path(config_dir)
    names = list_studies(config_directory)
    name_width = max(map(len, names))
    for name in names:
        print(f"{name:{name_width}}  {escape_text(read_study(name, config_directory).title)}")


@app.command("run")
def start_study(
    name: Annotated[str, typer.Argument(help="A name from `fedmaf study list`.")],
    study_directory: StudyDirectoryOption,
    overrides: OverridesArgument = None,
    data: DatasetsOption = None,
    labels: LabelsOption = None,
    config_dir: ConfigDirectoryOption = None,
    plan: Annotated[bool, typer.Option("--plan", help="Show the plan, and train nothing.")] = False,
) -> None:
    """Train a study's unfinished runs, and write its tables. The same command resumes it."""
    from fedmaf_flwr.simulation.plan import resolve_data_paths
    from fedmaf_flwr.study.execution import run_study

    run_study(
        name,
        resolve_data_paths(data or None),
        resolve_user_path(study_directory),
        append_labels_override(overrides, labels),
        resolve_optional_path(config_dir),
        _print_line,
        plan_only=plan,
    )


@app.command("tables")
def write_tables(study_directory: StudyDirectoryOption) -> None:
    """Write the tables and the report from the runs that have finished."""
    from fedmaf_flwr.study.reporting import describe_outputs, write_study_report

    directory = resolve_user_path(study_directory)
    write_study_report(directory)
    for line in describe_outputs(directory):
        _print_line(line)


def _print_line(line: str) -> None:
    print(escape_multiline_text(line), flush=True)
