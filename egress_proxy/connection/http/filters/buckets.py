"""What a ramp's workers share of each alias's pace: its token bucket, and the remote's request to wait."""

import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from time import monotonic

from egress_proxy.connection.http.filters import fair_share
from egress_proxy.model.aliases.rate import Share

_BUCKET = struct.Struct("dd")  # tokens spent, and when; so one that was never written is full
_PAUSE = struct.Struct("dq")  # until when, and the status that asked for it
_SIZE = _BUCKET.size + _PAUSE.size
BUCKETS = 1 << 24  # only address space; a number is reused after this many limited aliases have been made


class Buckets:
    """A sparse file in memory. The kernel frees the lock of a worker that dies."""

    def __init__(self, descriptor: int, clock: Callable[[], float] = monotonic, shared: bool = True) -> None:
        self._descriptor, self._clock, self._shared = descriptor, clock, shared
        os.ftruncate(descriptor, BUCKETS * (_SIZE + fair_share.PAGE))
        self._memory = mmap.mmap(descriptor, BUCKETS * _SIZE)

    def take(self, bucket: int, share: Share, caller: int = 0, tokens: int = 1) -> float:
        """Spends a token and returns 0, or returns the seconds until there is one. -1 gives one back.

        `caller` is a namespace's number, where several may call.
        """
        offset, (per_second, burst) = bucket % BUCKETS * _SIZE, share
        if self._shared:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, _SIZE, offset)
        try:
            spent, then = _BUCKET.unpack_from(self._memory, offset)
            now = self._clock()
            # What was spent under a higher limit empties the bucket, and leaves no debt.
            most = burst if burst > 2 or not caller else fair_share.LEAST_BURST
            spent = (spent if spent < most else most) - (now - then) * per_second
            spent = spent + tokens if spent > 0 else tokens
            wait = self._judge(bucket, share, caller, spent, now) if caller else (spent - burst) / per_second
            if wait > 0:
                return wait
            _BUCKET.pack_into(self._memory, offset, spent, now)
            return 0
        finally:
            if self._shared:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _SIZE, offset)

    def _judge(self, bucket: int, share: Share, caller: int, spent: float, now: float) -> float:
        at = BUCKETS * _SIZE + bucket % BUCKETS * fair_share.PAGE
        wait, page = fair_share.judge(
            os.pread(self._descriptor, fair_share.PAGE, at), share, caller, spent, now
        )
        os.pwrite(self._descriptor, page, at)
        return wait

    def pause(self, bucket: int, seconds: float, status: int) -> None:
        _PAUSE.pack_into(
            self._memory, bucket % BUCKETS * _SIZE + _BUCKET.size, self._clock() + seconds, status
        )

    def paused(self, bucket: int) -> tuple[float, int]:
        """The seconds that are left, if above 0, and the status."""
        until, status = _PAUSE.unpack_from(self._memory, bucket % BUCKETS * _SIZE + _BUCKET.size)
        return until - self._clock(), status
