import json
import uuid

import pytest
from deployment_fixture import DeploymentFixture
from flwr.app import Context, RecordDict

from clients.app import app
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request
from fedmaf_flwr.networking.rejection import describe_rejection
from fedmaf_flwr.networking.run_parameters import (
    PrivacyBudget,
    RunParameters,
    compute_layout_digest,
)
from fedmaf_flwr.orchestration.lifecycle import create_initial_checkpoint
from fedmaf_flwr.site.directory import SITE_DIRECTORY_KEY


@pytest.fixture
def deployment(tmp_path):
    return DeploymentFixture(tmp_path, sites=("north",))


@pytest.fixture(scope="package")
def head_config():
    """Private training of the linear head, with ε = 3.9 after one round and 5.4 after two."""
    config = load_config(["recipe=demo", "privacy=patient"])
    return config, create_initial_checkpoint(config)


@pytest.fixture
def send_request(deployment, head_config):
    """Return a function that calls a site's ClientApp as a hub that obeys no rule could."""
    config, checkpoint = head_config

    def call_site(kind="train", site="north", mechanism=(), parameters=(), edit=None, **fields):
        """Return the reply's JSON, or the reason of its rejection."""
        noise = {"unit": "patient", "sample_rate": 0.5, "steps": 1, "clip": 1, "sigma": 1}
        privacy = None if mechanism is None else noise | dict(mechanism)
        request = Request(
            site=site,
            seed=0,
            recipe=config.site_recipe.model_dump() | {"privacy": privacy},
            seconds_allowed=600,
            **{"round": 1, "rule": "plain" if kind == "train" else None} | fields,
        )
        arrays = {"model": protocol.encode_array(checkpoint.model)}
        message = OutgoingRequest(request, arrays, kind).build_message()
        defaults = {
            "run": uuid.uuid4().hex,
            "model": compute_layout_digest(checkpoint.progress.layout),
            "budget": PrivacyBudget(epsilon=1000, delta=1e-5, steps=0),
            "declared": None,
        }
        RunParameters.model_construct(**defaults | dict(parameters)).attach_to_message(message)
        if edit:
            edit(message.content)
        node_config = {SITE_DIRECTORY_KEY: str(deployment.root / site)}
        reply = app(message, Context(1, 1, node_config, RecordDict(), {}))
        if not reply.has_error():
            return json.loads(protocol.get_json(reply))
        if reply.error.code == protocol.SITE_TIMED_OUT:
            return "timed out"
        assert reply.error.code == protocol.SITE_REJECTED, "the site raised an error"
        return describe_rejection(reply.error)

    return call_site
