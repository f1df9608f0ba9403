"""The software versions that a result depends on."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

_DISTRIBUTIONS = ("fedmaf-flwr", "flwr", "ray", "torch", "timm", "numpy")


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed libraries that affect results."""
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        with suppress(PackageNotFoundError):  # Prediction and deployment work without Ray.
            versions[name] = version(name)
    return versions


@cache
def get_package_version() -> str:
    """Return the installed version of fedmaf-flwr."""
    return version("fedmaf-flwr")
