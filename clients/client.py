"""The NumPyClient: it validates the incoming model, and then trains it."""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from clients.attention_probe import probe_attention
from clients.personal_model import save_personal_model
from clients.site import Site, get_cached_layout, get_cached_network
from clients.site_state import read_site_state, write_site_state
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.evaluation.decisions import DecisionCounts, apply_thresholds
from fedmaf_flwr.evaluation.distribution import ImageRange
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.evaluation.scans import select_examples
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm, create_client_algorithm
from fedmaf_flwr.federation.local_round import SiteState, run_local_round
from fedmaf_flwr.federation.protocol import Reply, Report, Request, TrainingMetrics
from fedmaf_flwr.model.flat_weights import set_weights
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.networking.rejection import RequestRejectedError
from fedmaf_flwr.seeding import derive_seed
from fedmaf_flwr.training.cuda_graphs import get_graph_cache
from fedmaf_flwr.training.inference import predict_slices
from fedmaf_flwr.training.private import train_with_dp_sgd
from fedmaf_flwr.training.trainer import train_network

Scalars = dict[str, Scalar]
_logger = logging.getLogger("fedmaf.site")


class SiteClient(NumPyClient):
    """Serves one request. Flower's scalar metrics cannot hold a Report, so they stay empty."""

    def __init__(self, site: Site, request: Request) -> None:
        if site.ledger and not request.recipe.privacy:
            raise RequestRejectedError(f"{site.ledger.read_account().unit} privacy")
        self.site, self.request = site, request
        self._start_time = time.monotonic()
        self._report_fields: dict[str, Any] = {}
        self._instruction_arrays: dict[str, FlatWeights] = {}
        self._array_names = ["model", *sorted(request.summaries)]  # The order of `fit`'s results.
        torch.set_num_threads(site.threads)
        self._network = get_cached_network(request.recipe.network, site.device)

    def build_reply(self, arrays: Mapping[str, FlatWeights]) -> Reply:
        """Run `fit` or `evaluate` on the request's `arrays`, and return the results."""
        self._instruction_arrays = {name: arrays[name] for name in arrays if name != "model"}
        results: NDArrays = []
        if self.request.rule:
            results, _, _ = self.fit([arrays["model"]], {})
        else:
            self.evaluate([arrays["model"]], {})
        has_graph_failure = get_graph_cache(self._network).failure is not None
        report = Report(
            round=self.request.round,
            site=self.request.site,
            seconds=round(time.monotonic() - self._start_time, 3),
            hardware=self.site.hardware + (", eager fallback" if has_graph_failure else ""),
            **self._report_fields,
        )
        return Reply(report, dict(zip(self._array_names, results, strict=False)))

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Load the model `parameters[0]`, and measure what the request asks for.

        `config` is required by Flower, and unused.
        """
        request, site, network = self.request, self.site, self._network
        set_weights(network, parameters[0])
        fields, thresholds = self._report_fields, request.thresholds
        if request.validate_model:
            slices = site.load_slices("validation", request.recipe.network, network)
            table = predict_slices(network, slices, precision=site.precision)
            fields["validation"] = ValidationCounts.from_predictions(table)
            if thresholds:
                decisions = apply_thresholds(table, thresholds)
                fields["validation_decisions"] = DecisionCounts.from_decisions(decisions)
        if thresholds:
            slices = site.load_slices("train", request.recipe.network, network)
            table = predict_slices(network, slices, precision=site.precision)
            examples = select_examples(apply_thresholds(table, thresholds))
            fields["accuracy"] = float((examples["suspect"] == examples["label"]).mean())
            cache = ScanCache(site.cache_directory, request.recipe.network)
            fields["image_range"] = ImageRange.from_statistics(
                [cache.load_pixels(scan)["image_statistics"].tolist() for scan in slices.scans]
            )
        if request.personal_model:
            save_personal_model(site, request, network, parameters[0])
        return 0.0, site.counts.validation_slices, {}

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Evaluate and then train the model `parameters[0]`. Return it, and then its summaries.

        `config` is required by Flower, and unused.
        """
        request, site = self.request, self.site
        algorithm, state = self._create_algorithm(), read_site_state(site, request.state)
        self.evaluate(parameters, config)
        _logger.info("Site %s trains in round %d", request.site, request.round)
        if request.recipe.privacy:
            results = self._run_private_round(algorithm, parameters[0], state)
        else:
            results = self._run_round(algorithm, parameters[0], state, self._train_network)
        if site.attacker and results:
            layout = get_cached_layout(self._network)
            results[0] = site.attacker.poison_model(
                parameters[0], results[0], layout, request.round
            )
        return results, site.counts.slices, {}

    def _create_algorithm(self) -> ClientAlgorithm:
        request, allowed_names = self.request, self.site.allowed_algorithms
        assert request.rule is not None
        if allowed_names is not None and request.rule not in allowed_names:
            _logger.warning("client_algorithms in the policy does not list '%s'.", request.rule)
            raise RequestRejectedError("algorithm")
        arguments = {**request.options, **self._instruction_arrays}
        algorithm = create_client_algorithm(request.rule, arguments)
        if request.recipe.privacy and algorithm.describe_privacy_conflict():
            raise RequestRejectedError("algorithm privacy")
        return algorithm

    def _run_round(
        self,
        algorithm: ClientAlgorithm,
        model: FlatWeights,
        state: SiteState,
        train: Callable[[ClientAlgorithm], None],
    ) -> NDArrays:
        request, layout = self.request, get_cached_layout(self._network)
        arrays, next_state = run_local_round(algorithm, self._network, layout, model, state, train)
        if request.state:
            write_site_state(self.site, request.round, next_state, request.state)
        return [arrays[name] for name in self._array_names]

    def _train_network(self, algorithm: ClientAlgorithm) -> None:
        request, site, network = self.request, self.site, self._network
        recipe = request.recipe.apply_schedule(request.round)
        slices = site.load_slices("train", recipe.network, network)
        seed = derive_seed(request.seed, "train", request.round, request.site)
        result = train_network(network, slices, recipe, algorithm, seed, precision=site.precision)
        if "training" in self._report_fields:  # Nothing about a personal model is reported.
            return
        self._report_fields["training"] = TrainingMetrics(
            slices=len(slices),
            metadata_slices=site.counts.metadata_slices,
            slices_seen=result.slices_seen,
            loss=result.loss,
        )
        if request.needs_attention:
            self._report_fields["attention"] = tuple(result.attention)

    def _run_private_round(
        self, algorithm: ClientAlgorithm, model: FlatWeights, state: SiteState
    ) -> NDArrays:
        """Return no arrays if the round would exceed the privacy budget."""
        request, site, network, ledger = self.request, self.site, self._network, self.site.ledger
        recipe = request.recipe.apply_schedule(request.round)
        assert recipe.privacy is not None
        slices = site.load_slices("train", recipe.network, network)
        unit_count = (
            site.counts.patients if recipe.privacy.unit == "patient" else site.counts.slices
        )

        def train_privately(rule: ClientAlgorithm) -> None:
            train_with_dp_sgd(network, slices, recipe, rule, unit_count, precision=site.precision)

        digest = _compute_request_digest(request, [model, *self._instruction_arrays.values()])
        results = list(ledger.read_cached_reply(digest)) if ledger else []
        if not results and (not ledger or ledger.charge_round(recipe.privacy, request.round)):
            results = self._run_round(algorithm, model, state, train_privately)
            if ledger:
                ledger.cache_reply(digest, results)
        self._report_fields["budget_spent"] = not results
        if ledger:
            self._report_fields["epsilon_spent"] = ledger.read_account().epsilon_spent
        if results and request.needs_attention:
            self._report_fields["attention"] = probe_attention(recipe.network, results[0])
        return results


def _compute_request_digest(request: Request, arrays: NDArrays) -> str:
    digest = hashlib.sha256(request.model_dump_json(exclude={"seconds_allowed"}).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
