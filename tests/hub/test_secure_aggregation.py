"""Sites with the default policy and pinned keys, under an honest hub and under dishonest ones."""

import json

import pytest
from deployment_fixture import SITES

from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.federation import protocol

pytestmark = pytest.mark.slow
MASKED = "secure_aggregation=true"


@pytest.fixture(autouse=True)
def require_masking(grid):
    for name in SITES:
        grid.deployment.set_policy(name, allow_unmasked=False)


def test_run_on_hub_default_sites_accept_only_masked_run(grid):
    with pytest.raises(InputError, match="allow_unmasked = true"):
        grid.run_training(name="plain")
    summary = grid.run_training(MASKED)
    assert summary["validation"]["stage1"]
    assert "validation_by_site" not in summary


def replace_peer_key(site, step):
    if step["step"] == "share_keys":
        peer = next(name for name in SITES if name != site)
        advertisement = step["advertisements"][peer]
        advertisement["mask_key"] = advertisement["encryption_key"]


def zero_other_weights(site, step):
    if step["step"] == "share_keys":
        step["weights"] = {group: {site: 1.0} for group in step["weights"]}


def claim_dropouts(site, step):
    if step["step"] == "sign_survivors":
        step["survivors"] = [site]


@pytest.mark.parametrize(
    ("edit_step", "reason"),
    [
        (replace_peer_key, "not signed by a key that it has pinned"),
        (zero_other_weights, "the weights would expose"),
        (claim_dropouts, "fewer sites than min_sites"),
    ],
)
def test_site_dishonest_hub_refuses_and_reveals_no_share(grid, edit_step, reason):
    replies = []

    def edit_request(site, message, call_site):
        request = json.loads(protocol.get_json(message))
        if step := (request["masking"] or {}).get("step"):
            edit_step(site, step)
            message.content["text"]["json"] = json.dumps(request)
        replies.append(call_site(message))
        return replies[-1]

    grid.intercept = edit_request
    with pytest.raises(RunError, match=reason):
        grid.run_training(MASKED)
    assert [reply.has_error() for reply in replies[-3:]] == [True] * 3
    assert not any('"shares"' in protocol.get_json(reply) for reply in replies[:-3])


def test_site_summary_requested_from_one_site_only_is_refused(grid):
    """The other sites would add zeros, so the sum would be one site's gradient."""

    def remove_summaries(site, message, call_site):
        request = json.loads(protocol.get_json(message))
        if site != SITES[0]:
            message.content["text"]["json"] = json.dumps(request | {"summaries": {}})
        return call_site(message)

    grid.intercept = remove_summaries
    with pytest.raises(RunError, match="a step of secure aggregation is inconsistent"):
        grid.run_training(MASKED, "strategy=scaffold")
