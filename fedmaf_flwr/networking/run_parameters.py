"""The parts of a message that only a hub and a real site exchange."""

import hashlib
from typing import Annotated, Any

from flwr.app import ConfigRecord, Message
from pydantic import Field, NonNegativeInt, PositiveFloat

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.federation.site_info import AvailableLabels, SiteCounts
from fedmaf_flwr.model.layout import Layout
from fedmaf_flwr.versions import get_package_version

# Every release looks for the sender's version in this record.
_RECORD_NAME = "terms"


class PrivacyBudget(FrozenModel):
    """The budget of one run. A site's policy also limits the total over all runs."""

    epsilon: PositiveFloat
    delta: Annotated[float, Field(gt=0, lt=1)]
    steps: NonNegativeInt


class RunParameters(FrozenModel):
    """What accompanies each request to a real site."""

    run: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    model: str  # The digest of the model's layout.
    budget: PrivacyBudget | None
    declared: SiteCounts | None  # The counts that the site declared when it joined the run.
    # Under secure aggregation: how many sites are to train in a round. Otherwise None.
    masked_site_count: NonNegativeInt | None = None
    model_description: dict[str, Any] | None = None  # The model.json of a model to evaluate.

    def attach_to_message(self, message: Message) -> None:
        """Add these parameters and the package version to `message`."""
        record = ConfigRecord({"version": get_package_version(), "json": self.model_dump_json()})
        message.content[_RECORD_NAME] = record


class SiteInfo(FrozenModel):
    """A site's reply to the query that opens a run."""

    declared: SiteCounts
    teaches: AvailableLabels


def compute_layout_digest(layout: Layout) -> str:
    """Return a hash that is equal at the hub and a site if both build `layout`."""
    return hashlib.sha256(layout.model_dump_json().encode()).hexdigest()


def get_sender_version(message: Message) -> str:
    """Return the package version of the hub that sent `message`."""
    return str(message.content.config_records.get(_RECORD_NAME, ConfigRecord()).get("version"))


def parse_run_parameters(message: Message) -> RunParameters:
    """Parse the parameters in `message`. Raises KeyError or ValueError if they are malformed."""
    record = message.content.config_records[_RECORD_NAME]
    return RunParameters.model_validate_json(str(record["json"]))
