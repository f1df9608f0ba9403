"""The ClientApp. Flower also imports it in the server's process, so torch is imported late."""

import gc
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from flwr.app import Context, Error, Message, MessageType
from flwr.clientapp import ClientApp

from clients.release import release_reply, release_site_info
from fedmaf_flwr.errors import RestartRequiredError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.federation.site_info import AvailableLabels
from fedmaf_flwr.networking.queries import DESCRIBE_QUERY, EVALUATE_QUERY
from fedmaf_flwr.networking.rejection import RequestRejectedError

app = ClientApp()
_logger = logging.getLogger("fedmaf.site")


class _SiteTimeout(BaseException):
    """Not an Exception, so that no library catches it."""


@app.train()
@app.evaluate()
@app.query()
@app.query("describe")
@app.query("evaluate")
def handle_message(message: Message, context: Context) -> Message:
    """Reply to `message` as the site that it names, which is found through `context`."""
    with _pause_garbage_collection():
        from clients.client import SiteClient
        from clients.masking import MaskingClient
        from fedmaf_flwr.training.device import is_cuda_context_lost

        # A hospital differs from a simulated site only in how it finds its patients.
        if "folder" in context.node_config:
            from clients.deployed import find_site, parse_request
        else:
            from clients.simulated import find_site, parse_request

    site = None
    try:
        request = parse_request(message)
        with _enforce_timeout(request.seconds_allowed):
            if message.metadata.message_type in (DESCRIBE_QUERY, EVALUATE_QUERY):
                from clients.deployed import answer_query

                return Message(answer_query(message, request, context), reply_to=message)
            site = find_site(message, request, context)
            if message.metadata.message_type == MessageType.QUERY:
                labels = AvailableLabels.from_scans(site.scans.train)
                return Message(release_site_info(site.counts, labels), reply_to=message)
            if request.masking and (step := request.masking.step):
                return Message(MaskingClient(site, request).answer_step(step), reply_to=message)
            arrays = protocol.decode_arrays(message)
            reply = SiteClient(site, request).build_reply(arrays)
            if request.opens_masked_sum:
                reply = MaskingClient(site, request).withhold_results(reply, arrays)
            return Message(release_reply(request, reply.report, reply.arrays), reply_to=message)
    except RequestRejectedError as rejection:
        _logger.warning("A request was declined: %s.", rejection)
        return Message(rejection.error, reply_to=message)
    except _SiteTimeout:
        _logger.warning("Site %s stopped its work on round %d", request.site, request.round)
        return Message(Error(protocol.SITE_TIMED_OUT), reply_to=message)
    except Exception as error:
        _logger.exception("A site failed in round %s", message.metadata.group_id)
        if site and is_cuda_context_lost(site.device):
            raise RestartRequiredError("A CUDA error made the GPU unusable.") from error
        return Message(Error(protocol.SITE_FAILED), reply_to=message)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The garbage collector takes a fifth of torch's import time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def _enforce_timeout(seconds: float) -> Iterator[None]:
    """Raise _SiteTimeout after `seconds`, which frees the worker for other sites."""

    def raise_timeout(*_: object) -> NoReturn:
        signal.signal(signal.SIGALRM, previous_handler)  # A second signal must not break clean-up.
        raise _SiteTimeout

    previous_handler = signal.getsignal(signal.SIGALRM)
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
