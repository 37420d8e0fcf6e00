"""Choosing the device, and the precision that the network runs in."""

import functools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lungdet.errors import LungdetError

log = logging.getLogger(__name__)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_INSTALL = "Install a build of torch that suits it: see https://pytorch.org/get-started."
# Only the CUDA allocator has an error type. cuDNN, cuBLAS, the driver and the CPU's allocator raise a RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|not enough memory|can(no|')t allocate memory|bad_alloc|_ALLOC(ATION)?_FAILED"
    r"|unable to find (an engine|a valid cuDNN algorithm)",
    re.IGNORECASE,
)


class OutOfMemoryError(LungdetError):
    """Memory ran out in training. Another fold would fare no better."""


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device to run on.

    Args:
        name: "cpu", "cuda:N", "cuda" for the GPU of this process's local rank, or "auto" for a GPU that the installed
            torch can run on, and otherwise the CPU.
    """
    name = str(name)
    if name == "cpu":
        return torch.device(name)
    if name == "auto":
        name = _automatic_device()
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise LungdetError(
            f"device is '{name}', which this machine does not have. Choose from: {', '.join(available)}. "
            f"{_why_invisible()}".rstrip()
        )
    device = torch.device(name)
    if device.type == "cuda" and (problem := _why_unusable(device.index)):
        raise LungdetError(f"{problem} Or give --device cpu.")
    return device


def _automatic_device() -> str:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    problems = [_why_unusable(index) for index in range(count)]
    if "" in problems:
        return "cuda" if "LOCAL_RANK" in os.environ else f"cuda:{problems.index('')}"
    problem = problems[0] if problems else _why_invisible()
    if problem:
        _warn_once(f"Running on the CPU. {problem}")
    return "cpu"


def _why_unusable(index: int) -> str:
    """`is_available` is true also for a GPU that this build of torch has no code for."""
    if not torch.cuda.is_available():
        return _why_invisible() or f"torch cannot start CUDA on this machine. {_INSTALL}"
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(index)
    # Machine code runs on later GPUs of its own generation, and PTX ("compute") on all later ones.
    usable = ((int(x), int(y)) <= (major, minor) and (kind == "compute" or int(x) == major) for kind, x, y in built)
    if not built or any(usable):
        return ""
    return (
        f"cuda:{index} has compute capability {major}.{minor}, but torch {torch.__version__} was built for "
        f"{', '.join(dict.fromkeys(f'{x}.{y}' for _, x, y in built))}. {_INSTALL}"
    )


def _has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or any(Path("/proc/driver/nvidia/gpus").glob("*"))


def _why_invisible() -> str:
    if torch.cuda.is_available() or not _has_nvidia_gpu():
        return ""
    found = "This machine has an NVIDIA GPU, but"
    if torch.version.cuda is None:
        return f"{found} torch {torch.__version__} was built without CUDA. {_INSTALL}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"{found} CUDA_VISIBLE_DEVICES is '{visible}', which hides it."
    return (
        f"{found} torch cannot see it. Check that the driver supports CUDA {torch.version.cuda} (nvidia-smi), that "
        "CUDA_VISIBLE_DEVICES names it, and that a container or job was given it (docker run --gpus all)."
    )


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a lack of memory on any device."""
    while error is not None and not isinstance(error, LungdetError):
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return True
        error = error.__cause__
    return False


def has_native_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulating it is slow."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def choose_precision(name: str, device: torch.device) -> str:
    """`name`, or for "auto" the fastest floating-point precision on this device."""
    if name != "auto":
        return name
    if has_native_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"  # fp16 convolutions are very slow on a CPU


def wider_precision(precision: str, device: torch.device) -> str | None:
    """The next precision to try after an overflow, or None after fp32."""
    if precision == "fp32":
        return None
    return "bf16" if precision == "fp16" and has_native_bf16(device) else "fp32"


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Like `torch.autocast`, but fp32 is full float32 on a GPU too."""
    with without_tf32(device), torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
        yield


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """By default a GPU's float32 convolutions keep only 10 bits of each input, as fp16 does."""
    backends: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    changed = [backend for backend in backends if device.type == "cuda" and backend.allow_tf32]
    for backend in changed:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in changed:
            backend.allow_tf32 = True
