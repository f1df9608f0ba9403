import stat
import sys

import pytest

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.simulation import environment
from fedmaf_flwr.simulation.environment import build_private_environment, create_scratch_directory
from fedmaf_flwr.simulation.resources import detect_local_capacity


@pytest.mark.parametrize("value", ["/tmp/é", "/absent", "/dev/null", ".", "/tmp/" + "long" * 30])
def test_create_scratch_directory_unsuitable_tmpdir_is_replaced(monkeypatch, value):
    monkeypatch.setenv("TMPDIR", value)
    with create_scratch_directory() as scratch_directory:
        assert str(scratch_directory.parent) == "/tmp"
        assert stat.S_IMODE(scratch_directory.stat().st_mode) == 0o700
    assert not scratch_directory.exists()


def test_create_scratch_directory_nothing_writable_gives_remedy(monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr(environment, "_SYSTEM_TEMPORARY_DIRECTORIES", ("/absent",))
    with pytest.raises(InputError, match=r"/absent.*Set TMPDIR"), create_scratch_directory():
        pass


def test_build_private_environment_local_ray_gets_new_token_and_no_proxy(tmp_path, monkeypatch):
    inherited = {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "known", "ALL_PROXY": "socks5://a"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    first, second = (build_private_environment(tmp_path, load_config()) for _ in range(2))
    assert first["RAY_AUTH_MODE"] == "token"
    assert len({first["RAY_AUTH_TOKEN"], second["RAY_AUTH_TOKEN"], "known"}) == 3
    assert "ALL_PROXY" not in first


def test_build_private_environment_cluster_finds_users_token(tmp_path, monkeypatch):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    variables = build_private_environment(tmp_path / "scratch", load_config(["ray.address=head:1"]))
    assert variables["RAY_AUTH_TOKEN_PATH"] == str(tmp_path / ".ray" / "auth_token")


def test_detect_local_capacity_without_ray_gives_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"needs Ray.*--python 3\.14"):
        detect_local_capacity("cpu")


@pytest.mark.parametrize(("inherited", "expected"), [("", "0,2"), ("7,GPU-a,GPU-b", "7,GPU-b")])
def test_format_visible_gpus_selects_within_inherited_list(monkeypatch, inherited, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert environment.format_visible_gpus([0, 2]) == expected
