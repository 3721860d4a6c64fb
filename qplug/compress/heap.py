"""Keeps glibc's heap from growing with a model's depth.

Small objects that live on lie between a block's tensors. The gaps that those leave are a little too short for
the next block's, which must be aligned, so the heap grows by as much again.
"""

from __future__ import annotations

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MMAP_THRESHOLD = -3
_MAX_IN_HEAP = 2**16


def return_freed_memory() -> None:
    """Give the pages of the gaps back to the system. They still count against `ulimit -d`."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def allocate_apart() -> None:
    """From now on larger tensors stay out of the heap. They leave no gaps, but take longer to make."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _MAX_IN_HEAP)
