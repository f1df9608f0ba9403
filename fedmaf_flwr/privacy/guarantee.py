"""A private run's guarantee. It is fixed before the first step and never relaxed."""

import math
from collections.abc import Sequence
from typing import Any

from fedmaf_flwr.config.schema import (
    MIN_SIGMA,
    FrozenModel,
    Mechanism,
    PrivacySettings,
    PrivacyUnit,
)
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.scans.cohort import Scan

TYPICAL_SLICE_COUNT = 30  # Per patient, where there is no data to count.


class Guarantee(FrozenModel):
    """The mechanism of a run, and the (ε, δ) that its planned steps cost."""

    mechanism: Mechanism
    planned_steps: int
    delta: float
    epsilon: float | None  # None without noise, which gives no guarantee.
    # If the unit is the slice: the ε of a patient who has `patient_slices` slices.
    patient_slices: int | None = None
    patient_epsilon: float | None = None

    def to_flat_dict(self) -> dict[str, Any]:
        """Return these fields and the mechanism's in one mapping, as summary.json has them."""
        return dict(self.mechanism) | self.model_dump(exclude={"mechanism"})


def plan_guarantee(settings: PrivacySettings, rounds: int, patient_slices: int) -> Guarantee:
    """Derive σ from ε, or ε from σ, for `rounds` rounds with `settings`.

    If the unit is the slice, also compute the ε of a patient with `patient_slices` slices.
    """
    from fedmaf_flwr.privacy import accountant  # Opacus imports torch.

    sample_rate, step_count, delta = settings.sample_rate, rounds * settings.steps, settings.delta
    sigma, epsilon, patient_epsilon = settings.sigma, settings.epsilon, None
    if epsilon == math.inf:
        sigma, epsilon = 0.0, None
    elif epsilon:
        sigma = accountant.calibrate_sigma(
            epsilon, sample_rate, step_count, delta, settings.accountant
        )
    assert sigma is not None
    steps = (sample_rate, sigma, step_count)
    # At MIN_SIGMA the plan costs less than the target, and the surplus would allow more rounds.
    if sigma and (epsilon is None or sigma == MIN_SIGMA):
        epsilon = accountant.compute_epsilon([steps], delta, settings.accountant)
    if sigma and settings.unit == "slice":
        patient_epsilon = accountant.compute_group_epsilon(steps, delta, patient_slices)
    return Guarantee(
        mechanism=Mechanism(
            **settings.model_dump(exclude={"epsilon", "sigma", "delta"}), sigma=sigma
        ),
        planned_steps=step_count,
        delta=delta,
        epsilon=epsilon,
        patient_slices=None if patient_epsilon is None else patient_slices,
        patient_epsilon=None if patient_epsilon == math.inf else patient_epsilon,
    )


def check_unit(unit: PrivacyUnit, scans: Sequence[Scan]) -> None:
    """Refuse a `unit` whose contribution to a gradient cannot be isolated in `scans`."""
    if unit == "slice" and any(scan.is_weakly_labelled for scan in scans):
        raise InputError(
            "privacy=slice cannot train on labels by scan: a positive scan is one example, made "
            "of all its slices. Use privacy=patient, or label each slice."
        )


def check_delta(settings: PrivacySettings, unit_count: int) -> None:
    """Refuse a δ in `settings` of 1/`unit_count` or more, which allows publishing one unit."""
    if settings.delta * unit_count >= 1:
        raise InputError(
            f"'privacy.delta={settings.delta:g}' is too large for {unit_count:,} training "
            f"{settings.unit}s: it would allow one of them to be disclosed completely. Choose a "
            f"value well below 1/{unit_count:,}, such as {10 ** -len(str(100 * unit_count)):g}."
        )
