"""Settings for differential privacy."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from fedmaf_flwr.config.schema.base import FrozenModel, PositiveFloatOrInfinity, PositiveFraction

PrivacyUnit = Literal["patient", "slice"]
Accountant = Literal["rdp", "pld"]  # Rényi differential privacy, or privacy loss distributions.
MIN_SIGMA, MAX_SIGMA = 0.3, 1000.0


class NoPrivacySettings(FrozenModel):
    unit: Literal["none"]


class _SamplingSettings(FrozenModel):
    unit: PrivacyUnit
    sample_rate: PositiveFraction  # The Poisson sampling rate q.
    steps: Annotated[int, Field(ge=1, le=100_000)]  # Per round.
    # The clipping norm C. Outside this range, float32 would round the noise away.
    clip: Annotated[float, Field(ge=1e-6, le=1e6)]
    accountant: Accountant = "rdp"
    tuned_parameters: Literal["all", "classifier"] = "all"


class PrivacySettings(_SamplingSettings):
    """The user's request, which gives either `epsilon` or `sigma`."""

    epsilon: PositiveFloatOrInfinity | None
    sigma: Annotated[float, Field(ge=MIN_SIGMA, le=MAX_SIGMA)] | None
    delta: Annotated[float, Field(gt=0, lt=1)]


class Mechanism(_SamplingSettings):
    """The subsampled Gaussian mechanism that a site runs."""

    sigma: NonNegativeFloat
