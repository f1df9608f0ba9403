"""The reasons for which a site declines a request. Only a reason's key is transmitted."""

import re
from typing import Self

from flwr.app import Error

from fedmaf_flwr.federation import protocol
from fedmaf_flwr.versions import get_package_version

REJECTION_REASONS = {
    "model": "its copy of fedmaf-flwr builds another model. Install the same release on both sides",
    "patient privacy": "its policy requires privacy=patient, with a finite ε",
    "slice privacy": "its policy requires privacy=slice, with a finite ε",
    "budget": "the run would exceed the total ε that its policy allows",
    "validation": "its policy shares no validation metrics",
    "test metrics": "share_test_metrics is false in its policy",
    "test patients": "it has too few test patients for its policy to share their metrics",
    "seen patients": "the model was trained, validated or calibrated on some of its test patients. "
    "`fedmaf site evaluate` scores the others",
    "statistics": "its policy has share_statistics = false, or requires differential privacy",
    "patients": "it has fewer training patients than its policy requires",
    "scan labels": "privacy=slice cannot train on its labels, which are by scan",
    "memory": "the run would exceed max_memory_gb in its policy. Lower train.batch_size or "
    "image_size",
    "epochs": "the run would exceed max_epochs in its policy. Lower train.epochs or privacy.steps",
    "cache": "the run would exceed max_cache_gb in its policy. Lower image_size",
    "backbone": "backbones in its policy does not list the run's backbone",
    "algorithm": "client_algorithms in its policy does not list the method's client algorithm",
    "algorithm privacy": "the method's client algorithm would void its privacy guarantee",
    "state": "the state that it saved in an earlier round is missing or damaged",
    "unmasked": "it requires secure_aggregation=true, unless its policy has allow_unmasked = true",
    "summaries": "the method's summaries are too large to leave unmasked. It needs "
    "secure_aggregation=false, and allow_unmasked = true in its policy",
    "few sites": "the sum would have fewer sites than min_sites in its policy",
    "roster": "it has pinned too few of its peers' keys. Send it the file of `fedmaf hub roster`, "
    "for `fedmaf site pin`",
    "peer key": "a peer's keys are not signed by a key that it has pinned with `fedmaf site pin`",
    "weights": "the weights would expose a site's update, by min_sites or max_weight_share",
    "repeated sum": "this round was summed before with other sites or weights",
    "masking protocol": "a step of secure aggregation is inconsistent, as its log explains",
    "range": "its update is not finite, or too large for the fixed-point encoding",
    "data": "a scan, or its sharing of metrics, has changed since the run began",
    "policy": "its policy or its ledger cannot be read",
    "request": "the request is malformed",
}
_VERSION_REASON = re.compile(r"version ([0-9][0-9a-z.+]{0,30})")


class RequestRejectedError(Exception):
    """Raised at a site. `reason` is a key of REJECTION_REASONS."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            REJECTION_REASONS.get(reason, "the hub has another version of fedmaf-flwr")
        )
        self.error = Error(protocol.SITE_REJECTED, reason)

    @classmethod
    def from_version_mismatch(cls) -> Self:
        """Return the rejection that reports this site's version to the hub."""
        return cls(f"version {get_package_version()}")


def describe_rejection(error: Error) -> str:
    """Return the hub's text for a site's `error`. Of the site's text, only a version is quoted."""
    reason = error.reason or ""
    if match := _VERSION_REASON.fullmatch(reason):
        return f"declined: it has fedmaf-flwr {match[1]}, and the hub {get_package_version()}"
    return f"declined: {REJECTION_REASONS.get(reason, 'it gave no known reason')}"
