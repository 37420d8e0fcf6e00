"""Choosing the device, and the precision that the network runs in."""

import os

import torch

from lungdet.errors import LungdetError

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device to run on.

    Args:
        name: "cpu", "cuda:N", "cuda" for the GPU of this process's local rank, or "auto" for that GPU if there is one.
    """
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise LungdetError(
            f"device is '{name}', which this machine does not have. Choose from: {', '.join(available)}."
        )
    return torch.device(name)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def choose_precision(name: str, device: torch.device) -> str:
    """`name`, or for "auto" the fastest precision on this device."""
    if name != "auto":
        return name
    if has_native_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"  # fp16 convolutions are very slow on a CPU


def wider_precision(precision: str, device: torch.device) -> str | None:
    if precision == "fp32":
        return None
    return "bf16" if precision == "fp16" and has_native_bf16(device) else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")
