"""The process that calls a tracking tool. `tracker.py` starts it and writes to its stdin."""

import json
import math
import os
import pkgutil
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from fedmaf_flwr.tracking.backend import Backend, RunDescription
from fedmaf_flwr.tracking.tracker import BACKEND_CLASSES, kill_descendants

_PARENT_POLL_SECONDS = 0.2
# A name may contain the name of a site, and MLflow rejects other characters.
_INVALID_NAME_CHARACTER = re.compile(r"[^\w. -]")


def forward_messages(backend_name: str, tracking_directory: Path, lines: Iterable[str]) -> None:
    """Open the run that the first of `lines` describes, and pass the others to the backend.

    Each line is a JSON object. The backend `backend_name` writes under `tracking_directory`.
    """
    messages = map(json.loads, lines)
    run = RunDescription(tracking_directory / backend_name, **next(messages))
    run.directory.mkdir(exist_ok=True)
    backend: Backend = pkgutil.resolve_name(BACKEND_CLASSES[backend_name])(run)
    last_round = 0
    for message in messages:
        if "outcome" in message:
            backend.finish_run(message["outcome"])
            return
        # An undefined value is omitted. MLflow's store would convert infinity to 1.8e308.
        metrics = {
            _INVALID_NAME_CHARACTER.sub("_", name): float(value)
            for name, value in message["metrics"].items()
            if value is not None and math.isfinite(value)
        }
        if "round" in message:
            last_round = message["round"]
            backend.log_round(last_round, metrics)
        else:
            backend.log_results(last_round, metrics)
    raise EOFError("stdin closed before the run's outcome was sent")


def _abort_process() -> NoReturn:
    kill_descendants(os.getpid())
    os._exit(1)


def _exit_with_parent(parent_pid: int) -> None:
    # No flush: the next launch replays every round, and must not find this process still writing.
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    _abort_process()


def main() -> None:
    """Forward the messages on standard input to the backend named in the arguments."""
    backend_name, tracking_directory, parent_pid = sys.argv[1:]
    threading.Thread(target=_exit_with_parent, args=[int(parent_pid)], daemon=True).start()
    try:
        forward_messages(backend_name, Path(tracking_directory), sys.stdin)
    except Exception as error:
        traceback.print_exc()
        # The parent quotes the log's last line, so no exit handler may write after it.
        print(f"{type(error).__name__}:", *str(error).split(), file=sys.stderr, flush=True)
        _abort_process()


if __name__ == "__main__":
    main()
