"""Turns a source's lists and events into just the changes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

import trio

K = TypeVar("K")
V = TypeVar("V")

_BETWEEN_CHECKPOINTS = 500  # a few milliseconds of work


class Mirror(Generic[K, V]):
    def __init__(self, changed: Callable[[K, V | None], None]) -> None:
        self.known: dict[K, V] = {}
        self._changed = changed

    def put(self, key: K, value: V | None) -> None:
        if self.known.get(key) == value:
            return
        if value is None:
            del self.known[key]
        else:
            self.known[key] = value
        self._changed(key, value)

    async def replace(self, everything: Mapping[K, V]) -> None:
        await self.apply(self.differences(everything.items()))

    def differences(self, listing: Iterable[tuple[K, V | None]]) -> dict[K, V | None]:
        """From a full listing, of which it keeps only what is new. A thread may call it."""
        unseen = self.known.copy()
        changes = {key: value for key, value in listing if unseen.pop(key, None) != value}
        changes.update(dict.fromkeys(unseen))
        return changes

    async def apply(self, changes: Mapping[K, V | None]) -> None:
        """Lets traffic flow in between."""
        for count, (key, value) in enumerate(changes.items(), 1):
            self.put(key, value)
            if count % _BETWEEN_CHECKPOINTS == 0:
                await trio.lowlevel.checkpoint()
