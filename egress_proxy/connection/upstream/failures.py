"""The addresses or targets that lately failed to connect, so that the others are tried first."""

from collections.abc import Callable, Hashable, Sequence
from time import monotonic
from typing import Generic, TypeVar

MAX_FAILURES = 4096  # wildcards let clients choose remotes, so there must be a bound
MEMORY = 30.0  # seconds; a dead address then delays one connection in that time, and a mended one returns

T = TypeVar("T")


class Failures(Generic[T]):
    def __init__(self, key: Callable[[T], Hashable] = lambda candidate: candidate) -> None:
        self._key = key
        self.until: dict[Hashable, float] = {}

    def order(self, candidates: Sequence[T]) -> list[T]:
        """All of them, with those that failed last."""
        now = monotonic()
        return sorted(candidates, key=lambda each: self.until.get(self._key(each), now) > now)

    def trying(self, candidate: T) -> float | None:
        """One connection finds out whether it is back. The others avoid it meanwhile."""
        if (before := self.until.get(self._key(candidate))) is not None:
            self.add(candidate)
        return before

    def not_tried(self, candidate: T, before: float | None) -> None:
        """Undoes `trying`, which returned `before`."""
        if before is not None and (key := self._key(candidate)) in self.until:
            self.until[key] = before

    def add(self, candidate: T) -> None:
        self.discard(candidate)
        if len(self.until) >= MAX_FAILURES:
            del self.until[next(iter(self.until))]
        self.until[self._key(candidate)] = monotonic() + MEMORY

    def discard(self, candidate: T) -> None:
        self.until.pop(self._key(candidate), None)
