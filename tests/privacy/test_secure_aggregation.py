"""The protocol alone: honest sites, sites that drop out, and a server that deviates."""

from itertools import combinations

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from fedmaf_flwr.privacy.secure_aggregation import primitives
from fedmaf_flwr.privacy.secure_aggregation.aggregator import compute_masked_sum
from fedmaf_flwr.privacy.secure_aggregation.messages import (
    UPDATE_GROUP,
    Limits,
    MaskInputRequest,
    ProtocolError,
    ShareKeysRequest,
    SignSurvivorsRequest,
    StepReply,
    UnmaskRequest,
)
from fedmaf_flwr.privacy.secure_aggregation.participant import Participant, Session

CONTEXT = INSTRUCTION = bytes(32)
STEPS = ("share_keys", "mask_input", "sign_survivors", "unmask")


class SiteGroup:
    """Honest sites, each of which restores its session from JSON before every step."""

    def __init__(self, names="abcd", stops_at=None):
        keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in names}
        roster = [key.public_key() for key in keys.values()]
        self.participants = {name: Participant(key, roster, Limits()) for name, key in keys.items()}
        rng = np.random.default_rng(0)
        self.inputs = {name: rng.integers(1000, size=70_000, dtype=np.uint32) for name in names}
        self.stops_at, self.masked, self.sessions = stops_at or {}, {}, {}
        for name in names:
            self.advertise_keys(name)

    def advertise_keys(self, name, context=CONTEXT, groups=(UPDATE_GROUP,), pinned_weights=None):
        self.sessions[name] = self.participants[name].advertise_keys(
            name, context, INSTRUCTION, groups, pinned_weights
        )

    def build_view(self, weights=None, **replacements):
        advertisements = {name: session.advertisement for name, session in self.sessions.items()}
        weights = weights or {UPDATE_GROUP: dict.fromkeys(self.sessions, 1 / len(self.sessions))}
        return ShareKeysRequest(advertisements=advertisements | replacements, weights=weights)

    def run_step(self, name, request):
        participant, reply, arrays = self.participants[name], StepReply(), []
        session = Session.model_validate_json(self.sessions[name].model_dump_json())
        request = type(request).model_validate_json(request.model_dump_json())
        if request.step == "mask_input":
            arrays = [self.inputs[name].copy()]
            session, self.masked[name] = participant.mask_input(session, request, arrays), arrays[0]
        elif request.step == "unmask":
            reply = participant.reveal_shares(session, request)
        else:
            session, reply = getattr(participant, request.step)(session, request)
        self.sessions[name] = session
        return reply, arrays

    def send_step(self, requests):
        return {
            name: self.run_step(name, request)
            for name, request in requests.items()
            if self.stops_at.get(name) != request.step
        }

    def mask_inputs(self, view=None):
        replies = self.send_step(dict.fromkeys(self.sessions, view or self.build_view()))
        for name in self.sessions:
            ciphertexts = {
                peer: replies[peer][0].ciphertexts[name] for peer in replies.keys() - {name}
            }
            self.run_step(name, MaskInputRequest(ciphertexts=ciphertexts))

    def sign_survivors(self, name, survivors):
        return self.run_step(name, SignSurvivorsRequest(survivors=set(survivors)))[0].signature


def test_compute_masked_sum_all_sites_is_exact_and_hides_each_input():
    sites = SiteGroup()
    (total,) = compute_masked_sum(sites.build_view(), sites.send_step).arrays
    assert np.array_equal(total, sum(sites.inputs.values()))
    for name, masked in sites.masked.items():
        assert abs(np.corrcoef(masked, sites.inputs[name])[0, 1]) < 0.025
        assert stats.kstest(masked / 2**32, "uniform").statistic < 0.015


@pytest.mark.parametrize("step", STEPS)
def test_compute_masked_sum_dropout_at_each_step_sums_survivors(step):
    sites = SiteGroup(stops_at={"b": step})
    total = compute_masked_sum(sites.build_view(), sites.send_step)
    expected_survivors = set("acd" if step in STEPS[:2] else "abcd")
    assert total.survivors == expected_survivors
    assert np.array_equal(total.arrays[0], sum(sites.inputs[name] for name in expected_survivors))


