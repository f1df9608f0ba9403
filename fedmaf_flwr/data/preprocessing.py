"""Conversion of a scan to the network's inputs, shared by training and prediction."""

from dataclasses import astuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from fedmaf_flwr.config.schema import MetadataFill, PreprocessingSettings
from fedmaf_flwr.data.image_statistics import measure_image_statistics
from fedmaf_flwr.data.tables import compute_slice_positions
from fedmaf_flwr.scans.cohort import Pixels, Scan
from fedmaf_flwr.scans.cropping import CropBox, compute_crop_box
from fedmaf_flwr.scans.thickness import average_thin_slices
from fedmaf_flwr.scans.windows import apply_blood_window


def resize_pixels(pixels: Pixels, settings: PreprocessingSettings) -> dict[str, Tensor]:
    """Crop, window and resize `pixels` as `settings` specifies.

    Returns uint8 `windows` (slices, 2, size, size), uint8 `masks` (slices, size, size),
    `frame`, the crop box as (top, left, height, width), and `image_statistics` (level, noise).
    """
    pixels = average_thin_slices(pixels, settings.slice_thickness)
    crop_box, shape = compute_crop_box(pixels, settings.frame), [settings.image_size] * 2
    cropped = crop_box.crop_images(pixels.windows)
    if settings.second_window == "blood":
        cropped = np.stack([(brain, apply_blood_window(brain)) for brain in cropped[:, 0]])
    windows = resize(torch.from_numpy(cropped), shape, antialias=True)

    masks = torch.zeros(len(windows), *shape, dtype=torch.uint8)
    has_mask = pixels.masks.any(axis=(1, 2))
    if has_mask.any():
        cropped_masks = torch.from_numpy(crop_box.crop_images(pixels.masks[has_mask]))
        coverage = resize(cropped_masks.float(), shape)
        # A lesion smaller than a pixel keeps its best-covered pixel, so no mask becomes empty.
        threshold = coverage.amax(dim=(1, 2), keepdim=True).clamp(1e-6, 0.5)
        masks[torch.from_numpy(has_mask)] = (coverage >= threshold).to(torch.uint8)
    return {
        "windows": windows.contiguous(),
        "masks": masks,
        "frame": torch.tensor(astuple(crop_box)),
        "image_statistics": torch.tensor(measure_image_statistics(pixels.windows[:, 0])),
    }


def restore_masks(margins: Tensor, frame: Tensor, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Map predicted masks back to a scan whose slices have `shape`.

    `margins` (slices, size, size) is positive inside a mask. `frame` is the crop box that
    `resize_pixels` returned.
    """
    crop_box, masks = CropBox(*frame.tolist()), np.zeros((len(margins), *shape), np.bool_)
    for mask, margin in zip(masks, margins.cpu(), strict=True):
        if margin.max() > 0:
            cropped_mask = resize(margin[None], [crop_box.height, crop_box.width])[0] > 0
            mask[:] = crop_box.uncrop_images(cropped_mask.numpy(), shape)
    return masks


def encode_metadata(scan: Scan, fill: MetadataFill) -> tuple[Tensor, Tensor]:
    """Return (age / 100, sex, position) for each slice of `scan`, and the gate m.

    Without age or sex the values are zero, and m is true only if `fill` is "zeros".
    """
    slice_count = len(scan.slices)
    if scan.age is None or scan.sex is None:
        return torch.zeros(slice_count, 3), torch.full((slice_count,), fill == "zeros")
    positions = compute_slice_positions(slice_count)
    values = [[scan.age / 100, scan.sex, position] for position in positions]
    return torch.tensor(values, dtype=torch.float32), torch.ones(slice_count, dtype=torch.bool)
