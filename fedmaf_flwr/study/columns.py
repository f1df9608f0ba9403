"""The columns that a study's table can have, by the names that its conf file uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

from fedmaf_flwr.study.finished_run import FinishedRun

EndpointPath = tuple[str, ...]


@dataclass(frozen=True)
class EndpointColumn:
    """A metric of the scored patients, which has a bootstrap interval."""

    title: str
    path: EndpointPath  # The keys that lead to the metric in the summary's endpoints.


@dataclass(frozen=True)
class RunColumn:
    """A property of a run. If `read_value` returns a mapping, each site gets a column."""

    title: str
    read_value: Callable[[FinishedRun], float | Mapping[str, float] | None]
    decimal_places: int = 3


def _read_privacy_value(key: str, run: FinishedRun) -> float | None:
    return cast(float | None, run.summary["privacy"].get(key))


def _compute_mean_megabytes(column: str, run: FinishedRun) -> float:
    return float(run.site_rounds[column].mean()) / 1e6


def _compute_mean_weights(run: FinishedRun) -> dict[str, float]:
    means = run.site_rounds.groupby("site")["weight"].mean().dropna()
    return {str(site): mean for site, mean in means.items()}


def _compute_total_gigabytes(run: FinishedRun) -> float:
    traffic = run.summary["communication"]
    training_bytes = traffic["bytes_down"] + traffic["bytes_up"]
    return (training_bytes + traffic["closing_bytes_down"] + traffic["closing_bytes_up"]) / 1e9


COLUMNS: dict[str, EndpointColumn | RunColumn] = {
    "auroc": EndpointColumn("AUROC", ("stage1", "auroc")),
    "average_precision": EndpointColumn("Average precision", ("stage1", "average_precision")),
    "sensitivity": EndpointColumn("Sensitivity", ("stage1", "sensitivity")),
    "specificity": EndpointColumn("Specificity", ("stage1", "specificity")),
    "accuracy": EndpointColumn("Accuracy", ("stage1", "accuracy")),
    "f1": EndpointColumn("F1", ("stage1", "f1")),
    "subtype_f1": EndpointColumn("Subtype macro F1", ("stage2", "macro_f1")),
    "six_f1": EndpointColumn("Six-category macro F1", ("six_categories", "macro_f1")),
    "patient_auroc": EndpointColumn("Patient AUROC", ("patient", "auroc")),
    "patient_sensitivity": EndpointColumn("Patient sensitivity", ("patient", "sensitivity")),
    "patient_specificity": EndpointColumn("Patient specificity", ("patient", "specificity")),
    "dice": EndpointColumn("Dice on bleeds", ("segmentation", "dice")),
    "pooled_dice": EndpointColumn("Pooled Dice", ("segmentation", "pooled_dice")),
    "client_accuracy": RunColumn("Client accuracy", lambda run: run.summary["client_accuracy"]),
    "weight": RunColumn("Mean weight", _compute_mean_weights, 4),
    "sigma": RunColumn("σ", partial(_read_privacy_value, "sigma")),
    "epsilon": RunColumn("ε spent", partial(_read_privacy_value, "epsilon_spent"), 2),
    "patient_epsilon": RunColumn(
        "ε for a patient", partial(_read_privacy_value, "patient_epsilon"), 1
    ),
    "megabytes_down": RunColumn(
        "MB to a site, a round", partial(_compute_mean_megabytes, "bytes_down"), 2
    ),
    "megabytes_up": RunColumn(
        "MB from a site, a round", partial(_compute_mean_megabytes, "bytes_up"), 2
    ),
    "rounds": RunColumn("Rounds", lambda run: run.summary["rounds_run"], 1),
    "gigabytes": RunColumn("GB in all", _compute_total_gigabytes, 2),
}
