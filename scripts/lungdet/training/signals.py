"""Turns SIGTERM and Ctrl-C into a request to stop after a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def catching_signals(stop_requested: threading.Event) -> Iterator[None]:
    """Within this, a signal only sets `stop_requested`. A second Ctrl-C ends the process at once.

    A second SIGTERM does not: a rank gets one from Slurm, and another that torchrun passes on.
    """
    if threading.current_thread() is not threading.main_thread():  # no other can set handlers
        yield
        return

    def request_stop(number: int, _frame: object) -> None:
        stop_requested.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, request_stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
