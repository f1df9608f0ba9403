"""Five small sites and a toy network, which run both sides of a method in milliseconds."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.data.slices import Batch
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.client_algorithm import ClientAlgorithm, create_client_algorithm
from fedmaf_flwr.federation.local_round import SiteState, run_local_round
from fedmaf_flwr.federation.protocol import OutgoingRequest, Reply, Report, Request, TrainingMetrics
from fedmaf_flwr.federation.round_input import RoundInput
from fedmaf_flwr.federation.site_info import Federation, SiteCounts
from fedmaf_flwr.federation.strategy import FederatedStrategy
from fedmaf_flwr.model.flat_weights import (
    describe_layout,
    get_trainable_parameters,
    get_weights,
    set_weights,
)
from fedmaf_flwr.model.layout import FlatWeights
from fedmaf_flwr.model.network import NetworkOutput
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.seeding import create_generator
from fedmaf_flwr.training.trainer import step_optimizer

SITES = {
    "a": SiteCounts(10, 10, 0),
    "b": SiteCounts(70, 0, 0),
    "c": SiteCounts(30, 15, 0),
    "d": SiteCounts(45, 45, 0),
    "e": SiteCounts(20, 0, 0),
}
_BATCH_SIZE, _STEP_COUNT, _WIDTH = 8, 2, 4


class ToyNetwork(nn.Module):
    """It has the real network's interface and branches, for images of 2 × 2 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleDict(
            {"bn": nn.BatchNorm2d(2, momentum=1.0), "project": nn.Linear(8, _WIDTH)}
        )
        self.metadata = nn.ModuleDict({"mlp": nn.Linear(3, _WIDTH)})
        self.metadata.null = nn.Parameter(torch.zeros(_WIDTH))
        self.heads = nn.ModuleDict(
            {"bleed": nn.Linear(_WIDTH, 1), "subtypes": nn.Linear(_WIDTH, len(SUBTYPES))}
        )

    def forward(
        self,
        images: Tensor,
        metadata: Tensor,
        has_metadata: Tensor,
        mask_rows: Tensor | None = None,
    ) -> NetworkOutput:
        """Score `images` with the real network's signature and output type."""
        image_embedding = self.encoder["project"](self.encoder["bn"](images).flatten(1)).tanh()
        null = self.get_parameter("metadata.null")
        metadata_embedding = torch.where(
            has_metadata[:, None], self.metadata["mlp"](metadata), null
        )
        fused = image_embedding + metadata_embedding
        return NetworkOutput(
            detection_logits=self.heads["bleed"](fused)[:, 0],
            subtype_logits=self.heads["subtypes"](fused),
            mask_logits=None,
            attention=image_embedding.softmax(1),
            image_embedding=image_embedding,
            metadata_embedding=metadata_embedding,
        )


class ToyFederation:
    """Runs a new copy of `strategy`. Everything that outlives a round is an attribute."""

    def __init__(self, strategy: FederatedStrategy) -> None:
        self.strategy = copy.deepcopy(strategy)
        self._network = copy.deepcopy(_create_network())
        self.initial_model, federation = get_weights(self._network), _create_federation()
        self.layout = federation.layout
        self.round_input = RoundInput(1, federation, self.initial_model, {})
        self.site_states = dict.fromkeys(SITES, SiteState())

    def run_rounds(self, rounds: Sequence[Sequence[str]]) -> FlatWeights:
        """Run one round for each list of replying sites in `rounds`, and return the model."""
        for sites in rounds:
            replies = []
            for site in sites:
                reply, self.site_states[site] = self.train_site(site)
                replies.append(reply)
            model, result = self.strategy.aggregate_replies(self.round_input, replies)
            number = self.round_input.number + 1
            self.round_input = replace(
                self.round_input, number=number, model=model, state=result.state
            )
        return self.round_input.model

    def train_site(self, site: str) -> tuple[Reply, SiteState]:
        """Return the reply of `site` in the current round, and the state that it would keep."""
        instruction = self.strategy.instruct(self.round_input.strategy_view, site)
        algorithm = _receive_algorithm(self.round_input.build_training_request(site, instruction))
        network, model, number = self._network, self.round_input.model, self.round_input.number
        rng, counts = create_generator(0, "contract", number, site), SITES[site]

        def train_network(rule: ClientAlgorithm) -> None:
            parameters = get_trainable_parameters(network.train())
            optimizer = torch.optim.SGD(parameters, lr=0.1)
            for _ in range(_STEP_COUNT):
                batch = _draw_batch(rng, counts)
                output = network(batch.images, batch.metadata, batch.has_metadata)
                loss = binary_cross_entropy_with_logits(output.detection_logits, batch.labels)
                loss_term = rule.compute_loss_term(network, batch, output)
                (loss if loss_term is None else loss + loss_term).backward()
                step_optimizer(optimizer, parameters, rule)

        set_weights(network, model)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(number)
            arrays, state = run_local_round(
                algorithm, network, self.layout, model, self.site_states[site], train_network
            )
        for name, values in arrays.items():
            if not np.isfinite(values).all():
                raise FloatingPointError(f"site {site} returned NaN or infinity in '{name}'")
            values.flags.writeable = False  # As the arrays of a message are.
        metrics = TrainingMetrics(
            slices=counts.slices, metadata_slices=counts.metadata_slices, slices_seen=1, loss=1
        )
        attention = tuple(rng.dirichlet(np.ones(4))) if self.strategy.uses_attention else None
        report = Report(round=number, site=site, hardware="", training=metrics, attention=attention)
        return Reply(report, arrays), state


@cache
def _create_network() -> ToyNetwork:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return ToyNetwork()


@cache
def _create_federation() -> Federation:
    layout = describe_layout(_create_network())
    return Federation(SITES, layout, load_config().site_recipe, 0, 1.0, 60)


def _receive_algorithm(outgoing: OutgoingRequest) -> ClientAlgorithm:
    """Rebuild the algorithm from the serialized request, as a site does."""
    request = Request.model_validate_json(outgoing.request.model_dump_json())
    arrays = {name: protocol.decode_array(array) for name, array in outgoing.arrays.items()}
    del arrays["model"]
    return create_client_algorithm(str(request.rule), {**request.options, **arrays})


def _draw_batch(rng: np.random.Generator, counts: SiteCounts) -> Batch:
    """The images' small variance makes any extrapolation of a running variance negative."""
    images = torch.tensor(rng.uniform(0.4, 0.6, (_BATCH_SIZE, 2, 2, 2)), dtype=torch.float32)
    labels = (torch.arange(_BATCH_SIZE) % 2).float()
    images[:, 0, 0, 0] += 0.2 * labels
    return Batch(
        images=images,
        metadata=torch.tensor(rng.random((_BATCH_SIZE, 3)), dtype=torch.float32),
        has_metadata=torch.tensor(rng.random(_BATCH_SIZE) < counts.metadata_slices / counts.slices),
        labels=labels,
        subtypes=torch.zeros(_BATCH_SIZE, len(SUBTYPES)),
        mask_rows=torch.zeros(0, dtype=torch.long),
        masks=torch.zeros(0, 1, 2, 2),
    )
