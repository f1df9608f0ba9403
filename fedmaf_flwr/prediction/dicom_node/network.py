"""The DICOM associations: receiving studies, and sending answers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pydicom
from pydicom.uid import (
    AllTransferSyntaxes,
    CTImageStorage,
    DeflatedExplicitVRLittleEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    JPEG2000Lossless,
    JPEGLosslessSV1,
    JPEGLSLossless,
    RLELossless,
)
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.events import Event, EventHandlerType
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]  # Made at import.
from pynetdicom.status import code_to_category

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.dicom.files import get_text
from fedmaf_flwr.prediction.dicom_node.settings import (
    AE_TITLE,
    Destination,
    NodeSettings,
    TlsContexts,
)
from fedmaf_flwr.prediction.dicom_node.spool import Spool

_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_MAX_ASSOCIATIONS = 32
_MAX_PDU_BYTES = 2**20
_TIMEOUT_SECONDS = 30
_CT_CLASSES = (CTImageStorage, f"{CTImageStorage}.1", f"{CTImageStorage}.2")
_PREFERRED_SYNTAXES = [ExplicitVRLittleEndian, ImplicitVRLittleEndian]
_LOSSLESS_SYNTAXES = [JPEGLosslessSV1, JPEGLSLossless, JPEG2000Lossless, RLELossless]
_logger = logging.getLogger("fedmaf.serve")


class DeliveryError(Exception):
    """The destination did not store an answer."""


@contextmanager
def receive_studies(settings: NodeSettings, spool: Spool) -> Iterator[int]:
    """Store incoming CT instances in `spool` while the context is open. Yield the port.

    `settings` gives the address and the permitted senders.
    """
    entity = AE(AE_TITLE)
    entity.require_calling_aet = list(settings.allowed_ae_titles)
    entity.maximum_associations, entity.maximum_pdu_size = _MAX_ASSOCIATIONS, _MAX_PDU_BYTES
    # The first syntax that a sender offers too is chosen, so lossless ones come before lossy ones.
    syntaxes = list(
        dict.fromkeys([*_PREFERRED_SYNTAXES, *_LOSSLESS_SYNTAXES, *AllTransferSyntaxes])
    )
    syntaxes.remove(DeflatedExplicitVRLittleEndian)  # pynetdicom inflates it without a size limit.
    entity.add_supported_context(Verification)
    # A study also holds dose reports and screenshots. Refusing them would fail the whole transfer.
    for context in AllStoragePresentationContexts:
        assert context.abstract_syntax is not None
        entity.add_supported_context(context.abstract_syntax, syntaxes)
    handlers: list[EventHandlerType] = [
        (evt.EVT_C_STORE, _handle_store, [spool]),
        (evt.EVT_RELEASED, lambda event: spool.end_association(event.assoc, is_released=True)),
        (evt.EVT_ABORTED, lambda event: spool.end_association(event.assoc, is_released=False)),
        (evt.EVT_REJECTED, _log_rejection),
    ]
    try:
        server = entity.start_server(
            (settings.host, settings.port),
            block=False,
            ssl_context=settings.tls.server if settings.tls else None,
            evt_handlers=handlers,
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"The node cannot listen on {settings.host}:{settings.port} ({error}). "
            "Choose another --port or --host."
        ) from None
    try:
        assert server is not None  # start_server returns None only with block=True.
        yield server.server_address[1]
    finally:
        entity.shutdown()


def send_files(paths: Sequence[Path], destination: Destination, tls: TlsContexts | None) -> None:
    """Store the DICOM files at `paths` at `destination`, over `tls` if given.

    Raises DeliveryError unless it stores them all.
    """
    datasets, entity = [pydicom.dcmread(path) for path in paths], AE(AE_TITLE)
    entity.connection_timeout = entity.acse_timeout = entity.dimse_timeout = _TIMEOUT_SECONDS
    for dataset in datasets:
        entity.add_requested_context(dataset.SOPClassUID, _PREFERRED_SYNTAXES)
    try:
        association = entity.associate(
            destination.host,
            destination.port,
            ae_title=destination.ae_title,
            tls_args=(tls.client, destination.host) if tls else None,
        )
    except (OSError, ValueError) as error:
        raise DeliveryError(f"it cannot be reached ({error})") from None
    if not association.is_established:
        raise DeliveryError(
            f"it rejected the AE title {AE_TITLE}"
            if association.is_rejected
            else "it did not connect"
        )
    failures = []
    try:
        for dataset in datasets:
            try:
                status = association.send_c_store(dataset).get("Status")
            except RuntimeError, ValueError:  # It aborted, or does not accept this SOP class.
                status = None
            if status is None or code_to_category(status) not in ("Success", "Warning"):
                failures.append(dataset.Modality + ("" if status is None else f" (0x{status:04X})"))
    finally:
        association.release()
    if failures:
        raise DeliveryError(f"it did not store the {' and the '.join(failures)}")


def _handle_store(event: Event, spool: Spool) -> int:
    assert isinstance(event.request, C_STORE)
    try:
        dataset = event.dataset
        is_ct = event.request.AffectedSOPClassUID in _CT_CLASSES or (
            get_text([dataset], "Modality") == "CT" and "ImagePositionPatient" in dataset
        )
        study_id = "\\".join(get_text([dataset], key) for key in ("PatientID", "StudyInstanceUID"))
    except Exception as error:  # pydicom parses lazily, and raises unrelated types.
        _logger.warning("An instance cannot be parsed (%s).", type(error).__name__)
        return _CANNOT_UNDERSTAND
    if not is_ct:  # This includes our own answers, if the PACS forwards them.
        return _SUCCESS
    try:
        instance_id = str(event.request.AffectedSOPInstanceUID)
        spool.store_instance(event.assoc, study_id, instance_id, event.encoded_dataset())
    except OSError as error:
        _logger.warning("An instance was refused: %s.", error.strerror)
        return _OUT_OF_RESOURCES
    return _SUCCESS


def _log_rejection(event: Event) -> None:
    request = event.assoc.requestor.primitive
    assert request is not None  # A rejection is the response to an A-ASSOCIATE request.
    _logger.warning("Rejected an association from the AE title %r.", request.calling_ae_title)
