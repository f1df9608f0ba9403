"""`fedmaf partitions`: the split and the sites of a simulation, with no training."""

from pathlib import Path

from rich import box
from rich.table import Table

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.data import tables
from fedmaf_flwr.data.datasets import assign_datasets, read_datasets
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.orchestration.plan import PLAN_FILE
from fedmaf_flwr.report.statements import group_exclusions
from fedmaf_flwr.simulation.plan import SimulationJob
from fedmaf_flwr.storage.files import write_csv, write_json
from fedmaf_flwr.storage.output_directory import (
    OutputKind,
    exclude_newer_files,
    stage_output_directory,
)
from fedmaf_flwr.terminal import create_console

_COLUMN_HEADINGS = {
    "positive_patients": "positive\npatients",
    "positive_slices": "positive\nslices",
    "epidural": "EDH",
    "subdural": "SDH",
    "subarachnoid": "SAH",
    "intraparenchymal": "IPH",
    "intraventricular": "IVH",
    "validation_patients": "valid.\npatients",
    "metadata": "meta-\ndata",
}
_MAX_LINE_WIDTH = 1000
_LEGACY_FILE_PREFIXES = {
    "split.json": b'{\n  "format": 1,\n  "train": [',
    "table3.csv": b"part,patients,positive_patients,slices,positive_slices,epidural,",
    "table4.csv": b"site,patients,positive_patients,slices,positive_slices,epidural,",
}


def show_partitions(job: SimulationJob) -> None:
    """Print Tables 3 and 4 for `job`, and write them and split.json to its directory."""
    output_directory = job.run_directory
    if (output_directory / PLAN_FILE).exists():
        raise InputError(f"'{output_directory}' holds a run. Choose another --out.")
    config = load_config(job.overrides, demo=not job.data, config_dir=job.config_dir)
    datasets = read_datasets(job.data, config)
    cohort, assignment = datasets.cohort, assign_datasets(datasets, config)
    split_table = tables.build_split_table(assignment)
    partition_table = tables.build_partition_table(assignment)

    kind = OutputKind("partitions", find_legacy_files=_find_legacy_files, allows_other_files=True)
    with stage_output_directory(output_directory, kind, force=job.force) as staging_directory:
        write_json(staging_directory / "split.json", assignment.build_split_record())
        write_csv(staging_directory / "table3.csv", list(split_table[0]), split_table)
        write_csv(staging_directory / "table4.csv", list(partition_table[0]), partition_table)

    console = create_console()
    console.width = _MAX_LINE_WIDTH  # A narrower console would truncate the tables' cells.
    console.print(f"{cohort.name}{' (synthetic)' if cohort.synthetic else ''}")
    console.print(f"Slices on which mask and sheet disagree: {cohort.label_disagreements}")
    console.print("\nTable 3: the split")
    console.print(_render_table(split_table), crop=False)
    console.print("\nTable 4: the sites' training data")
    console.print(_render_table(partition_table), crop=False)
    for line in group_exclusions(map(dict, (*cohort.excluded, *assignment.excluded))):
        console.print(f"Left out: {line}")
    for note in (*cohort.warnings, *cohort.notes, *assignment.notes):
        console.print(note)
    console.print(f"Wrote table3.csv, table4.csv and split.json to {output_directory}")


def _find_legacy_files(directory: Path) -> list[str]:
    """Return the files that release 0.1 wrote to `directory`, and that are unedited."""
    for name, prefix in _LEGACY_FILE_PREFIXES.items():
        if not (directory / name).is_file():
            return []
        with (directory / name).open("rb") as file:
            if file.read(len(prefix)) != prefix:
                return []
    # The three files were written together, so an edit makes one newer than the oldest.
    oldest = min(_LEGACY_FILE_PREFIXES, key=lambda name: (directory / name).stat().st_mtime_ns)
    return exclude_newer_files(directory, _LEGACY_FILE_PREFIXES, oldest, tolerance_seconds=2)


def _render_table(rows: tables.Table) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for index, column in enumerate(rows[0]):
        heading = _COLUMN_HEADINGS.get(column, column)
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(_format_cell, row.values()))
    return table


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)
