"""A Flower Strategy that turns a method's hooks into requests, and replies into the next model."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from logging import INFO
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.evaluation.histogram import Histogram
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    Instruction,
    Round,
    Update,
    Vector,
    compute_weighted_sum,
    shares,
)
from fedmaf_flwr.federation.partial_labels import impute_unlabelled_updates
from fedmaf_flwr.federation.protocol import OutgoingRequest, Reply
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.model.layout import FlatWeights

_FLOWER_METHODS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class BaseStrategy(Strategy):
    """The round loop calls `build_training_requests` and `aggregate_replies` with typed values.

    Flower's four methods take the same steps on raw messages, for `Strategy.start`.
    """

    uses_attention: ClassVar[bool]
    _input: RoundInput

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if overridden := [name for name in _FLOWER_METHODS if name in vars(cls)]:
            raise TypeError(
                f"{cls.__name__} overrides {overridden[0]}(), which the round loop does not call. "
                "Override aggregate() or instruct() instead"
            )

    @abstractmethod
    def aggregate(self, current: Round, updates: Sequence[Update]) -> Aggregate:
        """Compute the next model of the `current` round from its `updates`, sorted by site."""

    @abstractmethod
    def instruct(self, current: Round, site: str) -> Instruction:
        """Return how `site` trains in the `current` round."""

    def build_training_requests(
        self, round_input: RoundInput, *, validate_model: bool
    ) -> Iterator[OutgoingRequest]:
        """Yield a request for each site that `round_input` samples.

        With `validate_model`, a site also validates the model before it trains. Requests are
        built lazily, because each may hold an array as large as the model.
        """
        federation = round_input.federation
        for site in federation.sample_sites(round_input.number):
            instruction = self.instruct(round_input.strategy_view, site)
            try:
                outgoing = round_input.build_training_request(
                    site,
                    instruction,
                    validate_model=validate_model and federation.sites[site].validation_slices > 0,
                    needs_attention=self.uses_attention,
                )
            except (AttributeError, ImportError, TypeError, ValueError) as error:
                raise InputError(f"{type(self).__name__} cannot be used: {error}") from error
            yield outgoing

    def aggregate_replies(
        self, round_input: RoundInput, replies: Iterable[Reply]
    ) -> tuple[FlatWeights, Aggregate]:
        """Return the model that follows `round_input`, and the result of `aggregate`.

        `replies` are the validated replies of the sites that trained, in any order.
        """
        layout = round_input.federation.layout
        replies = sorted(replies, key=lambda reply: reply.report.site)
        updates = [
            Update(
                parameters=reply.arrays["model"][layout.parameters],
                **vars(round_input.summarize_reply(reply)),
            )
            for reply in replies
        ]
        current = round_input.strategy_view
        result = self.aggregate(current, impute_unlabelled_updates(current, updates))
        statistics = [reply.arrays["model"][layout.statistics] for reply in replies]
        mean_statistics = compute_weighted_sum(statistics, shares(updates))
        return self.assemble_model(round_input, result, mean_statistics, len(updates))

    def assemble_model(
        self, round_input: RoundInput, result: Aggregate, statistics: Vector, site_count: int
    ) -> tuple[FlatWeights, Aggregate]:
        """Check the `result` for `site_count` sites, and join it with the BatchNorm `statistics`.

        Return the model that follows `round_input`, and the result in the form to checkpoint.
        """
        self._check_aggregate(result, round_input, site_count)
        layout, model = round_input.federation.layout, round_input.model.copy()
        model[layout.parameters], model[layout.statistics] = result.parameters, statistics
        self._check_finite("float32 parameters", model, round_input.number)
        # As a checkpoint restores them, so that a resumed run cannot differ.
        state = {name: np.require(value, requirements="C") for name, value in result.state.items()}
        return model, replace(result, state=state)

    def _check_aggregate(self, result: Aggregate, round_input: RoundInput, site_count: int) -> None:
        """Check every shape, since NumPy would broadcast a wrong one silently."""
        hook = f"{type(self).__name__}.aggregate()"
        if not isinstance(result, Aggregate):
            raise RunError(f"{hook} must return an Aggregate(parameters=...).")
        lengths = {
            "parameters": round_input.federation.layout.parameters.stop,
            "weights": site_count,
            "divergences": site_count,
        }
        for name, length in lengths.items():
            values = getattr(result, name)
            if values is None and name != "parameters":
                continue
            if np.shape(values) != (length,):
                raise RunError(
                    f"{hook} returned {name} of shape {np.shape(values)}; expected {(length,)}."
                )
            self._check_finite(name, values, round_input.number)
        for name, value in result.state.items():
            if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
                raise RunError(f"{hook} must map strings to numeric arrays in state: {name!r}.")

    def _check_finite(self, name: str, values: FlatWeights, round_number: int) -> None:
        if count := np.size(values) - np.count_nonzero(np.isfinite(values)):
            raise RunError(
                f"{type(self).__name__}.aggregate() produced {count:,} non-finite {name} in round "
                f"{round_number}. Check its options: {self!r}."
            )

    def attach_federation(self, federation: Federation) -> None:
        """Set the `federation` that `Strategy.start` is to train, on simulated nodes."""
        self._input = RoundInput(0, federation, np.empty(0, np.float32), {})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return messages that train `arrays["model"]` in `server_round`, on nodes of `grid`.

        `config` is required by Flower, and unused.
        """
        self._set_model(server_round, arrays)
        requests = list(self.build_training_requests(self._input, validate_model=False))
        if any(outgoing.request.state for outgoing in requests):
            raise InputError("Sites that keep state need the round loop of `fedmaf simulate`.")
        return _address_requests(requests, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the model that the `replies` of `server_round` aggregate to."""
        trained = [reply for reply in _parse_replies(replies) if reply.arrays]
        if not trained:
            return None, None
        model, result = self.aggregate_replies(self._input, trained)
        self._input = replace(self._input, state=result.state)
        metrics = MetricRecord({"sites_used": len(trained)})
        return ArrayRecord({"model": protocol.encode_array(model)}), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return messages that validate `arrays["model"]` in `server_round`, on nodes of `grid`.

        `config` is required by Flower, and unused.
        """
        self._set_model(server_round, arrays)
        requests = self._input.build_validation_requests(self._input.federation.sites)
        return _address_requests(requests, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the pooled slice AUROC of the `replies` of `server_round`, if it is defined."""
        counts = [reply.report.validation for reply in _parse_replies(replies)]
        auroc = Histogram.merge_histograms([site.stage1 for site in counts if site]).compute_auroc()
        return None if auroc is None else MetricRecord({"validation_auroc": auroc})

    def summary(self) -> None:
        """Log the strategy and its options."""
        log(INFO, "Strategy: %r", self)

    def _set_model(self, server_round: int, arrays: ArrayRecord) -> None:
        model = protocol.decode_array(arrays["model"])
        self._input = replace(self._input, number=server_round, model=model)


def _address_requests(requests: Iterable[OutgoingRequest], grid: Grid) -> list[Message]:
    """A request names its site, so any simulated node can serve it."""
    node_ids = cycle(sorted(grid.get_node_ids()))
    return [request.build_message(next(node_ids)) for request in requests]


def _parse_replies(messages: Iterable[Message]) -> list[Reply]:
    return [protocol.parse_reply(message) for message in messages if message.has_content()]
