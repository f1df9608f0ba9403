import itertools

import pytest
from deployment_fixture import DeploymentFixture
from flwr.app import Context, Message, RecordDict
from flwr.supercore.run import Run

from clients.app import app
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.hub import transport
from fedmaf_flwr.hub.run import run_on_hub
from fedmaf_flwr.networking.grid import HubGrid, NodeState
from fedmaf_flwr.site.directory import SITE_DIRECTORY_KEY

LINEAR_HEAD = (
    "recipe=demo",
    "architecture=head",
    "strategy=fedavg",
    "rounds=1",
    "score_test=false",
)


class LocalHubGrid(HubGrid):
    """Calls the ClientApp of each site of `deployment` in this process."""

    run = Run.create_empty(1)
    set_run = create_message = send_and_receive = get_node_ids = None

    def __init__(self, deployment):
        self.deployment, self.offline, self.events = deployment, set(), []
        self.emit_event, self.pending, self.message_ids = self.events.append, {}, itertools.count()
        self.intercept = lambda site, message, call_site: call_site(message)

    def get_site_nodes(self):
        sites = enumerate(self.deployment.sites)
        return {name: NodeState(node, 0, name not in self.offline) for node, name in sites}

    def push_messages(self, messages):
        pushed = {str(next(self.message_ids)): message for message in messages}
        self.pending |= pushed
        return list(pushed)

    def pull_messages(self, message_ids):
        return [self._deliver_message(self.pending.pop(key)) for key in message_ids]

    def cancel_message(self, message_id):
        self.pending.pop(message_id, None)

    def _deliver_message(self, message: Message):
        site = self.deployment.sites[message.metadata.dst_node_id]
        node_config = {SITE_DIRECTORY_KEY: str(self.deployment.root / site)}
        context = Context(1, 1, node_config, RecordDict(), {})
        return self.intercept(site, message, lambda request: app(request, context))

    def run_training(self, *overrides, name="run"):
        """Train a linear head, and return the run's summary."""
        config, directory = (
            load_config([*LINEAR_HEAD, *overrides]),
            self.deployment.get_run_directory(name),
        )
        run_on_hub(directory, config, None, (), self, force=False)
        return self.deployment.read_summary(name)


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_RECONNECT_SECONDS", 0)
    return LocalHubGrid(DeploymentFixture(tmp_path))
