"""The ramp's current knowledge, and what the model decides from it. Decisions last until it changes."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import trio

from egress_proxy.connection.upstream.guard import AddressGuard
from egress_proxy.model.callers import Caller
from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.routing.lookup import claimed_protocol, find_route, sole_claim

T = TypeVar("T")

SETTLE = 0.25  # seconds for a batch of edits to finish, before open connections are held to them
REMEMBERED = 16384  # decisions of each kind

_ACCESS = attrgetter("addresses", "links", "blocked")  # of a Pod


class Router:
    def __init__(self, facts: Facts, guard: AddressGuard) -> None:
        self.facts = facts
        self.table = facts.table
        self.guard = guard
        self.identifies = facts.identifies
        self.dependants: list[Callable[[], None]] = [guard.forget]  # each forgets what it has decided
        self.route = partial(find_route, facts)
        self.claimed = self._remember(partial(claimed_protocol, facts))
        self.sole_claim = self._remember(partial(sole_claim, facts))
        self.max_connections = self._remember(lambda namespace: facts.policy.of(namespace).max_connections)
        self._ranges = self._remember(facts.caller_at)
        self._awaited: WeakValueDictionary[str, trio.Event] = WeakValueDictionary()
        self.changes = 0
        self._changed = trio.Event()
        self._addresses: set[str] | None = set()

    def _remember(self, decide: Callable[..., T]) -> Callable[..., T]:
        remembered = lru_cache(REMEMBERED)(decide)
        self.dependants.append(remembered.cache_clear)
        return remembered

    def put(self, kind: Kind, key: Any, value: Any) -> None:
        """Pods come and go all the time, so no remembered decision depends on them."""
        before = self.facts.pods.get(key) if kind is Kind.POD else None
        self.facts.put(kind, key, value)
        if kind is not Kind.POD:
            for forget in self.dependants:
                forget()
            self._addresses, self.identifies = None, self.facts.identifies
        elif value and (not before or _ACCESS(before) != _ACCESS(value)):
            for address in value.addresses:
                if self._addresses is not None:
                    self._addresses.add(address)
                if (arrival := self._awaited.pop(address, None)) is not None:
                    arrival.set()
        else:
            return
        self.changes += 1
        self._changed.set()

    async def next_change(self) -> set[str] | None:
        """The addresses whose callers are to be judged again, or None for all."""
        await self._changed.wait()
        await trio.sleep(SETTLE)
        addresses, self._addresses, self._changed = self._addresses, set(), trio.Event()
        return addresses

    def caller_at(self, address: str) -> Caller | None:
        return self.facts.caller_at(address) if address in self.facts.pods else self._ranges(address)

    async def await_caller(self, address: str) -> Caller:
        """A new Pod can connect before the kubelet has published its address."""
        while not (caller := self.caller_at(address)):
            arrival = self._awaited.setdefault(address, trio.Event())
            await arrival.wait()
        return caller
