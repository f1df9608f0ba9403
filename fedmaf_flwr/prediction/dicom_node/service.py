"""The node's threads: associations fill the spool, this thread scores, and another delivers."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from fedmaf_flwr.prediction.dicom_node.answers import answer_study
from fedmaf_flwr.prediction.dicom_node.network import DeliveryError, receive_studies, send_files
from fedmaf_flwr.prediction.dicom_node.settings import AE_TITLE, NodeSettings
from fedmaf_flwr.prediction.dicom_node.spool import Spool
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.storage.output_directory import OutputKind, open_output_directory

_POLL_SECONDS = 0.05
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 10.0
_NODE_OUTPUT = OutputKind("DICOM node", nested_directory="studies")
_logger = logging.getLogger("fedmaf.serve")


def serve_model(
    scorer: Scorer,
    output_directory: Path,
    settings: NodeSettings,
    stop_event: threading.Event,
    on_listening: Callable[[int], None] | None = None,
) -> None:
    """Answer studies with `scorer` until `stop_event` is set, with the state in `output_directory`.

    `on_listening` is called with the port once the node accepts associations. `settings` holds the
    node's options.
    """
    with open_output_directory(output_directory, _NODE_OUTPUT) as output:
        output.start_recording()  # Writes the manifest, by which a restart knows the directory.
        spool = Spool(output_directory, settings.max_spool_bytes)
        delivery = threading.Thread(target=_deliver_answers, args=(spool, settings, stop_event))
        with receive_studies(settings, spool) as port:
            _logger.info("Listening on %s:%d as %s.", settings.host, port, AE_TITLE)
            if on_listening:
                on_listening(port)
            delivery.start()
            try:
                _answer_studies(scorer, spool, settings, stop_event)
            finally:
                stop_event.set()
                delivery.join()


def _answer_studies(
    scorer: Scorer, spool: Spool, settings: NodeSettings, stop_event: threading.Event
) -> None:
    while not stop_event.is_set():
        study = spool.find_ready_study(settings.idle_seconds, settings.incomplete_seconds)
        if study is None:
            stop_event.wait(_POLL_SECONDS)
            continue
        try:
            answer_study(scorer, spool, study)
        except Exception as error:  # The other studies must still be answered.
            _logger.error(
                "%s failed (%s: %s). It stays in the spool, and is tried again.",
                *(study.key, type(error).__name__, error),
            )
            spool.postpone_study(study)


def _deliver_answers(spool: Spool, settings: NodeSettings, stop_event: threading.Event) -> None:
    wait_seconds, reported_failure = _POLL_SECONDS, ""
    while not stop_event.wait(wait_seconds):
        failure = ""
        for directory in spool.list_outbox():
            if stop_event.is_set():
                return
            try:
                _deliver_answer(spool, settings, directory)
            except (DeliveryError, OSError) as error:
                failure = str(error)
        if failure and failure != reported_failure:
            _logger.warning(
                "Delivery to %s failed, and is retried: %s.", settings.destination, failure
            )
        backoff_seconds = min(max(2 * wait_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        wait_seconds, reported_failure = backoff_seconds if failure else _POLL_SECONDS, failure


def _deliver_answer(spool: Spool, settings: NodeSettings, directory: Path) -> None:
    """A kill after the send repeats it with the same UIDs, which a PACS stores only once."""
    paths = sorted(directory.glob("*.dcm"))
    if settings.destination and paths:
        send_files(paths, settings.destination, settings.tls)
        _logger.info("%s was delivered to %s.", directory.name, settings.destination)
    spool.archive_answer(directory)
