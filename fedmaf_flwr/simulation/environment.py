"""The environment of Flower and Ray: private to one launch, authenticated, without telemetry."""

import importlib.util
import os
import platform
import re
import secrets
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.errors import InputError

# Ray puts Unix sockets in the scratch directory. Their paths must be ASCII and under 104 bytes.
_SCRATCH_PARENT_PATTERN = re.compile(r"[A-Za-z0-9_./-]{1,20}")
_SYSTEM_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
_UNREACHABLE_URL = "http://127.0.0.1:1"


def check_ray_installed() -> None:
    """Raise InputError if Ray is missing, as it is under a Python version that it lacks."""
    if importlib.util.find_spec("ray") is None:
        raise InputError(
            f"A simulation needs Ray, which is not installed for Python "
            f"{platform.python_version()}. Ray has no build for Python 3.15 or later. Create the "
            "environment with `uv venv --python 3.14`, and install fedmaf-flwr in it again."
        )


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a private temporary directory that is suitable as Ray's home and session directory."""
    candidates = [os.environ.get("TMPDIR", ""), *_SYSTEM_TEMPORARY_DIRECTORIES]
    for parent in filter(_SCRATCH_PARENT_PATTERN.fullmatch, filter(os.path.isabs, candidates)):
        with suppress(OSError):
            scratch = tempfile.TemporaryDirectory(
                prefix="fedmaf", dir=parent, ignore_cleanup_errors=True
            )
            break
    else:
        raise InputError(
            f"Ray needs a writable temporary directory, and none of "
            f"{', '.join(filter(None, candidates))} can be used. Set TMPDIR to a writable "
            "directory whose path has at most 20 ASCII characters."
        )
    with scratch as name:
        # With this file in its home directory, Ray does not query cloud metadata services.
        (Path(name) / "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
        yield Path(name)


def build_private_environment(scratch_directory: Path, config: Config) -> dict[str, str]:
    """Return the variables for Flower and Ray under `config`, with `scratch_directory` as home."""
    # They connect only to this machine or to the cluster, and some proxy values crash them.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("FLWR_") or name.lower().endswith("_proxy"))
    }
    environment |= {
        "HOME": str(scratch_directory),
        "TMPDIR": str(scratch_directory.parent),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "PYTHONUSERBASE": str(sysconfig.get_config_var("userbase")),
        "PYTHONPATH": os.pathsep.join(_build_import_path()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": str(sys.flags.utf8_mode),  # File names must decode as in this process.
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "NO_COLOR": "1",
        "no_proxy": "*",
        "FLWR_HOME": str(scratch_directory / "flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_ADDRESS": config.ray.address or "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": _UNREACHABLE_URL,
        "RAY_worker_niceness": "0",  # At Ray's default of 15, other processes starve the sites.
        "HF_HUB_OFFLINE": "1",
    }
    if config.ray.address is None:
        environment.pop("RAY_AUTH_TOKEN_PATH", None)
        environment |= {
            "RAY_TMPDIR": str(scratch_directory),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
            # Any account can connect to loopback, but only the owner can read an environment.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_metrics_collection": "0",  # The metrics endpoint takes no token.
        }
    elif (token_path := Path(os.path.expanduser("~/.ray/auth_token"))).is_file():  # noqa: PTH111
        environment.setdefault("RAY_AUTH_TOKEN_PATH", str(token_path))
    if config.device.startswith("cuda:"):
        environment["CUDA_VISIBLE_DEVICES"] = format_visible_gpus([int(config.device[5:])])
    return environment


def build_module_command(name: str) -> list[str]:
    """Return the command that runs the module `name` of this package."""
    return [sys.executable, "-m", f"{__package__}.{name}"]


def format_visible_gpus(indices: list[int]) -> str:
    """Return the CUDA_VISIBLE_DEVICES value that selects this process's GPUs at `indices`."""
    identifiers = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return ",".join(identifiers[index] if identifiers[0] else str(index) for index in indices)


def _build_import_path() -> list[str]:
    """Child processes must import this copy of the package, from another working directory."""
    package_parent = Path(__file__).parents[2]
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    inherited_entries = [str(Path(entry).resolve()) for entry in entries if entry]
    is_installed = package_parent.name.endswith("-packages")
    return inherited_entries if is_installed else [str(package_parent), *inherited_entries]
