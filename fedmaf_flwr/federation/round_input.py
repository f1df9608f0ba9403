"""What a round starts from, and the requests that carry it to the sites."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, MessageType

from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.aggregation import (
    Instruction,
    Round,
    SiteSummary,
    State,
    normalize_weights,
)
from fedmaf_flwr.federation.client_algorithm import create_client_algorithm
from fedmaf_flwr.federation.protocol import Masking, OutgoingRequest, Reply, Request, StateReference
from fedmaf_flwr.federation.site_info import Federation
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.privacy.secure_aggregation.messages import StepRequest


@dataclass(frozen=True)
class RoundInput:
    """Everything that a round starts from."""

    number: int
    federation: Federation
    model: FlatWeights
    state: State  # The strategy's.
    site_states: Mapping[str, StateReference] = field(default_factory=dict)

    @cached_property
    def strategy_view(self) -> Round:
        """The part that a strategy's hooks see, in an order that a resume cannot change."""
        federation = self.federation
        parameters = self.model[federation.layout.parameters]
        parameters.flags.writeable = False
        return Round(
            number=self.number,
            parameters=parameters,
            layout=federation.layout,
            state={name: self.state[name] for name in sorted(self.state)},
            site_slices={name: federation.sites[name].slices for name in sorted(federation.sites)},
            metadata_dropout=federation.recipe.metadata_dropout,
            unlabelled_sites=federation.unlabelled_sites,
        )

    @cached_property
    def _encoded_model(self) -> Array:
        return protocol.encode_array(self.model)

    def build_request(
        self, site: str, arrays: dict[str, FlatWeights] | None = None, **fields: Any
    ) -> OutgoingRequest:
        """Build a request to `site` with the model, any further `arrays`, and Request `fields`."""
        masking = Masking() if self.federation.secure_aggregation else None
        request = self._create_request(site, masking=masking, **fields)
        encoded = {name: protocol.encode_array(values) for name, values in (arrays or {}).items()}
        message_type = MessageType.TRAIN if request.rule else MessageType.EVALUATE
        return OutgoingRequest(request, {"model": self._encoded_model, **encoded}, message_type)

    def build_step_request(self, site: str, step: StepRequest) -> OutgoingRequest:
        """Build a request for `site` to take a `step` of secure aggregation. It has no model."""
        request = self._create_request(site, masking=Masking(step=step))
        return OutgoingRequest(request, {}, MessageType.EVALUATE)

    def _create_request(self, site: str, **fields: Any) -> Request:
        return Request(
            round=self.number,
            site=site,
            seed=self.federation.seed,
            recipe=self.federation.recipe,
            seconds_allowed=self.federation.site_timeout,
            **fields,
        )

    def build_training_request(
        self, site: str, instruction: Instruction, **fields: Any
    ) -> OutgoingRequest:
        """Build a request for `site` to train as `instruction` says, with further Request `fields`.

        Raises ValueError if the client algorithm rejects its arguments, or would void the privacy.
        """
        layout, rule = self.federation.layout, instruction.rule
        name = rule if isinstance(rule, str) else f"{rule.__module__}.{rule.__qualname__}"
        algorithm = create_client_algorithm(rule, instruction.arguments)
        if self.federation.recipe.privacy and (conflict := algorithm.describe_privacy_conflict()):
            raise ValueError(
                f"the client algorithm '{name}' would void the privacy guarantee, because "
                f"{conflict}. Choose another strategy, or privacy=none."
            )
        arguments = {key: getattr(algorithm, key) for key in instruction.arguments}
        arrays = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
        summaries, state = algorithm.declare_summaries(layout), None
        if "model" in arrays or "model" in summaries:
            raise ValueError(f"'{name}' has an array named 'model', which is reserved. Rename it.")
        if algorithm.is_stateful(layout):
            changes = {
                "is_personalized": algorithm.is_personalized(layout),
                "withholds_tensors": bool(algorithm.select_local_tensors(layout))
                and not algorithm.shares_local_tensors(),
            }
            state = self.site_states.get(site, StateReference()).model_copy(update=changes)
        options = {key: value for key, value in arguments.items() if key not in arrays}
        return self.build_request(
            site, arrays, rule=name, options=options, summaries=summaries, state=state, **fields
        )

    def build_validation_requests(self, sites: Iterable[str]) -> Iterator[OutgoingRequest]:
        """Yield a request to validate the model for each of `sites` that has validation slices."""
        for site in sites:
            if self.federation.sites[site].validation_slices:
                yield self.build_request(site, validate_model=True)

    def summarize_reply(self, reply: Reply) -> SiteSummary:
        """Return what a strategy may know of a training `reply` without reading its model."""
        report, counts = reply.report, self.federation.sites[reply.report.site]
        return SiteSummary(
            site=report.site,
            slices=counts.slices,
            metadata_slices=counts.metadata_slices,
            train_loss=report.training.loss if report.training else None,
            # The rounding error of a float32 sum is as large as the smallest divergences.
            attention=normalize_weights(report.attention) if report.attention else None,
            summaries={name: values for name, values in reply.arrays.items() if name != "model"},
        )
