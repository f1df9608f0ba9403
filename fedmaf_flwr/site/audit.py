"""A site's audit log: one line of JSON for each request and each reply."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from flwr.app import Message

from fedmaf_flwr.federation import protocol
from fedmaf_flwr.networking.rejection import REJECTION_REASONS

AUDIT_FILE = "audit.jsonl"
_MAX_REQUEST_CHARACTERS = 20_000


def append_audit_entry(
    site_directory: Path, event: Literal["asked", "sent", "dropped"], message: Message
) -> None:
    """Record `event` for `message` in `site_directory`, and flush it to disk.

    A reply is sent only after this has returned.
    """
    entry: dict[str, Any] = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "event": event,
        "type": message.metadata.message_type,
        "round": message.metadata.group_id,
    }
    if message.has_error():
        reason = message.error.reason or ""
        entry["error"] = {"code": message.error.code, "text": reason}
        if message.error.code == protocol.SITE_REJECTED:
            entry["declined"] = REJECTION_REASONS.get(reason, reason)
    elif event != "dropped":
        max_length = _MAX_REQUEST_CHARACTERS if event == "asked" else None
        entry["content"] = {
            name: {key: _parse_json(str(value)[:max_length]) for key, value in record.items()}
            for name, record in message.content.config_records.items()
        }
        entry["arrays"] = {
            name: {"bytes": len(array.data), "sha256": hashlib.sha256(array.data).hexdigest()}
            for record in message.content.array_records.values()
            for name, array in record.items()
        }
    with (site_directory / AUDIT_FILE).open("a", encoding="utf-8") as file:
        print(json.dumps(entry), file=file, flush=True)
        os.fsync(file.fileno())


def read_audit_entries(site_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the entries in `site_directory`, skipping any line that a crash truncated."""
    with suppress(FileNotFoundError), (site_directory / AUDIT_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, parse_constant=str)
    except RecursionError, ValueError:
        return text
