"""Bounded parsing of JSON, TOML and YAML, and versioned formats with migrations."""

import json
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from fedmaf_flwr.errors import InputError

Document = dict[str, Any]

MAX_NESTING_DEPTH = 32
MAX_JSON_BYTES = 64 * 2**20
# The TOML and YAML parsers are pure Python, and their files are written by hand.
MAX_SETTINGS_BYTES = 128 * 2**10
_MAX_YAML_NODES = 20_000  # After the expansion of aliases.
_MAX_TOML_DOTS_PER_LINE = 500  # tomllib takes quadratic time and memory for a dotted key.
_NESTING_FAULT = f"it is nested more than {MAX_NESTING_DEPTH} levels deep"
_DEFAULT_REMEDY = "Correct the file, or restore it from a copy."


@dataclass(frozen=True)
class StoredFormat:
    """A stored document type whose `format` key holds its version.

    `migrations[i]` converts a document of version i + 1 to version i + 2. A new field with a
    default value needs no migration.
    """

    name: str
    migrations: tuple[Callable[[Document], Document], ...] = ()
    max_bytes: int = MAX_JSON_BYTES

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def migrate_document(
        self, document: object, path: object, remedy: str = _DEFAULT_REMEDY
    ) -> Document:
        """Return `document`, which was read from `path`, in the current version.

        Raises InputError, ending with `remedy` if the document is damaged.
        """
        version = document.get("format") if isinstance(document, dict) else None
        if not isinstance(document, dict) or type(version) is not int or version < 1:
            raise InputError(
                f"'{path}' is damaged: it has no valid {self.name} format version. {remedy}"
            )
        if version > self.version:
            raise InputError(
                f"'{path}' has format {version}, and this release reads {self.name} formats up "
                f"to {self.version}. Upgrade fedmaf-flwr to open it."
            )
        try:
            for migration in self.migrations[version - 1 :]:
                document = migration(document)
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"'{path}' is damaged: it does not match {self.name} format {version} "
                f"({type(error).__name__}: {error}). {remedy}"
            ) from None
        return {**document, "format": self.version}

    def read_file[Model: BaseModel](
        self, path: Path, model_type: type[Model], remedy: str = _DEFAULT_REMEDY
    ) -> Model:
        """Read the JSON file `path`, migrate it, and validate it as `model_type`.

        Raises InputError, ending with `remedy` if the file is missing or damaged.
        """
        document = self.migrate_document(read_json(path, self.max_bytes, remedy), path, remedy)
        try:
            return model_type.model_validate(document)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or self.name
            raise InputError(f"'{path}' is damaged ({field}: {fault['msg']}). {remedy}") from None


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES, remedy: str = _DEFAULT_REMEDY) -> Any:
    """Parse the JSON file `path` of up to `max_bytes`. An InputError ends with `remedy`."""
    return parse_json(_read_bytes(path, max_bytes, remedy), path, remedy)


def parse_json(content: str | bytes, source: object, remedy: str = _DEFAULT_REMEDY) -> Any:
    """Parse the JSON `content`. An InputError names `source` and ends with `remedy`."""
    return _parse_document(lambda: json.loads(content), "JSON", source, remedy)


def read_toml(path: Path, remedy: str = _DEFAULT_REMEDY) -> Document:
    """Parse the TOML file `path`. An InputError ends with `remedy`."""
    content = _read_bytes(path, MAX_SETTINGS_BYTES, remedy)
    return dict(_parse_document(lambda: _load_toml(content), "TOML", path, remedy))


def read_yaml(path: Path, remedy: str = _DEFAULT_REMEDY) -> Any:
    """Parse the YAML file `path`. An InputError ends with `remedy`."""
    content = _read_bytes(path, MAX_SETTINGS_BYTES, remedy)
    return _parse_document(lambda: _load_yaml(content), "YAML", path, remedy)


def _read_bytes(path: Path, max_bytes: int, remedy: str) -> bytes:
    try:
        with path.open("rb") as file:
            # A device or a pipe reports no size, so the read is bounded too.
            is_too_large = path.stat().st_size > max_bytes
            content = b"" if is_too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}. {remedy}") from None
    if is_too_large or len(content) > max_bytes:
        raise InputError(f"'{path}' is larger than the limit of {max_bytes:,} bytes. {remedy}")
    return content


def _parse_document(parse: Callable[[], Any], syntax: str, source: object, remedy: str) -> Any:
    try:
        document = parse()
        _check_nesting(document, _list_containers)
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        cause = _NESTING_FAULT if isinstance(error, RecursionError) else str(error)
        raise InputError(
            f"'{source}' is damaged or not valid {syntax} ({' '.join(cause.split())}). {remedy}"
        ) from None
    return document


def _load_toml(content: bytes) -> Document:
    text = content.decode("utf-8-sig")
    if any(line.count(".") > _MAX_TOML_DOTS_PER_LINE for line in text.split("\n")):
        raise ValueError(_NESTING_FAULT)
    return tomllib.loads(text)


def _load_yaml(content: bytes) -> Any:
    # Aliases expand exponentially, so the node graph is measured before it is constructed.
    _check_nesting(yaml.compose(content, yaml.SafeLoader), _list_yaml_children, _MAX_YAML_NODES)
    return yaml.safe_load(content)


def _check_nesting(
    root: object, list_children: Callable[[Any], Iterable[Any]], max_nodes: float = float("inf")
) -> None:
    """Traverse `root` breadth first, and raise ValueError if it is too deep or too large."""
    level, node_count = [root], 0
    for _ in range(MAX_NESTING_DEPTH + 1):
        next_level: list[object] = []
        for node in level:
            next_level += list_children(node)
            if node_count + len(next_level) > max_nodes:
                raise ValueError(f"it expands to more than {max_nodes:,} values")
        if not next_level:
            return
        level, node_count = next_level, node_count + len(next_level)
    raise ValueError(_NESTING_FAULT)


def _list_containers(value: object) -> list[object]:
    if not isinstance(value, (dict, list)):
        return []
    children = value.values() if isinstance(value, dict) else value
    return [child for child in children if isinstance(child, (dict, list))]


def _list_yaml_children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []
