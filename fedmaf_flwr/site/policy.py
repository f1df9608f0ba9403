"""A hospital's policy. Only its staff edit the file, and no message can change it."""

import json
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StrictBool, model_validator

from fedmaf_flwr.config.schema import DEFAULT_BACKBONE, FrozenModel
from fedmaf_flwr.networking.directories import SETTINGS_FORMAT
from fedmaf_flwr.privacy.secure_aggregation.messages import MAX_WEIGHT_SHARE, MIN_SITES

DEFAULT_DELTA = 1e-5


class Policy(FrozenModel):
    """The content of policy.toml. A key that an older file lacks has a safe default."""

    format: int = SETTINGS_FORMAT.version
    privacy: Literal["none", "patient", "slice"]
    epsilon: PositiveFloat | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_DELTA
    share_validation: StrictBool
    share_test_metrics: StrictBool = False
    share_statistics: StrictBool = False
    fewest_patients: PositiveInt
    fewest_validation_patients: PositiveInt = 3
    min_cell_patients: PositiveInt = 3
    allow_unmasked: StrictBool = False
    min_sites: PositiveInt = MIN_SITES
    max_weight_share: Annotated[float, Field(gt=0, le=1)] = MAX_WEIGHT_SHARE
    client_algorithms: tuple[str, ...] = ("plain", "proximal", "corrected")
    backbones: tuple[str, ...] = (DEFAULT_BACKBONE,)
    max_memory_gb: PositiveFloat = 16.0
    max_cache_gb: PositiveFloat = 100.0
    max_epochs: PositiveInt = 100
    max_request_hours: PositiveFloat = 4.0

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if (self.privacy == "none") != (self.epsilon is None):
            raise ValueError(
                "Give a total epsilon if privacy is patient or slice, and none otherwise"
            )
        return self

    def allows_validation(self, patient_count: int) -> bool:
        """Return whether metrics of `patient_count` validation patients may be shared."""
        return self.share_validation and patient_count >= self.fewest_validation_patients

    def format_toml(self) -> str:
        """Return the content of policy.toml, with a comment on each key."""
        budget = "# epsilon = 8.0" if self.epsilon is None else f"epsilon = {self.epsilon}"
        return f"""\
# What this hospital allows. It is read for every request, and the hub cannot change it.
format = {self.format}

# "patient" or "slice": train only with differential privacy for that unit. "none": any run.
privacy = "{self.privacy}"
# With privacy: the budget over all runs. `fedmaf site check` shows how much is spent.
{budget}
delta = {self.delta}

# Whether the hub gets histograms of validation scores, and the training accuracy.
# Differential privacy does not cover validation patients.
share_validation = {json.dumps(self.share_validation)}
# Whether it gets a model's metrics on the test patients, who are not covered either.
share_test_metrics = {json.dumps(self.share_test_metrics)}
# Whether it gets counts, prevalences and an intensity histogram. Only with privacy = "none".
share_statistics = {json.dumps(self.share_statistics)}

# With fewer training patients, every request is declined.
fewest_patients = {self.fewest_patients}
# With fewer validation or test patients, their metrics are not shared.
fewest_validation_patients = {self.fewest_validation_patients}
# In statistics and test metrics, a value that rests on fewer patients is suppressed.
min_cell_patients = {self.min_cell_patients}

# Whether to accept runs without secure aggregation, in which the hub sees this site's update.
allow_unmasked = {json.dumps(self.allow_unmasked)}
# With secure aggregation: the fewest sites in a sum, and this site's largest share of its weight.
min_sites = {self.min_sites}
max_weight_share = {self.max_weight_share}

# The client sides of methods that may run here. Also built in: fedbn, ditto, moon and fedamp.
# For an algorithm that your staff installed, add its "MODULE.CLASS".
client_algorithms = {json.dumps(self.client_algorithms)}

# The timm networks that may run here. The memory estimate is for the default one, so check that
# another fits before you add it.
backbones = {json.dumps(self.backbones)}

# A run is declined if its estimated memory, its cache or its epochs per round exceed these.
max_memory_gb = {self.max_memory_gb}
max_cache_gb = {self.max_cache_gb}
max_epochs = {self.max_epochs}
# Work on one request is aborted after this time.
max_request_hours = {self.max_request_hours}
"""

    def __str__(self) -> str:
        privacy = (
            "differential privacy is not required"
            if self.epsilon is None
            else f"privacy for each {self.privacy} is required, with a budget of ε = "
            f"{self.epsilon:g}"
        )
        sharing = "shared" if self.share_validation else "not shared"
        masking = "not required" if self.allow_unmasked else "required"
        return (
            f"{privacy}; secure aggregation is {masking}; "
            f"validation metrics are {sharing}; at least {self.fewest_patients} patients"
        )
