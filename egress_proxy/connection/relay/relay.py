"""Holds the open flows, and keeps their time limits."""

import math
import socket
from time import monotonic

from egress_proxy.connection.relay.ending import Cause, judge
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.model.results import Outcome
from egress_proxy.ticks import tick

# A client's own keepalives stop at the ramp, and NAT gateways forget a flow after as little as four minutes.
KEEPALIVE = 60
CROSSING = 0.5  # seconds for which a FIN is held back; longer than a round trip
QUIET = 1.0  # seconds without a request, after which a draining ramp closes a kept-alive connection
# A client does not send its first request again, so one that has yet to send that is given longer.
_GRACE = {Progress.IDLE: QUIET, Progress.UNUSED: 5 * QUIET}


class Relay:
    def __init__(self, idle_timeout: float, half_close_timeout: float) -> None:
        self._idle_timeout = idle_timeout
        self._half_close_timeout = half_close_timeout
        self._flows: set[Flow] = set()
        self._draining = False

    async def carry(self, flow: Flow, postgresql_tls: bool = False) -> Outcome:
        self._flows.add(flow)
        if self._draining and flow.rewriter:
            flow.rewriter.wind_down()
        try:
            return judge(await flow.run(), flow.client, flow.remote, flow.rewriter, postgresql_tls)
        finally:
            self._flows.remove(flow)

    def wind_down(self) -> None:
        """Asks each HTTP client to move to a new connection. Other protocols have no words for that."""
        self._draining = True
        for flow in self._flows:
            if flow.rewriter and not flow.ending:
                flow.rewriter.wind_down()
                flow.attend_soon()

    async def sweep(self) -> None:
        """Time limits are a timestamp and this slow loop, because a timer for each chunk would cost more."""
        shortest = min(self._idle_timeout, self._half_close_timeout, KEEPALIVE)
        while True:
            await tick(min(shortest / 4, QUIET))
            self._check_all(monotonic())

    def _check_all(self, now: float) -> None:
        for flow in self._flows:
            if flow.ending:
                continue
            if flow.fin_held_since:
                if now - flow.fin_held_since > CROSSING:
                    flow.release_fin()
            else:
                self._check(flow, now - max([each.active for each in (flow.client, *flow.remotes)]))

    def _check(self, flow: Flow, quiet: float) -> None:
        client, sockets = flow.client, (flow.client, *flow.remotes)
        half_closed = quiet > self._half_close_timeout and (
            client.shut or any(each.ended or each.broken for each in sockets)
        )
        draining = self._draining and quiet > QUIET
        unprobed = quiet > KEEPALIVE and not flow.kept_alive
        if not (half_closed or draining or unprobed or quiet > self._idle_timeout):
            return
        # The kernel's queue can feed a slow reader for a long time without our being woken.
        before, flow.unsent = flow.unsent, sum(each.unsent() for each in sockets)
        if flow.unsent != before:
            client.active = monotonic()
        elif quiet > self._idle_timeout:
            flow.finish(Cause.IDLE)
        elif half_closed and (not flow.unsent or any(each.broken for each in flow.remotes)):
            flow.finish(Cause.HALF_CLOSED)
        elif draining and flow.rewriter and quiet > _GRACE.get(flow.rewriter.progress, math.inf):
            flow.close()
        elif unprobed:
            flow.kept_alive = True
            for each in sockets:
                each.raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE)
                each.raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
