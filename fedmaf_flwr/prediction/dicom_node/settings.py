"""The validated options of `fedmaf serve`."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedmaf_flwr.errors import InputError

AE_TITLE = "FEDMAF"
_AE_TITLE_PATTERN = r"[!-\[\]-~][ -\[\]-~]{0,15}"  # Printable ASCII without a backslash.
_DESTINATION_PATTERN = re.compile(
    rf"({_AE_TITLE_PATTERN})@\[?([\w.:-]+)\]?:([0-9]{{1,5}})", re.ASCII
)
_MAX_PORT = 65_535


@dataclass(frozen=True)
class Destination:
    """The DICOM node that receives the answers."""

    ae_title: str
    host: str
    port: int

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`, which has the form AE@HOST:PORT."""
        match = _DESTINATION_PATTERN.fullmatch(text)
        if not match or not 0 < int(match[3]) <= _MAX_PORT:
            raise InputError(
                f"--destination '{text}' is not valid. Write AE@HOST:PORT, such as PACS@pacs:104."
            )
        return cls(match[1], match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.host}:{self.port}"


class _DeferredHandshakeContext(ssl.SSLContext):
    """pynetdicom wraps sockets in its accepting thread, which one silent peer would block."""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        """Return a socket whose handshake runs at its first read, in the association's thread."""
        options["do_handshake_on_connect"] = False
        return super().wrap_socket(*arguments, **options)


@dataclass(frozen=True)
class TlsContexts:
    """Mutual TLS, for incoming associations and for the destination."""

    server: ssl.SSLContext
    client: ssl.SSLContext

    @classmethod
    def from_files(cls, certificate: Path | None, key: Path | None, ca: Path | None) -> Self | None:
        """Load this node's `certificate` and `key`, and the peers' `ca`. None if none is given."""
        if not (certificate or key or ca):
            return None
        if not (certificate and key and ca):
            raise InputError("TLS needs --tls-certificate, --tls-key and --tls-ca. Give all three.")
        server = _DeferredHandshakeContext(ssl.PROTOCOL_TLS_SERVER)
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in (server, client):
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_cert_chain(certificate, key, password="")
                context.load_verify_locations(ca)
            except OSError as error:
                raise InputError(
                    f"'{certificate}', '{key}' or '{ca}' cannot be loaded ({error}). Give a PEM "
                    "certificate, its unencrypted key, and the CA's PEM certificate."
                ) from None
        return cls(server, client)


@dataclass(frozen=True)
class NodeSettings:
    """Where the node listens, whom it accepts, and when it treats a study as complete."""

    host: str
    port: int
    allowed_ae_titles: tuple[str, ...]
    destination: Destination | None
    tls: TlsContexts | None
    idle_seconds: float  # After the sender's last association was released.
    incomplete_seconds: float  # After an aborted association, or while the scan is incomplete.
    max_spool_bytes: int

    def __post_init__(self) -> None:
        if not self.host.strip():  # An unset shell variable would mean every address.
            raise InputError("--host is empty. Give an address, or 0.0.0.0 for all of them.")
        if not self.allowed_ae_titles:
            raise InputError("No sender is allowed. Add --allowed-ae-title AE.")
        for title in self.allowed_ae_titles:
            if not re.fullmatch(_AE_TITLE_PATTERN, title):
                raise InputError(
                    f"--allowed-ae-title '{title}' is not an AE title. Give 1 to 16 ASCII "
                    "characters, without a backslash."
                )
