"""The server's half of a masked round: from the sites' first replies to the next model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import Message

from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.aggregation import (
    Aggregate,
    SiteSummary,
    SiteWeights,
    Vector,
    normalize_weights,
    shares,
)
from fedmaf_flwr.federation.partial_labels import exclude_unlabelled_sites
from fedmaf_flwr.federation.protocol import Report
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.strategy import FederatedStrategy
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.privacy.secure_aggregation.aggregator import compute_masked_sum
from fedmaf_flwr.privacy.secure_aggregation.messages import (
    UPDATE_GROUP,
    ProtocolError,
    ShareKeysRequest,
    StepReply,
    StepRequest,
    Weights,
)
from fedmaf_flwr.privacy.secure_aggregation.primitives import RingArray
from fedmaf_flwr.server.masked_inputs import (
    HISTOGRAMS,
    SUMMARY_PREFIX,
    create_zero_inputs,
    decode_histograms,
    get_encoding,
    get_weight_group,
    iterate_segments,
)
from fedmaf_flwr.server.reply_validation import UNPARSABLE_REASON, ReplyValidationResult
from fedmaf_flwr.server.transport import Transport, get_failure_reason


@dataclass
class MaskedRound:
    """One attempt to sum what the sites in `results` withheld from their replies."""

    strategy: FederatedStrategy
    round_input: RoundInput
    transport: Transport
    # By site. A site that drops out of the sum loses its reply, and gets a reason.
    results: dict[str, ReplyValidationResult]
    failures: dict[str, str] = field(default_factory=dict)  # The sites that failed a step.
    _inputs: dict[str, RingArray] = field(default_factory=dict)
    _weights: Weights = field(default_factory=dict)

    @property
    def has_dropouts(self) -> bool:
        """Whether a site failed a step without declining it, so that a repetition may succeed."""
        return any(not reason.startswith("declined") for reason in self.failures.values())

    def sum_inputs(self, *, with_update: bool) -> ValidationCounts | None:
        """Run the protocol, on the updates too if `with_update`. Return any summed histograms.

        Raises ProtocolError.
        """
        view = self._build_view(with_update)
        self._weights, layout = view.weights, self.round_input.federation.layout
        self._inputs = create_zero_inputs(layout, view)
        if not self._inputs:
            return None
        total = compute_masked_sum(view, self._send_step)
        self._inputs = dict(zip(self._inputs, total.arrays, strict=True))
        for site in self._get_reports().keys() - total.survivors:
            reason = self.failures.get(site, "excluded: it was not in this round's first sum")
            self.results[site] = replace(self.results[site], reply=None, reason=reason)
        return self._decode_validation() if HISTOGRAMS in self._inputs else None

    def build_model(self) -> tuple[FlatWeights, Aggregate]:
        """Return the next model and the strategy's result, after `sum_inputs` with the updates."""
        round_input, sites = self.round_input, self._summarize_sites()
        layout, weights = round_input.federation.layout, self._compute_site_weights(sites)
        means = {
            name: self._decode_mean(name, sites) for name in self._inputs.keys() - {HISTOGRAMS}
        }
        total = round_input.model[layout.parameters] + means["parameters"]
        listed_weights = self._list_weights(sites, weights)
        for span, group in iterate_segments(layout, "parameters"):
            total[span] *= sum(listed_weights[group].values()) or 1.0  # It need not be 1.
        statistics = round_input.model[layout.statistics] + means.get("statistics", np.zeros(0))
        summaries = {
            name.removeprefix(SUMMARY_PREFIX): mean
            for name, mean in means.items()
            if name.startswith(SUMMARY_PREFIX)
        }
        weights = replace(weights, mean_summaries=summaries)
        result = self.strategy.apply_server_update(round_input.strategy_view, total, weights)
        model, result = self.strategy.assemble_model(round_input, result, statistics, len(sites))
        for tensor, span in layout.spans("statistic"):
            if tensor.name.endswith("running_var"):
                if model[span].min() < -1e-6:  # Beyond rounding.
                    raise RunError(
                        f"The sum of round {round_input.number} has a negative {tensor.name}."
                    )
                np.maximum(model[span], 0, out=model[span])
        return model, result

    def _get_reports(self) -> dict[str, Report]:
        return {site: result.report for site, result in self.results.items() if result.report}

    def _build_view(self, with_update: bool) -> ShareKeysRequest:
        federation, reports = self.round_input.federation, self._get_reports()
        adverts = {
            site: report.advertisement for site, report in reports.items() if report.advertisement
        }
        weights = self._compute_group_weights() if with_update else {}
        pins = [advert.pinned_weights for advert in adverts.values() if advert.pinned_weights]
        if with_update and pins:  # This round was unmasked before the server was interrupted.
            weights = {group: pins[0].get(group, {}) for group in weights}
            adverts = {site: adverts[site] for site in adverts if site in weights[UPDATE_GROUP]}
        requests = [self.results[site].request for site in adverts]
        summaries = {
            name
            for request in requests
            for name, length in request.summaries.items()
            if length == federation.layout.parameters.stop
        }
        slice_count = sum(
            federation.sites[request.site].validation_slices
            for request in requests
            if request.validate_model
        )
        return ShareKeysRequest(
            advertisements=adverts,
            weights=weights,
            summaries=tuple(sorted(summaries)),
            count_bits=32 if slice_count >= 2**16 else 16 if slice_count else 0,
        )

    def _decode_mean(self, input_name: str, sites: Sequence[SiteSummary]) -> Vector:
        """Divide the sum by the weights of `sites`, which total less than 1 after a dropout."""
        mean = get_encoding(input_name).decode_values(self._inputs[input_name])
        for span, group in iterate_segments(self.round_input.federation.layout, input_name):
            mean[span] /= sum(self._weights[group].get(site.site, 0.0) for site in sites) or 1.0
        return mean

    def _summarize_sites(self) -> list[SiteSummary]:
        return [
            self.round_input.summarize_reply(result.reply)
            for _, result in sorted(self.results.items())
            if result.reply and result.has_trained
        ]

    def _compute_site_weights(self, sites: Sequence[SiteSummary]) -> SiteWeights:
        current = self.round_input.strategy_view
        return exclude_unlabelled_sites(
            current, sites, self.strategy.compute_weights(current, sites)
        )

    def _list_weights(self, sites: Sequence[SiteSummary], weights: SiteWeights) -> Weights:
        vectors = {
            get_weight_group(tensor): weights.get_tensor_weights(tensor)
            for tensor, _ in self.round_input.federation.layout.spans("parameter")
        }
        names, listed = [site.site for site in sites], {}
        for group, vector in {UPDATE_GROUP: shares(sites), **vectors}.items():
            if np.shape(vector) != (len(sites),) or not np.all(np.isfinite(vector) & (vector >= 0)):
                raise RunError(
                    f"{type(self.strategy).__name__}.compute_weights() must return one finite, "
                    f"non-negative weight per site under secure aggregation; got {vector}."
                )
            listed[group] = dict(zip(names, vector.tolist(), strict=True))
        return listed

    def _compute_group_weights(self) -> Weights:
        """Each group is normalised, so that the fixed-point sum cannot wrap."""
        sites = self._summarize_sites()
        return {
            group: dict(zip(weights, normalize_weights([*weights.values()]).tolist(), strict=True))
            if any(weights.values())
            else weights
            for group, weights in self._list_weights(
                sites, self._compute_site_weights(sites)
            ).items()
        }

    def _send_step(
        self, steps: Mapping[str, StepRequest]
    ) -> dict[str, tuple[StepReply, list[RingArray]]]:
        requests = (self.round_input.build_step_request(site, step) for site, step in steps.items())
        replies = {}
        for exchange in self.transport.send_requests(requests):
            site, reason = exchange.request.site, get_failure_reason(exchange)
            result = self.results[site]
            self.results[site] = replace(
                result,
                bytes_down=result.bytes_down + exchange.bytes_down,
                bytes_up=result.bytes_up + sum(map(protocol.count_payload_bytes, exchange.replies)),
            )
            try:
                if not reason:
                    replies[site] = self._parse_reply(exchange.replies[0], steps[site])
            except KeyError, ValueError:
                reason = UNPARSABLE_REASON
            if reason:
                self.failures[site] = reason
        return replies

    def _parse_reply(
        self, message: Message, step: StepRequest
    ) -> tuple[StepReply, list[RingArray]]:
        record, arrays = message.content.array_records["arrays"], []
        for name, template in self._inputs.items() if step.step == "mask_input" else ():
            arrays.append(np.frombuffer(record[name].data, template.dtype).reshape(template.shape))
        return StepReply.model_validate_json(protocol.get_json(message)), arrays

    def _decode_validation(self) -> ValidationCounts | None:
        """No site's counts can be checked alone, so their sum is."""
        declared = [
            self.round_input.federation.sites[site]
            for site, result in self.results.items()
            if result.reply and result.request.validate_model
        ]
        expected_count = sum(
            counts.validation_slices - counts.unlocated_validation_slices for counts in declared
        )
        try:
            validation = decode_histograms(self._inputs[HISTOGRAMS])
        except ValueError:
            validation = None
        if validation is None or validation.stage1.total != expected_count:
            raise ProtocolError(
                "masking protocol", f"the summed histograms do not count {expected_count} slices"
            )
        return validation if declared else None


def select_masked_strategy(strategy: FederatedStrategy) -> FederatedStrategy:
    """Return the variant of `strategy` for secure aggregation. Raises InputError if it has none."""
    if (variant := strategy.select_masked_variant()).needs_individual_updates:
        raise InputError(
            f"{type(strategy).__name__} needs each site's update, which secure aggregation hides. "
            "Choose another strategy, or add secure_aggregation=false. A real site accepts that "
            "only with allow_unmasked = true in its policy."
        )
    return variant
