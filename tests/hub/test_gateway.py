"""The hub's port, served over TLS from a thread of this process."""

import base64
import ssl

import httpx
import pytest
from deployment_fixture import DeploymentFixture, run_command

from fedmaf_flwr.hub.directory import HubDirectory
from fedmaf_flwr.hub.gateway import serve_gateway
from fedmaf_flwr.networking import flower, keys

FLEET_ROUTE = "/v1/fleet/pull-messages"


def serialize_site_key(site):
    return flower.serialize_public_key(site.read_private_key().public_key())


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    return DeploymentFixture(tmp_path_factory.mktemp("gateway"), sites=("north",))


@pytest.fixture(scope="module")
def served_link(deployment):
    link = flower.SuperLink()
    with serve_gateway(HubDirectory(deployment.hub), link):
        yield link


@pytest.fixture
def link(deployment, served_link):
    served_link.set_admitted_keys({"north": serialize_site_key(deployment.get_site("north"))})
    return served_link


@pytest.fixture
def client(deployment, link):
    """Its requests name an admitted key, and have no signature."""
    site = deployment.get_site("north")
    with httpx.Client(
        base_url=f"https://127.0.0.1:{deployment.port}",
        verify=keys.create_client_context(site.read_invitation().authority),
        headers={
            flower.KEY_HEADER: base64.b64encode(serialize_site_key(site)).decode(),
            "content-type": "application/protobuf",
        },
        trust_env=False,
    ) as client:
        yield client


def list_failed_steps(site):
    lines = run_command("site", "check", site.path, status=None).splitlines()
    return [line.split()[1] for line in lines if line.startswith("FAULT")]


def test_gateway_route_outside_allow_list_is_not_found(client, link):
    routes = set(link.app.openapi()["paths"])
    assert {"/v1/control/start-run", *flower.ROUTES} <= routes
    for route in (*routes - flower.ROUTES.keys(), "/docs", "/v1/fleet/%2e%2e/control/start-run"):
        for method in ("GET", "POST"):
            assert client.request(method, route).status_code == 404, route


def test_gateway_unknown_key_or_missing_signature_is_unauthorized(client):
    assert client.post(FLEET_ROUTE, headers={flower.KEY_HEADER: ""}).status_code == 401
    assert client.post(FLEET_ROUTE).status_code == 401


def test_gateway_oversized_or_unsized_body_is_refused(client):
    assert client.post(FLEET_ROUTE, content=bytes(9000)).status_code == 413
    assert client.post(FLEET_ROUTE, content=iter([b""])).status_code == 411


def test_gateway_without_tls_or_its_ca_is_unreachable(client, deployment):
    address = f"127.0.0.1:{deployment.port}"
    with pytest.raises(httpx.TransportError):
        client.post(f"http://{address}{FLEET_ROUTE}")
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE"):
        httpx.post(f"https://{address}", verify=ssl.create_default_context(), trust_env=False)


def test_site_check_removed_and_readmitted_follows_admission(deployment, link):
    site = deployment.get_site("north")
    assert list_failed_steps(site) == []
    link.set_admitted_keys({})
    assert list_failed_steps(site) == ["admission"]
    link.set_admitted_keys({"north": serialize_site_key(site)})
    assert list_failed_steps(site) == []


def test_site_check_invitation_of_other_hub_fails_at_certificate(deployment, link, tmp_path):
    run_command("hub", "init", tmp_path / "hub", "--host", "127.0.0.1", "--port", deployment.port)
    site = deployment.create_site("misled", hub=tmp_path / "hub")
    assert list_failed_steps(site) == ["certificate"]


def test_site_check_cidr_no_proxy_and_socks_proxy_connects(deployment, link, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,::1/128")
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{deployment.port}")
    assert list_failed_steps(deployment.get_site("north")) == []
