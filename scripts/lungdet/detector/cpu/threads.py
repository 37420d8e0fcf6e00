"""Working on two scans at once, each with half of torch's threads.

Much of a scan's work runs on one core, and the convolutions gain less than twice from two.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

Item = TypeVar("Item")
Output = TypeVar("Output")

_worker = threading.local()


class _Cancelled(BaseException):
    """Not an Exception, which would become a scan's result."""


def stop_if_cancelled() -> None:
    """For long work to call now and then, as Ctrl-C reaches only the main thread."""
    if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
        raise _Cancelled


def two_at_once(work: Callable[[Item], Output], items: Iterator[Item], count: int) -> Iterator[Output]:
    """`work` on the first `count` items, in the order in which they are finished. Torch must have two threads."""
    threads = torch.get_num_threads()
    cancelled = threading.Event()
    shares = [threads // 2, threads - threads // 2]

    def start_thread(share: int) -> None:
        _worker.cancelled = cancelled
        torch.get_num_threads()  # a thread's first call applies the default, which would undo the next line
        torch.set_num_threads(share)

    reader = ThreadPoolExecutor(1, initializer=lambda: start_thread(threads // 2))
    workers = ThreadPoolExecutor(2, initializer=lambda: start_thread(shares.pop()))
    started: list[Future[Output]] = []
    try:
        for number in range(1, count + 1):
            started.append(workers.submit(lambda read: work(read.result()), reader.submit(next, items)))
            while len(started) > (number < count):
                finished, _ = wait(started, return_when=FIRST_COMPLETED)
                yield started.pop(min(map(started.index, finished))).result()
    finally:
        cancelled.set()
        for pool in (reader, workers):
            pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # `start_thread` also set the default for new threads


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Reads the next item in a thread while the caller works on the current one."""

    def read_next() -> Future:
        # A thread for each scan: while a second one holds an OpenMP team, the network's runs far slower.
        reader = ThreadPoolExecutor(1)
        future = reader.submit(next, items, None)
        reader.shutdown(wait=False)
        return future

    coming = read_next()
    while (item := coming.result()) is not None:
        coming = read_next()
        yield item
