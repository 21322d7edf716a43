"""When the ramp is short of connections or memory, the tenant that holds most gives way.

The kernel spreads clients evenly over the workers, so each worker judges by its own connections.
"""

from collections import Counter
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import NamedTuple

import structlog
import trio

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.downstream.limits import ConnectionLimits
from egress_proxy.connection.io.turns import Tenant, Turns
from egress_proxy.ramp import memory, tuning
from egress_proxy.ramp.caches import Caches
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.ticks import tick

# Shares of the memory that is left for connections, once the tables and all else are counted. The rest is
# for what arrives between two looks.
REFUSE, SHED, SHED_TO = 0.6, 0.7, 0.65
# Caches get what connections leave of the first share. They keep the second whatever happens, or else one
# tenant's connections would send every other's to the signer.
WITH_CACHES, LEAST_CACHES = 0.5, 0.05
TRIM_EVERY = 1.0  # seconds, unless something was dropped
FASTEST_GROWTH = 2 << 30  # bytes a second; more than one core can read
SOONEST, LATEST = 0.01, 0.5  # seconds between two looks at memory
CANDIDATES = 64  # connections among which the idlest is sought
WARN_EVERY = 60.0  # seconds, for each limit

_CAUSES = {"connections": "the ramp is at --max-connections", "memory": "the ramp is near its memory limit"}
_HOLDS_MOST = ", and this caller holds the most"

log = structlog.get_logger()


class Census(NamedTuple):
    by_tenant: dict[Tenant, list[tuple[int, Connection]]]  # with the bytes that each holds
    held: int  # by all of those
    in_kernel: int  # of that


class Overload:
    def __init__(
        self,
        turns: Turns,
        limits: ConnectionLimits,
        memory_limit: int,
        workers: int,
        open_now: Callable[[], int],
        caches: Caches,
    ) -> None:
        self._turns, self._limits, self._open_now = turns, limits, open_now
        self._memory_limit, self._workers = memory_limit, workers
        self._gauges = memory.Gauges(supervised=workers > 1)
        self._caches = caches
        self._next_trim = 0.0
        self._resting: trio.CancelScope | None = None
        self._refused: Tenant | None = None
        self._counts = Counter({(limit, action): 0 for limit in _CAUSES for action in ("refused", "shed")})
        self._next_warning = dict.fromkeys(_CAUSES, 0.0)

    def admit(self, tenant: Tenant, may_grow: bool) -> str | None:
        """For a client that found no place. Takes one for it, or says why not."""
        if tenant.refused:
            return self._note("memory", "refused", tenant) + _HOLDS_MOST
        largest = max(self._turns.tenants(), key=lambda each: len(each.connections))
        if may_grow and len(tenant.connections) + 1 < len(largest.connections):
            _idlest(largest).shed(self._note("connections", "shed", largest) + _HOLDS_MOST)
            self._limits.take_over()
            return None
        return self._note("connections", "refused", largest)

    async def watch_memory(self) -> None:
        while True:
            budget = (self._memory_limit - self._gauges.supervisor()) // self._workers
            at_most = self._gauges.process() + self._gauges.all_tcp()
            slack = REFUSE * budget - at_most - 2 * memory.KERNEL_SOCKET * self._open_now()
            started = monotonic()
            if slack > 0:
                self._refuse(None)
                self._caches.lift_bound()
            else:
                slack = await self._keep_within(budget)
            # A census of many sockets is slow, so it gets at most a third of the time.
            pause = max(slack / FASTEST_GROWTH, 2 * (monotonic() - started), SOONEST)
            if pause >= LATEST:
                await tick(LATEST)
            elif self._open_now() or await self._a_client_comes():
                await trio.sleep(pause)

    async def _a_client_comes(self) -> bool:
        """Ahead of the next tick. With no connection, nothing can grow quickly."""
        with trio.CancelScope() as resting:
            self._resting = resting
            await tick(LATEST)
        self._resting = None
        return resting.cancel_called

    def wake(self) -> bool:
        """For the first connection of an idle worker. Whether a task has work now."""
        if self._resting:
            self._resting.cancel()
        return bool(self._resting)

    async def _keep_within(self, budget: int) -> float:
        """Returns the bytes that may come before there is anything to do."""
        by_tenant, held, in_kernel = await self._census()
        room = self._make_room(budget - in_kernel + held, held)
        totals = {tenant: sum(size for size, _ in each) for tenant, each in by_tenant.items()}
        self._refuse(max(totals, key=totals.__getitem__) if totals and held > REFUSE * room else None)
        if held > SHED * room:
            for connections in by_tenant.values():
                connections.sort(key=lambda each: each[0])
            while (
                totals and held > SHED_TO * room and by_tenant[largest := max(totals, key=totals.__getitem__)]
            ):
                size, connection = by_tenant[largest].pop()
                if connection in largest.connections:
                    connection.shed(self._note("memory", "shed", largest) + _HOLDS_MOST)
                totals[largest] -= size
                held -= size
                if len(by_tenant[largest]) % 16 == 0:
                    await trio.lowlevel.checkpoint()
            await trio.sleep(SOONEST)  # for them to close
            tuning.trim()
        return REFUSE * room - held

    def _make_room(self, budget: int, held: int) -> int:
        """Frees what can go before any connection must. Returns `budget`, less what the process then uses."""
        room = budget - self._gauges.process()
        shared = room + self._caches.size
        dropped = self._caches.keep_within(max(WITH_CACHES * shared - held, LEAST_CACHES * shared))
        if dropped or (held > REFUSE * room and monotonic() >= self._next_trim):
            self._next_trim = monotonic() + TRIM_EVERY
            tuning.trim()  # or what was freed would still count as used
        return budget - self._gauges.process()

    async def _census(self) -> Census:
        by_tenant: dict[Tenant, list[tuple[int, Connection]]] = {}
        in_process = in_kernel = 0
        everyone = [(tenant, each) for tenant in self._turns.tenants() for each in tenant.connections]
        for count, (tenant, connection) in enumerate(everyone, 1):
            process, kernel = memory.held_by(connection)
            by_tenant.setdefault(tenant, []).append((process + kernel, connection))
            in_process += process
            in_kernel += kernel
            if count % 500 == 0:
                await trio.lowlevel.checkpoint()
        return Census(by_tenant, in_process + in_kernel, in_kernel)

    def _refuse(self, tenant: Tenant | None) -> None:
        if self._refused:
            self._refused.refused = False
        if tenant:
            tenant.refused = True
        self._refused = tenant

    def _note(self, limit: str, action: str, largest: Tenant) -> str:
        """Only the operator's log names the tenant. Returns the cause."""
        self._counts[limit, action] += 1
        if (now := monotonic()) >= self._next_warning[limit]:
            self._next_warning[limit] = now + WARN_EVERY
            log.warning(
                "overloaded",
                cause=_CAUSES[limit],
                holds_most=largest.name or "unknown callers",
                connections=len(largest.connections),
            )
        return _CAUSES[limit]

    async def samples(self) -> Samples:
        in_kernel = (await self._census()).in_kernel
        used = in_kernel + self._gauges.process() + self._gauges.supervisor() // self._workers
        return {(Metric.MEMORY, ()): used, **{(Metric.OVERLOAD, key): n for key, n in self._counts.items()}}


def _idlest(tenant: Tenant) -> Connection:
    """Among the first few, which then go to the back. A search of all would be slow when there are many."""
    candidates: list[Connection] = list(islice(tenant.connections, CANDIDATES))
    for each in candidates:
        tenant.connections[each] = tenant.connections.pop(each)
    return min(candidates, key=lambda each: each.activity)
