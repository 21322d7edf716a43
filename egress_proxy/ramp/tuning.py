"""Fits the process to carrying traffic: its file limit, its allocator and its garbage collector."""

import ctypes
import gc
import resource
import sys
from collections.abc import Callable

from egress_proxy.connection.downstream.limits import MAX_REFUSING
from egress_proxy.ticks import tick

SPARE_DESCRIPTORS = MAX_REFUSING + 64  # for clients being refused, listeners, DNS, watches and probes
TIDY = 1.0  # seconds between looks at whether a burst is over

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def connections_allowed() -> int:
    """Raises the file limit as far as it goes. A connection takes two descriptors."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return max((hard - SPARE_DESCRIPTORS) // 2, hard // 4)


def tune() -> None:
    """Called once the tables are loaded."""
    sys.setswitchinterval(0.0005)  # what each system call can cost while a thread is listing
    gc.freeze()  # a full collection over the tables would hold traffic up
    if hasattr(_libc, "mallopt"):  # glibc would map each chunk anew, at a page fault for every 4 KiB
        _libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


async def give_memory_back(open_connections: Callable[[], int]) -> None:
    """After a burst. glibc keeps what was freed below its highest live block until it is asked."""
    peak = 0
    while True:
        await tick(TIDY)
        peak = max(peak, now := open_connections())
        if now < peak / 2:
            peak = now
            gc.collect(1 if now else 2)
            trim()


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
