"""A site's side of the protocol. Each step checks the server's message before it reveals more."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedmaf_flwr.privacy.secure_aggregation.messages import (
    UPDATE_GROUP,
    Advertisement,
    BinaryModel,
    Key,
    Limits,
    MaskInputRequest,
    ProtocolError,
    ShareKeysRequest,
    SignSurvivorsRequest,
    StepReply,
    UnmaskRequest,
    Weights,
)
from fedmaf_flwr.privacy.secure_aggregation.primitives import (
    SECRET_BYTES,
    SHARE_BYTES,
    RingArray,
    agree_key,
    apply_mask,
    apply_pairwise_mask,
    derive_public_key,
    split_secret,
)

_SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA384())
_NONCE = bytes(12)  # Each key is derived for one message, and GCM-SIV tolerates reuse anyway.


class Session(BinaryModel):
    """A site's secrets for one masked sum, and what it has committed to so far.

    The caller stores it before each reply leaves, so that a restart cannot undo a commitment.
    """

    site: str
    encryption_key: Key
    mask_key: Key
    self_mask_seed: Key  # The paper's b.
    advertisement: Advertisement
    view: ShareKeysRequest | None = None
    ciphertexts: dict[str, bytes] | None = None
    # By owner: the share of its mask key, followed by the share of its self-mask seed.
    shares: dict[str, bytes] | None = None
    peers: frozenset[str] | None = None  # U₂, which includes this site.
    survivors: frozenset[str] | None = None


def serialize_identity(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return `key` as it appears in an advertisement."""
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


