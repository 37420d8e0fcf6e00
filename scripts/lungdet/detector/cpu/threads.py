"""Working on several scans at once, each with a share of torch's threads.

Much of a scan's work runs on one core, and the convolutions gain less than twice from two.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call applies the default, which would undo the next line
    torch.set_num_threads(count)  # also the default for new threads


def two_at_once(work: Callable[[Item], Output], items: Iterator[Item], count: int) -> Iterator[Output]:
    """`work` on the first `count` items, in the order in which they are finished. Torch must have two threads."""
    threads = torch.get_num_threads()
    cancelled = threading.Event()
    shares = [threads // 2, threads - threads // 2]

    def start_thread(share: int) -> None:
        _worker.cancelled = cancelled
        _use_threads(share)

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
        torch.set_num_threads(threads)


def ahead(work: Callable[[Item], Output], items: Sequence[Item], count: int) -> Iterator[Output]:
    """`work` on each item, in their order. `count` threads work on the next ones while the caller has this one."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(count, initializer=_use_threads, initargs=(max(threads // count, 1),))
    started: deque[Future[Output]] = deque()
    try:
        for item in items:
            started.append(pool.submit(work, item))
            if len(started) > count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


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
