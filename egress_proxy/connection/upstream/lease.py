"""One client's hold on a connection to the remote: from the pool or new, and afterwards back or closed."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

import trio
from msgspec.structs import replace

from egress_proxy.connection.http.http1_pooled import Trial
from egress_proxy.connection.io.fibers import in_trio
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream.connect import Connector, Upstream
from egress_proxy.connection.upstream.failover import Failover
from egress_proxy.connection.upstream.pool import Idle, Owner, Pool, PoolKey
from egress_proxy.model.results import Refusal
from egress_proxy.model.route import Route
from egress_proxy.report.access import Record


class Lease:
    socket: Socket | None = None
    alpn: str | None = None
    idle: Idle | None = None  # as it was in the pool
    trial: Trial | None = None  # of that one
    _opened = 0.0
    _spent = 0.0  # of --connect-timeout, in asking the pool

    def __init__(
        self,
        connector: Connector,
        failover: Failover,
        route: Route,
        record: Record,
        counts: Counter[tuple[str, bool]],
    ) -> None:
        self._connector, self._failover, self._record, self._counts = connector, failover, record, counts
        self._targets = route.fallbacks and (route.target, *route.fallbacks)
        self.target = failover.first(self._targets) if self._targets else route.target

    async def take(self, pool: Pool, key: PoolKey, client: Socket) -> Socket | None:
        who = self._record.caller_pod, client.address
        if not (idle := await (self._take_in_time(pool, key, who) if self._targets else pool.take(key, who))):
            return None
        idle.upstream.socket.received = 0
        self.trial = Trial(client, idle.upstream.socket)
        pool.begin_trial(self.trial, key.target)
        return self.adopt(idle.upstream, idle)

    @in_trio
    async def _take_in_time(self, pool: Pool, key: PoolKey, who: Owner) -> Idle | None:
        """The pool looks the name up, and DNS that fails there must not keep the client from the others."""
        started = monotonic()
        with trio.move_on_after(self._failover.head_start(self._targets)), suppress(Refusal):
            return await pool.take(key, who)
        self._failover.pass_over(self.target)
        self._spent = monotonic() - started
        return None

    async def connect(self, offer: Sequence[str], postgresql: bool = False, fail_over: bool = True) -> Socket:
        connect = self._connector.connect
        if self._targets and fail_over:
            each = partial(connect, alpn=offer, postgresql=postgresql, on_connected=lambda _: None)
            seconds, self._spent = self._failover.timeout - self._spent, 0.0
            return self.adopt(await self._failover.connect(self._targets, each, seconds))
        return self.adopt(await connect(self.target, offer, postgresql, self._on_connected))

    def adopt(self, upstream: Upstream, idle: Idle | None = None) -> Socket:
        self._on_connected(upstream.socket)
        self.alpn, self.idle, self._opened = upstream.alpn, idle, idle.opened if idle else monotonic()
        self.target, self._record.reused = upstream.target, bool(idle)
        if not idle:  # one from the pool counts once it has proved to be of use
            self._counts[self._record.alias or "", False] += 1
        return upstream.socket

    def _on_connected(self, remote: Socket) -> None:
        self.socket, self._record.remote_address = remote, remote.address

    async def replace(self, offer: Sequence[str], fail_over: bool) -> Socket:
        # A reset keeps the kernel from delivering later what the remote has not acknowledged yet.
        lost = bool(self.socket and self.socket.aborted)
        self.close(reset=lost, close_notify=not lost)
        self.idle, self._record.reused = None, False
        return await self.connect(offer, fail_over=fail_over)

    def give_back(
        self, pool: Pool, key: PoolKey, still_routed: Callable[[], bool], timeout: int | None, private: bool
    ) -> None:
        """`timeout` is the one that the remote has just stated. `private`: it carried this client's login."""
        remote, before = self.socket, self.idle
        if not remote or not remote.untroubled:
            return
        since = before.since if before and not remote.received else remote.active
        timeout = before.timeout if before and timeout is None else timeout
        if remote.tls and not before:
            self._connector.tls.remember(self.target, remote.tls)
        self._record.bytes_down = remote.received
        if self._targets:
            key = replace(key, target=self.target)
        upstream = Upstream(remote, self.alpn, self.target)
        owner = before.owner if before else None
        if private:
            owner = self._record.caller_pod, self._record.caller_address
        if pool.put(Idle(pool, key, upstream, still_routed, self._opened, since, timeout, owner)):
            self.socket = None
        else:
            self.close(close_notify=True)

    def end(self, reset: bool) -> None:
        if self.idle:
            self._counts[self._record.alias or "", True] += 1
        self.close(reset)

    def close(self, reset: bool = False, close_notify: bool = False) -> None:
        if self.trial and self.idle:
            self.idle.pool.end_trial(self.trial)
            self.trial = None
        if remote := self.socket:
            self._connector.close(self.target, remote, reset and not remote.shut, close_notify)
        self.socket = None
