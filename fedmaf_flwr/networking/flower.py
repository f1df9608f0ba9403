"""Every use of Flower's private API: an in-process SuperLink, its grid, and a site's client.

Flower's own programs are unsuitable. `flower-superlink` accepts code from anyone who reaches it.
`flower-supernode` fetches that code, opens a port, and cannot abort a cancelled task.
"""

import os
import ssl
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast, override

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2, run_pb2
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    NOOP_FEDERATION_ID,
    NodeStatus,
    TaskType,
)
from flwr.supercore.inflatable import inflatable_object, inflatable_protobuf_utils
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, inflate_object_from_contents
from flwr.supercore.object_store import NoObjectInStoreError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedmaf_flwr.federation import protocol
from fedmaf_flwr.networking.grid import HubGrid, NodeState
from fedmaf_flwr.server.events import EventListener

KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
VERSION_HEADER = "fedmaf-version"  # Set on every response to an admitted key.
MAX_OBJECT_BYTES = 8 * 2**20  # Flower splits an array into objects of 5 MiB.
MAX_CONTROL_BYTES = 8 * 2**10  # Any other request body. It can list MAX_OBJECT_COUNT objects.
MAX_OBJECT_COUNT = 100
# The routes that a site calls, with their body limits. `get-fab` is absent: no code is fetched.
ROUTES = {
    f"/v1/fleet/{name}": MAX_OBJECT_BYTES if name == "push-object" else MAX_CONTROL_BYTES
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run"),
        *("pull-messages", "pull-object", "confirm-message-received"),
        *("push-messages", "push-object"),
    )
}
_HEARTBEAT_SECONDS = 10  # Flower's minimum. A site is offline after two missed heartbeats.
_TIMEOUT = httpx.Timeout(30, connect=10)

serialize_public_key = public_key_to_bytes


class SuperLink:
    """Flower's SuperLink as an ASGI app with in-memory state. It opens no socket."""

    def __init__(self) -> None:
        from flwr.superlink.main import create_app

        os.environ.pop("FLWR_DATABASE", None)
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        self.state: Any = self.app.state.linkstate_factory.state()
        self._node_ids: dict[tuple[str, bytes], int] = {}
        self._session_counts = Counter[int]()
        activate_node = self.state.activate_node

        def reactivate_node(node_id: int, heartbeat_interval: float) -> bool:
            """Flower would refuse a restarted site until its last heartbeat expires."""
            self.state.deactivate_node(node_id)
            self._session_counts[node_id] += 1
            return bool(activate_node(node_id, heartbeat_interval))

        self.state.activate_node = reactivate_node

    def set_admitted_keys(self, public_keys: Mapping[str, bytes]) -> None:
        """Register the sites in `public_keys`, which is keyed by name, and delete all others."""
        with self.state.lock:
            for name, key in self._node_ids.keys() - public_keys.items():
                self.state.delete_node(NOOP_FLWR_AID, self._node_ids.pop((name, key)))
                del self.state.node_public_key_to_node_id[key]  # Allows a later readmission.
            for name, key in public_keys.items() - self._node_ids.keys():
                node_id = self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
                self._node_ids[name, key] = node_id

    def is_admitted(self, public_key: bytes) -> bool:
        """Return whether `public_key` belongs to an admitted site."""
        return self.state.get_node_id_by_public_key(public_key) is not None

    def get_site_nodes(self) -> dict[str, NodeState]:
        """Return each admitted site's connection state by name."""
        with self.state.lock:
            nodes = self.state.get_node_info(statuses=[NodeStatus.ONLINE])
            online_ids = {node.node_id for node in nodes}
            return {
                name: NodeState(node_id, self._session_counts[node_id], node_id in online_ids)
                for (name, _), node_id in self._node_ids.items()
            }


