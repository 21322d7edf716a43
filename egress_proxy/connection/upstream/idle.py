"""Connections to remotes that no client holds now, each until it expires or its remote speaks."""

import math
from collections.abc import Callable, Hashable
from time import monotonic

from msgspec import Struct

from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.portable import EPOLLIN
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.upstream.connect import Connector, Upstream
from egress_proxy.connection.upstream.spares import Demand

MAX_IDLE = 512  # in one worker; each holds some 60 KiB of TLS
MAX_PER_CALLER = 128  # so that one namespace cannot push out every other's
MAX_GREETING = 1 << 10  # bytes; an HTTP/2 server's settings take some tens
SWEEP = 0.25  # the fewest seconds between looks for those that have expired


class Idle(Struct, eq=False):
    """It stands where a Flow would, so it is told of whatever the remote sends."""

    shelf: "IdleConnections"
    key: Hashable  # only a client that asks with an equal one may have it
    caller: str  # against whom it counts
    upstream: Upstream
    still_routed: Callable[[], bool]
    expires: float
    demand: Demand | None = None  # that it is a spare for
    dialled: float = 0.0  # when a spare's dial began

    def ready(self, source: Socket, events: int) -> None:
        if not self.is_sound():
            self.report(still_open=False)
            self.shelf.retire(self)

    @property
    def next_look(self) -> float:
        """When a sweep has something to do for it. A spare is reported on by every one."""
        return 0.0 if self.demand else self.expires

    def report(self, still_open: bool) -> None:
        if self.demand:
            self.demand.note_unused(monotonic() - self.upstream.opened, still_open)

    def crash(self, error: Exception) -> None:
        self.shelf.retire(self)

    def is_sound(self) -> bool:
        """Reads what has come. TLS may send tickets, and HTTP/2 its settings; anything else is a goodbye."""
        upstream = self.upstream
        remote, tls = upstream.socket, upstream.socket.tls
        try:
            data, remote.early = remote.early or remote.read(), b""
        except OSError:
            return False
        if data is None:
            return True
        upstream.greeting += tls.decrypt(data) if tls else data
        unwanted = len(upstream.greeting) > MAX_GREETING * (upstream.alpn == "h2")
        return bool(data) and not (unwanted or (tls and tls.needs_attention)) and self.is_sound()


class IdleConnections:
    def __init__(self, poller: Poller, connector: Connector, places: Callable[[], int]) -> None:
        """`places`: for how many there are descriptors and memory."""
        self._timers, self._connector, self._places = poller.timers, connector, places
        self.all: dict[Idle, None] = {}  # the first to have come is the first to go
        self.by_key: dict[Hashable, list[Idle]] = {}
        self._by_caller: dict[str, int] = {}
        self._timer: Pending = {}
        self._next_look = math.inf  # or earlier, if that one has been taken
        self.closed = False  # the ramp is draining

    def put(self, idle: Idle) -> None:
        caller, remote = idle.caller, idle.upstream.socket
        if self.closed or idle.expires <= monotonic():
            return self._connector.close(idle.upstream, close_notify=True)
        if self._by_caller.get(caller, 0) >= MAX_PER_CALLER:
            self.retire(next(each for each in self.all if each.caller == caller))
        self.all[idle] = None
        self.by_key.setdefault(idle.key, []).append(idle)
        self._by_caller[caller] = self._by_caller.get(caller, 0) + 1
        remote.flow = idle
        remote.watch(EPOLLIN)
        self.make_room()
        if idle.next_look < self._next_look:
            self._sweep_at(idle.next_look)

    def take(self, idle: Idle) -> Upstream:
        key, idle.upstream.socket.flow = idle.key, None
        del self.all[idle]
        (waiting := self.by_key[key]).remove(idle)
        if not waiting:
            del self.by_key[key]
        if left := self._by_caller.pop(idle.caller) - 1:
            self._by_caller[idle.caller] = left
        return idle.upstream

    def retire(self, idle: Idle) -> None:
        if idle in self.all:
            self._connector.close(self.take(idle), close_notify=True)

    def retire_all(self, unwanted: Callable[[Idle], object] = lambda _: True) -> bool:
        """Whether that freed any descriptor."""
        for idle in (found := list(filter(unwanted, self.all))):
            self.retire(idle)
        return bool(found)

    def review(self) -> None:
        """After a change to the aliases, the policy or the Pods."""
        objection = self._connector.guard.objection
        self.retire_all(
            lambda idle: (
                not idle.still_routed() or objection(idle.upstream.target, idle.upstream.socket.address)
            )
        )

    def make_room(self) -> None:
        while self.all and len(self.all) > min(MAX_IDLE, self._places()):
            self.retire(next(iter(self.all)))

    def _sweep(self) -> None:
        now = monotonic()
        for idle in self.all:
            idle.report(still_open=True)
        self.retire_all(lambda idle: idle.expires <= now)
        self._next_look = math.inf
        if self.all:
            self._sweep_at(min([idle.next_look for idle in self.all]))

    def _sweep_at(self, when: float) -> None:
        self._next_look, steps = when, max(math.ceil((when - monotonic()) / SWEEP), 1)
        self._timer.pop(self._sweep, None)
        self._timer = self._timers.start(steps * SWEEP, self._sweep)
