"""A hub's directory: its settings, its certificates and the keys of its admitted sites."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

import tomli_w

from fedmaf_flwr.config.schema import FrozenModel
from fedmaf_flwr.errors import InputError, suggest_closest_match
from fedmaf_flwr.image_io.spreadsheet import read_text
from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.directories import (
    SETTINGS_FORMAT,
    check_private,
    create_private_directory,
    read_settings,
    validate_settings,
)
from fedmaf_flwr.networking.invitation import Host, Invitation, Port, validate_site_name
from fedmaf_flwr.networking.proxy import is_loopback
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.storage.files import write_text


class HubSettings(FrozenModel):
    """The content of hub.toml."""

    format: int = SETTINGS_FORMAT.version
    host: Host  # As the sites reach it.
    port: Port
    listen: Host


@dataclass(frozen=True)
class CertificateFiles:
    """A certificate from the user's own CA."""

    certificate: Path
    key: Path
    ca: Path | None


@dataclass(frozen=True)
class HubDirectory:
    """Commands reach the running hub only through these files, so only their owner controls it."""

    path: Path

    @classmethod
    def from_existing(cls, path: Path) -> Self:
        """Open the hub directory at `path`, which must be private to this account."""
        hub = cls(path)
        if not hub.settings_file.exists():
            raise InputError(f"'{path}' is not a hub directory. Create one with `fedmaf hub init`.")
        check_private(path)
        return hub

    @classmethod
    def create_new(cls, path: Path, host: str, port: int, files: CertificateFiles | None) -> Self:
        """Create a hub for `host` and `port` at `path`, with a new CA unless `files` is given."""
        values = {"host": host, "port": port, "listen": _choose_listen_address(host)}
        settings, hub = validate_settings(HubSettings, values, "--host or --port"), cls(path)
        if files and not files.ca:
            raise InputError("Sites need the CA that signed the certificate. Add --ca FILE.")
        with create_private_directory(path):
            check_private(path)
            write_text(hub.settings_file, tomli_w.dumps(settings.model_dump()))
            if files is None:
                ca_key = keys.generate_key()
                write_text(hub._ca_key_file, keys.format_private_key(ca_key))
                write_text(hub._ca_file, keys.create_ca_certificate(ca_key))
            hub.renew_certificate(files)
        return hub

    @property
    def settings_file(self) -> Path:
        return self.path / "hub.toml"

    @property
    def identity_file(self) -> Path:
        """The certificate and its key, in one file so that they are replaced atomically."""
        return self.path / "hub.pem"

    @property
    def invitation_file(self) -> Path:
        return self.path / "invitation.toml"

    @property
    def _ca_file(self) -> Path:
        return self.path / "ca.crt"

    @property
    def _ca_key_file(self) -> Path:
        return self.path / "ca.key"

    def read_settings(self) -> HubSettings:
        """Read hub.toml."""
        return read_settings(self.settings_file, HubSettings)

    def build_invitation(self) -> Invitation:
        """Return the invitation for the current address and CA."""
        settings, ca_pem = self.read_settings(), read_text(self._ca_file)
        return Invitation(host=settings.host, port=settings.port, authority=ca_pem)

    def write_invitation(self, path: Path) -> None:
        """Write the current invitation to `path`."""
        write_text(path, self.build_invitation().format_toml())

    def renew_certificate(self, files: CertificateFiles | None) -> None:
        """Install the certificate in `files`, or else issue a new one from the hub's own CA."""
        host = self.read_settings().host
        if files is None and not self._ca_key_file.exists():
            raise InputError("This hub uses your own certificate. Add --certificate and --key.")
        ca_file = files.ca if files and files.ca else self._ca_file
        ca_pem = keys.extract_certificates(read_text(ca_file), ca_file)
        if files:
            identity = keys.extract_certificates(read_text(files.certificate), files.certificate)
            identity += read_text(files.key)
        else:
            identity = keys.create_identity(host, keys.read_private_key(self._ca_key_file))
        keys.verify_identity(identity, ca_pem, host, self.path)
        write_text(self._ca_file, ca_pem)
        write_text(self.identity_file, identity)
        self.write_invitation(self.invitation_file)

    def read_site_keys(self) -> dict[str, keys.PublicKey]:
        """Return the public key of each admitted site, in natural order of the names."""
        return {name: key for name, (key, _) in self._read_key_files().items()}

    def _read_key_files(self) -> dict[str, tuple[keys.PublicKey, Path]]:
        """Names come from the files' content, since a file name depends on the locale."""
        entries = {}
        for path in self.path.glob("sites/*.pub"):
            with suppress(InputError):  # An unreadable key admits no site.
                key, name = keys.parse_public_key(read_text(path), path)
                entries[name or path.stem] = (key, path)
        return {name: entries[name] for name in sorted(entries, key=make_natural_sort_key)}

    def admit_site(self, key_file: Path, name: str | None) -> str:
        """Admit the key in `key_file` as `name`, or under its own name. Return the name."""
        key, name_in_file = keys.parse_public_key(read_text(key_file), key_file)
        name = validate_site_name(" ".join((name or name_in_file).split()))
        for other_name, other_key in self.read_site_keys().items():
            if other_name == name and other_key == key:
                return name
            if other_key == key:
                raise InputError(f"Site {other_name} has that key already. Remove it first.")
            if other_name.casefold() == name.casefold():
                raise InputError(
                    f"Site {other_name} has that name already. Remove it first, "
                    "or choose another --name."
                )
        path = self.path / "sites" / f"{quote(name, safe=' ')[:200]}.pub"
        write_text(path, f"{keys.format_public_key(key)} {name}\n")
        return name

    def remove_site(self, name: str) -> None:
        """Revoke the admission of the site `name`."""
        self.check_admitted(name)
        self._read_key_files()[name][1].unlink()

    def check_admitted(self, name: str) -> None:
        """Raise InputError unless `name` is an admitted site."""
        if name not in (admitted := self.read_site_keys()):
            raise InputError(
                f"There is no site '{name}'.{suggest_closest_match(name, admitted)} "
                "`fedmaf hub status` lists the sites."
            )


def _choose_listen_address(host: str) -> str:
    """A hub with a loopback `host` is a local test, and must not be reachable from outside."""
    if is_loopback(host):
        return "127.0.0.1" if host == "localhost" else host
    return "::" if ":" in host else "0.0.0.0"
