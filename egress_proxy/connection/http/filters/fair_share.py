"""Shares one rate limit among the namespaces that call.

Each has a bucket of its own, with an equal part of the rate and the burst. Within that it may empty the
alias's bucket. Beyond it, it may take only what leaves the others' bursts in there.
"""

import struct
from hashlib import blake2s
from itertools import takewhile
from operator import itemgetter

from egress_proxy.model.aliases.rate import Share

PAGE = 4096  # bytes for one alias's callers, the latest first, up to a row of zeros
MEMORY = 600.0  # seconds for which a quiet namespace keeps its share, or as long as the bucket takes to fill
LEAST_BURST = 2  # among several callers, or there would be no token to keep for a quiet one

_ROW = struct.Struct("Qdd")  # the caller's number, tokens spent, and when it last asked
_ROWS = PAGE // _ROW.size


def number_of(namespace: str) -> int:
    return int.from_bytes(blake2s(namespace.encode(), digest_size=8).digest()) or 1


def judge(page: bytes, share: Share, caller: int, spent: float, now: float) -> tuple[float, bytes]:
    """The seconds to wait, and the page to store. `spent` is the alias's, were this request served."""
    per_second, burst = share
    forgotten = now - max(MEMORY, burst / per_second)
    rows = takewhile(itemgetter(0), _ROW.iter_unpack(page[: _ROWS * _ROW.size]))
    others = {number: (used, then) for number, used, then in rows if then > forgotten}
    used, then = others.pop(caller, (0.0, now))
    callers = 1 + len(others)
    whole = max(burst, LEAST_BURST) if others else burst
    own_rate, own_burst = per_second / callers, max(whole / callers, 1)
    used = max(min(used, own_burst) - (now - then) * own_rate, 0)
    within_share = max((used + 1 - own_burst) / own_rate, (spent - whole) / per_second)
    wait = min(within_share, (spent - own_burst) / per_second)
    kept = [(caller, used + (wait <= 0), now), *((number, *row) for number, row in others.items())]
    return wait, b"".join([_ROW.pack(*row) for row in kept[: _ROWS - 1]]) + bytes(_ROW.size)
