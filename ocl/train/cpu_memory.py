"""Keeping the CPU step's scratch memory from one step to the next.

XLA allocates that memory at each step. glibc maps a large block anew each time, and the page faults then take about a
quarter of the step.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from typing import Any

import psutil

from ocl.distributed.mesh import Devices

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_USUAL_MMAP_MAX, _USUAL_TRIM_THRESHOLD = 65_536, 64 * 2**20
_LARGEST_REUSED = 32 * 2**20  # glibc reuses smaller blocks by itself


@contextlib.contextmanager
def reusing_scratch_memory(step: Any, devices: Devices) -> Iterator[None]:
    """Within the block, large allocations come from the heap, and the heap does not shrink."""
    scratch = step.memory_analysis().temp_size_in_bytes if devices.platform == "cpu" else 0
    # A heap with holes can hold the scratch memory twice, so a step that nearly fills the machine is left alone.
    if platform.libc_ver()[0] != "glibc" or not _LARGEST_REUSED < scratch < psutil.virtual_memory().available / 4:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _USUAL_TRIM_THRESHOLD)
        libc.malloc_trim(0)
