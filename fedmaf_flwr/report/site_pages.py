"""The pages of `fedmaf hub describe` and `fedmaf hub evaluate`."""

from collections.abc import Mapping
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedmaf_flwr.report import charts, plotting
from fedmaf_flwr.report.headline import TextTable, list_site_results
from fedmaf_flwr.report.page import REPORT_FILE
from fedmaf_flwr.report.summary import EvaluationResults
from fedmaf_flwr.report.templating import render_page, render_summary
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.storage.files import write_text

# Each count's label, and the count of which it is a fraction.
_COUNT_ROWS = {
    "patients": ("Patients", None),
    "scans": ("Scans", None),
    "slices": ("Slices", None),
    "positive_patients": ("Patients with haemorrhage", "patients"),
    "positive_slices": ("Slices labelled positive", "slices"),
    "patients_with_mask": ("Patients with a mask", "patients"),
    "patients_with_age_and_sex": ("Patients with age and sex", "patients"),
    **{subtype: (f"Patients with {subtype} haemorrhage", "patients") for subtype in SUBTYPES},
}


def build_statistics_table(sites: Mapping[str, Mapping[str, Any]]) -> TextTable:
    """Return a column of counts and prevalences for each of `sites`."""
    columns = [site["counts"] | site["subtype_patients"] for site in sites.values()]
    rows: TextTable = [("", *sites)]
    for name, (label, total_name) in _COUNT_ROWS.items():
        cells = (_format_cell(counts.get(name), counts.get(total_name)) for counts in columns)
        rows.append((label, *cells))
    return rows


def _format_cell(count: int | None, total: int | None) -> str:
    if count is None:
        return "suppressed"
    return f"{count:,} ({count / total:.0%})" if total else f"{count:,}"


def write_site_description(output_directory: Path, summary: Mapping[str, Any]) -> None:
    """Write the page for the site statistics in `summary` to `output_directory`."""
    sites, axes = summary["sites"], plotting.create_axes("HU", "Fraction of pixels", size=(8, 3.4))
    centres = [(low + high) / 2 for low, high in pairwise(summary["hu_bin_edges"])]
    legend = tuple(zip(sites, cycle(plotting.PALETTE)))
    for site, colour in legend:
        axes.plot(centres, np.array(sites[site]["intensity_histogram"], float), color=colour)
    axes.set_ylim(bottom=0)
    page = render_page(
        "site_description.html",
        notes=summary["notes"],
        table=build_statistics_table(sites),
        chart=plotting.render_chart(axes, "Soft-tissue intensities", legend),
    )
    write_text(output_directory / REPORT_FILE, page)


def render_site_evaluation(summary: Mapping[str, Any]) -> str:
    """Return the page for the `test_by_site` and the `notes` of `summary`."""
    results = cast(EvaluationResults, summary)
    site_results = [(part, charts.plot_site_aurocs(part)) for part in list_site_results(results)]
    return render_summary("site_evaluation.html", results, site_results=site_results, overlays=())


def write_site_evaluation(output_directory: Path, summary: Mapping[str, Any]) -> None:
    """Write the page for the site metrics in `summary` to `output_directory`."""
    write_text(output_directory / REPORT_FILE, render_site_evaluation(summary))
