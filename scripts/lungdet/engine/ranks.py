"""Working together under torchrun. In a single process each of these does the obvious nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def writes() -> bool:
    """Whether this is the one rank that writes files."""
    return index() == 0


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's items: no item twice, and possibly none."""
    return items[index() :: count()]


def gather(items: Sequence[T]) -> list[T]:
    """Every rank's items, on every rank."""
    if count() == 1:
        return list(items)
    parts: list[Sequence[T]] = [[] for _ in range(count())]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def mean(values: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(values)
    return values / count()


@contextmanager
def joined(device: torch.device, timeout_minutes: float) -> Iterator[None]:
    """Join the other ranks, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=timeout_minutes))
    try:
        yield
    finally:
        dist.destroy_process_group()
