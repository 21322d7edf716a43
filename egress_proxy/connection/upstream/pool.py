"""Idle connections to remotes, each waiting for the next client of the same caller."""

import errno
from collections.abc import Callable, Hashable
from time import monotonic

import trio
from msgspec import Struct

from egress_proxy.connection.http.http1_pooled import Trial
from egress_proxy.connection.io.fibers import finish_batch
from egress_proxy.connection.io.portable import EPOLLIN
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.upstream.connect import Connector, Upstream
from egress_proxy.connection.upstream.tls import REVERIFY
from egress_proxy.model.target import Target

MAX_IDLE = 512  # in one worker; each holds some 60 KiB of TLS
MAX_PER_CALLER = 128  # so that one namespace cannot push out every other's
MAX_AGE = 30.0  # seconds idle: under the minute that load balancers usually allow
MARGIN = 1.0  # seconds ahead of the remote's own Keep-Alive timeout, for the trip and its coarse clock
SILENCE = 1.0  # seconds; enough for a request to cross the world, be lost once, and be acknowledged
SWEEP = 0.25

Owner = tuple[str | None, str]  # a Pod's name, if there is one, and its address


class PoolKey(Struct, frozen=True):
    """Two clients may share a remote connection only if all of this is equal."""

    caller: str  # its namespace or, with no identity, its address
    target: Target
    settings: Hashable  # the alias and port that were dialled, and what was offered


class Idle(Struct, eq=False):
    """It stands where a Flow would, so it is told of whatever the remote sends."""

    pool: "Pool"
    key: PoolKey
    upstream: Upstream
    still_routed: Callable[[], bool]
    opened: float
    since: float  # when the remote last sent
    timeout: int | None  # the remote's
    owner: Owner | None  # whose login it has carried
    expires: float = 0.0

    def __post_init__(self) -> None:
        stated = MAX_AGE if self.timeout is None else max(self.timeout - MARGIN, self.timeout / 2)
        self.expires = min(self.since + min(stated, MAX_AGE), self.opened + REVERIFY)

    def ready(self, source: Socket, events: int) -> None:
        self.pool.retire(self)

    def crash(self, error: Exception) -> None:
        self.pool.retire(self)


class Pool:
    def __init__(self, connector: Connector, spare_descriptors: Callable[[], int]) -> None:
        self._connector, self._spare = connector, spare_descriptors
        self._all: dict[Idle, None] = {}  # the first to have come is the first to go
        self._by_key: dict[PoolKey, list[Idle]] = {}
        self._by_caller: dict[str, int] = {}
        self._trials: dict[Trial, Target] = {}

    def put(self, idle: Idle) -> bool:
        caller, remote = idle.key.caller, idle.upstream.socket
        if idle.expires <= monotonic() or not self._wanted(idle):
            return False
        if self._by_caller.get(caller, 0) >= MAX_PER_CALLER:
            self.retire(next(each for each in self._all if each.key.caller == caller))
        self._all[idle] = None
        self._by_key.setdefault(idle.key, []).append(idle)
        self._by_caller[caller] = self._by_caller.get(caller, 0) + 1
        remote.flow = idle
        remote.watch(EPOLLIN)
        self.make_room()
        return True

    async def take(self, key: PoolKey, client: Owner) -> Idle | None:
        """The latest to have come, since that is the least likely to have been closed."""
        if key not in self._by_key:
            await finish_batch()  # the client before this one may have left in this same turn
            if key not in self._by_key:
                return None
        addresses = await self._connector.resolver.resolve(self._connector.next_hop(key.target))
        for idle in self._by_key.get(key, [])[::-1]:
            if idle.owner and idle.owner != client:
                continue
            remote = idle.upstream.socket
            if (
                remote.address in addresses
                and idle.expires > monotonic()
                and self._wanted(idle)
                and remote.is_quiet()
            ):
                self._remove(idle)
                return idle
            self.retire(idle)
        return None

    def begin_trial(self, trial: Trial, target: Target) -> None:
        self._trials[trial] = target

    def end_trial(self, trial: Trial) -> None:
        target = self._trials.pop(trial, None)
        if target and trial.sent and not trial.answered:
            self._retire_unheard({target: trial.sent})

    def _check_trials(self, now: float) -> None:
        """A remote that has gone silent closes nothing, so only a request that waits can show it."""
        silent: dict[Target, float] = {}
        for trial, target in list(self._trials.items()):
            remote, flow = trial.remote, trial.remote.flow
            if trial.answered:
                del self._trials[trial]
            elif trial.sent and now - trial.sent > SILENCE and isinstance(flow, Flow):
                silent[target] = max(trial.sent, silent.get(target, 0.0))
                if not remote.is_acknowledged():
                    trial.arrived = False
                    flow.abort(remote, OSError(errno.ETIMEDOUT, "it did not acknowledge a request"))
        self._retire_unheard(silent)

    def _retire_unheard(self, since: dict[Target, float]) -> None:
        """Whatever became of one connection to a target has become of all that were idle by then."""
        for idle in [idle for idle in self._all if idle.since <= since.get(idle.key.target, 0.0)]:
            self.retire(idle)

    def _wanted(self, idle: Idle) -> bool:
        address = idle.upstream.socket.address
        return idle.still_routed() and not self._connector.guard.objection(idle.key.target, address)

    def review(self) -> None:
        """After a change to the aliases, the policy or the Pods."""
        for idle in [idle for idle in self._all if not self._wanted(idle)]:
            self.retire(idle)

    def make_room(self) -> None:
        while self._all and len(self._all) > min(MAX_IDLE, self._spare()):
            self.retire(next(iter(self._all)))

    def clear(self) -> bool:
        """Whether that freed any descriptor."""
        for idle in (everything := list(self._all)):
            self.retire(idle)
        return bool(everything)

    async def sweep(self) -> None:
        while True:
            await trio.sleep(SWEEP)
            self._expire(monotonic())
            if self._trials:
                self._check_trials(monotonic())

    def _expire(self, now: float) -> None:
        for idle in [idle for idle in self._all if idle.expires <= now]:
            self.retire(idle)

    def retire(self, idle: Idle) -> None:
        if idle in self._all:
            self._remove(idle)
            self._connector.close(idle.key.target, idle.upstream.socket, close_notify=True)

    def _remove(self, idle: Idle) -> None:
        key, idle.upstream.socket.flow = idle.key, None
        del self._all[idle]
        (waiting := self._by_key[key]).remove(idle)
        if not waiting:
            del self._by_key[key]
        if left := self._by_caller.pop(key.caller) - 1:
            self._by_caller[key.caller] = left
