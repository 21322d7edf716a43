"""The data path of one process: its listeners, its open connections, and their draining."""

from collections.abc import AsyncIterator, Container, Sequence
from time import monotonic
from typing import Any

import trio
from cryptography import x509

from egress_proxy.certs.leaves import Issuer, Leaves
from egress_proxy.connection.connect_port import serve_connect
from egress_proxy.connection.connection import Connection
from egress_proxy.connection.context import WorkerContext
from egress_proxy.connection.downstream.accept import Acceptor, Listener
from egress_proxy.connection.downstream.limits import MAX_REFUSING, ConnectionLimits
from egress_proxy.connection.http.filters.buckets import Buckets
from egress_proxy.connection.http.filters.site import Shared
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.turns import Tenant
from egress_proxy.connection.plan import Plans
from egress_proxy.connection.relay.relay import QUIET, Relay
from egress_proxy.connection.routing.continuity import Continuity
from egress_proxy.connection.routing.router import Router
from egress_proxy.connection.routing.withdrawal import AccessRecheck
from egress_proxy.connection.serve import serve
from egress_proxy.connection.tokens.cache import Source, Tokens
from egress_proxy.connection.tokens.fetch import Fetcher
from egress_proxy.connection.upstream.failover import Failover
from egress_proxy.connection.upstream.idle import IdleConnections
from egress_proxy.connection.upstream.pool import Pool
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.results import Outcome, Result
from egress_proxy.ramp import reports, tuning
from egress_proxy.ramp.caches import Caches
from egress_proxy.ramp.dialling import start_connector
from egress_proxy.ramp.overload import Overload
from egress_proxy.ramp.settings import CONNECT, WorkerConfig
from egress_proxy.report.access import connection_ids
from egress_proxy.report.connections import OpenConnection
from egress_proxy.report.lines import LineWriter
from egress_proxy.report.metrics import Metric, Samples
from egress_proxy.report.totals import Totals


