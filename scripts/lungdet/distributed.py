"""Collective operations under torchrun. Every rank must make the same calls. In one process they do nothing."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lungdet.errors import LungdetError

T = TypeVar("T")


def world_size() -> int:
    """The number of ranks; 1 without torchrun."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """This process's number among all ranks; 0 without torchrun."""
    return dist.get_rank() if dist.is_initialized() else 0


def is_main_process() -> bool:
    """Whether this is the one rank that writes files."""
    return rank() == 0


def shard(items: Sequence[T]) -> Sequence[T]:
    """This rank's items: no item twice, and possibly none."""
    return items[rank() :: world_size()]


def all_gather(items: Sequence[T]) -> list[T]:
    """Every rank's items, on every rank."""
    if world_size() == 1:
        return list(items)
    parts: list[Sequence[T]] = [[] for _ in range(world_size())]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def from_main_process(function: Callable[[], T]) -> T:
    """Call `function` on the main process only. Every rank gets its result, or its LungdetError."""
    outcomes: list[T | LungdetError] = []
    if is_main_process():
        try:
            outcomes.append(function())
        except LungdetError as error:
            outcomes.append(error)
    (outcome,) = all_gather(outcomes)
    if isinstance(outcome, LungdetError):
        raise outcome
    return outcome


def all_mean(values: Tensor) -> Tensor:
    """The mean over the ranks. It may overwrite `values`."""
    if world_size() > 1:
        dist.all_reduce(values)
    return values / world_size()


def means(values: Mapping[str, Tensor | float], device: torch.device) -> dict[str, float]:
    """Each scalar's mean over the ranks. It waits for the device once, however many there are."""
    scalars = [
        value.detach().float() if isinstance(value, Tensor) else torch.full((), float(value), device=device)
        for value in values.values()
    ]
    return dict(zip(values, all_mean(torch.stack(scalars)).tolist(), strict=True))


def on_any_rank(flag: bool, device: torch.device) -> bool:
    """Whether `flag` is true on at least one rank."""
    if world_size() == 1:
        return flag
    return means({"flag": flag}, device)["flag"] > 0


@contextmanager
def process_group(device: torch.device, timeout_minutes: float) -> Iterator[None]:
    """Join the other ranks, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "nccl"
    dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes))
    try:
        yield
    finally:
        dist.destroy_process_group()
