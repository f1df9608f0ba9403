"""Writing the tables and the report of a study."""

from pathlib import Path

from fedmaf_flwr.config.overrides import parse_override
from fedmaf_flwr.report.page import REPORT_FILE
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.report.templating import render_page
from fedmaf_flwr.storage.files import write_text
from fedmaf_flwr.study.charts import plot_curves, plot_forests
from fedmaf_flwr.study.directory import LATEX_DOCUMENT, TABLES_DIRECTORY, open_study_directory
from fedmaf_flwr.study.manifest import RUNS_DIRECTORY, Manifest, read_manifest
from fedmaf_flwr.study.result_table import LATEX_PACKAGES
from fedmaf_flwr.study.results import StudyResults
from fedmaf_flwr.study.tables import build_result_table
from fedmaf_flwr.tracking.redaction import is_private_setting

_READING_GUIDE = (
    "A cell is the mean ± SD over seeds, with a 95% patient-bootstrap interval in parentheses. "
    "Tests are paired by patient and corrected by Holm's method within a table. They apply to "
    "these trained models, and a tie means that the difference is not significant."
)


def write_study_report(study_directory: Path) -> None:
    """Write the tables and report.html of `study_directory` from its finished runs.

    They name no patient and no file. The earlier ones are replaced once these are complete.
    """
    manifest = read_manifest(study_directory)
    with open_study_directory(study_directory) as output, output.stage_results() as staging:
        _write_results(study_directory, manifest, staging)


def describe_outputs(study_directory: Path) -> list[str]:
    """Return the lines that give the paths of the results in `study_directory`."""
    return [
        f"Tables: {study_directory / TABLES_DIRECTORY}",
        f"Report: {study_directory / REPORT_FILE}",
    ]


def _write_results(study_directory: Path, manifest: Manifest, output_directory: Path) -> None:
    results = StudyResults(study_directory, manifest)
    tables = {name: build_result_table(table, results) for name, table in manifest.tables.items()}
    for name, table in tables.items():
        has_metrics = manifest.tables[name].layout not in ("split", "partition")
        footnotes = [_READING_GUIDE, RESEARCH_ONLY] if has_metrics else [RESEARCH_ONLY]
        table.write_files(output_directory / TABLES_DIRECTORY, name, footnotes)
    write_text(output_directory / TABLES_DIRECTORY / LATEX_DOCUMENT, _format_document(list(tables)))

    filled_tables = {name: table for name, table in tables.items() if table.has_results}
    charts = {name: plot_forests(table) for name, table in filled_tables.items()}
    for name in filled_tables:
        if (table_plan := manifest.tables[name]).layout == "methods":
            charts[name] += [] if table_plan.sites else plot_curves(table_plan, results)
            break
    used_runs = set[str]().union(*(table.run_names for table in manifest.tables.values()))
    run_directories = (study_directory / RUNS_DIRECTORY).glob("*/")
    page = render_page(
        "study.html",
        tables=filled_tables,
        empty_tables={name: table for name, table in tables.items() if not table.has_results},
        charts=charts,
        reading_guide=_READING_GUIDE,
        is_synthetic=any(run.summary["data"]["synthetic"] for run in results.finished_runs),
        unused_run_count=sum(directory.name not in used_runs for directory in run_directories),
        overrides=[
            f"{key}={'(not shown)' if is_private_setting(key, value) else value}"
            for key, value in map(parse_override, manifest.overrides)
        ],
    )
    write_text(output_directory / REPORT_FILE, page)


def _format_document(table_names: list[str]) -> str:
    lines = [
        r"\documentclass{article}",
        LATEX_PACKAGES,
        r"\usepackage[landscape,margin=2cm]{geometry}",
        r"\begin{document}",
        *(rf"\input{{{name}}}\clearpage" for name in table_names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"
