"""Hands out a remote for a request: a connection that another client used, a spare one, or a new one."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec import Struct

from egress_proxy.connection.io.fibers import Fiber, Signal, finish_batch, wait
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.upstream import spares
from egress_proxy.connection.upstream.connect import Connector, OnConnected, Upstream
from egress_proxy.connection.upstream.failover import Failover
from egress_proxy.connection.upstream.idle import Idle, IdleConnections
from egress_proxy.connection.upstream.tls import REVERIFY
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.routing.target import Target

MAX_AGE = 30.0  # seconds idle: under the minute that load balancers usually allow
MARGIN = 1.0  # seconds ahead of the remote's own Keep-Alive timeout, for the trip and its coarse clock
REMEMBERED = 4096  # targets
RELEARN = 3600.0  # seconds after which a remote that had no HTTP/2 is offered it again
H2, HTTP1 = "h2", "http/1.1"


class Destination(Struct):
    """Where the requests of one plan go."""

    targets: Sequence[Target]  # the alias's own, and then its fallbacks
    pooled: bool
    sharing: Hashable  # two plans share used connections only if this is equal
    still_routed: Callable[[], bool]


class Borrower(Struct):
    """A client's connection, as the pool knows it."""

    client: Socket
    identity: tuple[str | None, str]  # its Pod's name, if there is one, and its address
    protocol: str
    ticket: object = None  # for a connection that is reserved for it


class NoHttp2(Refusal):
    def __init__(self) -> None:
        super().__init__(Result.CONNECT_FAILED, "the client speaks only HTTP/2, and the remote does not")


class Habits:
    """What the pool has learnt of a target."""

    def __init__(self, workers: int) -> None:
        self.demand = spares.Demand(workers)
        self.protocol: str | None = None  # its choice, when it is offered both
        self.protocol_until = 0.0
        self.extended_connect = False


