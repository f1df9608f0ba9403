"""The node, with pynetdicom as the sender and the PACS, all on loopback ports of their own."""

import socket
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from queue import Queue

import highdicom
import pydicom
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hospital_files import write_dicom
from prediction.builders import make_head, read_csv
from pydicom.uid import (
    CTImageStorage,
    DeflatedExplicitVRLittleEndian,
    JPEGExtended12Bit,
    JPEGLosslessSV1,
)
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import Verification

from fedmaf_flwr import InputError
from fedmaf_flwr.prediction.dicom_node.service import serve_model
from fedmaf_flwr.prediction.dicom_node.settings import Destination, NodeSettings, TlsContexts
from fedmaf_flwr.prediction.dicom_node.spool import Spool
from fedmaf_flwr.prediction.scorer import Scorer

pytestmark = pytest.mark.slow

LOOPBACK = "127.0.0.1"
SETTINGS = NodeSettings(LOOPBACK, 0, ("SENDER",), None, None, 0.05, 60, 10**8)


@pytest.fixture(scope="module")
def scorer(positive_model):
    return Scorer.from_directory(positive_model, torch.device("cpu"))


class Pacs:
    def __init__(self):
        self.datasets, self.status, self.refusal_count = [], 0, 0

    def handle_store(self, event):
        if self.status:
            self.refusal_count += 1
        else:
            event.dataset.file_meta = event.file_meta
            self.datasets.append(event.dataset)
        return self.status


@contextmanager
def run_pacs(ssl_context=None):
    pacs, entity = Pacs(), AE("PACS")
    entity.supported_contexts = AllStoragePresentationContexts
    handlers = [(evt.EVT_C_STORE, pacs.handle_store)]
    server = entity.start_server((LOOPBACK, 0), False, ssl_context, evt_handlers=handlers)
    pacs.destination = Destination("PACS", LOOPBACK, server.server_address[1])
    try:
        yield pacs
    finally:
        entity.shutdown()


@pytest.fixture
def pacs():
    with run_pacs() as running_pacs:
        yield running_pacs


@contextmanager
def run_node(scorer, directory, **settings):
    stop_event, ports = threading.Event(), Queue()
    arguments = (scorer, directory, replace(SETTINGS, **settings), stop_event, ports.put)
    thread = threading.Thread(target=serve_model, args=arguments)
    thread.start()
    try:
        yield ports.get(timeout=30)
    finally:
        stop_event.set()
        thread.join()


def open_association(port, ae_title="SENDER", **options):
    entity = AE(ae_title)
    for sop_class in (CTImageStorage, Verification):
        entity.add_requested_context(sop_class)
    return entity.associate(LOOPBACK, port, ae_title="FEDMAF", **options)


def send_instances(port, paths, **options):
    association = open_association(port, **options)
    statuses = [association.send_c_store(pydicom.dcmread(path)).Status for path in paths]
    association.release()
    return statuses


