"""Names to addresses: absolute, cached for their TTL, and looked up once however many ask."""

import ipaddress
import math
from collections import Counter
from pathlib import Path
from time import monotonic

import trio

from egress_proxy.connection.io.fibers import current_tenant, in_trio, take_turn
from egress_proxy.connection.io.turns import Tenant
from egress_proxy.connection.upstream.cached_name import CachedName
from egress_proxy.connection.upstream.nameservers import Nameservers, Server, Status
from egress_proxy.model.names import is_address, normalise
from egress_proxy.model.results import Refusal, Result
from egress_proxy.ticks import tick

MAX_ENTRIES = 16384  # wildcards let clients choose names, so there must be a bound
MAX_STALE = 3600.0  # seconds past their TTL for which addresses serve while DNS fails (RFC 8767)
MARGIN = 0.05  # seconds by which a look-up ends ahead of its caller's timeout, so that the log blames DNS
SWEEP = 0.5  # seconds between searches for names that are about to expire; half of the shortest TTL
SECOND_CHANCE = 2.0  # seconds that a failed dial waits for an answer that is on its way
MAX_EARLY_QUERIES = 128  # each holds a socket, so no refresh starts early while this many are under way
MAX_TENANT_QUERIES = 256  # under way; at 20 ms each, that is 6,000 new names a second


class NoAddress(Refusal):
    """DNS answered that there is none. Any other failure leaves that open."""


def read_hosts(text: str) -> dict[str, list[str]]:
    """dnspython ignores the hosts file, which is where a Pod's hostAliases are."""
    hosts: dict[str, list[str]] = {}
    for line in text.splitlines():
        match line.partition("#")[0].split():
            case [address, *names] if is_address(address):
                for name in names:
                    hosts.setdefault(normalise(name), []).append(str(ipaddress.ip_address(address)))
    return hosts


class Resolver:
    """`serve_stale` is for carrying traffic. Whoever reports on DNS wants only what it says now."""

    def __init__(
        self, nursery: trio.Nursery, server: Server | None, timeout: float = 5.0, serve_stale: bool = False
    ) -> None:
        self._nursery = nursery
        self._timeout = max(timeout - MARGIN, timeout / 2)
        self._max_stale = MAX_STALE if serve_stale else 0.0
        self._nameservers = Nameservers([server]) if server else Nameservers.of_system()
        self._fixed = {"localhost": ["127.0.0.1", "::1"]}  # RFC 6761
        if not server:
            try:
                self._fixed |= read_hosts(Path("/etc/hosts").read_text(errors="replace"))
            except FileNotFoundError:
                pass
        self._cache: dict[str, CachedName] = {}
        self._next_answer: dict[CachedName, trio.Event] = {}  # for the names that callers wait on
        self._queries = 0
        self._by_tenant = Counter[Tenant | None]()  # of those queries
        self._room: dict[Tenant | None, trio.lowlevel.ParkingLot] = {}
        if serve_stale:
            nursery.start_soon(self._keep_fresh)

    async def resolve(self, host: str) -> list[str]:
        """Addresses in the order to try them, the families alternating (RFC 8305)."""
        name = self._cache.get(host)
        if not name or name.valid_until < monotonic():
            name = await self._look_up(host)
        if not name.addresses:
            error = Refusal if name.failure.status is Status.FAILED else NoAddress
            raise error(Result.DNS_FAILED, f"{host}: {name.failure.cause}")
        name.used = True
        return name.addresses

    def cached(self, host: str) -> CachedName | None:
        return self._cache.get(host)

    @in_trio
    async def has_others(self, host: str, tried: list[str]) -> bool:
        """After `tried` have failed: they may have been stale, or one family's, with an answer on its way."""
        if not (name := self._cache.get(host)):
            return False
        with trio.move_on_after(SECOND_CHANCE):
            while name.asking and set(name.addresses) <= set(tried):
                await self._next_answer.setdefault(name, trio.Event()).wait()
        return not set(name.addresses) <= set(tried)

    @in_trio
    async def _look_up(self, host: str) -> CachedName:
        if not (name := self._cache.get(host)):  # another caller may have come first, since `resolve` looked
            self._store(host, name := CachedName(self._timeout))
            if fixed := [host] if is_address(host) else self._fixed.get(host):
                name.addresses, name.valid_until, name.due = fixed, math.inf, math.inf
                return name
        if name.valid_until >= monotonic():
            return name
        if not name.asking:  # any wait comes now, since other tenants may come to need this query too
            usable = name.addresses and monotonic() < name.valid_until + self._max_stale
            if usable and self._by_tenant[current_tenant()] >= MAX_TENANT_QUERIES:
                return name
            await self._await_room()
        self._start(host, name, name.want(monotonic(), self._max_stale))
        while (wait := name.held_until - monotonic()) > 0:
            with trio.move_on_after(wait):
                await self._next_answer.setdefault(name, trio.Event()).wait()
        if name.addresses:
            await take_turn()
        return name

    async def _await_room(self) -> None:
        """Each query holds a socket and is resent each second, so with a silent server they pile up."""
        tenant = current_tenant()
        await take_turn()
        while self._by_tenant[tenant] >= MAX_TENANT_QUERIES:
            await self._room.setdefault(tenant, trio.lowlevel.ParkingLot()).park()

    def _make_room(self, tenant: Tenant | None) -> None:
        self._by_tenant[tenant] -= 1
        if tenant in self._room:
            self._room[tenant].unpark(count=1 if self._by_tenant[tenant] else math.inf)
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
            self._room.pop(tenant, None)

    async def _keep_fresh(self) -> None:
        """Refreshes a name in use as it expires, so its callers neither wait nor get an old address."""
        while True:
            await tick(SWEEP)
            now = monotonic()
            soon = now + SWEEP
            for host in [host for host, name in self._cache.items() if name.used and name.due <= soon]:
                if self._queries < MAX_EARLY_QUERIES:
                    self._start(host, self._cache[host], self._cache[host].refresh(now))

    def _start(self, host: str, name: CachedName, families: list[str]) -> None:
        """Each query is a task of its own, so a caller's leaving does not fail the others."""
        for family in families:
            self._store(host, name)
            self._queries += 1
            self._by_tenant[current_tenant()] += 1
            self._nursery.start_soon(self._ask, host, name, family)

    async def _ask(self, host: str, name: CachedName, family: str) -> None:
        answer = await self._nameservers.ask(host, family, self._timeout)
        self._queries -= 1
        self._make_room(current_tenant())
        name.learn(family, answer, monotonic())
        if name in self._next_answer:
            self._next_answer.pop(name).set()

    def _store(self, host: str, name: CachedName) -> None:
        """The name that was asked for longest ago makes room."""
        self._cache.pop(host, None)
        if len(self._cache) >= MAX_ENTRIES:
            del self._cache[next(iter(self._cache))]
        self._cache[host] = name