class SuperLinkGrid(HubGrid):
    """One Flower run on `link`. Flower's own grid would block on a partly uploaded reply.

    `check_cancelled` is called on every poll of the sites, and raises to abort the job.
    """

    def __init__(
        self, link: SuperLink, emit_event: EventListener, check_cancelled: Callable[[], None]
    ) -> None:
        self.link, self.emit_event, self._check_cancelled = link, emit_event, check_cancelled
        self._state, self._store = link.state, link.state.object_store
        self._pending: dict[str, Message] = {}  # Request headers by message id.
        run_id = self._state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self.set_run(self._state.get_run(run_ids=[run_id])[0])
        self._task_id = cast(int, self.run.primary_task_id)
        self._state.claim_task(self._task_id)
        self._state.activate_task(self._task_id)
        TaskIdentity.run_id, TaskIdentity.task_id = run_id, self._task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def send_heartbeat(self) -> bool:
        """Return whether the run is still active. Flower ends it after a minute without this."""
        return bool(self._state.acknowledge_task_heartbeat(self._task_id))

    def stop_run(self) -> None:
        """End the Flower run, which makes the sites abort their tasks."""
        self._state.stop_run(self.run.run_id)

    @override
    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    @override
    def get_site_nodes(self) -> dict[str, NodeState]:
        self._check_cancelled()
        return self.link.get_site_nodes()

    @override
    def get_node_ids(self) -> Iterable[int]:
        return [site.node for site in self.get_site_nodes().values() if site.online]

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        message_ids = []
        for message in messages:
            tree, objects = _serialize_message(message)
            # Without the lock, another site's acknowledgement could delete a shared object.
            with self._store.lock_store:
                for object_id in self._store.preregister(self.run.run_id, tree):
                    self._store.put(object_id, objects[object_id].deflate())
            self._pending[tree.object_id] = header = remove_content_from_message(message)
            self._state.store_messages([header])
            message_ids.append(tree.object_id)
        return message_ids

    @override
    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:
        request_ids, replies = set(reply_to_message_ids or message_ids or self._pending), []
        for header in self._state.get_messages(dst_node_id=SUPERLINK_NODE_ID):
            metadata = header.metadata
            request = self._pending.get(metadata.reply_to_message_id)
            if request is None or request.metadata.dst_node_id != metadata.src_node_id:
                self._state.cancel_messages(message_ids=[metadata.message_id])  # Late or foreign.
            elif metadata.reply_to_message_id in request_ids and (
                reply := self._read_reply(metadata.message_id, request)
            ):
                replies.append(reply)
                self.cancel_message(metadata.reply_to_message_id)
        return replies

    def _read_reply(self, reply_id: str, request: Message) -> Message | None:
        """Return None until every object of the reply has been uploaded."""
        try:
            object_ids = _list_object_ids(self._store.get_object_tree(reply_id))
        except NoObjectInStoreError:
            return None
        contents = {object_id: self._store.get(object_id) for object_id in object_ids}
        if not all(contents.values()):
            return None
        try:
            return _deserialize_message(reply_id, contents)
        except Exception:  # A malformed reply must not end the run.
            return Message(Error(protocol.SITE_FAILED), reply_to=request)

    @override
    def cancel_message(self, message_id: str) -> None:
        self._pending.pop(message_id, None)
        replies = self._state.get_messages(
            dst_node_id=SUPERLINK_NODE_ID, reply_to_message_ids=[message_id]
        )
        reply_ids = [reply.metadata.message_id for reply in replies]
        self._state.cancel_messages(message_ids=[message_id, *reply_ids])

    @override
    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return Message(*args, **kwargs)

    @override
    def send_and_receive(self, *_: Any, **__: Any) -> Iterable[Message]:
        raise NotImplementedError("Use DeploymentTransport, which handles sites that reconnect.")


@dataclass(frozen=True)
class MessageHeader:
    """A request whose content is still at the hub."""

    message: Message
    tree: message_pb2.ObjectTree

    @property
    def content_id(self) -> str:
        """A hash of the content, which is unchanged when the hub resends a request."""
        return " ".join(child.object_id for child in self.tree.children)


