"""Scoring scans with a network. Validation, testing and prediction all use these functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, logit
from torch import Tensor, nn

from fedmaf_flwr.config.schema import Precision
from fedmaf_flwr.data.slices import SliceSet
from fedmaf_flwr.data.tables import build_slice_table
from fedmaf_flwr.evaluation.metrics import FloatArray
from fedmaf_flwr.evaluation.scans import SUBTYPE_SCORE_COLUMNS
from fedmaf_flwr.training.device import disable_tf32
from fedmaf_flwr.training.forward import run_inference

_PIXEL_COUNT_COLUMNS = ["mask_pixels", "outline_pixels", "overlap_pixels"]


@dataclass(frozen=True)
class ScanScores:
    """The network's output for a scan."""

    scores: FloatArray  # (slices, 6): any haemorrhage, then each subtype given a haemorrhage.
    scan_score: float
    margins: Tensor | None  # (slices, size, size): positive inside the predicted mask.


@disable_tf32()
def score_scan(
    network: nn.Module, slices: SliceSet, rows: range, *, precision: Precision, with_masks: bool
) -> ScanScores:
    """Run `network` in `precision` on the scan at `rows` of `slices`, and decode if `with_masks`.

    A batch never spans two scans, so a scan's scores do not depend on the other scans.
    """
    settings, scoring = slices.settings, slices.settings.scoring
    with_masks = with_masks and settings.has_segmentation
    outputs = run_inference(network, slices, rows, precision, with_masks=with_masks)
    batches = [
        torch.column_stack([output.detection_logits, output.subtype_logits]) for output in outputs
    ]
    logits = torch.cat(batches).cpu().double().numpy()
    if scoring.smoothing:
        logits = gaussian_filter1d(logits, scoring.get_smoothing(len(rows)), axis=0, mode="nearest")
    if "subtypes" in settings.without:
        logits[:, 1:] = np.nan
    margins = None
    if with_masks:
        masks = torch.cat(
            [output.mask_logits[:, 0] for output in outputs if output.mask_logits is not None]
        )
        margins = masks.sub_(float(logit(scoring.outline_at)))
    scores = expit(logits)
    return ScanScores(scores, float(scores[:, 0].max()), margins)


def predict_slices(
    network: nn.Module, slices: SliceSet, *, precision: Precision, with_masks: bool = False
) -> pd.DataFrame:
    """Return the prediction table of `network` on every scan of `slices`, run in `precision`.

    The table has Dice and pixel counts if `with_masks`.
    """
    scans = [
        score_scan(network, slices, rows, precision=precision, with_masks=with_masks)
        for rows in slices.scan_rows
    ]
    return build_prediction_table(slices, scans)


def build_prediction_table(slices: SliceSet, scans: Sequence[ScanScores]) -> pd.DataFrame:
    """Return a row per slice of `slices`, with its labels and its scores from `scans`."""
    table = build_slice_table(slices.scans)
    scores = np.concatenate([scan.scores for scan in scans])
    table.insert(list(table).index("label") + 1, "score", scores[:, 0])
    table[SUBTYPE_SCORE_COLUMNS] = scores[:, 1:]
    table["scan_score"] = [scan.scan_score for scan in scans for _ in scan.scores]
    pixel_counts = [
        _count_mask_pixels(scan.margins > 0, _get_true_masks(slices, rows))
        for scan, rows in zip(scans, slices.scan_rows, strict=True)
        if scan.margins is not None
    ]
    if pixel_counts:
        table[_PIXEL_COUNT_COLUMNS] = torch.cat(pixel_counts).cpu().numpy()
        dice = 2 * table["overlap_pixels"] / (table["mask_pixels"] + table["outline_pixels"])
        table["dice"] = dice.where(table["has_mask"] == 1)
    return table


def _get_true_masks(slices: SliceSet, rows: Sequence[int]) -> Tensor:
    """Return the masks at `rows` of `slices`, empty wherever the label is negative."""
    masks = [slices.masks[row].bool() & slices.has_mask[row] for row in rows]
    return torch.stack(masks).to(slices.device)


def _count_mask_pixels(predicted: Tensor, actual: Tensor) -> Tensor:
    regions = (actual, predicted, actual & predicted)
    return torch.stack([region.sum((1, 2)) for region in regions], dim=1)
