"""`fedmaf privacy`: the privacy cost of a plan, computed without data."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.privacy.guarantee import plan_guarantee
from fedmaf_flwr.report.statements import describe_patient_epsilon

_TARGET_EPSILONS = (1, 2, 4, 8)


def show_privacy(
    overrides: Sequence[str], config_dir: Path | None, patient_slices: int, as_json: bool
) -> None:
    """Print the ε of the plan that `overrides` and `config_dir` define, as JSON if `as_json`.

    If the unit is the slice, also print the ε of a patient with `patient_slices` slices.
    """
    config = load_config(["privacy=slice", *overrides], config_dir=config_dir)
    if config.privacy.unit == "none" or config.privacy.epsilon == math.inf:
        raise InputError(
            "That plan adds no noise, so it has no ε. Use privacy=patient or privacy=slice, "
            "with a finite privacy.epsilon."
        )
    from fedmaf_flwr.privacy import accountant

    guarantee = plan_guarantee(config.privacy, config.rounds, patient_slices)
    mechanism, steps, delta = guarantee.mechanism, guarantee.planned_steps, guarantee.delta
    history = [(mechanism.sample_rate, mechanism.sigma, steps)]
    rdp_epsilon, order = accountant.compute_epsilon_and_order(history, delta)
    sigmas = {}
    for target in _TARGET_EPSILONS:
        with suppress(InputError):  # The target is unreachable.
            sigmas[target] = accountant.calibrate_sigma(
                target, mechanism.sample_rate, steps, delta, mechanism.accountant
            )
    plan = {
        **guarantee.to_flat_dict(),
        "rounds": config.rounds,
        "epsilon": accountant.compute_epsilon(history, delta, mechanism.accountant),
        "epsilon_rdp": rdp_epsilon,
        "order": order,
        "epsilon_classical": accountant.compute_classical_epsilon(history, delta),
        "sigma_for_epsilon": sigmas,
    }
    print(json.dumps(plan, indent=2) if as_json else "\n".join(_format_plan(plan)))


def _format_plan(plan: dict[str, Any]) -> Iterator[str]:
    yield (
        f"privacy={plan['unit']}: {plan['rounds']:,} rounds of {plan['steps']:,} steps, "
        f"q = {plan['sample_rate']:g}, σ = {plan['sigma']:g}, δ = {plan['delta']:g}\n"
    )
    yield f"For one {plan['unit']}: ε = {plan['epsilon']:.2f}, by {plan['accountant'].upper()}"
    yield f"By Rényi accounting: ε = {plan['epsilon_rdp']:.2f}, at order {plan['order']:g}"
    yield f"By the classical conversion: ε = {plan['epsilon_classical']:.2f}"
    if statement := describe_patient_epsilon(plan):
        yield f"{statement.strip()} privacy=patient protects all of a patient's scans."
    yield ""
    for target, sigma in plan["sigma_for_epsilon"].items():
        yield f"ε = {target} needs σ = {sigma:.3f}"