class FleetClient(FleetHttpClient):
    """A site's outbound connection to the hub at `address`. It never retries."""

    def __init__(
        self,
        address: str,
        ssl_context: ssl.SSLContext,
        private_key: ec.EllipticCurvePrivateKey,
        proxy: httpx.Proxy | None,
    ) -> None:
        # The base constructor is bypassed because it lets httpx parse the proxy variables.
        self._base_url, self._retry_invoker = f"https://{address}", None
        self._interceptors = (NodeAuthHttpInterceptor(private_key, private_key.public_key()),)
        self._client = httpx.Client(
            verify=ssl_context,
            proxy=proxy,
            trust_env=False,
            timeout=_TIMEOUT,
            headers={"accept-encoding": "identity"},
            event_hooks={"response": [_check_response_size]},
        )
        self._public_key = serialize_public_key(private_key.public_key())
        self.node = node_pb2.Node()

    def activate_node(self, heartbeat_interval: int = _HEARTBEAT_SECONDS) -> None:
        """Start a session, with heartbeats due every `heartbeat_interval` seconds."""
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=heartbeat_interval
        )
        self.node = node_pb2.Node(node_id=self.ActivateNode(request).node_id)

    def probe_connection(self) -> httpx.Response:
        """Authenticate with an invalid heartbeat interval, which leaves a running site online."""
        try:
            self.activate_node(heartbeat_interval=0)
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.BAD_REQUEST:
                return error.response
            raise
        raise httpx.ProtocolError("the server at that address is not a hub")

    def send_heartbeat(self) -> None:
        """Keep the site's status at online."""
        self.SendNodeHeartbeat(
            heartbeat_pb2.SendNodeHeartbeatRequest(
                node=self.node, heartbeat_interval=_HEARTBEAT_SECONDS
            )
        )

    def deactivate_node(self) -> None:
        """End the session, if the hub responds within two seconds."""
        self._client.timeout = httpx.Timeout(2)
        with suppress(httpx.HTTPError):
            self.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id))

    def is_run_active(self, run_id: int) -> bool:
        """Return whether the hub is still executing the Flower run `run_id`."""
        try:
            self.GetRun(run_pb2.GetRunRequest(node=self.node, run_id=run_id))
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.FORBIDDEN:
                return False
            raise
        return True

    def poll_header(self) -> MessageHeader | None:
        """Return the header of the oldest unacknowledged request, if there is one."""
        response = self.PullMessages(fleet_pb2.PullMessagesRequest(node=self.node))
        if not response.messages_list:
            return None
        message = message_from_proto(response.messages_list[0])
        return MessageHeader(message, response.message_object_trees[0])

    def download_message(self, header: MessageHeader) -> Message | None:
        """Return the request that `header` announces, or None if the hub has cancelled it."""
        object_ids = _list_object_ids(header.tree)
        if len(object_ids) > MAX_OBJECT_COUNT:
            raise httpx.ProtocolError(f"the hub's message has over {MAX_OBJECT_COUNT} objects")
        pull_object = inflatable_protobuf_utils.make_pull_object_fn_protobuf(
            self.PullObject, self.node, header.message.metadata.run_id
        )
        try:
            contents = {object_id: pull_object(object_id) for object_id in object_ids}
        except ObjectPullError:
            return None
        self.acknowledge_message(header)
        return _deserialize_message(header.tree.object_id, contents)

    def acknowledge_message(self, header: MessageHeader) -> None:
        """Remove the request `header` from the hub's queue."""
        self.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=self.node,
                run_id=header.message.metadata.run_id,
                message_object_id=header.tree.object_id,
            )
        )

    def upload_reply(self, reply: Message, header: MessageHeader) -> None:
        """Send `reply` as the response to `header`, which may be a resent copy of its request."""
        payload: Any = reply.content if reply.has_content() else reply.error
        reply = Message(payload, reply_to=header.message)
        tree, objects = _serialize_message(reply)
        response = self.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=self.node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[tree],
            )
        )
        push_object = inflatable_protobuf_utils.make_push_object_fn_protobuf(
            self.PushObject, self.node, reply.metadata.run_id, response.session_id
        )
        for object_id in dict.fromkeys(response.objects_to_push):
            push_object(object_id, objects[object_id].deflate())


def _check_response_size(response: httpx.Response) -> None:
    """Runs before the body is read. The body of an error is never needed."""
    response.raise_for_status()
    length = response.headers.get("content-length", "")
    is_bounded = length.isdecimal() and int(length) <= MAX_OBJECT_BYTES
    if not is_bounded or {"content-encoding", "transfer-encoding"} & set(response.headers):
        raise httpx.ProtocolError(
            f"the hub's response has no content-length of at most {MAX_OBJECT_BYTES} bytes"
        )


def _list_object_ids(tree: message_pb2.ObjectTree) -> list[str]:
    return [node.object_id for node in inflatable_object.iterate_object_tree(tree)]


def _serialize_message(message: Message) -> tuple[message_pb2.ObjectTree, dict[str, Any]]:
    with inflatable_object.no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        tree = inflatable_object.get_object_tree(message)
        return tree, inflatable_object.get_all_nested_objects(message)


def _deserialize_message(message_id: str, contents: dict[str, bytes]) -> Message:
    message = cast(Message, inflate_object_from_contents(message_id, contents))
    message.metadata.__dict__["_message_id"] = message_id
    return message
