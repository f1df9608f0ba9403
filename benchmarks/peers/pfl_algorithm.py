"""One process of pfl-research: its FederatedAveraging on its SimulatedBackend.

pfl averages parameters only, so it does a little less than the others: BatchNorm's statistics
stay in each process.
"""

from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.pytorch import PyTorchDataDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor

from benchmarks.task import TIMED_ROUND, WARM_UP_ROUND, load_task
from benchmarks.tutorial import (
    SliceDataset,
    TutorialNetwork,
    compute_loss,
    count_correct,
    create_optimizer,
)


class PflNetwork(TutorialNetwork):
    slice_count = 0

    def loss(self, **batch: Tensor) -> Tensor:
        self.slice_count += len(batch["images"])
        return compute_loss(self if self.training else self.train(), batch)

    def metrics(self, **batch: Tensor) -> dict[str, Weighted]:
        self.slice_count += len(batch["images"])
        correct_count = count_correct(self.eval() if self.training else self, batch)
        return {"accuracy": Weighted(correct_count, len(batch["images"]))}


class JournalledAveraging(FederatedAveraging):
    def train_one_user(self, state: Any, model: PyTorchModel, dataset: Any, context: Any) -> Any:
        with load_task().record_entry(context.current_central_iteration + 1, "train") as entry:
            model.pytorch_model.slice_count = 0
            result = super().train_one_user(state, model, dataset, context)
            entry.slice_count = model.pytorch_model.slice_count
        return result


class RoundCallback(TrainingProcessCallback):
    """Gives each round its data, and validates centrally, which pfl shares among processes."""

    def __init__(self, evaluation_parameters: NNEvalHyperParams) -> None:
        self.round_number, self.evaluation_parameters = WARM_UP_ROUND, evaluation_parameters

    def create_site_dataset(self, site: int) -> PyTorchDataDataset:
        slices = SliceDataset(load_task().get_scans(site, "train", self.round_number), "train")
        return PyTorchDataDataset(slices, user_id=str(site), shuffle=True)

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        task = load_task()
        with task.record_entry(self.round_number, "validation") as entry:
            scans = task.assignment.validation[
                : None if self.round_number == TIMED_ROUND else task.worker_count
            ]
            dataset = PyTorchDataDataset(SliceDataset(scans, "validation"))
            model.pytorch_model.slice_count = 0
            result = CentralEvaluationCallback(
                dataset, self.evaluation_parameters
            ).after_central_iteration(aggregate_metrics, model, central_iteration=central_iteration)
            entry.slice_count = model.pytorch_model.slice_count
        self.round_number += 1
        return result


def main() -> None:
    """Run this part of the benchmark task."""
    task = load_task()
    settings, sites = task.config.train, list(range(task.site_count))
    torch.set_num_threads(task.thread_count)
    torch.manual_seed(task.config.seed)  # The processes must agree on the weights and the cohort.
    np.random.seed(task.config.seed)  # noqa: NPY002
    network = PflNetwork()
    evaluation_parameters = NNEvalHyperParams(local_batch_size=settings.batch_size)
    rounds = RoundCallback(evaluation_parameters)
    # Given the sites' sizes, pfl balances them across its processes.
    sizes = {site: task.count_site_slices(site) for site in sites}
    data = FederatedDataset(
        rounds.create_site_dataset, get_user_sampler("minimize_reuse", sites), sizes
    )
    JournalledAveraging().run(
        # pfl's own evaluation scores the training slices twice. This keeps it to the warm-up.
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=TIMED_ROUND,
            evaluation_frequency=TIMED_ROUND,
            train_cohort_size=task.site_count,
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(
            network,
            create_optimizer,
            torch.optim.SGD(network.parameters(), lr=1.0),
            amp_dtype=getattr(torch, task.peer_precision),
        ),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=settings.epochs,
            local_learning_rate=settings.learning_rate,
            local_batch_size=settings.batch_size,
        ),
        model_eval_params=evaluation_parameters,
        callbacks=[rounds],
    )
    with task.record_entry(TIMED_ROUND + 1, "train"):
        pass  # The next round would start here.
