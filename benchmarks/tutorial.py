"""A site's training and validation as a PyTorch tutorial writes them. Every peer uses these."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from benchmarks.plain import PlainNetwork, compute_plain_loss
from benchmarks.task import Part, load_task
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.scans.cohort import Scan

Tensors = dict[str, Tensor]


class TutorialNetwork(PlainNetwork):
    def __init__(self) -> None:
        super().__init__(load_task().config.network)


@cache
def load_slices(scans: tuple[Scan, ...]) -> SliceSet:
    """Return the slices of `scans` from FedMAF's cache, so that no peer is timed on decoding."""
    task = load_task()
    store = ScanCache(task.cache_directory, task.config.network)
    return SliceSet(scans, store, task.config.network, torch.device("cpu"))


class SliceDataset(Dataset[Tensors]):
    """The slices of `scans`, augmented if `part` is "train"."""

    def __init__(self, scans: tuple[Scan, ...], part: Part) -> None:
        self.slices, self.part, self.recipe = load_slices(scans), part, load_task().recipe
        self.transform = v2.Compose(
            [
                v2.RandomHorizontalFlip(0.5 if self.recipe.augment.flip else 0),
                v2.RandomRotation(self.recipe.augment.degrees, InterpolationMode.BILINEAR),
            ]
        )

    def __len__(self) -> int:
        return len(self.slices)

    def __getitem__(self, index: int) -> Tensors:
        slices = self.slices
        sample = {
            "images": slices.windows[index] / 255,
            "metadata": slices.metadata[index],
            "has_metadata": slices.has_metadata[index],
            "labels": slices.labels[index],
        }
        if self.part == "validation":
            return sample
        image, mask = self.transform(sample["images"], tv_tensors.Mask(slices.masks[index][None]))
        gain = 1 + self.recipe.augment.intensity * (2 * torch.rand(()) - 1)
        keeps_metadata = torch.rand(()) >= self.recipe.metadata_dropout
        return sample | {
            "images": (image * gain).clamp(max=1),
            "has_metadata": slices.has_metadata[index] & keeps_metadata,
            "subtypes": slices.subtypes[index],
            "has_mask": torch.tensor(slices.has_mask[index]),
            "masks": mask.float(),
        }


def create_loader(scans: tuple[Scan, ...], part: Part) -> Iterable[Tensors]:
    """Return the batches of `scans` for `part`. It has no workers: training uses every core."""
    if not scans:
        return ()
    batch_size = load_task().config.train.batch_size
    return DataLoader(SliceDataset(scans, part), batch_size, shuffle=part == "train")


def compute_loss(network: nn.Module, tensors: Tensors) -> Tensor:
    """Return FedMAF's loss of `network` on the batch `tensors`."""
    mask_rows = tensors["has_mask"].nonzero()[:, 0]
    batch = Batch(
        images=tensors["images"],
        metadata=tensors["metadata"],
        has_metadata=tensors["has_metadata"].bool(),
        labels=tensors["labels"],
        subtypes=tensors["subtypes"],
        mask_rows=mask_rows,
        masks=tensors["masks"][mask_rows],
    )
    return compute_plain_loss(network, batch, load_task().recipe)


@torch.inference_mode()
def count_correct(network: nn.Module, batch: Tensors) -> int:
    """Count the slices of `batch` that `network` classifies correctly, without its decoder."""
    output = network(batch["images"], batch["metadata"], batch["has_metadata"].bool())
    return int(((output.detection_logits > 0) == batch["labels"]).sum())


def create_optimizer(parameters: Iterable[Tensor], lr: float | None = None) -> torch.optim.AdamW:
    """Return AdamW for `parameters`, at the learning rate `lr` or else the task's."""
    settings = load_task().config.train
    return torch.optim.AdamW(
        parameters, lr=lr or settings.learning_rate, weight_decay=settings.weight_decay
    )


def train_batch(network: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensors) -> None:
    """Take one step of `optimizer` on the loss of `network` on `batch`."""
    optimizer.zero_grad()
    compute_loss(network, batch).backward()
    optimizer.step()


def train_site(network: nn.Module, site_index: int, round_number: int) -> None:
    """Train `network` on the scans of the site at `site_index` in `round_number`."""
    task = load_task()
    with task.record_entry(round_number, "train") as entry:
        network.train()
        optimizer = create_optimizer(network.parameters())
        for _ in range(task.config.train.epochs):
            for batch in create_loader(task.get_scans(site_index, "train", round_number), "train"):
                train_batch(network, optimizer, batch)
                entry.slice_count += len(batch["images"])


def validate_site(network: nn.Module, site_index: int, round_number: int) -> float:
    """Return the accuracy of `network` at the site at `site_index` in `round_number`."""
    task, correct_count = load_task(), 0
    with task.record_entry(round_number, "validation") as entry:
        network.eval()
        scans = task.get_scans(site_index, "validation", round_number)
        for batch in create_loader(scans, "validation"):
            correct_count += count_correct(network, batch)
            entry.slice_count += len(batch["images"])
    return correct_count / max(1, entry.slice_count)
