import pytest
import torch

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.training.device import (
    disable_tf32,
    enable_mixed_precision,
    is_cuda_context_lost,
    list_usable_gpus,
    resolve_device,
    resolve_precision,
)


def mock_gpu_count(monkeypatch, gpu_count, capabilities=((8, 6), (8, 6))):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "compute_120"])


@pytest.mark.parametrize(("gpu_count", "expected"), [(0, "cpu"), (1, "cuda")])
def test_resolve_device_auto_prefers_gpu(monkeypatch, gpu_count, expected):
    mock_gpu_count(monkeypatch, gpu_count)
    assert resolve_device("auto") == torch.device(expected)


@pytest.mark.parametrize(("gpu_count", "name"), [(0, "cuda"), (2, "cuda:2"), (2, "cuda:256")])
def test_resolve_device_absent_gpu_raises_with_remedy(monkeypatch, gpu_count, name):
    mock_gpu_count(monkeypatch, gpu_count)
    with pytest.raises(InputError, match=f"'device={name}'.*device=cpu"):
        resolve_device(name)


def test_resolve_device_outdated_driver_counts_as_no_gpu(monkeypatch):
    mock_gpu_count(monkeypatch, 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert list_usable_gpus() == []
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(InputError, match="check the driver"):
        resolve_device("cuda")


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "float32"), ((8, 0), "bfloat16")])
def test_resolve_precision_gpu_uses_bfloat16_from_ampere(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert resolve_precision(torch.device("cuda")) == expected


def test_resolve_precision_avx2_cpu_returns_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert resolve_precision(torch.device("cpu")) == "float32"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_enable_mixed_precision_sets_matmul_dtype(precision):
    with enable_mixed_precision(torch.device("cpu"), precision):
        assert (torch.eye(2) @ torch.eye(2)).dtype == getattr(torch, precision)


def test_resolve_device_gpu_without_kernels_is_skipped_or_refused(monkeypatch):
    capabilities = [(7, 0), (8, 0), (8, 9), (9, 0), (13, 0)]
    mock_gpu_count(monkeypatch, 5, capabilities)
    assert list_usable_gpus() == [2, 4]
    assert resolve_device("auto") == resolve_device("cuda") == torch.device("cuda:2")
    mock_gpu_count(monkeypatch, 1, capabilities)
    assert resolve_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match=r"is sm_70.*only for sm_75.*device=cpu"):
        resolve_device("cuda")


def test_disable_tf32_applies_inside_and_restores_callers_settings(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with disable_tf32():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


def test_is_cuda_context_lost_follows_synchronization(monkeypatch):
    def raise_sticky_error(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert not is_cuda_context_lost(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "synchronize", raise_sticky_error)
    assert is_cuda_context_lost(torch.device("cuda"))
    assert not is_cuda_context_lost(torch.device("cpu"))
