"""model_card.md, which is distributed with a saved model."""

from fedmaf_flwr.report.headline import (
    ALL_METRICS,
    SiteResults,
    build_site_table,
    count_cases,
    list_site_results,
)
from fedmaf_flwr.report.summary import RunSummary
from fedmaf_flwr.report.templating import render_summary

# The name and the metrics of a smaller site could identify a patient and their diagnosis.
MIN_SITE_PATIENTS = 3


def render_model_card(summary: RunSummary) -> str:
    """Return the model card of the run in `summary`, as Markdown that is safe to share.

    It omits paths, notes and exclusions, which may name a patient. Under differential privacy it
    also omits every count, metric and threshold that the guarantee does not cover.
    """
    site_tables = []
    for results in list_site_results(summary):
        large_sites = {
            site: endpoints
            for site, endpoints in results.endpoints.items()
            if count_cases(endpoints["patient"])[0] >= MIN_SITE_PATIENTS
        }
        site_tables.append(
            (
                SiteResults(results.part, large_sites),
                build_site_table(large_sites, ALL_METRICS),
                len(results.endpoints) - len(large_sites),
            )
        )
    return render_summary(
        "model_card.md", summary, site_tables=site_tables, min_site_patients=MIN_SITE_PATIENTS
    )
