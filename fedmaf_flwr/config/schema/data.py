"""Settings for labels, the split, the partition and the phantom."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from fedmaf_flwr.config.schema.base import AbsolutePath, FrozenModel

Subtype = Literal["epidural", "subdural", "subarachnoid", "intraparenchymal", "intraventricular"]


class LabelSettings(FrozenModel):
    labels: AbsolutePath | None
    label_source: Literal["mask", "sheet"]
    mask_values: tuple[Subtype, ...]  # The subtypes of mask values 1, 2 and so on.


class SplitSettings(FrozenModel):
    seed: NonNegativeInt
    file: AbsolutePath | None
    folds: Annotated[int, Field(ge=2)] | None
    fold: NonNegativeInt


class PartitionSettings(FrozenModel):
    file: AbsolutePath | None


class PhantomSettings(FrozenModel):
    patients: Annotated[int, Field(ge=1, le=10_000)]
    slices: Annotated[int, Field(ge=4, le=200)]
    size: Annotated[int, Field(ge=64, le=1024)]
    seed: NonNegativeInt


def check_split_settings(split: SplitSettings) -> None:
    """Raise ValueError if the fields of `split` contradict each other."""
    if split.file and split.folds:
        raise ValueError("'split.file' and 'split.folds' both fix the split. Give only one")
    if split.folds is None and split.fold:
        raise ValueError(f"'split.fold={split.fold}' needs folds. Add split.folds=5, for example")
    if split.folds is not None and split.fold >= split.folds:
        raise ValueError(
            f"'split.fold={split.fold}' does not exist: fold indices start at 0. "
            f"Choose one from 0 to {split.folds - 1}"
        )
