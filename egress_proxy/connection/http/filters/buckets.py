"""A token bucket for each alias that has a rate limit, in memory that a ramp's workers share."""

import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from time import monotonic

from egress_proxy.model.aliases.rate import Share

_BUCKET = struct.Struct("dd")  # tokens spent, and when; so one that was never written is full
BUCKETS = 1 << 24  # only address space; a number is reused after this many limited aliases have been made


class Buckets:
    """A sparse file in memory. The kernel frees the lock of a worker that dies."""

    def __init__(self, descriptor: int, clock: Callable[[], float] = monotonic, shared: bool = True) -> None:
        self._descriptor, self._clock, self._shared = descriptor, clock, shared
        os.ftruncate(descriptor, BUCKETS * _BUCKET.size)
        self._memory = mmap.mmap(descriptor, 0)

    def take(self, bucket: int, share: Share) -> float:
        """Spends a token and returns 0, or returns the seconds until there is one."""
        offset, (per_second, burst) = bucket % BUCKETS * _BUCKET.size, share
        if self._shared:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, _BUCKET.size, offset)
        try:
            spent, then = _BUCKET.unpack_from(self._memory, offset)
            now = self._clock()
            # What was spent under a higher limit empties the bucket, and leaves no debt.
            spent = (spent if spent < burst else burst) - (now - then) * per_second
            spent = spent + 1 if spent > 0 else 1
            if spent > burst:
                return (spent - burst) / per_second
            _BUCKET.pack_into(self._memory, offset, spent, now)
            return 0
        finally:
            if self._shared:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _BUCKET.size, offset)
