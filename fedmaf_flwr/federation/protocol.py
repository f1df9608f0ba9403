"""The messages between the server and a site: validated JSON and flat float32 arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
)

from fedmaf_flwr.config.schema import FrozenModel, Recipe
from fedmaf_flwr.evaluation.decisions import DecisionCounts
from fedmaf_flwr.evaluation.distribution import ImageRange
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.privacy.secure_aggregation.messages import Advertisement, StepRequest

# A site reports only an error code: an exception's text may name a patient.
SITE_FAILED, SITE_TIMED_OUT, SITE_REJECTED = 100, 101, 102
CLIENT_APP = "clients.app:app"
SERVER_APP = "fedmaf_flwr.server_app:app"
# Flower's default of 12 hours could expire a message before site_timeout does.
_MESSAGE_TTL_SECONDS = 30 * 86_400
# Raw little-endian bytes, which the receiver can read without a copy.
_SERIALIZATION_TYPE, _DTYPE = "raw", np.dtype("<f4")

Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.]{0,199}$")]
Option = StrictBool | StrictInt | StrictFloat | Annotated[StrictStr, Field(max_length=200)] | None
Fraction = Annotated[float, Field(ge=0, le=1)]


class StateReference(FrozenModel):
    """Which of its saved states a site uses. Each is named by its round, and 0 is the empty one."""

    last_round: NonNegativeInt = 0  # The state to start from.
    best_round: NonNegativeInt = 0  # The other state to keep: that of the best model so far.
    is_personalized: bool = False
    withholds_tensors: bool = False  # If true, part of the global model is never trained.


class PersonalModelSettings(FrozenModel):
    """What a site stores with its own model, at the end of a personalized run."""

    thresholds: Thresholds  # The global model's, for a site that cannot choose its own.
    target_sensitivity: Fraction | None
    image_range: ImageRange


class Masking(FrozenModel):
    """Marks a request under secure aggregation. With no `step`, it asks for results."""

    step: Annotated[StepRequest, Field(discriminator="step")] | None = None


class Request(FrozenModel):
    """The JSON part of a message to a site."""

    round: NonNegativeInt
    site: str
    seed: NonNegativeInt
    recipe: Recipe
    seconds_allowed: PositiveFloat
    validate_model: bool = False
    rule: Name | None = None  # The client algorithm. None if the site is not to train.
    options: dict[Name, Option] = Field({}, max_length=64)  # Its scalar fields.
    # What the method needs besides the model. The site releases nothing else.
    summaries: dict[Name, NonNegativeInt] = Field({}, max_length=64)  # Their lengths.
    needs_attention: bool = False
    state: StateReference | None = None  # None if the algorithm keeps nothing between rounds.
    personal_model: PersonalModelSettings | None = None  # If set, the site saves its own model.
    masking: Masking | None = None
    thresholds: Thresholds | None = None  # Only in the final evaluation of a run without privacy.

    @property
    def opens_masked_sum(self) -> bool:
        """Whether the site is to withhold its results, for a masked sum that follows."""
        return bool(self.masking and (self.rule or (self.validate_model and not self.thresholds)))


class TrainingMetrics(FrozenModel):
    """What a site measured while it trained."""

    # A site whose training diverged must be able to report that.
    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    slices: int  # n_k
    metadata_slices: int  # M_k
    slices_seen: int
    loss: float


class Report(FrozenModel):
    """The JSON part of a site's reply."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    round: int
    site: str
    hardware: Annotated[str, Field(pattern=r"^[a-z0-9 ,]{0,60}$")]
    seconds: NonNegativeFloat | None = None
    budget_spent: bool = False  # If true, the site did not train.
    epsilon_spent: NonNegativeFloat | None = None
    validation: ValidationCounts | None = None
    training: TrainingMetrics | None = None
    attention: tuple[Annotated[float, Field(allow_inf_nan=True)], ...] | None = None  # A_k
    accuracy: Fraction | None = None
    advertisement: Advertisement | None = None  # Replaces the results that are to be masked.
    validation_decisions: DecisionCounts | None = None
    image_range: ImageRange | None = None  # Of the training scans. None if there are too few.


@dataclass(frozen=True)
class OutgoingRequest:
    """A request before a transport has chosen its node."""

    request: Request
    arrays: Mapping[str, Array]  # Already encoded, so that all sites share one copy of the model.
    message_type: str

    def build_message(self, node_id: int = 0) -> Message:
        """Serialize the request into a Flower message for `node_id`."""
        return Message(
            build_content(self.request.model_dump_json(), self.arrays),
            node_id,
            self.message_type,
            ttl=_MESSAGE_TTL_SECONDS,
            group_id=str(self.request.round),
        )


@dataclass(frozen=True)
class Reply:
    """A site's parsed reply. After training, `arrays` has its model and its summaries."""

    report: Report
    arrays: Mapping[str, FlatWeights]


def parse_reply(message: Message) -> Reply:
    """Parse a site's `message`. Raises KeyError or ValueError if it is malformed."""
    return Reply(Report.model_validate_json(get_json(message)), decode_arrays(message))


def encode_array(values: FlatWeights) -> Array:
    """Copy `values` into a Flower array of raw float32 bytes."""
    data = values.astype(_DTYPE, copy=False).tobytes()
    return Array(_DTYPE.name, values.shape, _SERIALIZATION_TYPE, data)


def decode_array(array: Array) -> FlatWeights:
    """Return a read-only view of the bytes of `array`."""
    if (array.stype, array.dtype) != (_SERIALIZATION_TYPE, _DTYPE.name):
        raise ValueError(f"Expected a raw float32 array, got {array.stype} {array.dtype}.")
    return np.frombuffer(array.data, _DTYPE).reshape(array.shape)


def build_content(json_text: str, arrays: Mapping[str, Array]) -> RecordDict:
    """Build a message's content from `json_text` and the encoded `arrays`."""
    return RecordDict(
        {"text": ConfigRecord({"json": json_text}), "arrays": ArrayRecord(dict(arrays))}
    )


def get_json(message: Message) -> str:
    """Return the JSON part of `message`, unparsed."""
    return str(message.content.config_records["text"]["json"])


def decode_arrays(message: Message) -> dict[str, FlatWeights]:
    """Return read-only views of the arrays in `message`, by name."""
    arrays = message.content.array_records["arrays"]
    return {name: decode_array(array) for name, array in arrays.items()}


def count_payload_bytes(message: Message) -> int:
    """Return the size of the content of `message`, which is 0 for an error."""
    if not message.has_content():
        return 0
    return sum(record.count_bytes() for record in message.content.values())