@dataclass(frozen=True)
class Participant:
    """A site's long-term key, the keys of the peers that it has pinned, and its limits."""

    identity_key: ec.EllipticCurvePrivateKey
    peer_keys: Collection[ec.EllipticCurvePublicKey]
    limits: Limits

    def advertise_keys(
        self,
        site: str,
        context: bytes,
        instruction: bytes,
        groups: Sequence[str],
        pinned_weights: Weights | None,
    ) -> Session:
        """Step 0: start a session with new keys, as `site`, for the sum that `context` identifies.

        The site has trained `groups` under `instruction`. `pinned_weights` are those of an earlier
        sum in `context`.
        """
        encryption_key, mask_key, seed = (secrets.token_bytes(SECRET_BYTES) for _ in range(3))
        advertisement = Advertisement(
            context=context,
            instruction=instruction,
            identity=serialize_identity(self.identity_key.public_key()),
            encryption_key=derive_public_key(encryption_key),
            mask_key=derive_public_key(mask_key),
            groups=tuple(groups),
            limits=self.limits,
            pinned_weights=pinned_weights,
        )
        signature = self._sign_content(advertisement.serialize_for_signing(site))
        return Session(
            site=site,
            encryption_key=encryption_key,
            mask_key=mask_key,
            self_mask_seed=seed,
            advertisement=advertisement.model_copy(update={"signature": signature}),
        )

    def share_keys(self, session: Session, view: ShareKeysRequest) -> tuple[Session, StepReply]:
        """Step 1: verify the peers in `view`, and encrypt shares of the secrets of `session`."""
        if session.view and session.ciphertexts is not None:
            _require_condition(session.view.digest == view.digest, "the list of sites has changed")
            return session, StepReply(ciphertexts=session.ciphertexts)
        self._verify_advertisements(session, view)
        adverts = view.advertisements.values()
        instructions = {advert.instruction for advert in adverts if UPDATE_GROUP in advert.groups}
        _require_condition(len(instructions) <= 1, "the sites received different instructions")
        view.check_sites(view.advertisements)
        key_shares, seed_shares = (
            split_secret(secret, view.threshold, view.share_indices.values())
            for secret in (session.mask_key, session.self_mask_seed)
        )
        shares = {
            site: key_shares[index] + seed_shares[index]
            for site, index in view.share_indices.items()
        }
        ciphertexts = {
            peer: _create_cipher(session, view, session.site, peer).encrypt(_NONCE, share, None)
            for peer, share in shares.items()
            if peer != session.site
        }
        own_share = {session.site: shares[session.site]}
        changes = {"view": view, "ciphertexts": ciphertexts, "shares": own_share}
        return session.model_copy(update=changes), StepReply(ciphertexts=ciphertexts)

    def mask_input(
        self, session: Session, request: MaskInputRequest, arrays: Sequence[RingArray]
    ) -> Session:
        """Step 2: mask `arrays` in place, for the peers in `request`.

        `arrays` must be the same whenever this is called for `session`.
        """
        view, peers = _get_view(session), frozenset({session.site, *request.ciphertexts})
        # Two maskings of one input with different peers would reveal the masks that differ.
        _require_condition(session.peers in (None, peers), "the list of sites has changed")
        view.check_sites(peers)
        shares = dict(session.shares or {})
        for peer, ciphertext in request.ciphertexts.items():
            try:
                cipher = _create_cipher(session, view, peer, session.site)
                shares[peer] = cipher.decrypt(_NONCE, ciphertext, None)
            except InvalidTag:
                raise ProtocolError(
                    "masking protocol", f"site {peer!r} saw other keys or weights"
                ) from None
        apply_mask(arrays, session.self_mask_seed)
        for peer in peers - {session.site}:
            peer_key = view.advertisements[peer].mask_key
            apply_pairwise_mask(arrays, session.site, session.mask_key, peer, peer_key)
        return session.model_copy(update={"peers": peers, "shares": shares})

    def sign_survivors(
        self, session: Session, request: SignSurvivorsRequest
    ) -> tuple[Session, StepReply]:
        """Step 3: commit `session` to the survivors in `request`, if their sum may be revealed."""
        view, survivors = _get_view(session), request.survivors
        _require_condition(
            session.site in survivors and survivors <= (session.peers or frozenset()),
            "the survivors are not among the sites that masked an input",
        )
        _require_condition(session.survivors in (None, survivors), "the survivors have changed")
        view.check_sites(survivors)
        for site in survivors:
            pinned_weights = view.advertisements[site].pinned_weights
            if view.weights and pinned_weights not in (None, view.select_weights(survivors)):
                raise ProtocolError("repeated sum", "this round was summed with other weights")
        signature = self._sign_content(_serialize_survivors(view, survivors))
        return session.model_copy(update={"survivors": survivors}), StepReply(signature=signature)

    def reveal_shares(self, session: Session, request: UnmaskRequest) -> StepReply:
        """Step 4: reveal one share per site, once `request` shows that the sites agree.

        It is of the self-mask seed of each survivor of `session`, and the mask key of the others.
        """
        view, survivors = _get_view(session), session.survivors or frozenset()
        _require_condition(
            request.signatures.keys() <= survivors and len(request.signatures) >= view.threshold,
            "too few survivors have signed the list of survivors",
        )
        content = _serialize_survivors(view, survivors)
        for site, signature in request.signatures.items():
            _require_condition(
                self._verify_signature(view.advertisements[site].identity, signature, content),
                f"site {site!r} did not sign this survivor list",
            )
        return StepReply(
            shares={
                site: share[SHARE_BYTES:] if site in survivors else share[:SHARE_BYTES]
                for site, share in (session.shares or {}).items()
            }
        )

    def _verify_advertisements(self, session: Session, view: ShareKeysRequest) -> None:
        if view.advertisements.get(session.site) != session.advertisement:
            raise ProtocolError("peer key", "this site's own keys were replaced")
        public_keys = set[bytes]()
        for site, advertisement in view.advertisements.items():
            content = advertisement.serialize_for_signing(site)
            if not self._verify_signature(advertisement.identity, advertisement.signature, content):
                raise ProtocolError("peer key", f"no pinned key signed the keys of site {site!r}")
            _require_condition(
                advertisement.context == session.advertisement.context,
                f"site {site!r} was sent another model or another round",
            )
            public_keys |= {
                advertisement.identity,
                advertisement.encryption_key,
                advertisement.mask_key,
            }
        if len(public_keys) < 3 * len(view.advertisements):
            raise ProtocolError("peer key", "two sites have the same key")

    def _sign_content(self, content: bytes) -> bytes:
        return self.identity_key.sign(content, _SIGNATURE_ALGORITHM)

    def _verify_signature(self, identity: bytes, signature: bytes, content: bytes) -> bool:
        for key in (self.identity_key.public_key(), *self.peer_keys):
            if serialize_identity(key) == identity:
                try:
                    key.verify(signature, content, _SIGNATURE_ALGORITHM)
                except InvalidSignature:
                    return False
                return True
        return False


def _require_condition(condition: bool, problem: str) -> None:
    if not condition:
        raise ProtocolError("masking protocol", problem)


def _get_view(session: Session) -> ShareKeysRequest:
    if session.view is None:
        raise ProtocolError("masking protocol", "the keys have not been shared")
    return session.view


def _create_cipher(
    session: Session, view: ShareKeysRequest, sender: str, recipient: str
) -> AESGCMSIV:
    peer = recipient if sender == session.site else sender
    purpose = b"shares" + view.digest + repr((sender, recipient)).encode()
    peer_key = view.advertisements[peer].encryption_key
    return AESGCMSIV(agree_key(session.encryption_key, peer_key, purpose))


def _serialize_survivors(view: ShareKeysRequest, survivors: Collection[str]) -> bytes:
    return b"fedmaf survivors\n" + view.digest + repr(sorted(survivors)).encode()
