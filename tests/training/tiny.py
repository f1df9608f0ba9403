"""Small scans, batches, recipes and networks for the tests of the model and its training."""

from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import MetadataFill, NetworkSettings, PreprocessingSettings, Recipe
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.model.initialization import initialize_network
from fedmaf_flwr.scans.cohort import Cohort, Pixels, Scan, Slice

SIZE = 64
LESION = np.s_[20:30, 8:24]


@cache
def build_recipe(*overrides: str) -> Recipe:
    return load_config(overrides, demo=True).site_recipe


def build_view(size=SIZE, frame="release", second_window="bone") -> PreprocessingSettings:
    """Return preprocessing settings without validation, so that `size` may be below 64."""
    return PreprocessingSettings.model_construct(
        image_size=size, frame=frame, second_window=second_window
    )


def copy_initial_network(*overrides: str) -> nn.Module:
    """Return a copy of the network for seed 0, which is faster than initializing it again."""
    return deepcopy(_initialize_network(build_recipe(*overrides).network))


@lru_cache(maxsize=2)
def _initialize_network(settings: NetworkSettings) -> nn.Module:
    return initialize_network(settings, pretrained=False, seed=0)


def build_random_batch(count: int = 4) -> Batch:
    """Return `count` noise images. Row 1 is positive with a mask, and odd rows have metadata."""
    generator = torch.Generator().manual_seed(0)
    masks, subtypes = torch.zeros(1, 1, SIZE, SIZE), torch.zeros(count, 5)
    masks[0, 0][LESION], subtypes[1, 2] = 1, 1
    return Batch(
        images=torch.rand(count, 2, SIZE, SIZE, generator=generator),
        metadata=torch.rand(count, 3, generator=generator),
        has_metadata=torch.arange(count) % 2 == 1,
        labels=subtypes.amax(1),
        subtypes=subtypes,
        mask_rows=torch.tensor([1]),
        masks=masks,
    )


def build_head_images(size: int = 128, tissue_hu: float = 32) -> Tensor:
    """Return one image of a round skull with uniform brain and a central ventricle."""
    radii = _compute_radii(size)
    hounsfield = np.select([radii < 0.1, radii < 0.36, radii < 0.42], [5, tissue_hu, 100], -20)
    return torch.from_numpy((hounsfield + 20) / 120).float().repeat(1, 2, 1, 1)


def build_head_batch(count: int, size: int = 128) -> Batch:
    """Return `build_random_batch(count)` with head images and their cavity depths."""
    masks = torch.zeros(1, 1, size, size)
    masks[0, 0][LESION] = 1
    depths = torch.from_numpy(0.36 - _compute_radii(size)).float().clamp(min=0)
    return replace(
        build_random_batch(count),
        images=build_head_images(size).repeat(count, 1, 1, 1),
        masks=masks,
        cavity_depths=depths.repeat(count, 1, 1, 1),
    )


def _compute_radii(size: int) -> np.ndarray:
    axis = (np.arange(size) + 0.5) / size - 0.5
    return np.hypot(axis, axis[:, None])


def build_pixels(seed: int, count: int) -> Pixels:
    """Return `count` slices of noise, with a mask on the slices at index 1 and 2."""
    windows = np.random.default_rng(seed).integers(256, size=(count, 2, SIZE, SIZE), dtype=np.uint8)
    masks = np.zeros((count, SIZE, SIZE), dtype=bool)
    masks[1][LESION] = masks[2][LESION] = True
    return Pixels(windows, masks)


def build_slice_set(directory: Path, count: int = 3, fill: MetadataFill = "learned") -> SliceSet:
    """Return two scans of `count` slices, each positive at index 1. Scan b has no age or sex."""
    slices = tuple(
        Slice(number=index + 1, label=True, subtypes=("subdural",), has_mask=True)
        if index == 1
        else Slice(number=index + 1, label=False, subtypes=(), has_mask=False)
        for index in range(count)
    )
    scans = (
        Scan(id="a", patient="a", age=40, sex=1, slices=slices, digest=f"a{count}"),
        Scan(id="b", patient="b", age=None, sex=None, slices=slices, digest=f"b{count}"),
    )
    return _load_slice_set(directory, scans, build_recipe(f"metadata_fill={fill}").network)


def build_weakly_labelled_slice_set(directory: Path) -> SliceSet:
    """Return a positive scan with no slice labels (rows 0 to 5), and a negative scan (6 to 11)."""

    def build_scan(name: str, label: bool | None) -> Scan:
        slices = (
            Slice(number=number, label=label, subtypes=(), has_mask=False) for number in range(6)
        )
        return Scan(id=name, patient=name, age=None, sex=None, slices=tuple(slices), digest=name)

    scans = (build_scan("a", None), build_scan("b", False))
    return _load_slice_set(directory, scans, build_recipe().network)


def _load_slice_set(
    directory: Path, scans: tuple[Scan, Scan], settings: NetworkSettings
) -> SliceSet:
    count = len(scans[0].slices)
    loaders = {"a": lambda: build_pixels(0, count), "b": lambda: build_pixels(1, count)}
    scan_cache = ScanCache(directory, build_view())
    scan_cache.add_scans(Cohort(name="tiny", scans=scans, loaders=loaders), scans)
    return SliceSet(scans, scan_cache, settings, torch.device("cpu"))


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
