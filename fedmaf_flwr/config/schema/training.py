"""Settings for local training, and the recipe that the server sends to each site."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedmaf_flwr.config.schema.base import FrozenModel, PositiveFraction, ProperFraction
from fedmaf_flwr.config.schema.network import CropMode, NetworkSettings, SecondWindow
from fedmaf_flwr.config.schema.privacy import Mechanism, PrivacyUnit


class TrainSettings(FrozenModel):
    epochs: PositiveInt
    batch_size: PositiveInt
    optimiser: Literal["adamw", "sgd"]
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    focal_gamma: NonNegativeFloat
    alignment_weight: NonNegativeFloat
    attention_weight: NonNegativeFloat
    metadata_dropout: ProperFraction
    negative_share: PositiveFraction
    decoder_boost: PositiveFloat
    outline_boost: PositiveFloat
    warmup_rounds: NonNegativeInt
    decay_rounds: PositiveInt | None
    # The values that `decay_rounds` had before each extension of the run.
    earlier_decay_rounds: Annotated[tuple[PositiveInt, ...], Field(max_length=1000)] = ()

    def apply_schedule(self, server_round: int) -> Self:
        """Return these settings with the learning rate of `server_round`.

        A linear warm-up is followed by a cosine decay, whose last value holds afterwards. A round
        follows the shortest decay that includes it, so an extension changes no earlier round.
        """
        factor = min(1.0, server_round / (self.warmup_rounds + 1))
        earlier_lengths = (length for length in self.earlier_decay_rounds if length >= server_round)
        if decay_length := min(earlier_lengths, default=self.decay_rounds):
            elapsed_rounds = min(server_round, decay_length) - 1
            factor = min(factor, (1 + math.cos(math.pi * elapsed_rounds / decay_length)) / 2)
        return self.model_copy(update={"learning_rate": factor * self.learning_rate})


class AugmentSettings(FrozenModel):
    flip: bool
    degrees: Annotated[float, Field(ge=0, le=180)]
    intensity: ProperFraction
    scale: Annotated[float, Field(ge=0, le=0.5)]
    shift: Annotated[float, Field(ge=0, le=0.5)]
    paint: ProperFraction  # The fraction of negative slices that get a synthetic lesion.
    lesion_model: Literal["basic", "subtyped"] = "basic"
    scanner: Annotated[float, Field(ge=0, le=3)] = 0.0  # The strength of scanner augmentation.


class Recipe(FrozenModel):
    """The training settings that a site receives."""

    network: NetworkSettings
    train: TrainSettings
    augment: AugmentSettings
    subtype_loss: Literal["positive", "all"]
    privacy: Mechanism | None = None

    @model_validator(mode="after")
    def _validate_augmentation(self) -> Self:
        check_augmentation(self.augment, self.network.second_window)
        return self

    @model_validator(mode="after")
    def _validate_privacy(self) -> Self:
        if self.privacy:
            check_private_training(self.privacy.unit, self.network.frame, self.train)
        return self

    def apply_schedule(self, server_round: int) -> Self:
        """Return this recipe with the learning rate of `server_round`."""
        return self.model_copy(update={"train": self.train.apply_schedule(server_round)})

    @property
    def has_subtyped_lesions(self) -> bool:
        has_images = self.network.architecture == "full" and "image" not in self.network.without
        return has_images and self.augment.paint > 0 and self.augment.lesion_model == "subtyped"

    @property
    def metadata_dropout(self) -> float:
        """The probability in effect. Zero-filling has no null embedding for it to train."""
        return self.train.metadata_dropout if self.network.metadata_fill == "learned" else 0.0


def check_augmentation(augment: AugmentSettings, second_window: SecondWindow) -> None:
    """Raise ValueError if `augment` changes only the brain window, and `second_window` is fixed."""
    if second_window != "adaptive" and (augment.scanner or augment.lesion_model == "subtyped"):
        raise ValueError(
            f"'second_window={second_window}' cannot be used with scanner augmentation or "
            "subtyped lesions. Add recipe=tuned, or augment.scanner=0 augment.lesion_model=basic"
        )


def check_private_training(unit: PrivacyUnit, crop_mode: CropMode, train: TrainSettings) -> None:
    """Raise ValueError if `crop_mode` or `train` would void the guarantee for `unit`."""
    conflicts = {
        f"'train.epochs={train.epochs}'": train.epochs != 1
        and "the guarantee counts sampled steps, not epochs. Set privacy.steps instead",
        f"'train.negative_share={train.negative_share:g}'": train.negative_share != 1
        and "sampling by label would void the guarantee. Use train.negative_share=1",
        f"'frame={crop_mode}'": (unit == "slice" and crop_mode != "field")
        and "one slice could change the crop of all the others. Use frame=field",
    }
    if messages := [
        f"{override} cannot be used with privacy={unit}: {reason}"
        for override, reason in conflicts.items()
        if reason
    ]:
        raise ValueError(".\n".join(messages))
