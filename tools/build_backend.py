"""Hatchling's build backend, which gives the remedy for an unsupported Python version.

`requires-python` rejects that Python too, but its message gives neither cause nor remedy.
"""

import os
import sys
from pathlib import Path

from hatchling.build import *  # noqa: F403

_REQUIRED_VERSION = (Path(__file__).parents[1] / ".python-version").read_text().strip()
_ACTUAL_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

# Only pip sets this variable. A wheel can be built under any Python.
if "PIP_BUILD_TRACKER" in os.environ and _ACTUAL_VERSION != _REQUIRED_VERSION:
    sys.exit(
        f"fedmaf-flwr requires Python {_REQUIRED_VERSION}, the latest that Ray supports, and this "
        f"is Python {_ACTUAL_VERSION}. Run `make install` in a checkout, or create an environment "
        f"with `uv venv --seed --python {_REQUIRED_VERSION}` and install there."
    )
