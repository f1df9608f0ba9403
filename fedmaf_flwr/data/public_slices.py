"""Phantom slices that belong to no cohort, so their use costs no privacy budget."""

from functools import cache

import torch
from torch import Tensor

from fedmaf_flwr.config.schema import PhantomSettings, PreprocessingSettings
from fedmaf_flwr.data.preprocessing import encode_metadata, resize_pixels
from fedmaf_flwr.phantom.cohort import generate_phantom_cohort

_PHANTOM_SEED = 2**31 - 1
_SLICES_PER_SCAN = 8


@cache
def generate_public_slices(
    settings: PreprocessingSettings, scan_count: int
) -> tuple[Tensor, Tensor]:
    """Return the images, from 0 to 1, and the metadata of `scan_count` phantom scans.

    The images are preprocessed with `settings`, but not cropped.
    """
    cohort = generate_phantom_cohort(
        PhantomSettings(
            patients=scan_count,
            slices=_SLICES_PER_SCAN,
            size=settings.image_size,
            seed=_PHANTOM_SEED,
        )
    )
    uncropped = settings.model_copy(update={"frame": "field"})
    windows = [
        resize_pixels(cohort.loaders[scan.id](), uncropped)["windows"] for scan in cohort.scans
    ]
    metadata = [encode_metadata(scan, "learned")[0] for scan in cohort.scans]
    return torch.cat(windows) / 255, torch.cat(metadata)
