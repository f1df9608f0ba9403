"""The hub's only open port. It forwards admitted sites to the Fleet routes that they need."""

import base64
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.hub.directory import HubDirectory
from fedmaf_flwr.networking.flower import KEY_HEADER, ROUTES, VERSION_HEADER, SuperLink
from fedmaf_flwr.versions import get_package_version

_TLS_1_2_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"  # TLS 1.3 has no weak cipher to exclude.


@dataclass(frozen=True)
class Gateway:
    """ASGI middleware that filters requests before they reach `link`."""

    link: SuperLink

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_version(message: Message) -> None:
            if message["type"] == "http.response.start":
                version = (VERSION_HEADER.encode(), get_package_version().encode())
                message["headers"] = [*message["headers"], version]
            await send(message)

        if status := self._get_rejection_status(scope):
            await Response(status.phrase, status, {"connection": "close"})(scope, receive, send)
        else:
            await self.link.app(scope, receive, send_with_version)

    def _get_rejection_status(self, scope: Scope) -> HTTPStatus | None:
        """Decide from the headers alone. Flower then verifies the request's signature."""
        headers = Headers(scope=scope)
        if scope["method"] != "POST" or scope["path"] not in ROUTES:
            return HTTPStatus.NOT_FOUND
        try:
            is_admitted = self.link.is_admitted(base64.b64decode(headers.get(KEY_HEADER, "")))
        except ValueError:
            is_admitted = False
        if not is_admitted:
            return HTTPStatus.UNAUTHORIZED
        if "transfer-encoding" in headers or not headers.get("content-length", "").isdecimal():
            return HTTPStatus.LENGTH_REQUIRED
        is_too_large = int(headers["content-length"]) > ROUTES[scope["path"]]
        return HTTPStatus.CONTENT_TOO_LARGE if is_too_large else None


@contextmanager
def serve_gateway(hub: HubDirectory, link: SuperLink) -> Iterator[None]:
    """Serve `link` over TLS in a background thread, on the address that `hub` configures."""
    settings = hub.read_settings()
    family = socket.AF_INET6 if ":" in settings.listen else socket.AF_INET
    try:
        listener = socket.create_server((settings.listen, settings.port), family=family)
    except OSError as error:
        raise InputError(
            f"Port {settings.port} on {settings.listen} cannot be opened: {error.strerror}. "
            f"Stop the process that uses it, or change `listen` in '{hub.settings_file}'."
        ) from None
    config = uvicorn.Config(
        Gateway(link),
        interface="asgi3",
        http="h11",  # It limits the size of the headers.
        ws="none",
        lifespan="off",
        ssl_certfile=hub.identity_file,
        ssl_ciphers=_TLS_1_2_CIPHERS,
        log_config=None,
        log_level=logging.CRITICAL,  # Unauthenticated clients must not fill the log.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)
