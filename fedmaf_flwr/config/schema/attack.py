"""Settings for simulated malicious sites."""

from typing import Annotated, Literal

from pydantic import Field

from fedmaf_flwr.config.schema.base import FrozenModel


class AttackSettings(FrozenModel):
    type: Literal["none", "label_flip", "sign_flip", "noise"] = "none"
    sites: tuple[str, ...] = ()
    scale: Annotated[float, Field(gt=0, le=1000)] = 10.0  # Relative to the honest update's norm.


def check_attack_settings(attack: AttackSettings) -> None:
    """Raise ValueError if `attack` has a type without sites, or sites without a type."""
    if attack.type != "none" and not attack.sites:
        raise ValueError(
            f"'attack.type={attack.type}' needs sites. Add attack.sites=0, for example"
        )
    if attack.type == "none" and attack.sites:
        raise ValueError(
            f"'attack.sites={','.join(attack.sites)}' has no effect without an attack. "
            "Add attack.type=label_flip, sign_flip or noise"
        )