def write_self_signed_identity(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, margin = datetime.now(UTC), timedelta(hours=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - margin, now + margin)
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key_text = key.private_bytes(pem, key_format, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + key_text)
    return path


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def list_state(directory, name):
    return sorted((directory / "studies" / name).iterdir())


def list_report_text(report):
    return [element.value for element in report.iterall() if element.keyword == "TextValue"]


def test_serve_answers_study_once_with_seg_and_sr_and_deletes_it(scorer, pacs, tmp_path):
    paths = write_dicom(tmp_path / "in", make_head(), PatientSex="U")
    bone_paths = write_dicom(tmp_path / "in", make_head(), series=3, ConvolutionKernel="BONE")
    with run_node(scorer, tmp_path / "out", destination=pacs.destination) as port:
        assert set(send_instances(port, bone_paths + paths)) == {0}
        wait_until(lambda: list_state(tmp_path / "out", "results"))
        for repeated_paths in (paths, bone_paths):
            assert set(send_instances(port, repeated_paths)) == {0}
            wait_until(lambda: not list_state(tmp_path / "out", "spool"))
    assert not list_state(tmp_path / "out", "outbox")
    (result,) = list_state(tmp_path / "out", "results")
    segmentation, report = pacs.datasets
    source = pydicom.dcmread(paths[0])
    assert segmentation.StudyInstanceUID == report.StudyInstanceUID == source.StudyInstanceUID
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert any("Research use only" in text for text in list_report_text(report))
    content = highdicom.sr.srread(result / "report.dcm").content
    (group,) = content.get_volumetric_roi_measurement_groups()
    assert group.referenced_segment.referenced_sop_instance_uid == segmentation.SOPInstanceUID
    volume_ml = segmentation.pixel_array.sum() * 3.5 * 3.5 * 35 / 1000
    assert group.get_measurements()[0].value == pytest.approx(volume_ml, abs=1e-3)


def test_serve_waits_for_rest_of_incomplete_scan(scorer, tmp_path):
    paths = write_dicom(tmp_path / "in", make_head())
    with run_node(scorer, tmp_path / "out", idle_seconds=0) as port:
        send_instances(port, paths[:3])
        # The node takes studies in order, so this one's answer shows that it has seen the first.
        send_instances(port, write_dicom(tmp_path / "other", make_head(), "P2"))
        wait_until(lambda: list_state(tmp_path / "out", "results"))
        assert len(list_state(tmp_path / "out", "spool")) == 1
        send_instances(port, paths[3:])
        wait_until(lambda: len(list_state(tmp_path / "out", "results")) == 2)
    for result in list_state(tmp_path / "out", "results"):
        assert read_csv(result / "findings.csv")["slices"].tolist() == [5]


def test_serve_after_timeout_gives_incomplete_negative_scan_no_verdict(
    negative_model, pacs, tmp_path
):
    scorer = Scorer.from_directory(negative_model, torch.device("cpu"))
    settings = {"destination": pacs.destination, "incomplete_seconds": 0.5}
    with run_node(scorer, tmp_path / "out", **settings) as port:
        send_instances(port, write_dicom(tmp_path / "in", make_head())[:3])
        wait_until(lambda: list_state(tmp_path / "out", "results"))
    (report,) = pacs.datasets
    assert any(text.startswith("No verdict") for text in list_report_text(report))


def test_serve_after_restart_delivers_spooled_study_and_queued_answer(scorer, pacs, tmp_path):
    directory, pacs.status = tmp_path / "out", 0xA700
    with run_node(scorer, directory, destination=pacs.destination) as port:
        send_instances(port, write_dicom(tmp_path / "a", make_head(), "A"))
        wait_until(lambda: pacs.refusal_count)
    with run_node(scorer, directory, destination=pacs.destination, idle_seconds=60) as port:
        send_instances(port, write_dicom(tmp_path / "b", make_head(), "B"))
        wait_until(lambda: list(directory.rglob(".released")))
    assert len(list(directory.glob("studies/spool/*/*.dcm"))) == 5
    pacs.status = 0
    with run_node(scorer, directory, destination=pacs.destination):
        wait_until(lambda: len(list_state(directory, "results")) == 2)
    answers = sorted(f"{dataset.PatientID} {dataset.Modality}" for dataset in pacs.datasets)
    assert answers == ["A SEG", "A SR", "B SEG", "B SR"]


def test_serve_accepts_only_allowed_ae_title_and_refuses_past_spool_limit(scorer, tmp_path):
    paths = write_dicom(tmp_path / "in", make_head())
    with run_node(
        scorer, tmp_path / "out", max_spool_bytes=int(2.5 * paths[0].stat().st_size)
    ) as port:
        assert open_association(port, "OTHER").is_rejected
        association = open_association(port)
        assert association.send_c_echo().Status == 0
        association.release()
        assert send_instances(port, paths[:3]) == [0, 0, 0xA700]


def test_serve_with_tls_requires_client_certificate_and_answers_over_tls(scorer, tmp_path):
    pem_path = write_self_signed_identity(tmp_path / "node.pem")
    tls = TlsContexts.from_files(pem_path, pem_path, pem_path)
    with ExitStack() as stack:
        pacs = stack.enter_context(run_pacs(tls.server))
        node = run_node(scorer, tmp_path / "out", tls=tls, destination=pacs.destination)
        port = stack.enter_context(node)
        anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anonymous.load_verify_locations(pem_path)
        assert not open_association(port, tls_args=(anonymous, LOOPBACK)).is_established
        paths = write_dicom(tmp_path / "in", make_head())
        with socket.create_connection((LOOPBACK, port)):  # A silent peer blocks no other.
            assert set(send_instances(port, paths, tls_args=(tls.client, LOOPBACK))) == {0}
        wait_until(lambda: len(pacs.datasets) == 2)


def test_serve_on_port_in_use_names_it(scorer, pacs, tmp_path):
    settings = replace(SETTINGS, port=pacs.destination.port)
    with pytest.raises(InputError, match="cannot listen"):
        serve_model(scorer, tmp_path, settings, threading.Event())


def test_spool_keeps_study_that_grew_during_analysis_or_was_aborted(tmp_path):
    spool = Spool(tmp_path, 100)
    spool.store_instance("first", "../study", "1", b"a")
    spool.end_association("first", is_released=True)
    study = spool.find_ready_study(0, 60)
    spool.store_instance("second", "../study", "2", b"b")
    assert spool.finish_study(study, spool.create_answer_directory()) is None
    spool.end_association("second", is_released=False)
    assert spool.find_ready_study(0, 60) is None
    assert len(list(Spool(tmp_path, 100).find_ready_study(0, 0).directory.glob("*.dcm"))) == 2


@pytest.mark.parametrize("text", ["PACS", "PACS@host", "@host:104", "A@host:0", "A@host:70000"])
def test_destination_from_malformed_text_is_refused(text):
    with pytest.raises(InputError, match="AE@HOST:PORT"):
        Destination.from_text(text)


@pytest.mark.parametrize(
    "changes", [{"allowed_ae_titles": ()}, {"allowed_ae_titles": (" ",)}, {"host": ""}]
)
def test_node_settings_that_would_accept_everyone_are_refused(changes):
    with pytest.raises(InputError):
        replace(SETTINGS, **changes)


def test_serve_negotiates_neither_deflated_nor_avoidable_lossy_syntax(scorer, tmp_path):
    entity = AE("SENDER")
    entity.add_requested_context(CTImageStorage, DeflatedExplicitVRLittleEndian)
    entity.add_requested_context(CTImageStorage, [JPEGExtended12Bit, JPEGLosslessSV1])
    with run_node(scorer, tmp_path / "out") as port:
        association = entity.associate(LOOPBACK, port, ae_title="FEDMAF")
        syntaxes = [context.transfer_syntax[0] for context in association.accepted_contexts]
        association.release()
    assert syntaxes == [JPEGLosslessSV1]
