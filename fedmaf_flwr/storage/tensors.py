"""Reading safetensors files at any path. The library itself accepts only UTF-8 paths."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open

Framework = Literal["np", "pt"]


@contextmanager
def open_tensor_file(path: Path, framework: Framework) -> Iterator[Any]:
    """Yield the `safe_open` reader of `path`, whose tensors have the type of `framework`."""
    with path.open("rb") as file:
        alias = path if os.fsencode(path).isascii() else f"/dev/fd/{file.fileno()}"
        with safe_open(alias, framework=framework) as reader:
            yield reader


def read_tensor_file(path: Path, framework: Framework) -> dict[str, Any]:
    """Return every tensor in `path` by name, with the type of `framework`."""
    with open_tensor_file(path, framework) as reader:
        return {name: reader.get_tensor(name) for name in reader.offset_keys()}
