import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Context, Message, RecordDict

from clients import app, client, simulated
from fedmaf_flwr.errors import RestartRequiredError
from fedmaf_flwr.federation import protocol
from fedmaf_flwr.site.worker import Task, Worker


def raise_cuda_error(*_):
    raise RuntimeError("CUDA error")


def test_handle_message_requires_restart_only_if_cuda_context_is_lost(monkeypatch):
    monkeypatch.setattr(simulated, "parse_request", lambda _: SimpleNamespace(seconds_allowed=60))
    site = SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(simulated, "find_site", lambda *_: site)
    monkeypatch.setattr(client, "SiteClient", raise_cuda_error)
    message, context = Message(RecordDict(), 1, "train"), Context(1, 1, {}, RecordDict(), {})

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert app.handle_message(message, context).error.code == protocol.SITE_FAILED
    monkeypatch.setattr(torch.cuda, "synchronize", raise_cuda_error)
    with pytest.raises(RestartRequiredError):
        app.handle_message(message, context)


def test_site_worker_after_lost_context_reports_failure_and_restarts_for_next_task(monkeypatch):
    first_task, second_task = (Task(Message(RecordDict(), 1, "train")) for _ in range(2))

    def lose_context(message):
        worker._assigned_task = second_task
        raise RestartRequiredError

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "execv", lambda program, arguments: sys.exit(program))
    worker = Worker(lose_context)
    worker.assign_task(first_task)
    with pytest.raises(SystemExit) as raised:
        worker.process_tasks()
    assert raised.value.code == sys.executable
    assert first_task.reply.error.code == protocol.SITE_FAILED
    assert second_task.reply is None
