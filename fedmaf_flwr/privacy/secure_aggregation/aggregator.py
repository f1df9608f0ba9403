"""The server's side of the protocol: four exchanges that end with the sum of the inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fedmaf_flwr.privacy.secure_aggregation.messages import (
    MaskInputRequest,
    ProtocolError,
    ShareKeysRequest,
    SignSurvivorsRequest,
    StepReply,
    StepRequest,
    UnmaskRequest,
)
from fedmaf_flwr.privacy.secure_aggregation.primitives import (
    RingArray,
    apply_mask,
    apply_pairwise_mask,
    derive_public_key,
    reconstruct_secret,
)

# Sends each site its request. Returns the reply and the arrays of each site that answered.
SendStep = Callable[
    [Mapping[str, StepRequest]], Mapping[str, tuple[StepReply, Sequence[RingArray]]]
]


@dataclass(frozen=True)
class MaskedSum:
    """The sum of the inputs of `survivors`."""

    arrays: Sequence[RingArray]
    survivors: frozenset[str]


def compute_masked_sum(view: ShareKeysRequest, send_step: SendStep) -> MaskedSum:
    """Run steps 1 to 4 with the sites in `view`, which `send_step` reaches.

    Raises ProtocolError if the sites that remain are too few, or their weights unsafe.
    """
    view.check_sites(view.advertisements)
    ciphertexts = {
        site: reply.ciphertexts
        for site, (reply, _) in send_step(dict.fromkeys(view.advertisements, view)).items()
        if reply.ciphertexts.keys() == view.advertisements.keys() - {site}
    }
    view.check_sites(ciphertexts)
    total = _collect_inputs(ciphertexts, send_step)
    survivors = total.survivors
    view.check_sites(survivors)

    replies = send_step(dict.fromkeys(sorted(survivors), SignSurvivorsRequest(survivors=survivors)))
    signatures = {site: reply.signature for site, (reply, _) in replies.items()}
    _check_threshold(view, len(signatures))
    replies = send_step(dict.fromkeys(signatures, UnmaskRequest(signatures=signatures)))
    shares = {
        view.share_indices[site]: reply.shares
        for site, (reply, _) in replies.items()
        if reply.shares.keys() == ciphertexts.keys()
    }
    _check_threshold(view, len(shares))
    for site in ciphertexts:
        try:
            secret = reconstruct_secret({index: held[site] for index, held in shares.items()})
        except ValueError as error:
            raise ProtocolError("masking protocol", str(error)) from None
        _remove_masks(total, view, site, secret)
    return total


def _collect_inputs(
    ciphertexts: Mapping[str, Mapping[str, bytes]], send_step: SendStep
) -> MaskedSum:
    requests = {
        site: MaskInputRequest(
            ciphertexts={peer: sent[site] for peer, sent in ciphertexts.items() if peer != site}
        )
        for site in ciphertexts
    }
    replies, totals = send_step(requests), list[RingArray]()
    for _, arrays in replies.values():
        if not totals:
            totals = [array.copy() for array in arrays]
            continue
        for total, array in zip(totals, arrays, strict=True):
            total += array
    return MaskedSum(totals, frozenset(replies))


def _remove_masks(total: MaskedSum, view: ShareKeysRequest, site: str, secret: bytes) -> None:
    """`secret` is the self-mask seed of a surviving `site`, or the mask key of a dropped one."""
    if site in total.survivors:
        apply_mask(total.arrays, secret, subtract=True)
        return
    if derive_public_key(secret) != view.advertisements[site].mask_key:
        raise ProtocolError("masking protocol", f"site {site} shared another key than its own")
    for peer in total.survivors:  # Add what the dropped site would have, which cancels the peer's.
        apply_pairwise_mask(total.arrays, site, secret, peer, view.advertisements[peer].mask_key)


def _check_threshold(view: ShareKeysRequest, site_count: int) -> None:
    if site_count < view.threshold:
        raise ProtocolError(
            "few sites", f"{site_count} sites replied, and unmasking needs {view.threshold}"
        )
