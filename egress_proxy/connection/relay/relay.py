"""Holds the open flows, and keeps their time limits."""

import socket
from time import monotonic

import trio

from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.ending import Cause, judge
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.relay.rewriter import Progress, Rewriter
from egress_proxy.model.results import Outcome

# A client's own keepalives stop at the ramp, and NAT gateways forget a flow after as little as four minutes.
KEEPALIVE = 60
CROSSING = 0.5  # seconds for which a FIN is held back; longer than a round trip
QUIET = 1.0  # seconds without a request, after which a draining ramp closes a kept-alive connection
RETIRED = 20.0  # the same for one that is only to be replaced, where there is time to wait for a response


class Relay:
    def __init__(self, idle_timeout: float, half_close_timeout: float) -> None:
        self._idle_timeout = idle_timeout
        self._half_close_timeout = half_close_timeout
        self._flows: set[Flow] = set()
        self._draining = False
        self._retired: set[Flow] = set()

    async def carry(
        self,
        client: Socket,
        remote: Socket,
        rewriter: Rewriter | None,
        postgresql_tls: bool = False,
        retire: bool = False,
    ) -> Outcome | None:
        """None if the remote is to be replaced."""
        self._flows.add(flow := Flow(client, remote, rewriter))
        if (self._draining or retire) and rewriter:
            rewriter.wind_down()
            self._retired.add(flow)
        try:
            if (ending := await flow.run()).cause is Cause.REDIAL:
                return None
            return judge(ending, client, remote, rewriter, postgresql_tls)
        finally:
            self._flows.remove(flow)
            self._retired.discard(flow)

    def wind_down(self) -> None:
        self._draining = True
        for flow in self._flows:
            self.retire(flow)

    def retire(self, flow: Flow) -> None:
        """Asks an HTTP client to move to a new connection. Other protocols have no words for that."""
        if flow.rewriter and not flow.ending and flow not in self._retired:
            self._retired.add(flow)
            flow.rewriter.wind_down()
            flow.attend(flow.client)

    async def sweep(self) -> None:
        """Time limits are a timestamp and this slow loop, because a timer for each chunk would cost more."""
        shortest = min(self._idle_timeout, self._half_close_timeout, KEEPALIVE)
        while True:
            await trio.sleep(min(shortest / 4, QUIET))
            self._check_all(monotonic())

    def _check_all(self, now: float) -> None:
        for flow in self._flows:
            if flow.ending:
                continue
            if flow.fin_held_since:
                if now - flow.fin_held_since > CROSSING:
                    flow.release_fin()
            else:
                self._check(flow, now - max(flow.client.active, flow.remote.active))

    def _check(self, flow: Flow, quiet: float) -> None:
        client, remote = flow.client, flow.remote
        half_closed = quiet > self._half_close_timeout and (
            client.ended or client.shut or remote.ended or client.broken or remote.broken
        )
        draining = quiet > (QUIET if self._draining else RETIRED) and flow in self._retired
        unprobed = quiet > KEEPALIVE and not flow.kept_alive
        if not (half_closed or draining or unprobed or quiet > self._idle_timeout):
            return
        # The kernel's queue can feed a slow reader for a long time without our being woken.
        before, flow.unsent = flow.unsent, client.unsent() + remote.unsent()
        if flow.unsent != before:
            client.active = monotonic()
        elif quiet > self._idle_timeout:
            flow.finish(Cause.IDLE)
        elif half_closed and (not flow.unsent or remote.broken):
            flow.finish(Cause.HALF_CLOSED)
        elif draining and flow.rewriter and flow.rewriter.progress in (Progress.IDLE, Progress.UNUSED):
            for each in client, remote:
                flow.end(each, close_notify=True, fin=True)
        elif unprobed:
            flow.kept_alive = True
            for each in client, remote:
                each.raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE)
                each.raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
