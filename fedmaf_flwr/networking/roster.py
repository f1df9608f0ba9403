"""The roster: the public keys of a federation's sites, one per line, as in their site.pub."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.spreadsheet import read_text
from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.invitation import validate_site_name

Roster = Mapping[str, keys.PublicKey]  # By site name.


def read_roster(path: Path) -> Roster:
    """Read the roster at `path`."""
    roster = {}
    for line in filter(str.strip, read_text(path).splitlines()):
        key, name = keys.parse_public_key(line, path)
        if validate_site_name(name) in roster:
            raise InputError(f"'{path}' lists site {name} twice. Ask the coordinator for it again.")
        roster[name] = key
    if not roster:
        raise InputError(f"'{path}' lists no site. Ask the coordinator for it again.")
    return roster


def format_roster(roster: Roster) -> str:
    """Return the content of the file for `roster`."""
    return "".join(
        f"{keys.format_public_key(key)} {name}\n" for name, key in sorted(roster.items())
    )


def describe_roster(roster: Roster) -> str:
    """Return the fingerprint of each key in `roster`, and one of the entire roster."""
    lines = [
        f"  {keys.compute_key_fingerprint(key)}  {name}" for name, key in sorted(roster.items())
    ]
    digest = hashlib.sha256(format_roster(roster).encode()).hexdigest()[:32]
    return "\n".join([*lines, f"Roster of {len(roster)} sites: {digest}"])
