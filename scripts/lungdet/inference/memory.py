"""Returning freed memory to the operating system.

glibc keeps what each thread has freed, so over a cohort the process would grow by a sixth beyond what it uses.
"""

import ctypes
import sys


def release_freed_memory() -> None:
    """Does nothing with another C library."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
