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

    def failed(self, target: Target) -> None:
        count, _ = self._failed.pop(target[:3], (0, 0.0))
        if len(self._failed) >= MAX_FAILURES:
            del self._failed[next(iter(self._failed))]
        self._failed[target[:3]] = count + 1, self._clock()

    def served(self, target: Target, started: float) -> None:
        """A slow answer to a request from before the host was passed over does not show that it is mended."""
        count, when = self._failed.get(target[:3], (0, 0.0))
        if count < IN_A_ROW or started >= when:
            self._failed.pop(target[:3], None)

    def trying(self, target: Target, started: float) -> None:
        """One request finds out whether it is mended. The others pass it over meanwhile."""
        count, when = self._failed.get(target[:3], (0, 0.0))
        if count >= IN_A_ROW and started >= when + MEMORY:
            self._failed[target[:3]] = count, started

    def passes_over(self, target: Target, repeatable: bool) -> bool:
        """A request that cannot be sent again waits longer, so that one which can finds out first."""
        count, when = self._failed.get(target[:3], (0, 0.0))
        return count >= IN_A_ROW and self._clock() < when + (MEMORY if repeatable else 2 * MEMORY)
