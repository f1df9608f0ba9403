"""The complete settings of a run."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from fedmaf_flwr.config.schema.attack import AttackSettings, check_attack_settings
from fedmaf_flwr.config.schema.base import (
    AbsolutePath,
    FrozenModel,
    PositiveFloatOrInfinity,
    PositiveFraction,
    ProperFraction,
)
from fedmaf_flwr.config.schema.data import (
    LabelSettings,
    PartitionSettings,
    PhantomSettings,
    SplitSettings,
    check_split_settings,
)
from fedmaf_flwr.config.schema.network import (
    DEFAULT_BACKBONE,
    Architecture,
    BackboneName,
    CropMode,
    ImageSize,
    MetadataFill,
    NetworkComponent,
    NetworkSettings,
    ScoringSettings,
    SecondWindow,
    SliceThickness,
)
from fedmaf_flwr.config.schema.privacy import NoPrivacySettings, PrivacySettings
from fedmaf_flwr.config.schema.training import (
    AugmentSettings,
    Recipe,
    TrainSettings,
    check_augmentation,
    check_private_training,
)
from fedmaf_flwr.errors import InputError

DEVICE_PATTERN = r"auto|cpu|mps|cuda(:[0-9]+)?"
Precision = Literal["float32", "bfloat16"]
ThreadCount = Annotated[int, Field(ge=1, le=1024)]


class RaySettings(FrozenModel):
    address: str | None
    gpus: NonNegativeInt | None


class Config(LabelSettings):
    recipe: str
    strategy: dict[str, Any]
    privacy: Annotated[NoPrivacySettings | PrivacySettings, Field(discriminator="unit")]

    split: SplitSettings
    partition: PartitionSettings
    sites: PositiveInt
    alpha: PositiveFloatOrInfinity
    only_site: str | None
    holdout_site: str | None = None
    missing_metadata: tuple[str, ...]
    metadata_fill: MetadataFill
    use_metadata: bool
    cache_dir: AbsolutePath | None
    phantom: PhantomSettings
    attack: AttackSettings = AttackSettings()

    architecture: Architecture
    backbone: BackboneName = DEFAULT_BACKBONE
    image_size: ImageSize
    frame: CropMode
    second_window: SecondWindow
    slice_thickness: SliceThickness | None = None
    pretrained: Annotated[bool | AbsolutePath, Field(union_mode="left_to_right")]
    initial_model: AbsolutePath | None = None
    dropout: ProperFraction
    subtype_loss: Literal["positive", "all"]
    train: TrainSettings
    augment: AugmentSettings
    without: tuple[NetworkComponent, ...]
    scoring: ScoringSettings

    keep: Literal["best", "last"]
    rounds: PositiveInt
    patience: PositiveInt | None
    seed: NonNegativeInt
    site_fraction: PositiveFraction
    quorum: PositiveFraction
    secure_aggregation: bool = False
    site_timeout: Annotated[float, Field(gt=0, le=7 * 86_400)]

    target_sensitivity: Annotated[float, Field(gt=0, lt=1)] | None = None
    score_test: bool
    bootstrap_draws: Annotated[int, Field(ge=100, le=100_000)]
    tracking: Literal["none", "tensorboard", "wandb", "mlflow"]

    device: str
    precision: Literal["auto", "float32", "bfloat16"]
    threads: ThreadCount | None
    ray: RaySettings

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        if not re.fullmatch(DEVICE_PATTERN, device):
            raise ValueError("it must be auto, cpu, cuda, cuda:N or mps")
        return device

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        check_split_settings(self.split)
        check_attack_settings(self.attack)
        return self

    @model_validator(mode="after")
    def _validate_augmentation(self) -> Self:
        check_augmentation(self.augment, self.second_window)
        return self

    @model_validator(mode="after")
    def _validate_privacy(self) -> Self:
        privacy = self.privacy
        if privacy.unit == "none":
            return self
        if (privacy.epsilon is None) == (privacy.sigma is None):
            raise ValueError(
                "Give 'privacy.epsilon' or 'privacy.sigma', and not both: each fixes the other"
            )
        check_private_training(privacy.unit, self.frame, self.train)
        return self

    @property
    def network(self) -> NetworkSettings:
        return NetworkSettings(**{key: getattr(self, key) for key in NetworkSettings.model_fields})

    @property
    def label_settings(self) -> LabelSettings:
        return LabelSettings(**{key: getattr(self, key) for key in LabelSettings.model_fields})

    @property
    def site_recipe(self) -> Recipe:
        return Recipe(
            network=self.network,
            train=self.train,
            augment=self.augment,
            subtype_loss=self.subtype_loss,
        )

    @property
    def cache_directory(self) -> Path:
        if self.cache_dir:
            return self.cache_dir
        # The XDG specification ignores a relative path.
        if (cache_home := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
            return cache_home / "fedmaf"
        try:
            return Path.home() / ".cache" / "fedmaf"
        except RuntimeError:
            raise InputError(
                "This account has no home directory for the cache. Set HOME, or add cache_dir=DIR."
            ) from None
