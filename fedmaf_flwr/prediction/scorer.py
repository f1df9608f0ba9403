"""A saved model on a device. Every command that uses a model scores scans through this class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast, get_args

import pandas as pd
import torch
from torch import Tensor

from fedmaf_flwr.config.schema import Precision
from fedmaf_flwr.data.preprocessing import resize_pixels
from fedmaf_flwr.data.slices import SliceSet
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.evaluation.decisions import apply_thresholds
from fedmaf_flwr.model.saved import SavedModel, load_model
from fedmaf_flwr.scans.cohort import Cohort, Pixels, Scan
from fedmaf_flwr.training.device import resolve_precision
from fedmaf_flwr.training.inference import build_prediction_table, score_scan

PreprocessedScan = dict[str, Tensor]
ScanLoader = Callable[[Scan], PreprocessedScan]


@dataclass(frozen=True)
class ScanPrediction:
    """The model's output for a scan, at the network's resolution."""

    decisions: pd.DataFrame  # A row per slice, from `apply_thresholds`.
    margins: Tensor | None  # Positive inside the predicted mask, which only suspect slices have.
    deviations: list[str]  # Why the scan is out of distribution.


@dataclass(frozen=True)
class Scorer:
    """Preprocesses scans, runs the network, and applies the calibration and the decision rule."""

    model: SavedModel
    device: torch.device
    precision: Precision

    @classmethod
    def from_directory(cls, directory: Path, device: torch.device, precision: str = "auto") -> Self:
        """Load the model in `directory` onto `device`, to run in `precision`."""
        if precision not in ("auto", *get_args(Precision)):
            raise InputError(
                f"'precision={precision}' is not known. Use auto, float32 or bfloat16."
            )
        model = load_model(directory)
        model.network.to(device)
        return cls(model, device, resolve_precision(device, cast(Precision, precision)))

    def preprocess_pixels(self, pixels: Pixels) -> PreprocessedScan:
        """Crop, window and resize `pixels` as the model's training did."""
        return resize_pixels(pixels, self.model.settings)

    def create_loader(self, cohort: Cohort) -> ScanLoader:
        """Return a function that decodes and preprocesses a scan of `cohort`, without a cache."""
        return lambda scan: self.preprocess_pixels(cohort.loaders[scan.id]())

    def predict_scan(self, scan: Scan, preprocessed: PreprocessedScan) -> ScanPrediction:
        """Return the decisions and the masks for `scan`, whose pixels are `preprocessed`."""
        table, margins = self._score_scan(scan, preprocessed, with_masks=True)
        decisions = self.decide_slices(table)
        if margins is not None:
            margins[~torch.tensor(decisions["suspect"].to_list())] = -1
        return ScanPrediction(decisions, margins, self._list_deviations(preprocessed))

    def predict_scans(self, scans: Sequence[Scan], load_scan: ScanLoader) -> pd.DataFrame:
        """Return the decisions for every slice of `scans`, which `load_scan` loads in turn."""
        return self.decide_slices(self.score_scans(scans, load_scan, with_masks=True))

    def score_scans(
        self, scans: Sequence[Scan], load_scan: ScanLoader, *, with_masks: bool
    ) -> pd.DataFrame:
        """Return the uncalibrated prediction table of `scans`, which `load_scan` loads in turn.

        The table has Dice and pixel counts if `with_masks`.
        """
        tables = [
            self._score_scan(scan, load_scan(scan), with_masks=with_masks)[0] for scan in scans
        ]
        return pd.concat(tables, ignore_index=True)

    def decide_slices(self, predictions: pd.DataFrame) -> pd.DataFrame:
        """Apply the model's calibration and thresholds to the uncalibrated `predictions`."""
        if calibration := self.model.description.calibration:
            predictions = calibration.calibrate_predictions(predictions)
        return apply_thresholds(predictions, self.model.thresholds)

    def build_slice_set(self, scan: Scan, preprocessed: PreprocessedScan) -> SliceSet:
        """Return the network's inputs for `scan`, whose pixels are `preprocessed`."""
        return SliceSet([scan], _SingleScanStore(preprocessed), self.model.settings, self.device)

    def _score_scan(
        self, scan: Scan, preprocessed: PreprocessedScan, *, with_masks: bool
    ) -> tuple[pd.DataFrame, Tensor | None]:
        slices = self.build_slice_set(scan, preprocessed)
        (rows,) = slices.scan_rows
        scores = score_scan(
            self.model.network, slices, rows, precision=self.precision, with_masks=with_masks
        )
        table = build_prediction_table(slices, [scores])
        table["out_of_distribution"] = bool(self._list_deviations(preprocessed))
        return table, scores.margins

    def _list_deviations(self, preprocessed: PreprocessedScan) -> list[str]:
        statistics = preprocessed["image_statistics"].tolist()
        return self.model.description.image_range.list_deviations(*statistics)


@dataclass(frozen=True)
class _SingleScanStore:
    preprocessed: PreprocessedScan

    def load_pixels(self, scan: Scan) -> PreprocessedScan:
        return self.preprocessed
