"""What may leave a site. Every reply is built here."""

from collections.abc import Mapping

from flwr.app import RecordDict

from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import Report, Request
from fedmaf_flwr.federation.site_info import AvailableLabels, SiteCounts
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.networking.run_parameters import SiteInfo

# The only fields released under privacy. docs/privacy.md gives the reason for each.
ALLOWED_FIELDS = frozenset(
    {
        "round",
        "site",
        "hardware",
        "budget_spent",
        "epsilon_spent",
        "validation",
        "attention",
        "advertisement",
    }
)


def release_reply(
    request: Request, report: Report, arrays: Mapping[str, FlatWeights]
) -> RecordDict:
    """Return the parts of `report` and `arrays` that may leave in reply to `request`."""
    if request.masking:  # The histograms leave only inside a masked sum.
        report = report.model_copy(update={"validation": None})
    is_private = request.recipe.privacy is not None
    json_text = report.model_dump_json(include=set(ALLOWED_FIELDS) if is_private else None)
    names = [name for name in arrays if name == "model" or name in request.summaries]
    return protocol.build_content(
        json_text, {name: protocol.encode_array(arrays[name]) for name in names}
    )


def release_site_info(counts: SiteCounts, labels: AvailableLabels) -> RecordDict:
    """Return a site's `counts` and available `labels`, which are public even under privacy."""
    return protocol.build_content(SiteInfo(declared=counts, teaches=labels).model_dump_json(), {})
