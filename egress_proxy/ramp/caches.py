"""What a worker keeps only to save work. It gives way before connections do, the largest tenant's first."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from egress_proxy.certs.leaves import Leaves
from egress_proxy.connection.upstream.tls import RemoteTls
from egress_proxy.model.facts import Facts
from egress_proxy.model.names import AliasId

# Bytes, with what the allocator wastes around them.
LEAF, SESSION, IDLE_CONNECTION = 40 << 10, 16 << 10, 64 << 10
POOL_SHARE = 0.25  # of what may be kept
EVICT_TO = 0.9  # of what may be kept, so that the next new entry does not start another round


class Entry(NamedTuple):
    namespace: str
    size: int
    drop: Callable[[], None]


def evict(entries: Sequence[Entry], excess: float) -> None:
    """Drops `excess` bytes, always from the namespace that holds most, in the order of its entries."""
    held = Counter[str]()
    ranked = []  # each entry, with what its namespace will hold when its turn comes
    for entry in reversed(entries):
        held[entry.namespace] += entry.size
        ranked.append((held[entry.namespace], entry))
    ranked.sort(key=lambda each: each[0], reverse=True)
    for _, entry in ranked:
        if excess <= 0:
            return
        entry.drop()
        excess -= entry.size


class Caches:
    def __init__(self, leaves: Leaves, tls: RemoteTls, shrink_pool: Callable[[], None]) -> None:
        self._leaves, self._tls, self._shrink_pool = leaves, tls, shrink_pool
        self.pool_places = sys.maxsize  # idle connections that there is memory for

    @property
    def size(self) -> int:
        """Without the pool, which is held to `pool_places` instead."""
        return LEAF * len(self._leaves) + SESSION * len(self._tls.targets) + self._tls.contexts_size

    def keep_within(self, allowance: float) -> bool:
        """Whether anything had to go."""
        self.pool_places = int(max(allowance, 0) * POOL_SHARE / IDLE_CONNECTION)
        self._shrink_pool()
        allowance = max(allowance, 0) * (1 - POOL_SHARE)
        if self.size <= allowance:
            return False
        evict(self._entries(), self.size - EVICT_TO * allowance)
        return True

    def lift_bound(self) -> None:
        self.pool_places = sys.maxsize

    def _entries(self) -> list[Entry]:
        """Leaves come last, since only the signer can replace one. Of each kind the oldest comes first."""
        leaves, tls = self._leaves, self._tls
        return [
            *(Entry(each.owner.namespace, SESSION, partial(tls.drop_session, each)) for each in tls.targets),
            *(
                Entry(own.user.namespace, own.size, partial(tls.drop_context, key))
                for key, own in tls.contexts.items()
            ),
            *(Entry(alias.namespace, LEAF, partial(leaves.drop, alias)) for alias in leaves),
        ]

    def follow(self, facts: Facts) -> None:
        """What a deleted alias had leaves memory, and so does a key that was replaced or taken back."""
        table, leaves, tls = facts.table, self._leaves, self._tls
        client_certs = {None, *(secret.client_cert for secret in facts.secrets.values())}
        for subject in list(leaves):
            if not (table.get(subject) if isinstance(subject, AliasId) else facts.wants_leaf(subject)):
                leaves.drop(subject)
        for target in [target for target in tls.targets if not table.get(target.owner)]:
            tls.drop_session(target)
        for key, own in list(tls.contexts.items()):
            if key.client_cert not in client_certs or not table.get(own.user):
                tls.drop_context(key)
