"""Parses a folder's DICOM headers on another core, while the command imports torch.

It only fills the cache of `read_header`, which checks each entry against its file. So it may fail or be late.
"""

import logging
import multiprocessing
import signal
import sys
import threading
import warnings
from contextlib import suppress
from itertools import chain, islice
from multiprocessing.connection import Connection
from pathlib import Path

from lungdet.scans import dicom
from lungdet.scans.folders import walk

_MOST_FILES = 1500  # about as many as are parsed during that import


def read_headers_ahead(folder: Path) -> threading.Thread | None:
    """Returns the thread that waits for them. Forking is safe only on Linux, and before torch has been imported."""
    if sys.platform != "linux" or "torch" in sys.modules:
        return None
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with sender, suppress(OSError), warnings.catch_warnings(action="ignore"):  # Python warns of NumPy's idle threads
        context.Process(target=_send_headers, args=(folder, sender, receiver), daemon=True).start()
    waiting = threading.Thread(target=_receive_headers, args=(receiver,), daemon=True)
    waiting.start()
    return waiting


def _send_headers(folder: Path, sender: Connection, receiver: Connection) -> None:
    receiver.close()  # or sending would wait for ever after the parent's death
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()
    with suppress(Exception):  # the parent will meet the same fault, and report it
        for file in islice(chain.from_iterable(walk(folder)), _MOST_FILES):
            dicom.read_header(file)
        sender.send(dicom.remembered)


def _receive_headers(receiver: Connection) -> None:
    with receiver, suppress(EOFError, OSError):
        dicom.remembered.update(receiver.recv())
