"""Connects to the first of an alias's target and fallbacks that works, within --connect-timeout."""

from collections.abc import Awaitable, Callable, Sequence

from egress_proxy.connection.io.fibers import Interrupted, current_fiber
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.failures import Failures
from egress_proxy.connection.upstream.race import Race
from egress_proxy.model.policy.upstream_proxy import UpstreamProxy
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.target import Target

# Seconds before the next is tried as well: DNS, TCP and TLS to the far side of the world, with a lost packet.
HEAD_START = 2.0
_NOT_READY = "was not ready within --connect-timeout"


class Failover:
    def __init__(self, connect_timeout: float, proxy: UpstreamProxy | None) -> None:
        self.timeout, self._proxy = connect_timeout, proxy
        # A failure outlasts a renewal, and must not keep a private key in memory.
        self.failures = Failures[Target](lambda target: target._replace(client_cert=None))

    def first(self, targets: Sequence[Target]) -> Target:
        return self.failures.order(targets)[0] if len(targets) > 1 and self.failures.until else targets[0]

    def head_start(self, targets: Sequence[Target]) -> float:
        return min(HEAD_START, self.timeout / len(targets))

    async def connect(
        self, targets: Sequence[Target], connect: Callable[[Target], Awaitable[Upstream]]
    ) -> Upstream:
        """It takes the fiber's deadline for its own. If all fail, the result is the first one's."""
        fiber, race = current_fiber(), None
        fiber.set_deadline(self.timeout, self)
        try:
            if len(targets) == 1:
                return await connect(targets[0])
            race = Race(fiber, targets, connect, self.head_start(targets), self.failures)
            if upstream := await race.run():
                return upstream
        except Interrupted:
            if fiber.cancelled != (self,):
                raise
        finally:
            fiber.clear_deadline()
            if fiber.cancelled:
                fiber.forgive(self)
        raise self._all_failed(targets, race.refusals) if race else self._timed_out(targets[0])

    def _timed_out(self, target: Target) -> Refusal:
        proxied = self._proxy and self._proxy.carries(target.host)
        through = f", through the upstream proxy {self._proxy}" if proxied else ""
        return Refusal(Result.TIMEOUT, f"the remote {_NOT_READY}{through}")

    def _all_failed(self, targets: Sequence[Target], refusals: dict[Target, Refusal]) -> Refusal:
        for hung in (target for target in targets if target not in refusals):
            self.failures.add(hung)
            refusals[hung] = Refusal(Result.TIMEOUT, f"{hung.host} {_NOT_READY}")
        first, *others = targets
        causes = (f"the fallback {each.host} failed too: {refusals[each].reason.cause}" for each in others)
        return Refusal(refusals[first].result, "; ".join([refusals[first].detail, *causes]))
