"""Settings for preprocessing, the network and scoring. A saved model stores them."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from fedmaf_flwr.config.schema.base import FrozenModel, ProperFraction


def _check_image_size(image_size: int) -> int:
    # The encoder has stride 32, and BatchNorm needs more than one value per slice and channel.
    if image_size % 32 or not 64 <= image_size <= 1024:
        raise ValueError("it must be a multiple of 32 from 64 to 1024")
    return image_size


def _check_backbone(name: str) -> str:
    # timm would load a name with a prefix such as "hf-hub:" from that source.
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ValueError("it must be the name of a timm network, such as resnet18.a1_in1k")
    return name


DEFAULT_BACKBONE = "efficientnet_b0.ra_in1k"
BackboneName = Annotated[str, AfterValidator(_check_backbone)]
ImageSize = Annotated[int, AfterValidator(_check_image_size)]
SliceThickness = Annotated[float, Field(ge=1, le=10)]
MetadataFill = Literal["learned", "zeros"]
Architecture = Literal["full", "head"]
CropMode = Literal["release", "head", "bounded_head", "field"]
# With `adaptive`, the network derives both of its channels from the brain window.
SecondWindow = Literal["bone", "blood", "adaptive"]
NetworkComponent = Literal[
    "image", "bone_window", "transformer", "pass1", "pass2", "segmentation", "subtypes"
]


class ScoringSettings(FrozenModel):
    smoothing: Annotated[float, Field(ge=0, le=10)]  # Gaussian SD along the scan, in slices.
    outline_at: Annotated[float, Field(gt=0, lt=1)]  # The probability threshold of a mask pixel.
    # A scan of more slices has thinner ones, so its smoothing is wider in proportion.
    reference_slices: PositiveInt | None = None

    def get_smoothing(self, slice_count: int) -> float:
        """Return the Gaussian SD, in slices, for a scan of `slice_count` slices."""
        return self.smoothing * max(1, slice_count / (self.reference_slices or slice_count))


class PreprocessingSettings(FrozenModel):
    """The settings that map a scan's pixels to the network's input."""

    image_size: ImageSize
    frame: CropMode
    second_window: SecondWindow  # The first channel is the brain window.
    slice_thickness: SliceThickness | None = None  # In mm. Thinner slices are averaged to it.


class NetworkSettings(PreprocessingSettings):
    """The settings that are needed to build the network and prepare its input."""

    architecture: Architecture
    backbone: BackboneName = DEFAULT_BACKBONE
    dropout: ProperFraction
    metadata_fill: MetadataFill
    use_metadata: bool
    without: Annotated[tuple[NetworkComponent, ...], Field(max_length=16)]
    scoring: ScoringSettings

    @property
    def has_segmentation(self) -> bool:
        return self.architecture == "full" and {"image", "segmentation"}.isdisjoint(self.without)

    @property
    def has_attention(self) -> bool:
        return self.architecture == "full" and {"image", "pass1"}.isdisjoint(self.without)

    @property
    def token_count(self) -> int:
        return (self.image_size // 32) ** 2
