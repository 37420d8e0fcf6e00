"""Working on two scans at once, each with half of torch's threads.

Much of a scan's work runs on one core, and the convolutions gain less than twice from two.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Item = TypeVar("Item")
Output = TypeVar("Output")

_IN_MEMORY = 3  # items: the third is read meanwhile


def two_at_once(work: Callable[[Item], Output], items: Iterator[Item]) -> Iterator[Output]:
    """Like `map`. Only the caller's thread advances `items`. Torch must have two threads or more."""
    threads = torch.get_num_threads()
    shares = [threads // 2, threads - threads // 2]
    pool = ThreadPoolExecutor(2, initializer=lambda: _set_threads(shares.pop()))
    started: deque[Future[Output]] = deque()
    try:
        while True:
            with _torch_threads(threads // 2):
                while len(started) < _IN_MEMORY and (item := next(items, None)) is not None:
                    started.append(pool.submit(work, item))
                    del item
            if not started:
                return
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        _set_threads(threads)


def _set_threads(count: int) -> int:
    """For this thread, and for threads that start later. Returns the count before."""
    before = torch.get_num_threads()  # a thread's first call also applies the default, which would undo the next line
    torch.set_num_threads(count)
    return before


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = _set_threads(count)
    try:
        yield
    finally:
        _set_threads(before)