@pytest.mark.parametrize("step", STEPS)
def test_compute_masked_sum_dropouts_past_threshold_raise(step):
    sites = SiteGroup(stops_at={"a": step, "b": step})
    with pytest.raises(ProtocolError, match="unmasking needs 3"):
        compute_masked_sum(sites.build_view(), sites.send_step)


def test_advertise_keys_repeated_round_uses_new_masks():
    sites = SiteGroup()
    sites.mask_inputs()
    first = sites.masked["a"]
    for name in sites.sessions:
        sites.advertise_keys(name)
    sites.mask_inputs()
    assert np.mean(first == sites.masked["a"]) < 1e-3


@pytest.mark.parametrize("field", ["mask_key", "encryption_key"])
def test_share_keys_substituted_key_is_refused(field):
    sites = SiteGroup()
    substitute = {field: primitives.derive_public_key(bytes(range(32)))}
    view = sites.build_view(b=sites.sessions["b"].advertisement.model_copy(update=substitute))
    with pytest.raises(ProtocolError, match="no pinned key signed the keys of site 'b'"):
        sites.run_step("a", view)


def test_share_keys_site_outside_roster_is_refused():
    sites = SiteGroup()
    view = sites.build_view(b=SiteGroup().sessions["b"].advertisement)
    with pytest.raises(ProtocolError, match="no pinned key"):
        sites.run_step("a", view)


def test_share_keys_one_identity_under_two_names_is_refused():
    sites = SiteGroup()
    sites.participants["c"] = sites.participants["b"]
    sites.advertise_keys("c")
    with pytest.raises(ProtocolError, match="the same key"):
        sites.run_step("a", sites.build_view())


def test_share_keys_peer_with_other_model_is_refused():
    sites = SiteGroup()
    sites.advertise_keys("b", context=bytes(range(32)))
    with pytest.raises(ProtocolError, match="another model"):
        sites.run_step("a", sites.build_view())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 0, 0, 0], "only 1 sites have a positive"),
        ([0.5, 0.5, 0, 0], "only 2 sites have a positive"),
        ([0.997, 0.001, 0.001, 0.001], "has 100% of the image weight"),
        ([0.5, 0.5, 0.5, 0.5], "add up to more than 1"),
    ],
)
@pytest.mark.parametrize("name", ["a", "d"])
def test_share_keys_isolating_weights_are_refused_by_every_site(name, weights, message):
    sites = SiteGroup()
    view = sites.build_view({"image": dict(zip("abcd", weights, strict=True))})
    with pytest.raises(ProtocolError, match=message):
        sites.run_step(name, view)


def test_check_sites_group_with_one_holder_is_allowed_and_with_three_is_not():
    sites, weights = SiteGroup(), {"decoder": {"a": 1.0}}
    sites.advertise_keys("a", groups=(UPDATE_GROUP, "decoder"))
    assert sites.run_step("d", sites.build_view(weights))[0].ciphertexts.keys() == set("abc")
    for name in "bc":
        sites.advertise_keys(name, groups=(UPDATE_GROUP, "decoder"))
    with pytest.raises(ProtocolError, match="only 1 sites have a positive decoder weight"):
        sites.run_step("a", sites.build_view(weights))


def test_share_keys_two_sites_are_refused():
    sites = SiteGroup("ab")
    with pytest.raises(ProtocolError, match="min_sites of site a is 3"):
        sites.run_step("a", sites.build_view())


def test_mask_input_peer_that_saw_other_weights_is_refused():
    sites = SiteGroup("abc")
    views = {"c": sites.build_view({UPDATE_GROUP: {"a": 0.8, "b": 0.1, "c": 0.1}})}
    replies = sites.send_step(dict.fromkeys("ab", sites.build_view()) | views)
    ciphertexts = {peer: replies[peer][0].ciphertexts["a"] for peer in "bc"}
    with pytest.raises(ProtocolError, match="'c' saw other keys or weights"):
        sites.run_step("a", MaskInputRequest(ciphertexts=ciphertexts))


