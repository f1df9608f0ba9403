"""Federated detection, subtyping and segmentation of intracranial haemorrhage on head CT."""

from importlib import import_module
from typing import TYPE_CHECKING

from fedmaf_flwr.errors import InputError, RunError

if TYPE_CHECKING:
    from fedmaf_flwr.api.prediction import (
        CalibratedModel,
        Evaluation,
        Finding,
        Prediction,
        calibrate,
        evaluate,
        export,
        predict,
        preprocess,
    )
    from fedmaf_flwr.api.simulation import SimulationResult, simulate

__all__ = [
    "CalibratedModel",
    "Evaluation",
    "Finding",
    "InputError",
    "Prediction",
    "RunError",
    "SimulationResult",
    "calibrate",
    "evaluate",
    "export",
    "predict",
    "preprocess",
    "simulate",
]


def __getattr__(name: str) -> object:
    """Import `name` on first use, so that `fedmaf --help` loads neither Flower nor torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "simulation" if name in ("simulate", "SimulationResult") else "prediction"
    return getattr(import_module(f"{__name__}.api.{module_name}"), name)
