"""An adapter that runs the aggregation of one of Flower's own strategies."""

import json
import logging
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self, cast

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from numpy.typing import NDArray
from pydantic import ConfigDict, model_validator

from fedmaf_flwr.errors import RunError
from fedmaf_flwr.federation.aggregation import Aggregate, FloatArray, Round, State, Update
from fedmaf_flwr.federation.strategy import FederatedStrategy

# The round loop samples the sites, so Flower's strategy gets no node to sample or to wait for.
_EMPTY_GRID = cast(Grid, SimpleNamespace(get_node_ids=list))
_SAMPLING_PREFIXES = ("fraction_", "min_")


@contextmanager
def _suppress_info_logs() -> Iterator[None]:
    """Flower would log that it sampled no node."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


class FlowerAdapter(FederatedStrategy):
    """Every option other than `flower_class` goes to that class's constructor.

    Flower's strategy sees the trainable parameters as one float64 array. It is built again for each
    round, and its attributes are restored from the checkpointed state.
    """

    model_config = ConfigDict(extra="allow")

    flower_class: str  # MODULE.CLASS

    @model_validator(mode="after")
    def _check_flower_strategy(self) -> Self:
        if keys := [key for key in self.model_extra or {} if key.startswith(_SAMPLING_PREFIXES)]:
            raise ValueError(f"'strategy.{keys[0]}' has no effect. Set site_fraction or quorum")
        try:
            config = _configure_round(self._create_flower_strategy(), 1, np.zeros(1))
        except (AttributeError, ImportError, TypeError) as error:
            raise ValueError(f"'{self.flower_class}' cannot be used: {error}") from None
        if keys := sorted(config.keys() - {"server-round"}):
            raise ValueError(
                f"'{self.flower_class}' sends '{keys[0]}' to a client side that Flower does not "
                "include. Write it as a client algorithm, as docs/own-strategy.md shows"
            )
        return self

    @_suppress_info_logs()
    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Aggregate `updates` with Flower's strategy, restored from the `current` round's state."""
        strategy = self._create_flower_strategy()
        vars(strategy).update(_restore_attributes(current.state))
        _configure_round(strategy, current.number, current.parameters)
        replies = [
            _build_reply(strategy, node_id, update) for node_id, update in enumerate(updates)
        ]
        try:
            arrays, _ = strategy.aggregate_train(current.number, replies)
        except AggregationError as error:
            raise RunError(
                f"{self.flower_class} failed in round {current.number}: {error}"
            ) from None
        if arrays is None:
            raise RunError(
                f"{self.flower_class} returned no model for the {len(updates)} sites of round "
                f"{current.number}. Check how many sites it needs."
            )
        return Aggregate(arrays["parameters"].numpy(), state=_save_attributes(strategy))

    def _create_flower_strategy(self) -> FlowerFedAvg:
        strategy_type = pkgutil.resolve_name(self.flower_class)
        if not issubclass(strategy_type, FlowerFedAvg):
            raise TypeError("it does not extend flwr.serverapp.strategy.FedAvg")
        strategy: FlowerFedAvg = strategy_type(**self.model_extra or {})
        strategy.min_train_nodes = strategy.min_available_nodes = 0
        return strategy


@_suppress_info_logs()
def _configure_round(strategy: FlowerFedAvg, number: int, parameters: FloatArray) -> ConfigRecord:
    """Give `strategy` the global model, and return the settings that it would send to clients."""
    config = ConfigRecord()
    strategy.configure_train(number, _build_record(parameters), config, _EMPTY_GRID)
    return config


def _build_record(parameters: FloatArray) -> ArrayRecord:
    return ArrayRecord({"parameters": Array(parameters.astype(np.float64))})


def _build_reply(strategy: FlowerFedAvg, node_id: int, update: Update) -> Message:
    metrics = MetricRecord({strategy.weighted_by_key: update.slices})
    if update.train_loss is not None:
        metrics["train_loss"] = update.train_loss
    content = RecordDict({"arrays": _build_record(update.parameters), "metrics": metrics})
    # Only this form of Message can be created outside a Flower run, as `fedmaf contract` does.
    metadata = Metadata(0, "", node_id, 0, "", "", 0, 60, MessageType.TRAIN)
    return Message(content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def _save_attributes(strategy: FlowerFedAvg) -> State:
    """Return the attributes of `strategy` as numbered arrays, and their structure as JSON bytes."""
    arrays: dict[str, NDArray[Any]] = {}

    def encode_value(value: object) -> list[Any]:
        match value:
            case None | bool() | int() | float() | str():
                return ["value", value]
            case np.ndarray() | np.generic():
                arrays[name := str(len(arrays))] = np.asarray(value)
                return ["array", name]
            case ArrayRecord():
                return ["record", encode_value({key: item.numpy() for key, item in value.items()})]
            case dict():
                return ["dict", [[key, encode_value(item)] for key, item in value.items()]]
            case list():
                return ["list", list(map(encode_value, value))]
        raise RunError(
            f"{type(strategy).__name__} keeps a {type(value).__name__}, which cannot be "
            "checkpointed. Keep its state in arrays, numbers, lists and dicts."
        )

    attributes = {name: value for name, value in vars(strategy).items() if not callable(value)}
    structure = json.dumps(encode_value(attributes)).encode()
    return {**arrays, "structure": np.frombuffer(structure, np.uint8)}


def _restore_attributes(state: State) -> dict[str, Any]:
    def decode_value(kind: str, content: Any) -> Any:
        match kind:
            case "array":
                return state[content].copy()
            case "record":
                return ArrayRecord(
                    {key: Array(item) for key, item in decode_value(*content).items()}
                )
            case "dict":
                return {key: decode_value(*item) for key, item in content}
            case "list":
                return [decode_value(*item) for item in content]
        return content

    return decode_value(*json.loads(state["structure"].tobytes())) if state else {}
