"""The hosts that accept connections, and have lately failed the requests on them."""

from collections.abc import Callable
from time import monotonic

from egress_proxy.connection.upstream.failures import MAX_FAILURES, MEMORY
from egress_proxy.model.names import AliasId
from egress_proxy.model.routing.target import Target

IN_A_ROW = 5  # failures, after which a host is passed over


class Health:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._failed: dict[tuple[AliasId, str, int], tuple[int, float]] = {}  # how often in a row, and when

    def note(self, target: Target, failed: bool) -> None:
        count, _ = self._failed.pop(target[:3], (0, 0.0))
        if failed:
            if len(self._failed) >= MAX_FAILURES:
                del self._failed[next(iter(self._failed))]
            self._failed[target[:3]] = count + 1, self._clock()

    def passes_over(self, target: Target, repeatable: bool) -> bool:
        """A request that cannot be sent again waits longer, so that one which can finds out first."""
        count, when = self._failed.get(target[:3], (0, 0.0))
        return count >= IN_A_ROW and self._clock() < when + (MEMORY if repeatable else 2 * MEMORY)
