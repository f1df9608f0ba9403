"""The type and range of every setting, in one module per topic.

The defaults for new runs are in conf/. A setting that was added after release 0.1 also has a field
default, which reproduces that release. Stored runs and models that lack the setting get this
value, and `model_dump(exclude_defaults=True)` omits it, so their digests do not change.
"""

from fedmaf_flwr.config.schema.attack import AttackSettings
from fedmaf_flwr.config.schema.base import (
    AbsolutePath,
    FrozenModel,
    PositiveFloatOrInfinity,
    PositiveFraction,
    ProperFraction,
    StoredPath,
    flatten_settings,
)
from fedmaf_flwr.config.schema.config import (
    DEVICE_PATTERN,
    Config,
    Precision,
    RaySettings,
    ThreadCount,
)
from fedmaf_flwr.config.schema.data import (
    LabelSettings,
    PartitionSettings,
    PhantomSettings,
    SplitSettings,
    Subtype,
)
from fedmaf_flwr.config.schema.network import (
    DEFAULT_BACKBONE,
    Architecture,
    CropMode,
    ImageSize,
    MetadataFill,
    NetworkComponent,
    NetworkSettings,
    PreprocessingSettings,
    ScoringSettings,
    SecondWindow,
)
from fedmaf_flwr.config.schema.privacy import (
    MAX_SIGMA,
    MIN_SIGMA,
    Mechanism,
    NoPrivacySettings,
    PrivacySettings,
    PrivacyUnit,
)
from fedmaf_flwr.config.schema.training import AugmentSettings, Recipe, TrainSettings

__all__ = [
    "DEFAULT_BACKBONE",
    "DEVICE_PATTERN",
    "MAX_SIGMA",
    "MIN_SIGMA",
    "AbsolutePath",
    "Architecture",
    "AttackSettings",
    "AugmentSettings",
    "Config",
    "CropMode",
    "FrozenModel",
    "ImageSize",
    "LabelSettings",
    "Mechanism",
    "MetadataFill",
    "NetworkComponent",
    "NetworkSettings",
    "NoPrivacySettings",
    "PartitionSettings",
    "PhantomSettings",
    "PositiveFloatOrInfinity",
    "PositiveFraction",
    "Precision",
    "PreprocessingSettings",
    "PrivacySettings",
    "PrivacyUnit",
    "ProperFraction",
    "RaySettings",
    "Recipe",
    "ScoringSettings",
    "SecondWindow",
    "SplitSettings",
    "StoredPath",
    "Subtype",
    "ThreadCount",
    "TrainSettings",
    "flatten_settings",
]
