import os

import pytest
from deployment_fixture import DeploymentFixture, run_command

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.hub.directory import HubDirectory
from fedmaf_flwr.hub.job_queue import HubJob, JobQueue
from fedmaf_flwr.networking import keys


@pytest.fixture
def deployment(tmp_path):
    return DeploymentFixture(tmp_path, sites=("north",))


def admit_key(deployment, key_file, *arguments, status=2):
    return run_command("hub", "admit", deployment.hub, key_file, *arguments, status=status)


def test_hub_init_existing_directory_or_host_with_port_is_refused(deployment, tmp_path):
    assert "exists already" in run_command("hub", "init", deployment.hub, "--host", "a", status=2)
    assert "no port" in run_command("hub", "init", tmp_path / "b", "--host", "a.test:443", status=2)
    assert not (tmp_path / "b").exists()


def test_hub_admit_private_or_duplicate_key_or_bad_name_is_refused(deployment):
    north, new_key = deployment.get_site("north"), deployment.create_site("new").public_key_file
    assert "is a private key" in admit_key(deployment, north.path / "site.key")
    assert "that key already" in admit_key(deployment, north.public_key_file, "--name", "b")
    assert "that name already" in admit_key(deployment, new_key, "--name", "North")
    assert "not a valid site name" in admit_key(deployment, new_key, "--name", "../a")


def test_hub_admit_non_ascii_name_uses_ascii_file_name(deployment):
    admit_key(deployment, deployment.create_site("new").public_key_file, "--name", "沈阳", status=0)
    hub = HubDirectory(deployment.hub)
    assert list(hub.read_site_keys()) == ["north", "沈阳"]
    assert all(path.name.isascii() for path in (hub.path / "sites").iterdir())
    run_command("hub", "remove", hub.path, "沈阳")
    assert list(hub.read_site_keys()) == ["north"]


def test_hub_init_own_certificate_is_accepted_only_if_valid(tmp_path):
    ca_key = keys.generate_key()
    files = {
        "ca": keys.create_ca_certificate(ca_key) + keys.format_private_key(ca_key),
        "valid": keys.create_identity("hub.test", ca_key),
        "expired": keys.create_identity("hub.test", ca_key, validity_days=-1),
        "other-host": keys.create_identity("other.test", ca_key),
        "other-ca": keys.create_identity("hub.test", keys.generate_key()),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def create_hub(certificate, key, status=2):
        return run_command(
            *("hub", "init", tmp_path / "hub", "--host", "hub.test", "--ca", tmp_path / "ca"),
            *("--certificate", tmp_path / certificate, "--key", tmp_path / key),
            status=status,
        )

    assert "expired" in create_hub("expired", "expired")
    assert "mismatch" in create_hub("other-host", "other-host")
    assert "would refuse" in create_hub("other-ca", "other-ca")
    assert "not a pair" in create_hub("valid", "expired")
    create_hub("valid", "valid", status=0)
    assert "PRIVATE" not in (tmp_path / "hub/invitation.toml").read_text()
    assert "Add --certificate" in run_command("hub", "renew", tmp_path / "hub", status=2)


def test_hub_renew_own_ca_keeps_invitations_valid(deployment, tmp_path):
    identity_file = deployment.hub / "hub.pem"
    old_identity = identity_file.read_text()
    assert "Every site needs" not in run_command("hub", "renew", deployment.hub)
    assert identity_file.read_text() != old_identity
    ca_pem = deployment.get_site("north").read_invitation().authority
    assert "PRIVATE" not in ca_pem
    keys.verify_identity(identity_file.read_text(), ca_pem, "127.0.0.1", tmp_path)


def test_hub_run_stopped_hub_or_pooling_strategy_is_refused(deployment):
    assert "not running" in deployment.submit_run("a", status=2)
    assert "only a simulation" in deployment.submit_run("a", "strategy=centralized", status=2)
    assert "allow_unmasked" in deployment.submit_run("a", "strategy=trimmed_mean", status=2)


def test_hub_command_readable_or_replaceable_directory_is_refused(deployment, tmp_path):
    deployment.hub.chmod(0o755)
    assert "chmod 700" in run_command("hub", "status", deployment.hub, status=2)
    deployment.hub.chmod(0o700)
    tmp_path.chmod(0o777)
    assert "could replace" in run_command("hub", "status", deployment.hub, status=2)
    tmp_path.chmod(0o1777)
    assert "not running" in run_command("hub", "status", deployment.hub)


def test_hub_run_world_writable_strategy_code_is_refused(deployment, tmp_path):
    (config_dir := tmp_path / "strategies").mkdir()
    (config_dir / "rule.py").touch()
    (config_dir / "rule.py").chmod(0o666)
    output = deployment.submit_run("a", "--config-dir", config_dir, status=2)
    assert f"Other accounts can write to '{config_dir / 'rule.py'}'" in output


def test_read_job_file_of_other_account_is_refused(tmp_path, monkeypatch):
    queue, config = JobQueue(tmp_path), load_config(demo=True)
    job = HubJob(id="1", out=tmp_path, config=config, config_dir=None, sites=(), force=False)
    queue.submit_job(job)
    assert queue.read_job() == job
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(InputError, match="written by another account"):
        queue.read_job()