def test_mask_input_second_request_with_other_peers_is_refused():
    sites = SiteGroup()
    sites.mask_inputs()
    ciphertexts = {peer: sites.sessions[peer].ciphertexts["a"] for peer in "bc"}
    with pytest.raises(ProtocolError, match="list of sites has changed"):
        sites.run_step("a", MaskInputRequest(ciphertexts=ciphertexts))


def test_sign_survivors_claimed_dropouts_that_isolate_site_are_refused():
    sites = SiteGroup()
    sites.mask_inputs(sites.build_view({"image": {"a": 0.5, "b": 0.48, "c": 0.01, "d": 0.01}}))
    with pytest.raises(ProtocolError, match="1 of 4 sites remain"):
        sites.sign_survivors("a", "a")
    with pytest.raises(ProtocolError, match="site a has 96%"):
        sites.sign_survivors("c", "acd")


def test_reveal_shares_different_survivor_lists_are_refused():
    sites = SiteGroup()
    sites.mask_inputs()
    signatures = {name: sites.sign_survivors(name, "abcd") for name in "ab"}
    signatures["c"] = sites.sign_survivors("c", "abc")
    with pytest.raises(ProtocolError, match="survivors have changed"):
        sites.sign_survivors("a", "abc")
    with pytest.raises(ProtocolError, match="'c' did not sign this survivor list"):
        sites.run_step("a", UnmaskRequest(signatures=signatures))
    with pytest.raises(ProtocolError, match="too few survivors have signed"):
        sites.run_step("a", UnmaskRequest(signatures={"a": signatures["a"]}))


def test_reveal_shares_site_declared_dropped_keeps_its_self_mask_secret():
    sites = SiteGroup()
    sites.mask_inputs()
    request = UnmaskRequest(signatures={name: sites.sign_survivors(name, "abc") for name in "abc"})
    shares = {index: sites.run_step(name, request)[0].shares for index, name in enumerate("abc", 1)}
    for name, session in sites.sessions.items():
        secret = primitives.reconstruct_secret({index: shares[index][name] for index in shares})
        assert secret == (session.mask_key if name == "d" else session.self_mask_seed)
    with pytest.raises(ProtocolError, match="too few survivors have signed"):
        sites.run_step("d", request)


def test_sign_survivors_round_summed_before_with_other_sites_is_refused():
    sites = SiteGroup()
    sites.advertise_keys("b", pinned_weights={UPDATE_GROUP: dict.fromkeys("abc", 0.25)})
    sites.mask_inputs()
    with pytest.raises(ProtocolError, match="summed with other weights"):
        sites.sign_survivors("a", "abcd")
    assert sites.sign_survivors("a", "abc")


def test_split_secret_threshold_shares_reconstruct_and_fewer_do_not():
    secret = bytes(range(32))
    shares = primitives.split_secret(secret, 3, range(1, 6))
    for subset in combinations(shares.items(), 3):
        assert primitives.reconstruct_secret(dict(subset)) == secret
    for subset in combinations(shares.items(), 2):
        with pytest.raises(ValueError, match="inconsistent"):
            primitives.reconstruct_secret(dict(subset))


def test_apply_mask_several_arrays_continue_one_key_stream():
    arrays, seed = [np.zeros(100_001, "<u4"), np.zeros(7, "<u8")], bytes(range(32))
    primitives.apply_mask(arrays, seed)
    masks = b"".join(array.tobytes() for array in arrays)
    encryptor = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    assert masks == encryptor.update(bytes(len(masks)))


@pytest.mark.parametrize("encoding", [primitives.FixedPoint(32, 4), primitives.FixedPoint(64, 31)])
def test_fixed_point_weighted_sum_at_limit_does_not_wrap(encoding):
    values = np.array([encoding.limit, -encoding.limit, 0.1, -1e-5])
    total = sum(encoding.encode_values(values, 1 / 7) for _ in range(7))
    assert encoding.decode_values(total) == pytest.approx(
        values, rel=1e-15, abs=3.5 * encoding.step
    )


@pytest.mark.parametrize("value", [16.0, -16.0, np.nan, np.inf])
def test_fixed_point_value_out_of_range_raises(value):
    with pytest.raises(OverflowError):
        primitives.FixedPoint(32, 4).encode_values(np.array([0, value]), 0.001)
