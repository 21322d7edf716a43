"""Tries several ways to a remote in order, without waiting for one that hangs (as RFC 8305 does).

The first is tried in the caller's own fiber, so a race that it wins costs one timer.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from egress_proxy.connection.io.fibers import Fiber, Interrupted, Signal, wait
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.upstream.failures import Failures
from egress_proxy.model.results import Refusal, Result


class _Closes(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=_Closes)


class Race(Struct, Generic[T, C], eq=False):
    """The next candidate starts when one fails, or has had `head_start` seconds."""

    fiber: Fiber
    candidates: Sequence[T]
    connect: Callable[[T], Awaitable[C]]
    head_start: float
    failures: Failures[T]
    refusals: dict[T, Refusal] = {}
    _rivals: list[Fiber] = []  # one for each later candidate that has started
    _winner: C | None = None
    _timer: Pending = {}

    async def run(self) -> C | None:
        """The first to connect. If none does, `refusals` says why."""
        fiber = self.fiber
        if self.failures.until:
            self.candidates = self.failures.order(self.candidates)
        self._timer = fiber.poller.timers.start(self.head_start, self._start_next)
        try:
            await self._attempt(self.candidates[0])
            if not self._winner:
                await wait(Signal(fiber.poller))
        except Interrupted:
            if any(reason is not self for reason in fiber.cancelled):
                if self._winner:
                    self._winner.close()
                raise
        finally:
            self._timer.pop(self._start_next, None)
            if self._rivals:
                fiber.forgive(self)
                while self._rivals:
                    self._rivals.pop().cancel(None)
        return self._winner

    def _start_next(self) -> None:
        self._timer.pop(self._start_next, None)
        if (started := 1 + len(self._rivals)) < len(self.candidates):
            self._timer = self.fiber.poller.timers.start(self.head_start, self._start_next)
            self._rivals.append(rival := Fiber(self.fiber.poller, self.fiber.tenant))
            rival.start(self._run_rival(rival, self.candidates[started]))

    async def _run_rival(self, rival: Fiber, candidate: T) -> None:
        await self._attempt(candidate, rival)
        if self._winner and not rival.cancelled:
            self.fiber.cancel(self)

    async def _attempt(self, candidate: T, rival: Fiber | None = None) -> None:
        failures = self.failures
        before = failures.trying(candidate) if failures.until else None
        try:
            connected = await self.connect(candidate)
        except Refusal as refusal:
            if refusal.result is Result.OVER_LIMIT:  # our own limit, which says nothing about the remote
                failures.not_tried(candidate, before)
            else:
                failures.add(candidate)
            self.refusals[candidate] = refusal.detached()
            if rival and rival.cancelled:
                return
            if len(self.refusals) == len(self.candidates):
                return self.fiber.cancel(self)
            return self._start_next()
        if before:
            failures.discard(candidate)
        if self._winner or (rival and rival.cancelled):
            return connected.close()
        self._winner = connected
        if rival:
            for overtaken in self.candidates[: self.candidates.index(candidate)]:
                if overtaken not in self.refusals:
                    failures.add(overtaken)
