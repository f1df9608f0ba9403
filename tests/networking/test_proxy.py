import os

import httpx
import pytest

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.networking.proxy import select_proxy

PROXY = "http://proxy.test:3128"
SOCKS_PROXY = "socks5://proxy.test:1080"


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "host", "expected"),
    [
        ({}, "hub.test", None),
        ({"HTTPS_PROXY": PROXY, "no_proxy": "localhost,::1/128"}, "hub.test", PROXY),
        ({"https_proxy": "proxy.test:3128", "ALL_PROXY": SOCKS_PROXY}, "hub.test", PROXY),
        ({"ALL_PROXY": SOCKS_PROXY}, "hub.test", SOCKS_PROXY),
        ({"HTTP_PROXY": PROXY}, "hub.test", None),
        ({"HTTPS_PROXY": PROXY}, "127.0.0.1", None),
        ({"HTTPS_PROXY": PROXY, "NO_PROXY": "a.example, .test"}, "hub.test", None),
        ({"HTTPS_PROXY": PROXY, "NO_PROXY": "*"}, "hub.test", None),
        ({"HTTPS_PROXY": PROXY, "no_proxy": "::1/128,192.0.2.0/24"}, "192.0.2.7", None),
        ({"HTTPS_PROXY": PROXY, "no_proxy": "192.0.2.0/30"}, "192.0.2.7", PROXY),
    ],
)
def test_select_proxy_variables_give_expected_proxy(monkeypatch, variables, host, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = select_proxy(host, 8443)
    assert (proxy and str(proxy.url)) == expected


def test_select_proxy_socks_url_is_supported_by_httpx(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", SOCKS_PROXY)
    with httpx.Client(proxy=select_proxy("hub.test", 8443), trust_env=False) as client:
        assert not client.is_closed


def test_select_proxy_unknown_scheme_is_refused_without_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://user:secret@proxy.test")
    with pytest.raises(InputError, match="ALL_PROXY is not") as raised:
        select_proxy("hub.test", 8443)
    assert "secret" not in str(raised.value)
