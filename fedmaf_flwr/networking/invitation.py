"""What a hub and a site exchange before they connect: the invitation, and the site's name."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated

import tomli_w
from pydantic import AfterValidator, Field

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.networking.directories import SETTINGS_FORMAT

_HOST_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")
_SITE_NAME = re.compile(r"[^\W_][\w .-]{0,39}(?<![ .])")


def _validate_host(host: str) -> str:
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    if not _HOST_NAME.fullmatch(host):
        raise ValueError("give a host name or an IP address, with no https:// and no port")
    return host


Host = Annotated[str, AfterValidator(_validate_host)]
Port = Annotated[int, Field(ge=1, le=65535)]


class Invitation(FrozenModel):
    """The hub's address and CA certificate. It contains no secret."""

    format: int = SETTINGS_FORMAT.version
    host: Host
    port: Port
    authority: str

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def format_toml(self) -> str:
        """Return the content of invitation.toml."""
        return tomli_w.dumps(self.model_dump(), multiline_strings=True)


def validate_site_name(name: str) -> str:
    """Return `name` if it is a valid site name, and raise InputError otherwise."""
    if not _SITE_NAME.fullmatch(name):
        raise InputError(
            f"{name!r} is not a valid site name. Give --name up to 40 letters, digits, spaces, "
            "dots or dashes."
        )
    return name
