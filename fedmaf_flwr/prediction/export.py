"""`fedmaf export`: a saved model as an ONNX file that gives the scores of `predict`."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.evaluation.calibration import get_scaling
from fedmaf_flwr.image_io.source import MAX_SLICES
from fedmaf_flwr.model.saved import SavedModel, load_model
from fedmaf_flwr.prediction.analysis import build_unlabelled_scan
from fedmaf_flwr.prediction.inputs import collect_inputs
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.scans.windows import describe_windows
from fedmaf_flwr.storage.output_directory import stage_output_file
from fedmaf_flwr.versions import get_package_version

OPSET_VERSION = 20
_KERNEL_RADIUS_IN_SIGMAS = 4  # scipy's default.


class _ScoringGraph(nn.Module):
    """The network, followed by the smoothing of `score_scan` and the model's calibration."""

    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        self.network, self.settings = model.network, model.settings
        max_sigma = self.settings.scoring.get_smoothing(MAX_SLICES)
        max_radius = int(_KERNEL_RADIUS_IN_SIGMAS * max_sigma + 0.5)
        self.offsets = torch.arange(-max_radius, max_radius + 1)
        calibration = model.description.calibration
        self.scan_scaling = get_scaling(calibration, "patient")
        names = ["stage1"] if "subtypes" in self.settings.without else ["stage1", *SUBTYPES]
        scalings = [get_scaling(calibration, name) for name in names]
        self.slopes = torch.tensor([scaling.slope for scaling in scalings])
        self.intercepts = torch.tensor([scaling.intercept for scaling in scalings])

    def forward(
        self, images: Tensor, metadata: Tensor | None = None, has_metadata: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        slice_count = images.shape[0]
        if metadata is None or has_metadata is None:
            metadata = images.new_zeros(slice_count, 3)
            has_metadata = torch.full((slice_count,), self.settings.metadata_fill == "zeros")
        rows = torch.arange(slice_count)
        output = self.network(images, metadata, has_metadata, rows)
        logits = torch.cat([output.detection_logits[:, None], output.subtype_logits], dim=1)
        logits = logits[:, : len(self.slopes)]
        smoothed = self._smooth_logits(logits, rows) if self.settings.scoring.smoothing else logits
        scores = torch.sigmoid(self.slopes * smoothed + self.intercepts)
        scan_logit = self.scan_scaling.slope * smoothed[:, 0].max() + self.scan_scaling.intercept
        scan_score = torch.where(rows.max() > 0, scan_logit.sigmoid(), scores[0, 0])
        masks = () if output.mask_logits is None else (output.mask_logits[:, 0].sigmoid(),)
        return scores, scan_score, logits, *masks

    def _smooth_logits(self, logits: Tensor, rows: Tensor) -> Tensor:
        """scipy's `gaussian_filter1d` in mode "nearest", with the SD of `get_smoothing`."""
        scoring, last_row = self.settings.scoring, rows.max()
        widening = (last_row + 1).double() / (scoring.reference_slices or MAX_SLICES)
        sigma = scoring.smoothing * widening.clamp(min=1)
        is_in_kernel = self.offsets.abs() <= _KERNEL_RADIUS_IN_SIGMAS * sigma + 0.5
        kernel = torch.exp(-0.5 * (self.offsets / sigma.float()).square()) * is_in_kernel
        neighbours = torch.minimum((rows[:, None] + self.offsets).clamp(min=0), last_row)
        return (logits[neighbours] * (kernel / kernel.sum())[:, None]).sum(1)


def export_model(model_directory: Path, output_path: Path, *, force: bool) -> None:
    """Write the model in `model_directory` to `output_path`, over an earlier export if `force`."""
    model = load_model(model_directory)
    settings = model.settings
    examples = {"images": torch.zeros(3, 2, settings.image_size, settings.image_size)}
    if settings.use_metadata:
        examples |= {"metadata": torch.zeros(3, 3), "has_metadata": torch.ones(3, dtype=torch.bool)}
    output_names = ["scores", "scan_score", "logits"] + ["masks"] * settings.has_segmentation
    with stage_output_file(output_path, force=force) as temporary_path, _silence_exporter():
        program = torch.onnx.export(
            _ScoringGraph(model).eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=output_names,
            dynamic_shapes=tuple({0: "slices"} for _ in examples),
            opset_version=OPSET_VERSION,
            verbose=False,
        )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, which hold this machine's paths.
        program.model.doc_string = RESEARCH_ONLY
        program.model.metadata_props.update(_build_metadata(model))
        temporary_path.write_bytes(program.model_proto.SerializeToString())


def build_onnx_inputs(model_directory: Path, scan_path: Path) -> dict[str, NDArray[Any]]:
    """Return the inputs of the model in `model_directory` for the scan at `scan_path`."""
    scorer = Scorer.from_directory(model_directory, torch.device("cpu"))
    first, *others = collect_inputs([scan_path], None)
    if others or first.source is None:
        reason = f"It holds {len(others) + 1} scans. Name one." if others else first.reason
        raise InputError(f"'{scan_path}' cannot be preprocessed. {reason}")
    preprocessed = scorer.preprocess_pixels(first.source.load_pixels())
    slices = scorer.build_slice_set(build_unlabelled_scan(first.source), preprocessed)
    batch = slices.build_batch(slices.scan_rows[0])
    names = ["images", "metadata", "has_metadata"][: 3 if scorer.model.settings.use_metadata else 1]
    return {name: np.ascontiguousarray(getattr(batch, name)) for name in names}


def _build_metadata(model: SavedModel) -> dict[str, str]:
    document, settings = model.description.build_document(), model.settings
    crop_settings = {
        key: document["network"][key] for key in ("image_size", "frame", "second_window")
    }
    # The graph derives adaptive windows from the first channel itself, and ignores the second.
    windows = describe_windows(
        "bone" if settings.second_window == "adaptive" else settings.second_window
    )
    values = document | {
        "preprocessing": {**crop_settings, **document["preprocessing"], "input_windows": windows},
        "mask_threshold": settings.scoring.outline_at,
        "weights_sha256": model.sha256,
        "fedmaf_version": get_package_version(),
        "notice": RESEARCH_ONLY,
    }
    return {key: json.dumps(value) for key, value in values.items()}


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter warns about its own internals, on which a user cannot act."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
