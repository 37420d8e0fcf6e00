"""The processes that make batches: how many, their shared memory, and how they outlive a signal."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lungdet.errors import LungdetError

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
SHARED_MEMORY_REMEDY = "Give it more (docker run --shm-size 2g), or set --train#dataloader#num_workers lower, or to 0."
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_MAX_WORKERS = 16
_BATCHES_IN_USE = 3  # by the trainer and its handlers, beside those that wait
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def usable_cores() -> int:
    """Those that Slurm or a container allows, which may be far fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or no limit
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def choose_workers(asked: int | None, *, on_gpu: bool, batch_bytes: int, prefetch: int) -> int:
    """By default all but one of this rank's cores for a GPU. On a CPU the network has better use for them."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    workers = asked or 0
    if asked is None and on_gpu:
        workers = min(max(usable_cores() // ranks - 1, 1), _MAX_WORKERS)
    if workers <= 0 or not SHARED_MEMORY.is_dir():
        return workers
    free = shutil.disk_usage(SHARED_MEMORY).free
    needed = ranks * (workers * prefetch + _BATCHES_IN_USE) * batch_bytes
    if needed <= free:
        return workers
    problem = (
        f"{workers} loader workers need {needed / 2**20:.0f} MB of shared memory, but {SHARED_MEMORY} has "
        f"{free / 2**20:.0f} MB free."
    )
    if asked is not None:
        raise LungdetError(f"{problem} {SHARED_MEMORY_REMEDY}")
    workers = max((free // ranks // batch_bytes - _BATCHES_IN_USE) // prefetch, 0)
    log.warning("%s Training uses %d, and may be slow. Give it more (docker run --shm-size 2g).", problem, workers)
    return workers


def start_method() -> str | None:
    """Forking where it is safe, unless the program has chosen: any other way imports MONAI again in each worker."""
    default = "fork" if sys.platform == "linux" else None
    return multiprocessing.get_start_method(allow_none=True) or default


class SignalShield:
    """A `worker_init_fn`. Slurm, torchrun and Ctrl-C signal every process of a job, and a worker that died of that
    would end training before its checkpoint. Outside `active`, SIGTERM ends a worker, as Python's exit relies on."""

    def __init__(self) -> None:
        self._active: Any = multiprocessing.RawValue("b", 0)

    def __call__(self, _worker: int) -> None:
        parent = os.getppid()

        def on_sigterm(*_: object) -> None:
            if not self._active.value or os.getppid() != parent:
                os._exit(0)

        signal.signal(signal.SIGTERM, on_sigterm)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this, the workers ignore SIGTERM while their parent lives."""
        self._active.value = 1
        try:
            yield
        finally:
            self._active.value = 0


@contextmanager
def signals_deferred() -> Iterator[None]:
    """For starting workers. They inherit the mask, so no signal reaches one before its `SignalShield` is set up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
