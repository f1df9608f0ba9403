import json
import shutil
import uuid

import pytest
from deployment_fixture import run_command

PRIVATE = {"privacy": "patient", "epsilon": 5.0}  # One round costs 3.9, and two cost 5.4.


@pytest.fixture
def site(deployment):
    deployment.set_policy("north", **PRIVATE)
    return deployment.get_site("north")


def check_site(site):
    return run_command("site", "check", site.path, status=None)


def test_total_ledger_loose_run_budget_still_limits_spending(site, send_request):
    run = {"run": uuid.uuid4().hex}
    first_reply = send_request(parameters=run)
    assert not first_reply["budget_spent"]
    assert first_reply["epsilon_spent"] == pytest.approx(3.9, abs=0.1)
    assert send_request(parameters=run) == first_reply, "a repeated request is free"
    assert send_request(parameters=run, round=2)["budget_spent"]
    assert send_request()["budget_spent"]
    assert site.ledger.read_account().steps == 1
    assert f"ε spent so far: {first_reply['epsilon_spent']:.2f}" in check_site(site)


def test_total_ledger_unit_changed_or_file_deleted_rejects(deployment, site, send_request):
    send_request()
    deployment.set_policy("north", **PRIVATE | {"privacy": "slice"})
    assert "cannot be read" in send_request()
    deployment.set_policy("north", **PRIVATE)
    site.ledger.path.unlink()
    assert "cannot be read" in send_request()
    assert "restore" not in check_site(site).lower().replace(str(site.path).lower(), "")


def test_total_ledger_older_copy_is_recharged(site, send_request, caplog):
    unspent = site.ledger.path.read_bytes()
    send_request()
    site.ledger.path.write_bytes(unspent)
    assert send_request()["budget_spent"]
    assert site.ledger.read_account().steps == 1
    assert "older copy" in caplog.text


def test_run_ledger_deleted_is_recharged_from_total(site, send_request):
    run = {"run": uuid.uuid4().hex}
    spent = send_request(parameters=run)["epsilon_spent"]
    shutil.rmtree(site.path / "ledgers")
    assert send_request(parameters=run, round=2)["epsilon_spent"] == spent


def test_total_ledger_private_run_before_policy_required_it_counts(deployment, send_request):
    send_request()
    deployment.set_policy("north", **PRIVATE)
    assert send_request()["budget_spent"]


@pytest.mark.parametrize(
    "arguments",
    [{"mechanism": None}, {"mechanism": {"sigma": 0}}, {"parameters": {"budget": None}}],
)
def test_site_check_after_unprotected_update_claims_no_total(deployment, send_request, arguments):
    assert send_request(**arguments)["round"] == 1
    deployment.set_policy("north", **PRIVATE)
    output = check_site(deployment.get_site("north"))
    assert "no total ε holds for 5 of 5 training patients" in output
    assert "spent so far" not in output


def test_site_check_version_1_records_recovers_releases_from_audit(site, send_request):
    run_id = uuid.uuid4().hex
    send_request("query", parameters={"run": run_id})
    record_file = site.path / "runs" / f"{run_id}.json"
    fingerprints = json.loads(record_file.read_text())["fingerprints"]
    del fingerprints["test"]
    record_file.write_text(json.dumps({"format": 1, **fingerprints}))
    content = {
        "text": {"json": {"recipe": {"privacy": None}, "rule": "plain"}},
        "terms": {"json": {"run": run_id, "budget": None}},
    }
    entries = [{"event": "asked", "content": content}, {"event": "sent", "arrays": {"model": {}}}]
    (site.path / "audit.jsonl").write_text("\n".join(map(json.dumps, entries)))
    assert "no total ε holds for 5 of 5" in check_site(site)
