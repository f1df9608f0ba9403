"""The start-up of the Simulation Runtime, and the sockets that it opens."""

import http.client
import ipaddress
import re
from contextlib import ExitStack, closing

import grpc
import psutil
import pytest

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import RunError
from fedmaf_flwr.simulation.launcher import RuntimeProcess
from fedmaf_flwr.simulation.resources import NodeCapacity, allocate_local_resources

CONFIG = load_config(["device=cpu"])
RESOURCES = allocate_local_resources(
    NodeCapacity(cores=1, memory=2**34, gpus=0, gpu_memory=0), {"0": 1}, CONFIG
)
# For each of Ray's gRPC servers, a method that changes nothing when its request is empty.
GRPC_METHODS = (
    "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.ObjectManagerService/FreeObjects",
    "/ray.rpc.CoreWorkerService/NumPendingTasks",
)


def list_listening_addresses(runtime):
    """Only the sockets of the processes that `runtime` started."""
    return [
        connection.laddr
        for process in runtime._supervisor.children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]


def collect_responses(port, token=None):
    """Return the names of the gRPC statuses at `port`, or the HTTP status if it has no gRPC."""
    headers, statuses = {"authorization": f"Bearer {token}"} if token else {}, set()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for method in GRPC_METHODS:
            try:
                channel.unary_unary(method)(b"", timeout=60, metadata=tuple(headers.items()))
                statuses.add("OK")
            except grpc.RpcError as error:
                statuses.add(error.code().name)
    if statuses != {"UNAVAILABLE"}:
        return statuses - {"UNIMPLEMENTED"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/get_runtime_envs_info", headers=headers)
        return {http.HTTPStatus(connection.getresponse().status).name}


@pytest.mark.launch
def test_runtime_beside_another_listens_on_loopback_and_requires_its_token():
    with ExitStack() as stack:
        runtimes = [stack.enter_context(RuntimeProcess(CONFIG)) for _ in range(2)]
        for runtime in runtimes:
            runtime.start_ray(RESOURCES)
        assert [runtime._receive_message() for runtime in runtimes] == [b"", b""]
        runtimes[1].stop_runtime()
        addresses = list_listening_addresses(runtimes[0])
        assert len(addresses) >= 4
        token = runtimes[0]._supervisor.environ()["RAY_AUTH_TOKEN"]
        for address in addresses:
            assert ipaddress.ip_address(address.ip).is_loopback
            assert collect_responses(address.port) in ({"UNAUTHENTICATED"}, {"UNAUTHORIZED"})
            assert collect_responses(address.port, token) == {"OK"}


@pytest.mark.parametrize(
    ("ray_source", "expected"),
    [
        ("raise ImportError('libfoo.so is missing')", "ImportError: libfoo.so is missing"),
        ("import os; os.kill(os.getpid(), 9)", "killed with SIGKILL"),
    ],
)
def test_run_app_failed_start_quotes_cause(tmp_path, monkeypatch, ray_source, expected):
    (tmp_path / "ray.py").write_text(ray_source)
    (tmp_path / "logs").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with RuntimeProcess(CONFIG) as runtime:
        runtime.start_ray(RESOURCES)
        with pytest.raises(RunError, match=f"could not start: .*{re.escape(expected)}"):
            list(runtime.run_app(tmp_path, RESOURCES, []))
