"""Turns a source's lists and events into just the changes."""

from collections.abc import Callable, Mapping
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
        """Applies a full listing, touching only what differs and letting traffic flow in between."""
        gone = [key for key in self.known if key not in everything]
        for count, key in enumerate([*everything, *gone], 1):
            self.put(key, everything.get(key))
            if count % _BETWEEN_CHECKPOINTS == 0:
                await trio.lowlevel.checkpoint()
