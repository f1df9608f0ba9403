"""The base model and the value types that all settings share."""

import math
import os
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from fedmaf_flwr.text import SURROGATE_PATTERN


class FrozenModel(BaseModel):
    """Validated, immutable plain data."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _serialize_path(path: Path) -> str:
    """JSON cannot hold the undecodable bytes of a path, but a percent-encoded URI can."""
    return path.absolute().as_uri() if SURROGATE_PATTERN.search(str(path)) else str(path)


def _parse_path(value: object) -> Path:
    if not isinstance(value, (str, Path)):
        raise ValueError("it must be a path")
    if isinstance(value, str) and value.startswith("file:///"):
        return Path(os.fsdecode(unquote_to_bytes(value.removeprefix("file://"))))
    return Path(value)


StoredPath = Annotated[
    Path, PlainValidator(_parse_path), PlainSerializer(_serialize_path, when_used="json")
]
AbsolutePath = Annotated[StoredPath, AfterValidator(lambda path: path.expanduser().resolve())]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
# JSON has no infinity, so it is stored as a string.
PositiveFloatOrInfinity = Annotated[
    float,
    Field(gt=0, allow_inf_nan=True),
    PlainSerializer(lambda value: "inf" if value == math.inf else value, when_used="json"),
]


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `settings` by their dotted keys, each starting with `prefix`."""
    flattened: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flattened |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened
