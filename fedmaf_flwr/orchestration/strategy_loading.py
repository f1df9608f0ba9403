"""Loading a strategy from its conf file. Built-in and user strategies load the same way."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedmaf_flwr.config.overrides import format_validation_error
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.federation.strategy import FederatedStrategy


@dataclass(frozen=True)
class LoadedStrategy:
    strategy: FederatedStrategy
    settings: dict[str, Any]  # With each option converted to its field's type.
    code_digest: str  # Of a user's own files, so that edited code cannot resume an old run.


def load_strategy(settings: Mapping[str, Any], config_dir: Path | None) -> LoadedStrategy:
    """Instantiate the class that `settings` names, which may be defined in `config_dir`."""
    options = dict(settings)
    name, target = options.pop("name"), str(options.pop("_target_", ""))
    module_name, _, class_name = target.rpartition(".")
    with extend_import_path(config_dir), _unload_module_on_exit(module_name):
        try:
            strategy_type = getattr(importlib.import_module(module_name), class_name)
        except Exception as error:  # Importing runs the user's code, which may raise anything.
            raise InputError(
                f"'strategy={name}' cannot be loaded from '_target_: {target}' "
                f"({type(error).__name__}: {error}). Write MODULE.CLASS, for a MODULE.py in "
                "--config-dir that shares its name with no installed module."
            ) from None
        is_class = isinstance(strategy_type, type)
        if not (is_class and issubclass(strategy_type, FederatedStrategy)) or inspect.isabstract(
            strategy_type
        ):
            raise InputError(
                f"'{target}' is not a strategy. Extend FederatedStrategy and define "
                "aggregate(), as docs/own-strategy.md shows."
            )
        code_digest = _compute_code_digest(strategy_type)
    try:
        strategy = strategy_type(**options)
    except ValidationError as error:
        raise InputError(format_validation_error(error, "strategy.")) from None
    typed_settings = {"name": name, "_target_": target} | strategy.model_dump(mode="json")
    return LoadedStrategy(strategy, typed_settings, code_digest)


@contextmanager
def extend_import_path(config_dir: Path | None) -> Iterator[None]:
    """Append `config_dir` to `sys.path`, where none of its files can shadow a library.

    Modules imported from it are unloaded afterwards, or a hub's next run would use stale code.
    """
    entries = [str(config_dir)] if config_dir else []
    sys.path.extend(entries)
    preloaded_names = set(sys.modules)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)
            for name in sys.modules.keys() - preloaded_names:
                package_path = Path(entry, name.partition(".")[0])
                file = Path(getattr(sys.modules[name], "__file__", None) or "")
                if file.is_relative_to(package_path) or file == package_path.with_suffix(".py"):
                    del sys.modules[name]


@contextmanager
def _unload_module_on_exit(name: str) -> Iterator[None]:
    """Unload a user's module, so that a notebook's next call sees their edits."""
    is_user_module = name not in sys.modules and not name.startswith("strategies.")
    try:
        yield
    finally:
        if is_user_module:
            sys.modules.pop(name, None)


def _compute_code_digest(strategy_type: type) -> str:
    user_classes = [
        base
        for base in strategy_type.__mro__
        if issubclass(base, FederatedStrategy)
        and base.__module__.partition(".")[0] not in ("strategies", "fedmaf_flwr")
    ]
    code = b"".join(Path(inspect.getfile(base)).read_bytes() for base in user_classes)
    return hashlib.sha256(code).hexdigest() if user_classes else ""
