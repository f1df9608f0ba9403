"""A site's directory: the paths in it, and its key, settings, policy and invitation."""

import hashlib
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import Field

from fedmaf_flwr.config.schema import (
    DEVICE_PATTERN,
    AbsolutePath,
    LabelSettings,
    ProperFraction,
    ThreadCount,
)
from fedmaf_flwr.data.split import HELD_OUT_FRACTION, PARTS
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.directories import (
    SETTINGS_FORMAT,
    check_owner,
    check_private,
    create_private_directory,
    read_settings,
)
from fedmaf_flwr.networking.invitation import Invitation
from fedmaf_flwr.networking.roster import Roster, format_roster, read_roster
from fedmaf_flwr.privacy.ledger import Account, Ledger
from fedmaf_flwr.site.policy import DEFAULT_DELTA, Policy
from fedmaf_flwr.storage.files import write_json, write_text
from fedmaf_flwr.storage.formats import StoredFormat
from fedmaf_flwr.text import SURROGATE_PATTERN

SITE_DIRECTORY_KEY = "folder"  # In the node config of a real site's ClientApp.
SITE_SPLIT_FORMAT = StoredFormat("split")


class SiteSettings(LabelSettings):
    """The content of site.toml. TOML has no null, so an optional key may be absent."""

    format: int = SETTINGS_FORMAT.version
    name: str
    data: AbsolutePath
    labels: AbsolutePath | None = None
    partition_file: AbsolutePath | None = None
    validation_share: ProperFraction = round(HELD_OUT_FRACTION, 2)
    test_share: ProperFraction = round(HELD_OUT_FRACTION, 2)
    device: Annotated[str, Field(pattern=f"^({DEVICE_PATTERN})$")]
    precision: Literal["auto", "float32", "bfloat16"]
    threads: ThreadCount | None = None
    cache_dir: AbsolutePath | None = None


@dataclass(frozen=True)
class SiteDirectory:
    """The files of the site at `path`."""

    path: Path

    @classmethod
    def from_existing(cls, path: Path) -> Self:
        """Open the site directory at `path`, which must belong to this account."""
        site = cls(path)
        if not site.settings_file.exists():
            raise InputError(
                f"'{path}' is not a site directory. Create one with `fedmaf site init`."
            )
        check_owner(path)
        return site

    @classmethod
    def create_new(
        cls, path: Path, invitation_file: Path, settings: SiteSettings, policy: Policy
    ) -> Self:
        """Create a site at `path` with `settings` and `policy`, invited by `invitation_file`."""
        site, key, invitation = cls(path), keys.generate_key(), _read_invitation(invitation_file)
        if path.is_relative_to(settings.data):
            raise InputError(f"'{path}' is inside the data directory. Put it elsewhere.")
        values = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in settings.model_dump(exclude_none=True).items()
        }
        for name, value in values.items():
            if isinstance(value, str) and SURROGATE_PATTERN.search(value):
                raise InputError(
                    f"The {name} path '{value}' is not UTF-8, so site.toml cannot store it. "
                    "Rename it."
                )
        with create_private_directory(path):
            check_private(path)
            write_text(site._private_key_file, keys.format_private_key(key))
            public_key = keys.format_public_key(key.public_key())
            write_text(site.public_key_file, f"{public_key} {settings.name}\n")
            write_text(site.invitation_file, invitation.format_toml())
            write_text(site.policy_file, policy.format_toml())
            site.ledger.write_account(Account(unit="patient", epsilon=0, delta=DEFAULT_DELTA))
            empty_split = {"format": SITE_SPLIT_FORMAT.version} | dict.fromkeys(PARTS, ())
            write_json(site.split_file, empty_split)
            write_text(site.settings_file, tomli_w.dumps(values))
        return site

    @property
    def settings_file(self) -> Path:
        return self.path / "site.toml"

    @property
    def policy_file(self) -> Path:
        return self.path / "policy.toml"

    @property
    def invitation_file(self) -> Path:
        return self.path / "invitation.toml"

    @property
    def public_key_file(self) -> Path:
        return self.path / "site.pub"

    @property
    def roster_file(self) -> Path:
        return self.path / "roster.pub"

    @property
    def split_file(self) -> Path:
        return self.path / "split.json"

    @property
    def ledger(self) -> Ledger:
        """The ledger that spans all runs."""
        return Ledger(self.path / "ledger.json")

    @property
    def _private_key_file(self) -> Path:
        return self.path / "site.key"

    def get_cache_directory(self, settings: SiteSettings) -> Path:
        """Return this site's own cache. Others may share the `cache_dir` of `settings`."""
        if settings.cache_dir is None:
            return self.path / "cache"
        return settings.cache_dir / f"site-{hashlib.sha256(bytes(self.path)).hexdigest()[:16]}"

    def read_settings(self) -> SiteSettings:
        """Read site.toml."""
        return read_settings(self.settings_file, SiteSettings)

    def read_policy(self) -> Policy:
        """Read policy.toml."""
        return read_settings(self.policy_file, Policy)

    def read_invitation(self) -> Invitation:
        """Read invitation.toml."""
        return _read_invitation(self.invitation_file)

    def read_private_key(self) -> keys.PrivateKey:
        """Read site.key."""
        return keys.read_private_key(self._private_key_file)

    def read_peer_keys(self) -> list[keys.PublicKey]:
        """Return the pinned keys of the other sites."""
        roster = read_roster(self.roster_file) if self.roster_file.exists() else {}
        own_key = self.read_private_key().public_key()
        return [key for key in roster.values() if key != own_key]

    def pin_roster(self, roster: Roster) -> None:
        """Replace the pinned keys with `roster`, which must list this site's own key."""
        if self.read_private_key().public_key() not in roster.values():
            raise InputError(
                f"The roster lacks this site's key. Send '{self.public_key_file}' to the "
                "coordinator, and ask for a new roster."
            )
        write_text(self.roster_file, format_roster(roster))


def _read_invitation(path: Path) -> Invitation:
    invitation = read_settings(path, Invitation)
    try:
        keys.extract_certificates(invitation.authority, path)
        keys.create_client_context(invitation.authority)
    except ssl.SSLError, TypeError:
        raise InputError(f"The certificate in '{path}' is damaged. Ask for it again.") from None
    return invitation
