"""The queries that a site answers without training: its statistics, and a model's metrics."""

from typing import Annotated, Any, Literal

from flwr.app import MessageType
from pydantic import Field, NonNegativeInt

from fedmaf_flwr.config.schema import FrozenModel, Subtype

DESCRIBE_QUERY = f"{MessageType.QUERY}.describe"
EVALUATE_QUERY = f"{MessageType.QUERY}.evaluate"
# The soft-tissue range, in which scanners differ in ways that matter to the model.
HU_BIN_EDGES = tuple(range(-16, 97, 4))

Cell = Annotated[NonNegativeInt, Field(le=10**9)] | None  # None if it is suppressed.
CountName = Literal[
    "patients",
    "scans",
    "slices",
    "positive_patients",
    "positive_slices",
    "patients_with_mask",
    "patients_with_age_and_sex",
]
MetricName = Annotated[str, Field(pattern=r"^[a-z0-9_]{1,40}$")]
type Metric = int | float | tuple[float, float] | dict[MetricName, Metric] | None


class SiteStatistics(FrozenModel):
    """A site's reply to DESCRIBE_QUERY."""

    counts: dict[CountName, Cell]
    subtype_patients: dict[Subtype, Cell]
    # The fraction of soft-tissue pixels between each pair of HU_BIN_EDGES.
    intensity_histogram: Annotated[
        tuple[Annotated[float, Field(ge=0, le=1)] | None, ...],
        Field(min_length=len(HU_BIN_EDGES) - 1, max_length=len(HU_BIN_EDGES) - 1),
    ]


class SiteMetrics(FrozenModel):
    """A site's reply to EVALUATE_QUERY. It can hold numbers, and no free text."""

    endpoints: dict[MetricName, dict[MetricName, Metric]]

    def to_json_values(self) -> dict[str, Any]:
        """Return the endpoints as summary.json holds them."""
        return dict(self.model_dump(mode="json")["endpoints"])
