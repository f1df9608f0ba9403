"""Slow, offline and removed sites, on the real SuperLink's state and without a network."""

import time

import numpy as np
import pytest
from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.protocol import OutgoingRequest, Request
from fedmaf_flwr.hub.transport import DeploymentTransport
from fedmaf_flwr.networking import flower
from fedmaf_flwr.networking.run_parameters import RunParameters
from fedmaf_flwr.server.transport import get_failure_reason


class TransportHarness:
    """`behaviours` maps each site to "replies", "truncates", "restarts" or "offline"."""

    def __init__(self, **behaviours):
        self.link, self.behaviours, self.received = flower.SuperLink(), behaviours, []
        self.link.set_admitted_keys({name: name.encode() for name in behaviours})
        self.grid = flower.SuperLinkGrid(self.link, lambda event: None, self._run_sites)
        parameters = RunParameters(run="0" * 32, model="", budget=None, declared=None)
        self.transport = DeploymentTransport(self.grid, lambda site: parameters)
        self.recipe = load_config(demo=True).site_recipe
        for name, behaviour in behaviours.items():
            if behaviour != "offline":
                self.connect_site(name)

    def connect_site(self, name):
        self.link.state.activate_node(self.link.get_site_nodes()[name].node, 30)

    def _run_sites(self):
        for name, node in self.link.get_site_nodes().items():
            for request in self.link.state.get_messages(dst_node_id=node.node, limit=1):
                self.link.state.acknowledge_messages([request.metadata.message_id])
                self.received.append(name)
                self._upload_reply(name, request)
                if self.behaviours[name] == "restarts":
                    self.behaviours[name] = "replies"
                    self.connect_site(name)

    def _upload_reply(self, name, request):
        state, run_id = self.link.state, self.grid.run.run_id
        array = protocol.encode_array(np.full(9, len(self.received), np.float32))
        reply = Message(protocol.build_content(name, {"model": array}), reply_to=request)
        tree, objects = flower._serialize_message(reply)
        session_id = state.start_session(run_id)
        _, object_ids = state.store_message_and_object_tree(reply, tree, session_id)
        for object_id in object_ids if self.behaviours[name] == "replies" else object_ids[1:]:
            state.store_object(run_id, session_id, object_id, objects[object_id].deflate())

    def send_requests(self, timeout):
        """Return the kind of failure of each site, which is empty after a reply."""
        requests = (
            Request(round=1, site=name, seed=0, recipe=self.recipe, seconds_allowed=timeout)
            for name in self.behaviours
        )
        exchanges = self.transport.send_requests(
            OutgoingRequest(request, {}, "train") for request in requests
        )
        return [get_failure_reason(exchange).partition(":")[0] for exchange in exchanges]


@pytest.fixture(autouse=True)
def restore_task_identity():
    yield
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def test_send_requests_truncated_reply_times_out_and_frees_objects():
    harness = TransportHarness(a="truncates", b="replies", c="offline")
    assert harness.send_requests(0.5) == ["timed out", "", "offline"]
    assert len(harness.link.state.object_store) == 0
    assert harness.link.state.pending_message_ids_by_dst == {}


def test_send_requests_site_reconnects_resends_request():
    harness = TransportHarness(a="restarts")
    assert harness.send_requests(30) == [""]
    assert harness.received == ["a", "a"]


def test_send_requests_site_still_offline_or_removed_skips_timeout():
    harness = TransportHarness(a="replies", b="offline", c="replies")
    harness.send_requests(0.2)
    harness.link.set_admitted_keys({"a": b"a", "b": b"b"})
    deadline = time.monotonic() + 60
    assert harness.send_requests(60) == ["", "offline", "removed"]
    assert time.monotonic() < deadline

    harness.behaviours["b"] = "replies"
    harness.connect_site("b")
    assert harness.send_requests(60) == ["", "", "removed"]
