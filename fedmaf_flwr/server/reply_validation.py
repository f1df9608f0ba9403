"""Which replies may be used, and whether they are enough. Flower accepts NaN and wrong shapes."""

from dataclasses import dataclass

import numpy as np

from fedmaf_flwr.evaluation.decisions import DecisionCounts
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import Reply, Report, Request, TrainingMetrics
from fedmaf_flwr.federation.site_info import Federation, SiteCounts, compute_required_count
from fedmaf_flwr.model.layout import Layout
from fedmaf_flwr.server.transport import Exchange, get_failure_reason

UNPARSABLE_REASON = "malformed: the reply cannot be parsed"


class _InvalidReplyError(Exception):
    """Its text is the reason. It never quotes a string that the site wrote."""


@dataclass(frozen=True)
class ReplyValidationResult:
    """A request with either its valid reply or the reason why it has none."""

    request: Request
    bytes_down: int
    bytes_up: int
    reply: Reply | None = None
    reason: str = ""

    @property
    def site(self) -> str:
        return self.request.site

    @property
    def report(self) -> Report | None:
        return self.reply.report if self.reply else None

    @property
    def has_trained(self) -> bool:
        return bool(self.report and self.request.rule and not self.report.budget_spent)


def validate_reply(exchange: Exchange, federation: Federation) -> ReplyValidationResult:
    """Parse the reply in `exchange`, and check it against its request and the `federation`."""
    request, counts = exchange.request, federation.sites[exchange.request.site]
    bytes_up = sum(map(protocol.count_payload_bytes, exchange.replies))
    try:
        reply = _parse_reply(exchange)
        report = reply.report
        _check_matches_request(report, request)
        if report.validation:
            _check_validation_counts(report.validation, report.validation_decisions, counts)
        _check_arrays(reply, request, federation.layout)
        if report.training:
            _check_training_metrics(report.training, counts, request)
        if report.attention is not None:
            _check_attention(report.attention, request.recipe.network.token_count)
    except _InvalidReplyError as error:
        return ReplyValidationResult(request, exchange.bytes_down, bytes_up, reason=str(error))
    return ReplyValidationResult(request, exchange.bytes_down, bytes_up, reply)


def describe_quorum_failure(quorum: float, usable_count: int, site_count: int) -> str:
    """Return what `quorum` needs if `usable_count` of `site_count` sites miss it, or else ""."""
    required_count = compute_required_count(quorum, site_count)
    return f"quorum={quorum:g} needs {required_count}" if usable_count < required_count else ""


def _require_condition(condition: object, reason: str) -> None:
    if not condition:
        raise _InvalidReplyError(reason)


def _parse_reply(exchange: Exchange) -> Reply:
    if reason := get_failure_reason(exchange):
        raise _InvalidReplyError(reason)
    try:
        return protocol.parse_reply(exchange.replies[0])
    except KeyError, ValueError:
        raise _InvalidReplyError(UNPARSABLE_REASON) from None


def _check_matches_request(report: Report, request: Request) -> None:
    _require_condition(report.site == request.site, "duplicated: the reply names another site")
    _require_condition(report.round == request.round, f"stale: it is for round {report.round}")
    is_private, is_training = request.recipe.privacy is not None, bool(request.rule)
    _require_condition(
        (report.validation is not None) == (request.validate_model and not request.masking)
        and (report.advertisement is not None) == request.opens_masked_sum
        and (report.training is not None) == (is_training and not is_private)
        and (report.attention is not None) == (request.needs_attention and not report.budget_spent)
        and (report.accuracy is None) == (request.thresholds is None)
        and (report.validation_decisions is None)
        != bool(request.thresholds and request.validate_model)
        and (report.image_range is None or request.thresholds is not None)
        and (not report.budget_spent or (is_private and is_training)),
        "malformed: the reply's fields do not match the request",
    )


def _check_validation_counts(
    validation: ValidationCounts, decisions: DecisionCounts | None, counts: SiteCounts
) -> None:
    unlabelled_count = counts.unlocated_validation_slices
    subtype_totals = {histogram.total for histogram in validation.subtypes.values()}
    _require_condition(
        validation.stage1.total + unlabelled_count == counts.validation_slices
        and 0 < validation.patient.total <= counts.validation_slices
        and validation.scan_histogram.total <= validation.patient.total
        and (not decisions or decisions.stage1.total == validation.stage1.total)
        and (not decisions or decisions.patient.total == validation.patient.total)
        and len(subtype_totals) == 1
        and max(subtype_totals) <= sum(validation.stage1.positives) + unlabelled_count,
        f"impossible count: the site declared {counts.validation_slices} validation slices",
    )


def _check_arrays(reply: Reply, request: Request, layout: Layout) -> None:
    arrays, has_trained = reply.arrays, request.rule and not reply.report.budget_spent
    lengths = {"model": layout.size, **request.summaries} if has_trained else {}
    if request.masking:
        lengths = {
            name: size
            for name, size in request.summaries.items()
            if name in lengths and size != layout.parameters.stop
        }
    expected_shapes = {name: (length,) for name, length in lengths.items()}
    _require_condition(
        {name: values.shape for name, values in arrays.items()} == expected_shapes,
        "malformed: its arrays do not match the model",
    )
    for name, values in arrays.items():
        _require_condition(np.isfinite(values).all(), f"non-finite: its {name} has NaN or infinity")
    if "model" in arrays:
        _require_condition(
            (layout.get_variances(arrays["model"]) >= 0).all(),
            "impossible value: a negative BatchNorm variance",
        )


def _check_training_metrics(metrics: TrainingMetrics, counts: SiteCounts, request: Request) -> None:
    _require_condition(
        (metrics.slices, metrics.metadata_slices) == (counts.slices, counts.metadata_slices)
        and 0 < metrics.slices_seen <= counts.slices * request.recipe.train.epochs,
        f"impossible count: the site declared {counts.slices} slices, "
        f"{counts.metadata_slices} with metadata",
    )
    _require_condition(np.isfinite(metrics.loss), "non-finite: its loss is NaN or infinite")


def _check_attention(attention: tuple[float, ...], token_count: int) -> None:
    _require_condition(
        np.isfinite(attention).all(), "non-finite: its attention has NaN or infinity"
    )
    _require_condition(
        len(attention) == token_count and min(attention) >= 0 and abs(sum(attention) - 1) < 0.05,
        "malformed: its attention is not a distribution over the image tokens",
    )
