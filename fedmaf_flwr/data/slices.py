"""Preprocessed scans as one indexed set of slices, from which batches are built."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Protocol, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fedmaf_flwr.config.schema import NetworkSettings
from fedmaf_flwr.data.cranial_cavity import compute_cavity_depth, find_cranial_cavity
from fedmaf_flwr.data.preprocessing import encode_metadata
from fedmaf_flwr.scans.cohort import Scan
from fedmaf_flwr.scans.subtypes import SUBTYPES

# For all the pixels of one process. Up to four workers share a GPU, and training may use 80% of it.
_MAX_GPU_MEMORY_FRACTION = 1 / 20
_reserved_gpu_bytes = WeakKeyDictionary[object, int]()
_DEPTH_STEPS = 512


@dataclass(frozen=True)
class Batch:
    """The inputs and labels of one forward pass."""

    images: Tensor  # (batch, 2, size, size), from 0 to 1
    metadata: Tensor  # (batch, 3)
    has_metadata: Tensor  # (batch,), the gate m
    labels: Tensor  # (batch,), 1 for any haemorrhage
    subtypes: Tensor  # (batch, 5)
    mask_rows: Tensor  # The indices of the rows that are positive and have a mask.
    masks: Tensor  # (len(mask_rows), 1, size, size)
    # Multiple-instance bags: the rows of each scan that has one label for all its slices.
    bags: tuple[slice, ...] = ()
    # In a padded batch, `mask_rows` lists every row, and this is 1 where the row has a mask.
    mask_gate: Tensor | None = None
    # (batch, 1, size, size): the distance inside the skull, as a fraction of the image side.
    cavity_depths: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def is_padded(self) -> bool:
        return self.mask_gate is not None

    def pad_masks(self) -> Self:
        """Return this batch with a mask for every row, so that its shapes are static."""
        if self.is_padded:
            return self
        masks = torch.zeros_like(self.images[:, :1]).index_copy(0, self.mask_rows, self.masks)
        return replace(
            self,
            mask_rows=torch.arange(len(masks), device=masks.device),
            masks=masks,
            mask_gate=torch.zeros_like(self.labels).index_fill(0, self.mask_rows, 1),
        )

    def strip_mask_padding(self) -> Self:
        """Return this padded batch with masks only for the rows that have one."""
        assert self.mask_gate is not None
        rows = self.mask_gate.nonzero()[:, 0]
        return replace(self, mask_rows=rows, masks=self.masks[rows], mask_gate=None)


class PixelStore(Protocol):
    """A source of preprocessed scans."""

    def load_pixels(self, scan: Scan) -> dict[str, Tensor]:
        """Return the result of `resize_pixels` for `scan`."""


class SliceSet:
    """The slices of `scans` in order, one row each, with batches delivered on `device`.

    Pixels from `store` stay memory-mapped on the host, or are copied to the GPU once if they fit.
    """

    augmentable = True

    def __init__(
        self,
        scans: Sequence[Scan],
        store: PixelStore,
        settings: NetworkSettings,
        device: torch.device,
    ) -> None:
        self.scans, self.settings, self.device = tuple(scans), settings, device
        offsets = accumulate((len(scan.slices) for scan in scans), initial=0)
        self.scan_rows = [range(start, stop) for start, stop in pairwise(offsets)]

        scan_pixels = [store.load_pixels(scan) for scan in scans]
        byte_count = sum(tensor.nbytes for pixels in scan_pixels for tensor in pixels.values())
        storage = device if _reserve_gpu_memory(self, byte_count, device) else torch.device("cpu")
        self.windows = [image for pixels in scan_pixels for image in pixels["windows"].to(storage)]
        self.masks = [mask for pixels in scan_pixels for mask in pixels["masks"].to(storage)]

        self._host_windows = [image for pixels in scan_pixels for image in pixels["windows"]]
        self._cavity_depths: dict[int, Tensor] = {}

        inputs = scans if settings.use_metadata else [scan.drop_metadata() for scan in scans]
        encoded = [encode_metadata(scan, settings.metadata_fill) for scan in inputs]
        self.metadata = torch.cat([values for values, _ in encoded])
        self.has_metadata = torch.cat([gate for _, gate in encoded])

        labels, subtypes = [], []
        self.has_mask: list[bool] = []
        self.bag_ids: list[str | None] = []
        for scan in scans:
            for scan_slice in scan.slices:
                is_in_bag = scan_slice.label is None
                names = scan.whole_subtypes if is_in_bag else scan_slice.subtypes
                labels.append(scan_slice.label is not False)
                subtypes.append([name in names for name in SUBTYPES])
                self.has_mask.append(scan_slice.has_mask and settings.has_segmentation)
                self.bag_ids.append(scan.id if is_in_bag else None)
        self.labels, self.subtypes = torch.tensor(labels).float(), torch.tensor(subtypes).float()

    def __len__(self) -> int:
        return len(self.windows)

    def list_examples(self) -> list[range]:
        """Return the rows of each labelled example, which is one slice or one bag."""
        examples = []
        for rows in self.scan_rows:
            if self.bag_ids[rows.start]:
                examples.append(rows)
            else:
                examples += (range(row, row + 1) for row in rows)
        return examples

    def group_negative_scans(self) -> Self:
        """Return a set in which negative scans are bags too, if every positive scan is a bag.

        Otherwise several slices of one scan in a batch would always imply a positive label.
        A patient's examples then depend on other patients, so DP-SGD must not call this.
        """
        positive_scans = [scan for scan in self.scans if scan.is_positive]
        if not (positive_scans and all(scan.is_weakly_labelled for scan in positive_scans)):
            return self
        grouped = copy(self)
        grouped.bag_ids = [scan.id for scan in self.scans for _ in scan.slices]
        return grouped

    def build_batch(self, rows: Sequence[int]) -> Batch:
        """Return a copy of the slices at `rows`, in that order."""
        # The indices are computed on the host, which then never waits for the GPU.
        indices = [index for index, row in enumerate(rows) if self.has_mask[row]]
        images = self._move_to_device(torch.stack([self.windows[row] for row in rows]))
        mask_rows = self._move_to_device(torch.tensor(indices, dtype=torch.long))
        masks = self._move_to_device(torch.stack([self.masks[row] for row in rows]))
        return self._attach_labels(
            rows, images.float().div_(255), mask_rows, masks[mask_rows, None].float()
        )

    def get_cavity_depths(self, rows: Sequence[int]) -> Tensor:
        """Return `Batch.cavity_depths` for `rows`. It is 0 on positive slices and open skulls."""
        for row in set(rows) - self._cavity_depths.keys():
            image = self._host_windows[row][0].numpy() / 255
            cavity = None if self.labels[row] else find_cranial_cavity(image)
            depth = np.zeros_like(image) if cavity is None else compute_cavity_depth(cavity)
            # A cavity is at most half a side deep, so 8 bits hold steps of 1/512 of the side.
            steps = torch.from_numpy(np.rint(depth / len(image) * _DEPTH_STEPS))
            self._cavity_depths[row] = steps.clamp(max=255).to(torch.uint8)
        depths = torch.stack([self._cavity_depths[row] for row in rows])
        return self._move_to_device(depths)[:, None] / _DEPTH_STEPS

    def _attach_labels(
        self, rows: Sequence[int], images: Tensor, mask_rows: Tensor, masks: Tensor
    ) -> Batch:
        rows = list(rows)
        groups = groupby(range(len(rows)), key=lambda index: self.bag_ids[rows[index]])
        bags = [list(indices) for bag_id, indices in groups if bag_id is not None]
        return Batch(
            images=images,
            metadata=self._move_to_device(self.metadata[rows]),
            has_metadata=self._move_to_device(self.has_metadata[rows]),
            labels=self._move_to_device(self.labels[rows]),
            subtypes=self._move_to_device(self.subtypes[rows]),
            mask_rows=mask_rows,
            masks=masks,
            bags=tuple(slice(indices[0], indices[-1] + 1) for indices in bags),
        )

    def _move_to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda" and tensor.is_cpu:
            # A copy from pageable memory can wait for the GPU's queue.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


def _reserve_gpu_memory(owner: object, byte_count: int, device: torch.device) -> bool:
    """Return whether `byte_count` bytes of pixels may stay on `device` while `owner` exists."""
    if device.type != "cuda":
        return False
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    budget = total_bytes * _MAX_GPU_MEMORY_FRACTION - sum(_reserved_gpu_bytes.values())
    if byte_count > min(budget, free_bytes / 8):
        return False
    _reserved_gpu_bytes[owner] = byte_count
    return True