class Pool:
    def __init__(self, connector: Connector, failover: Failover, idle: IdleConnections, workers: int) -> None:
        self.connector, self.failover, self.idle, self._workers = connector, failover, idle, workers
        self._habits: dict[Hashable, Habits] = {}
        self._coming: dict[tuple[Target, str], list[Signal]] = {}  # spares on their way, and unclaimed

    def habits(self, target: Target) -> Habits:
        key = target[:4]  # less its keys, which must not outlive their Secret
        if not (habits := self._habits.pop(key, None)):
            habits = Habits(self._workers)
            if len(self._habits) >= REMEMBERED:
                del self._habits[next(iter(self._habits))]
        self._habits[key] = habits
        return habits

    def known_protocol(self, target: Target) -> str | None:
        habits = self.habits(target)
        return habits.protocol if habits.protocol == H2 or monotonic() < habits.protocol_until else None

    def learn_protocol(self, target: Target, chosen: str | None) -> None:
        habits = self.habits(target)
        habits.protocol, habits.protocol_until = H2 if chosen == H2 else HTTP1, monotonic() + RELEARN

    def take(self, where: Destination, who: Borrower, target: Target, used: bool) -> Upstream | None:
        """Without waiting. `used`: the request can be sent again, so a used connection will do."""
        by_key, client = self.idle.by_key, who.client
        if who.ticket and (waiting := by_key.get((target, who.ticket))):
            if waiting[0].is_sound():
                return self.idle.take(waiting[0])
            self.idle.retire(waiting[0])
        # The latest used one is the least likely to have been closed; the earliest spare is next to expire.
        if used and (waiting := by_key.get((target, where.sharing, client.tenant.name))):
            # A client that has sent its FIN cannot be told from one that has gone, so it would get no repeat.
            if client.is_open() and (upstream := self._first_sound(waiting[::-1], where, who)):
                upstream.socket.received = 0
                return upstream
        if where.pooled and (waiting := by_key.get((target, who.protocol))):
            if upstream := self._first_sound(waiting.copy(), where, who):
                self._follow_demand(where, who, target, took_spare=True, waited=False)
                return upstream
        return None

    def _first_sound(self, waiting: list[Idle], where: Destination, who: Borrower) -> Upstream | None:
        for idle in waiting:
            upstream = idle.upstream
            if upstream.owner and upstream.owner != who.identity:
                continue
            if idle.demand and monotonic() - idle.dialled > idle.demand.safe_age:
                continue  # it stays, to show how long the remote waits
            if not (allowed := self.connector.addresses.known(upstream.target)):
                return None
            routed = idle.still_routed is where.still_routed or idle.still_routed()
            addressed = (upstream.socket.address, allowed[0].port) in allowed
            if routed and addressed and idle.expires > monotonic() and idle.is_sound():
                upstream.socket.tenant = who.client.tenant
                return self.idle.take(idle)
            self.idle.retire(idle)
        return None

    async def obtain(
        self, where: Destination, who: Borrower, used: bool, on_connected: OnConnected, target: Target
    ) -> Upstream:
        """When `take` had none. Raises Refusal."""
        if where.pooled:
            if not self.connector.addresses.known(target):
                with suppress(Refusal):  # the dial will tell
                    await self.connector.addresses.look_up(target)
            if used:
                await finish_batch()  # the client before this one may have left in this same turn
            if upstream := self.take(where, who, target, used):
                return upstream
            coming = self._coming.get((target, who.protocol))
            spare: Upstream | None = await wait(coming.pop(0)) if coming else None
            if spare:
                spare.socket.tenant = who.client.tenant
                self._follow_demand(where, who, target, took_spare=True, waited=True)
                return spare
        upstream = await self._dial(who.protocol, on_connected, target)
        self._follow_demand(where, who, target, took_spare=False, waited=True)
        return upstream

    async def _dial(self, protocol: str, on_connected: OnConnected, target: Target) -> Upstream:
        upstream = await self.connector.connect(
            target, [H2, HTTP1] if protocol == H2 else [HTTP1], False, on_connected
        )
        if protocol == H2 and target.tls:
            self.learn_protocol(target, upstream.alpn)
            if upstream.alpn != H2:
                self.connector.close(upstream, close_notify=True)
                raise NoHttp2
        return upstream

    def _follow_demand(
        self, where: Destination, who: Borrower, target: Target, took_spare: bool, waited: bool
    ) -> None:
        if where.pooled and not self.idle.closed:
            habits, client = self.habits(target), who.client
            for _ in range(habits.demand.note(monotonic(), took_spare, waited)):
                self._coming.setdefault((target, who.protocol), []).append(signal := Signal(client.poller))
                spare = self._dial_spare(where, who.protocol, client.tenant.name, target, signal)
                client.poller.due.append(partial(Fiber(client.poller, client.tenant).start, spare))

    async def _dial_spare(
        self, where: Destination, protocol: str, caller: str, target: Target, signal: Signal
    ) -> None:
        """A request that has claimed it waits for `signal`, and dials for itself if this fails."""
        upstream, key, began = None, (target, protocol), monotonic()
        try:
            with suppress(Refusal):
                upstream = await self.failover.connect([target], partial(self._dial, protocol, None))
        finally:
            if others := [each for each in self._coming.pop(key, ()) if each is not signal]:
                self._coming[key] = others
            claimed = isinstance(signal.waiter, Fiber) and not signal.waiter.cancelled
            if upstream and not claimed:
                idle = self._unused(where, caller, upstream, protocol, protocol)
                idle.demand, idle.dialled = self.habits(target).demand, began
                self.idle.put(idle)
            signal.send(upstream if claimed else None)

    def reserve(self, where: Destination, who: Borrower, upstream: Upstream) -> None:
        """It is kept as a spare is, for that client alone."""
        who.ticket = object()
        self.idle.put(self._unused(where, who.client.tenant.name, upstream, who.protocol, who.ticket))

    def _unused(
        self, where: Destination, caller: str, upstream: Upstream, protocol: str, key: Hashable
    ) -> Idle:
        upstream.alpn, upstream.spare, expires = protocol, True, monotonic() + spares.LIFETIME
        return Idle(self.idle, (upstream.target, key), caller, upstream, where.still_routed, expires)

    def give_back(self, where: Destination, who: Borrower, upstream: Upstream, timeout: int | None) -> None:
        """It is at rest, and safe for another client of the same caller. `timeout` is its remote's."""
        remote, caller = upstream.socket, who.client.tenant.name
        if remote.tls and not upstream.used:
            self.connector.tls.remember(upstream.target, remote.tls)
        upstream.used = True
        age = MAX_AGE if timeout is None else min(max(timeout - MARGIN, timeout / 2), MAX_AGE)
        expires = min(remote.active + age, upstream.opened + REVERIFY)
        key = upstream.target, where.sharing, caller
        self.idle.put(Idle(self.idle, key, caller, upstream, where.still_routed, expires))

    def distrust(self, target: Target, since: float) -> None:
        """Whatever became of one used connection to a target has become of all that were idle by then."""
        self.idle.retire_all(
            lambda idle: (
                idle.upstream.used and idle.upstream.target == target and idle.upstream.socket.active <= since
            )
        )
