"""The protocol's messages, and the rules for who may be in a sum, which both sides apply."""

import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.privacy.secure_aggregation.primitives import SECRET_BYTES, SHARE_BYTES

MIN_SITES = 3  # With two, each site could subtract its own update from the sum.
MAX_WEIGHT_SHARE = 0.9
MAX_SITES = 1000
UPDATE_GROUP = "update"  # The weight group to which every site that trained contributes.

Key = Annotated[bytes, Field(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
Share = Annotated[bytes, Field(min_length=SHARE_BYTES, max_length=SHARE_BYTES)]
Token = Annotated[bytes, Field(max_length=256)]  # A signature, a ciphertext or an identity key.
# For each group of tensors, each site's weight. A site that is absent has weight 0.
Weights = dict[str, dict[str, Annotated[float, Field(ge=0, le=1)]]]
Violation = Literal["peer key", "few sites", "weights", "repeated sum", "masking protocol"]


class ProtocolError(Exception):
    """A step that must be refused. `violation` is its kind, and the text has the details."""

    def __init__(self, violation: Violation, text: str) -> None:
        super().__init__(text)
        self.violation = violation


class BinaryModel(FrozenModel):
    """A model whose bytes are Base64 in JSON."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Limits(FrozenModel):
    """What a site requires of any sum that includes it. Its peers enforce these too."""

    min_sites: Annotated[int, Field(ge=1)] = MIN_SITES
    max_weight_share: Annotated[float, Field(gt=0, le=1)] = MAX_WEIGHT_SHARE


class Advertisement(BinaryModel):
    """Step 0: a site's public keys for one session, signed with its long-term identity key."""

    context: Key  # A hash of the seed, recipe, round and model, which all sites must share.
    instruction: Key  # A hash of the client algorithm, which all training sites must share.
    identity: Token
    encryption_key: Key  # The paper's c^PK.
    mask_key: Key  # The paper's s^PK.
    groups: Annotated[tuple[str, ...], Field(max_length=64)]  # Those that its data trained.
    limits: Limits
    # The weights with which the site has already helped to unmask a sum in this context.
    pinned_weights: Weights | None
    signature: Token = b""

    def serialize_for_signing(self, site: str) -> bytes:
        """Return the bytes that `site` signs."""
        content = self.model_dump_json(exclude={"signature"})
        return f"fedmaf advertisement\n{site!r}\n{content}".encode()


class ShareKeysRequest(BinaryModel):
    """Step 1: the sites in the session (U₁) and their weights."""

    step: Literal["share_keys"] = "share_keys"
    advertisements: Annotated[dict[str, Advertisement], Field(max_length=MAX_SITES)]
    weights: Weights  # Empty if the updates are not summed.
    # What else is summed. These are fixed here, since a mask must cover only one encoding.
    summaries: Annotated[tuple[str, ...], Field(max_length=4)] = ()
    count_bits: Literal[0, 16, 32] = 0  # The width of the histograms' counts, or 0 for none.

    @cached_property
    def digest(self) -> bytes:
        """Binds every later ciphertext and signature to this view of the session."""
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    @cached_property
    def share_indices(self) -> dict[str, int]:
        return {site: index for index, site in enumerate(sorted(self.advertisements), start=1)}

    @property
    def threshold(self) -> int:
        """The paper's t for a server that colludes with fewer than a third of the sites."""
        return 2 * len(self.advertisements) // 3 + 1

    def check_sites(self, sites: Collection[str]) -> None:
        """Raise ProtocolError unless a sum over `sites` hides each of their updates."""
        if not self.advertisements.keys() >= set(sites):
            raise ProtocolError("masking protocol", "a site did not advertise keys")
        if len(sites) < self.threshold:
            raise ProtocolError(
                "few sites",
                f"{len(sites)} of {len(self.advertisements)} sites remain, "
                f"and unmasking needs {self.threshold}",
            )
        advertisements = {site: self.advertisements[site] for site in sites}
        for group, weights in self.weights.items():
            if sum(weights.values()) > 1 + 1e-9:
                raise ProtocolError("weights", f"the {group} weights add up to more than 1")
            _check_group(group, weights, advertisements)

    def select_weights(self, sites: Collection[str]) -> Weights:
        """Return the weights of `sites` alone."""
        return {
            group: {site: weights.get(site, 0.0) for site in sorted(sites)}
            for group, weights in self.weights.items()
        }


class MaskInputRequest(BinaryModel):
    """Step 2: the shares that the other sites in U₂ encrypted for the recipient, by sender."""

    step: Literal["mask_input"] = "mask_input"
    ciphertexts: dict[str, Token]


class SignSurvivorsRequest(BinaryModel):
    """Step 3: the sites whose masked input arrived (U₃)."""

    step: Literal["sign_survivors"] = "sign_survivors"
    survivors: frozenset[str]


class UnmaskRequest(BinaryModel):
    """Step 4: the signatures of the sites in U₄ on the list of survivors."""

    step: Literal["unmask"] = "unmask"
    signatures: dict[str, Token]


StepRequest = ShareKeysRequest | MaskInputRequest | SignSurvivorsRequest | UnmaskRequest


class StepReply(BinaryModel):
    """A site's reply to steps 1, 3 or 4. The reply to step 2 is empty, and carries arrays."""

    ciphertexts: dict[str, Token] = Field(default_factory=dict)  # By recipient.
    signature: Token = b""
    # By owner: a share of a survivor's self-mask seed, or of a dropped site's mask key.
    shares: dict[str, Share] = Field(default_factory=dict)


def _check_group(
    group: str, weights: Mapping[str, float], advertisements: Mapping[str, Advertisement]
) -> None:
    """A site whose data trains `group` can be hidden only by other such sites."""
    trainers = [site for site, advert in advertisements.items() if UPDATE_GROUP in advert.groups]
    holders = [site for site in trainers if group in advertisements[site].groups]
    for site in trainers:
        if not weights.get(site):
            continue
        limits, peers = advertisements[site].limits, holders if site in holders else trainers
        positive = [weights[peer] for peer in peers if weights.get(peer)]
        if len(trainers) < limits.min_sites:
            raise ProtocolError(
                "few sites",
                f"{len(trainers)} sites trained; min_sites of site {site} is {limits.min_sites}",
            )
        if len(positive) < min(limits.min_sites, len(peers)):
            raise ProtocolError(
                "weights", f"only {len(positive)} sites have a positive {group} weight"
            )
        if len(peers) > 1 and (share := weights[site] / sum(positive)) > limits.max_weight_share:
            raise ProtocolError(
                "weights",
                f"site {site} has {share:.0%} of the {group} weight, "
                f"and its max_weight_share is {limits.max_weight_share:g}",
            )
