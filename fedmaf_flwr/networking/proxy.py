"""Selection of the proxy for a site's connection, from the standard environment variables."""

import ipaddress
from contextlib import suppress
from urllib import request

import httpx

from fedmaf_flwr.errors import InputError


def select_proxy(host: str, port: int) -> httpx.Proxy | None:
    """Return the proxy through which to reach `host` and `port`, or None to connect directly.

    httpx's own selection fails on CIDR ranges in `no_proxy`, such as `::1/128`.
    """
    proxies = request.getproxies()
    scheme = "https" if "https" in proxies else "all"
    if scheme not in proxies or is_loopback(host) or _is_excluded(host, port, proxies):
        return None
    url = proxies[scheme]
    try:
        return httpx.Proxy(url if "://" in url else f"http://{url}")
    except ValueError, httpx.InvalidURL:
        # The URL may contain a password, so it is not quoted.
        raise InputError(
            f"{scheme.upper()}_PROXY is not an http://, https://, socks5:// or socks5h:// URL. "
            f"Correct it, or add {host} to NO_PROXY."
        ) from None


def is_loopback(host: str) -> bool:
    """Return whether `host` is a name or an address of the loopback interface."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_excluded(host: str, port: int, proxies: dict[str, str]) -> bool:
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(" []"), strict=False):
                return True
    return bool(request.proxy_bypass(f"{host}:{port}"))
