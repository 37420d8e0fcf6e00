"""Returning freed memory to the operating system.

glibc keeps what each thread has freed, so over a cohort the process would grow by a sixth beyond what it uses. But
returned pages must be faulted in again, which costs up to a tenth of a scan's time, so a small process keeps them.
"""

import ctypes
import mmap
import sys
from pathlib import Path

KEPT_BYTES = 1_500_000_000  # a scan of ordinary size adds up to 0.5 GB, so a cohort stays within 2 GB


def release_freed_memory(kept_bytes: int = KEPT_BYTES) -> None:
    """Does nothing while the process is smaller than `kept_bytes`, or with another C library."""
    if sys.platform != "linux" or not (sizes := Path("/proc/self/statm")).exists():
        return
    resident_bytes = int(sizes.read_text().split()[1]) * mmap.PAGESIZE
    if resident_bytes > kept_bytes and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
