"""Selection of the device and the precision, and tuning of the memory allocator."""

import ctypes
import mmap
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import torch

from fedmaf_flwr.config.schema import DEVICE_PATTERN, Precision
from fedmaf_flwr.errors import InputError

# From glibc's malloc.h and Linux's mman.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TRIM_DISABLED = -1
_MADV_HUGEPAGE = 14
_RESERVED_HEAP_BYTES = 4 * 2**30  # Address space only: a page uses memory once it is written.


def list_usable_gpus() -> list[int]:
    """Return the indices of the CUDA GPUs that this PyTorch has a driver and kernels for."""
    return [index for index in range(_count_visible_gpus()) if _has_kernels(index)]


def resolve_device(name: str) -> torch.device:
    """Return the device called `name`. "auto" is the first usable GPU, or otherwise the CPU.

    Raises InputError if this machine has no such device, or PyTorch has no kernels for it.
    """
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise InputError(f"'device={name}' is not known. Use auto, cpu, cuda, cuda:N or mps.")
    if name in ("auto", "cuda") and (indices := list_usable_gpus()):
        return torch.device(f"cuda:{indices[0]}" if indices[0] else "cuda")
    if name == "auto":
        return torch.device("cpu")
    device_type, _, index_text = name.partition(":")
    index = int(index_text or 0)  # torch.device overflows at an index above 127.
    if device_type == "cuda" and index >= (gpu_count := _count_visible_gpus()):
        raise InputError(
            f"'device={name}' cannot be used: PyTorch finds {gpu_count or 'no'} CUDA GPU here. "
            "Use device=auto or device=cpu, or check the driver with nvidia-smi."
        )
    if device_type == "cuda" and not _has_kernels(index):
        major, minor = torch.cuda.get_device_capability(index)
        raise InputError(
            f"'device={name}' cannot be used: the GPU is sm_{major}{minor}, and this PyTorch has "
            f"kernels only for {', '.join(torch.cuda.get_arch_list())}. Install a PyTorch build "
            "for that GPU, or use device=cpu."
        )
    if device_type == "mps" and not torch.backends.mps.is_available():
        raise InputError(
            "'device=mps' cannot be used: PyTorch finds no Apple GPU here. Use device=auto."
        )
    return torch.device(name)


def resolve_precision(
    device: torch.device, name: Precision | Literal["auto"] = "auto"
) -> Precision:
    """Return `name`, or for "auto" bfloat16 if `device` supports it natively, else float32.

    Emulated bfloat16 is slower than float32.
    """
    if name != "auto":
        return name
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        # get_cpu_capability honours ATEN_CPU_CAPABILITY, which can disable AVX-512.
        is_native = (
            device.type == "cpu"
            and torch.cpu._is_avx512_bf16_supported()
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
        )
    return "bfloat16" if is_native else "float32"


def enable_mixed_precision(device: torch.device, precision: Precision) -> torch.autocast:
    """Return a context in which operations on `device` run in `precision`.

    Weights stay in float32, and bfloat16 needs no loss scaling.
    """
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=precision == "bfloat16")


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Make float32 exact on a GPU, where convolutions default to TF32's 10-bit mantissa.

    The setting is global, so this context must include the backward pass.
    """
    # Both resolve `allow_tf32` dynamically, so they have no common static type.
    backends: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    is_cuda_in_use = torch.cuda.is_initialized()
    tf32_backends = [backend for backend in backends if is_cuda_in_use and backend.allow_tf32]
    for backend in tf32_backends:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in tf32_backends:
            backend.allow_tf32 = True


def is_cuda_context_lost(device: torch.device) -> bool:
    """Return whether an error, such as an illegal memory access, has made `device` unusable.

    Every later CUDA call in the process then fails. Running out of memory is not such an error.
    """
    if device.type != "cuda":
        return False
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning freed activations to the kernel, which costs page faults.

    Call it from the main thread and train there, because other threads have their own heaps.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_DISABLED)
    # Grow the heap now and request huge pages, so that the first steps have few page faults too.
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(ctypes.c_size_t(_RESERVED_HEAP_BYTES)):
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(_RESERVED_HEAP_BYTES), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def _count_visible_gpus() -> int:
    """`device_count` alone also counts a GPU whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _has_kernels(index: int) -> bool:
    """A binary runs on later minor versions of its architecture, and PTX on any later one."""
    capability = torch.cuda.get_device_capability(index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(  # A ROCm build lists no such target.
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )
