"""TensorBoard: one event file, which every launch rewrites."""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from fedmaf_flwr.tracking.backend import Metrics, RunDescription, RunOutcome


class TensorboardBackend:
    def __init__(self, run: RunDescription) -> None:
        for event_file in run.directory.glob("events.out.tfevents.*"):
            event_file.unlink()
        self._writer = EventFileWriter(str(run.directory))
        # Makes a running TensorBoard discard what it read from the previous file.
        self._write_event(0, session_log=SessionLog(status=SessionLog.START))
        # Indented, so that TensorBoard renders the values as code and not as Markdown.
        lines = [f"    {key}: {value}" for key, value in run.settings.items()]
        self._write_event(0, summary=text_pb("settings", "\n".join(lines)))

    def log_round(self, round_number: int, metrics: Metrics) -> None:
        """Record the `metrics` of `round_number`."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write_event(round_number, summary=Summary(value=values))

    def log_results(self, last_round: int, metrics: Metrics) -> None:
        """Record the run's final `metrics` at the step `last_round`."""
        self.log_round(last_round, metrics)

    def finish_run(self, outcome: RunOutcome) -> None:
        """Flush the records, and end the tool's run with `outcome`."""
        self._writer.close()

    def _write_event(self, step: int, **fields: object) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **fields))
        self._writer.flush()
