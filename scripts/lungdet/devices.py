"""Choosing the device, and the precision that the network runs in."""

import logging
import os

import torch

from lungdet.errors import LungdetError
from lungdet.settings import Settings

log = logging.getLogger(__name__)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def choose_device(name: str) -> torch.device:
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


def choose_precision(settings: Settings, device: torch.device) -> str:
    if not settings.amp:
        precision, why = "fp32", "amp is off"
    elif settings.precision != "auto":
        precision, why = settings.precision, "as asked"
    elif has_native_bf16(device):
        precision, why = "bf16", "it is native here"
    else:  # fp16 convolutions are very slow on a CPU
        precision, why = "fp16" if device.type == "cuda" else "fp32", "there is no native bf16 here"
    log.info("Precision %s on %s: %s.", precision, device, why)
    return precision


def wider(precision: str, device: torch.device) -> str | None:
    if precision == "fp32":
        return None
    return "bf16" if precision == "fp16" and has_native_bf16(device) else "fp32"