class Worker:
    def __init__(
        self,
        nursery: trio.Nursery,
        config: WorkerConfig,
        facts: Facts,
        issuer: Issuer,
        listeners: Sequence[Listener],
        connection_limits: ConnectionLimits,
        token_source: Source | None = None,
    ) -> None:
        """With no `token_source` it fetches tokens itself."""
        settings, limits = config.settings, config.settings.limits
        self._nursery = nursery
        self._listeners = listeners
        self._drain_timeout = limits.drain_timeout
        connector = start_connector(nursery, config, facts)
        self._poller, guard = connector.dialer.poller, connector.guard
        self._tokens = Tokens(
            nursery, facts, token_source or Fetcher(connector, limits.connect_timeout).fetch
        )
        self._acceptors: list[Acceptor] = []
        self._open: set[Connection] = set()
        self._continuity: Continuity | None = None  # only while the API server is away
        self._totals = Totals()
        self._access_log = LineWriter(1)
        descriptors = 2 * tuning.connections_allowed()
        self._idle = IdleConnections(
            self._poller, connector, lambda: min(descriptors - 2 * len(self._open), caches.pool_places)
        )
        leaves = Leaves(nursery, issuer)
        caches = self._caches = Caches(leaves, connector.tls, self._idle.make_room)
        self._poller.free_descriptors = self._idle.retire_all
        self._overload = Overload(
            self._poller.turns,
            connection_limits,
            config.memory_limit,
            settings.workers,
            self._open.__len__,
            caches,
        )
        self._ids = connection_ids()
        router, failover = Router(facts, guard), Failover(limits.connect_timeout, settings.upstream_proxy)
        buckets = Buckets(config.buckets, shared=settings.workers > 1)
        self._context = WorkerContext(
            self._open,
            router,
            Plans(
                router,
                Shared(facts, buckets, self._tokens, self._access_log.write, {}, failover.failures),
                self._totals,
            ),
            connection_limits,
            connector,
            failover,
            Pool(connector, failover, self._idle, settings.workers),
            leaves,
            Relay(limits.idle_timeout, limits.half_close_timeout),
            self._totals,
            self._access_log.write,
            limits.hello_timeout,
            limits.connect_timeout,
            limits.half_close_timeout,
        )
        nursery.start_soon(self._withdraw)
        nursery.start_soon(self._overload.watch_memory)
        nursery.start_soon(tuning.give_memory_back, self._open.__len__)
        nursery.start_soon(self._context.relay.sweep)
        nursery.start_soon(self._context.leaves.keep_fresh, facts.wants_leaf)

    def put(self, kind: Kind, key: Any, value: Any) -> None:
        self._context.router.put(kind, key, value)
        self._context.limits.lay_out(self._context.router.facts, kind, key)
        if kind is Kind.PODS_AS_OF:
            self._continuity = None if value is None else Continuity(value)
            if self._continuity:
                self._nursery.start_soon(self._vouch_for_open, self._continuity)

    async def _vouch_for_open(self, continuity: Continuity) -> None:
        while self._continuity is continuity:
            confirmed = (each for each in self._open if each.scope and not each.scope.unconfirmed)
            continuity.still_open((each.record.caller_address for each in confirmed), monotonic())
            await trio.sleep(continuity.pause)

    def expect(self, root: x509.Certificate) -> None:
        self._context.leaves.expect(root)

    async def open(self) -> None:
        tuning.tune()
        self._acceptors = [
            Acceptor(self._nursery, self._poller, each, self._arrived) for each in self._listeners
        ]

    def _arrived(self, client: Socket, port: int) -> None:
        worker, over_limit = self._context, None
        if worker.router.identifies:
            caller = worker.router.caller_at(client.address)
            name = caller.scope.namespace if caller else ""
        else:
            caller, name = None, client.address
        tenant = client.tenant = self._poller.turns.tenant(name)
        if tenant.refused or not worker.limits.acquire():
            over_limit = self._overload.admit(tenant, self._may_grow(tenant))
        story = serve_connect if port == CONNECT else serve
        connection = Connection(worker, story, client, port, next(self._ids), over_limit)
        if caller:
            if self._continuity:
                caller = self._continuity.on_arrival(caller, client.address, monotonic())
            connection.identify_as(caller)
        if over_limit and worker.limits.refusing > MAX_REFUSING:
            return connection.turn_away()
        if not self._open and self._overload.wake():
            self._poller.tasks_waiting = True
        self._open.add(connection)
        if self._idle.all:
            self._idle.make_room()
        if tenant.has_time():
            connection.start()
        else:
            tenant.enqueue(connection.start)

    def _may_grow(self, tenant: Tenant) -> bool:
        """Nobody is shed for a client that would then be refused."""
        router = self._context.router
        limit = router.max_connections(tenant.name) if router.identifies else None
        return bool(tenant.name) and (
            limit is None
            or (len(tenant.connections) < limit and self._context.limits.has_room_for(tenant.name, limit))
        )

    async def _withdraw(self) -> None:
        while True:
            await self._reconsider(await self._context.router.next_change())

    async def _reconsider(self, addresses: Container[str] | None) -> None:
        """Apart from the loop, whose locals would keep ended connections until the next change."""
        affected = [
            each for each in self._open if addresses is None or each.record.caller_address in addresses
        ]
        self._idle.review()
        if addresses is None:
            self._caches.follow(self._context.router.facts)
            self._tokens.review()
        recheck = AccessRecheck(self._context.router)
        for count, connection in enumerate(affected, 1):
            connection.reconsider(recheck)
            if count % 500 == 0:
                await trio.lowlevel.checkpoint()

    async def drain(self) -> None:
        """Stops accepting, and returns once every connection has ended or been ended."""
        for acceptor in self._acceptors:
            acceptor.close()
        self._context.relay.wind_down()
        self._idle.closed = True
        self._idle.retire_all()
        with trio.move_on_after(self._drain_timeout):
            with trio.move_on_after(QUIET):
                await self._until_idle()
            for connection in self._open:
                connection.close_if_silent()
            await self._until_idle()
        for connection in self._open:
            connection.fiber.cancel(Outcome(Result.DRAINED, "still open at --drain-timeout"))
        await self._until_idle()
        self._access_log.flush()

    async def _until_idle(self) -> None:
        while self._open:
            await trio.sleep(0.02)

    def connections(self) -> AsyncIterator[list[OpenConnection]]:
        return reports.connections(self._open)

    async def samples(self) -> AsyncIterator[Samples]:
        async for batch in reports.alias_samples(self._totals, self._open, self._context.router.table):
            yield batch
        yield {
            **await self._overload.samples(),
            (Metric.OVERLOAD, ("ports", "refused")): self._context.connector.dialer.ports.refused,
            (Metric.OPEN, ()): self._context.limits.taken,
            (Metric.LEAVES, ()): len(self._context.leaves),
            (Metric.STALE_LEAVES, ()): self._context.leaves.stale,
            (Metric.LOG_DROPPED, ()): self._access_log.dropped,
        }
