"""Queries that train nothing: `hub describe`, `hub evaluate`, and a finished run's site metrics."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from flwr.app import Array
from jinja2 import TemplateError

from fedmaf_flwr.config.schema import Config, Recipe
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request
from fedmaf_flwr.hub.transport import DeploymentTransport
from fedmaf_flwr.networking.grid import HubGrid
from fedmaf_flwr.networking.queries import (
    DESCRIBE_QUERY,
    EVALUATE_QUERY,
    HU_BIN_EDGES,
    SiteMetrics,
    SiteStatistics,
)
from fedmaf_flwr.networking.run_parameters import RunParameters, compute_layout_digest
from fedmaf_flwr.report.summary import Endpoints
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.server.events import Event
from fedmaf_flwr.server.reply_validation import UNPARSABLE_REASON
from fedmaf_flwr.server.transport import get_failure_reason
from fedmaf_flwr.storage.files import write_json
from fedmaf_flwr.storage.output_directory import OutputKind, stage_output_directory
from fedmaf_flwr.versions import get_library_versions

_SUMMARY_FORMAT = 1
_DESCRIPTION_OUTPUT = OutputKind("description of sites")
_EVALUATION_OUTPUT = OutputKind("evaluation at sites")


@dataclass(frozen=True)
class QueryResults[Answer]:
    """The answers by site, and a note on each site that gave none."""

    answers: dict[str, Answer]
    notes: list[str]


@dataclass(frozen=True)
class SiteQuery:
    """Queries `sites` of `grid`, or all if that is empty, with the timeout of `config`."""

    grid: HubGrid
    sites: Sequence[str]
    config: Config

    def collect_statistics(self) -> QueryResults[SiteStatistics]:
        """Return each site's statistics of its data."""
        parameters = RunParameters(run=uuid.uuid4().hex, model="", budget=None, declared=None)
        return self._collect_answers(
            DESCRIBE_QUERY,
            self.config.site_recipe,
            {},
            parameters,
            SiteStatistics.model_validate_json,
        )

    def collect_test_metrics(self, model_directory: Path) -> QueryResults[Endpoints]:
        """Return the endpoints of the model in `model_directory` on each site's test part."""
        from fedmaf_flwr.model.flat_weights import describe_layout, get_weights
        from fedmaf_flwr.model.saved import load_model

        model = load_model(model_directory)
        parameters = RunParameters(
            run=uuid.uuid4().hex,
            model=compute_layout_digest(describe_layout(model.network)),
            budget=None,
            declared=None,
            model_description=model.description.model_dump(mode="json"),
        )
        recipe = self.config.site_recipe.model_copy(update={"network": model.settings})
        arrays = {"model": protocol.encode_array(get_weights(model.network))}
        return self._collect_answers(EVALUATE_QUERY, recipe, arrays, parameters, _parse_endpoints)

    def _collect_answers[Answer](
        self,
        message_type: str,
        recipe: Recipe,
        arrays: Mapping[str, Array],
        parameters: RunParameters,
        parse_answer: Callable[[str], Answer],
    ) -> QueryResults[Answer]:
        timeout, results = self.config.site_timeout, QueryResults[Answer]({}, [])
        requests = (
            Request(round=0, site=site, seed=0, recipe=recipe, seconds_allowed=timeout)
            for site in self.sites or sorted(self.grid.get_site_nodes(), key=make_natural_sort_key)
        )
        exchanges = DeploymentTransport(self.grid, lambda _: parameters).send_requests(
            (OutgoingRequest(request, arrays, message_type) for request in requests),
            required_count=0,
        )
        for exchange in exchanges:
            site, reason = exchange.request.site, get_failure_reason(exchange)
            try:
                if not reason:
                    results.answers[site] = parse_answer(protocol.get_json(exchange.replies[0]))
            except (
                ArithmeticError,
                AttributeError,
                LookupError,
                TemplateError,
                TypeError,
                ValueError,
            ):
                reason = UNPARSABLE_REASON
            if reason:
                subject = "statistics" if message_type == DESCRIBE_QUERY else "test metrics"
                results.notes.append(f"Site {site} gave no {subject} ({reason}).")
                self.grid.emit_event(Event(kind="info", text=results.notes[-1]))
        return results


def _parse_endpoints(json_text: str) -> Endpoints:
    """Render the endpoints once, so that one site's malformed reply cannot break the report."""
    from fedmaf_flwr.report.site_pages import render_site_evaluation

    endpoints = SiteMetrics.model_validate_json(json_text).to_json_values()
    render_site_evaluation({"test_by_site": {"site": endpoints}, "notes": []})
    return cast(Endpoints, endpoints)


def describe_sites(query: SiteQuery, output_directory: Path, *, force: bool) -> None:
    """Write the statistics of the sites of `query` to `output_directory`.

    Earlier results there are replaced only with `force`.
    """
    from fedmaf_flwr.report.site_pages import write_site_description

    with stage_output_directory(output_directory, _DESCRIPTION_OUTPUT, force=force) as staging:
        results = query.collect_statistics()
        summary = _build_summary(results) | {
            "hu_bin_edges": HU_BIN_EDGES,
            "sites": {site: answer.model_dump() for site, answer in results.answers.items()},
        }
        write_site_description(staging, summary)
        write_json(staging / "summary.json", summary)


def evaluate_at_sites(
    query: SiteQuery, model_directory: Path, output_directory: Path, *, force: bool
) -> None:
    """Write the metrics of `model_directory` at the sites of `query` to `output_directory`.

    Earlier results there are replaced only with `force`.
    """
    from fedmaf_flwr.report.site_pages import write_site_evaluation

    with stage_output_directory(
        output_directory, _EVALUATION_OUTPUT, force=force, inputs=[model_directory]
    ) as staging:
        results = query.collect_test_metrics(model_directory)
        summary = _build_summary(results) | {"test_by_site": results.answers}
        write_site_evaluation(staging, summary)
        write_json(staging / "summary.json", summary)


def _build_summary(results: QueryResults[Any]) -> dict[str, Any]:
    if not results.answers:
        raise InputError("No site answered." + "".join(f"\n  {note}" for note in results.notes))
    return {"format": _SUMMARY_FORMAT, "versions": get_library_versions(), "notes": results.notes}
