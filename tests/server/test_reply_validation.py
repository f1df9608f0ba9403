import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict
from numpy.testing import assert_array_equal
from toy import ToyRun, build_validation_counts

from fedmaf_flwr.errors import RunError
from fedmaf_flwr.evaluation.histogram import ValidationCounts
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.server.checkpoint import read_progress
from fedmaf_flwr.simulation import transport
from fedmaf_flwr.simulation.transport import WorkerLostError

OVERRIDES = ("strategy=scaffold", "rounds=3")
DOUBLED_COUNTS = ValidationCounts.merge_counts([build_validation_counts(0)] * 2)


def set_arrays(**arrays):
    converted = {name: np.float32(values) for name, values in arrays.items()}
    return lambda reply: reply.arrays.update(converted)


def set_metrics(**fields):
    return lambda reply: reply.report["training"].update(fields)


def set_report(**fields):
    return lambda reply: reply.report.update(fields)


def send_error(code):
    return lambda reply: [Message(Error(code, "/secret/patient-49"), reply_to=reply.message)]


def inject_fault(round_number, sites, corrupt_reply):
    def apply_fault(request, reply):
        is_target = request.round == round_number and request.site in sites
        return corrupt_reply(reply) if is_target else None

    return apply_fault


@pytest.fixture(scope="module")
def model_without_reply(tmp_path_factory):
    run = ToyRun(tmp_path_factory.mktemp("absent"))
    return run.run_rounds(*OVERRIDES, hung=[(2, "b")]).model


@pytest.mark.parametrize(
    ("corrupt_reply", "reason"),
    [
        (set_arrays(model=[0, np.nan, 0, 1]), "non-finite"),
        (set_arrays(gradient=[0, np.inf, 0]), "non-finite"),
        (set_metrics(loss=np.nan), "non-finite"),
        (set_arrays(model=[1]), "malformed"),
        (set_arrays(model=[[0, 0], [0, 1]]), "malformed"),
        (set_arrays(extra=[1]), "malformed"),
        (set_report(attention=(0.25,) * 4), "malformed"),  # It was not requested.
        (set_report(validation=None), "malformed"),
        (lambda reply: [Message(RecordDict(), reply_to=reply.message)], "malformed"),
        (set_arrays(model=[0, 0, 0, -1]), "impossible value"),
        (set_report(round=1), "stale"),
        (set_report(site="a"), "duplicated"),
        (lambda reply: [reply.build_message(), reply.build_message()], "duplicated"),
        (set_metrics(slices=10**9), "impossible count"),
        (set_metrics(slices=0), "impossible count"),
        (set_metrics(metadata_slices=-1), "impossible count"),
        (set_report(validation=DOUBLED_COUNTS), "impossible count"),
        (send_error(protocol.SITE_FAILED), "failed"),
        (send_error(protocol.SITE_TIMED_OUT), "timed out"),
    ],
)
def test_validate_reply_invalid_reply_is_reported_and_unused(
    tmp_path, model_without_reply, corrupt_reply, reason
):
    run = ToyRun(tmp_path, fault=inject_fault(2, "b", corrupt_reply))
    assert_array_equal(run.run_rounds(*OVERRIDES).model, model_without_reply)

    (refused,) = run.read_table("sites").query("status == 'refused'").itertuples()
    assert refused.round == 2
    assert refused.site == "b"
    assert refused.reason.startswith(reason)
    assert "secret" not in refused.reason
    (warning,) = [event.text for event in run.events if event.kind == "warning"]
    assert "site b" in warning
    assert refused.reason in warning
    assert list(run.read_table("rounds").sites_used) == [3, 2, 3]


@pytest.mark.parametrize(
    ("attention", "reason"),
    [
        ((np.nan,) * 4, "non-finite"),
        ((0.5, 0.5), "malformed"),
        ((2, -1, 0, 0), "malformed"),
        (None, "malformed"),
    ],
)
def test_validate_reply_invalid_attention_is_refused(tmp_path, attention, reason):
    run = ToyRun(tmp_path, fault=inject_fault(1, "b", set_report(attention=attention)))
    run.run_rounds("strategy=fedmaf", "rounds=1")
    (refused,) = run.read_table("sites").query("status == 'refused'").itertuples()
    assert refused.reason.startswith(reason)


def test_validate_reply_each_reply_is_parsed_once(tmp_path, monkeypatch):
    parsed, parse_reply = [], protocol.parse_reply
    monkeypatch.setattr(protocol, "parse_reply", lambda m: parsed.append(m) or parse_reply(m))
    run = ToyRun(tmp_path)
    run.run_rounds(*OVERRIDES)
    assert len(parsed) == len(run.grid.requests)


def test_quorum_missed_fails_without_keeping_round(tmp_path):
    run = ToyRun(tmp_path, fault=inject_fault(2, "ab", send_error(protocol.SITE_FAILED)))
    with pytest.raises(RunError, match="Round 2 got 1 usable replies from 3 sites"):
        run.run_rounds("rounds=3")
    assert len(read_progress(tmp_path).rounds) == 1
    assert list(run.read_table("sites").query("status == 'refused'").site) == ["a", "b"]
    assert len(run.run_rounds("rounds=3", "quorum=0.3").progress.rounds) == 3


def test_final_evaluation_refused_reply_is_recorded(tmp_path):
    run = ToyRun(tmp_path, fault=inject_fault(3, "b", send_error(protocol.SITE_FAILED)))
    assert set(run.run_rounds("rounds=2").progress.final_evaluation.client_accuracy) == {"a", "c"}
    (refused,) = run.read_table("sites").query("status == 'refused'").itertuples()
    assert refused.round == 3
    assert refused.site == "b"


def test_simulation_transport_dead_worker_aborts_round(tmp_path):
    with pytest.raises(WorkerLostError, match="site b died in round 2"):
        ToyRun(tmp_path, fault=inject_fault(2, "b", send_error(0))).run_rounds("rounds=3")
    assert len(read_progress(tmp_path).rounds) == 1


def test_simulation_transport_hung_worker_names_round_and_site(tmp_path, monkeypatch):
    run = ToyRun(tmp_path, fault=inject_fault(2, "b", lambda reply: []))
    run.run_rounds("rounds=1", "strategy=fedavg", hung=[(2, "b")])
    monkeypatch.setattr(transport, "GRACE_SECONDS", 0)
    with pytest.raises(WorkerLostError) as caught:
        run.run_rounds("rounds=3", "strategy=fedavg", "site_timeout=0.5")
    assert caught.value.hung == (2, "b")
