"""Runs a connection's coroutine straight from the poller, since a Trio task costs as much as the rest of it.

A fiber can wait for a socket, a timer, another fiber or its turn. It cannot call Trio. A step that needs
Trio's events or nurseries is marked `@in_trio`, and gets a task for as long as it takes.
"""

from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import coroutine
from typing import Any, ParamSpec, Protocol, TypeVar

import outcome
import structlog
import trio

from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.io.turns import STEP, Tenant

P = ParamSpec("P")
T = TypeVar("T")

TENANT: ContextVar[Tenant | None] = ContextVar("tenant", default=None)  # for whom a Trio task works

log = structlog.get_logger()


class Interrupted(BaseException):
    """To a fiber what trio.Cancelled is to a task."""


class Fiber:
    cancelled: tuple[object, ...] = ()  # the reasons; while there is one, every wait raises Interrupted
    scope: trio.CancelScope | None = None  # of its step in Trio
    _coroutine: Any = None
    _timer: Pending | None = None

    def __init__(self, poller: Poller, tenant: Tenant) -> None:
        self.poller, self.tenant = poller, tenant

    def start(self, story: Coroutine[Any, Any, None]) -> None:
        self._coroutine = story
        self.resume(None)

    def resume(self, value: object) -> None:
        """Runs it up to its next wait. One fiber may do that to another."""
        global _running
        caller, _running = _running, self
        try:
            if self._coroutine.send(value) is not None:
                self._coroutine.throw(RuntimeError("a fiber called Trio, and not through @in_trio"))
        except (StopIteration, Interrupted):
            self._coroutine = None
        except Exception:
            self._coroutine = None
            log.exception("internal error")
        finally:
            _running = caller

    def set_deadline(self, seconds: float, reason: object) -> None:
        """Cancels it for that reason, unless the deadline is cleared or set again before."""
        if self._timer:
            self._timer.pop(self._time_out, None)
        self._timer, self._overdue = self.poller.timers.start(seconds, self._time_out), reason

    def clear_deadline(self) -> None:
        if self._timer:
            self._timer.pop(self._time_out, None)
            self._timer = None

    def _time_out(self) -> None:
        self.cancel(self._overdue)

    def cancel(self, reason: object) -> None:
        """It does not run before this returns, so the caller may be going through all connections."""
        self.cancelled += (reason,)
        if self.scope:
            self.scope.cancel()
            self.poller.tasks_waiting = True
        else:
            self.poller.due.append(self._interrupt)

    def forgive(self, reason: object) -> None:
        self.cancelled = tuple(each for each in self.cancelled if each is not reason)

    def _interrupt(self) -> None:
        if self.cancelled and self._coroutine and not self.scope:
            self.resume(None)


_running: Fiber | None = None


def current_fiber() -> Fiber:
    assert _running
    return _running


def current_tenant() -> Tenant | None:
    return _running.tenant if _running else TENANT.get()


class Waiter(Protocol):
    def resume(self, value: object) -> None: ...


class Awaited(Protocol):
    poller: Poller
    waiter: Waiter | None


@coroutine
def wait(awaited: Awaited) -> Generator[Any, Any, Any]:
    """For `awaited.waiter.resume(value)`, in a fiber or a task. Only the poller may call that."""
    if not (fiber := _running):
        return (yield from _Task(awaited).wait().__await__())
    if not fiber.cancelled:
        awaited.waiter = fiber
        value = yield
        awaited.waiter = None
    if fiber.cancelled:
        raise Interrupted
    return value


class _Task:
    """A Trio task as a Waiter."""

    def __init__(self, awaited: Awaited) -> None:
        self._awaited, self._task, self._tenant = awaited, trio.lowlevel.current_task(), TENANT.get()

    async def wait(self) -> Any:
        self._awaited.waiter = self
        return await trio.lowlevel.wait_task_rescheduled(self._cancelled)

    def resume(self, value: object) -> None:
        self._awaited.waiter, self._awaited.poller.tasks_waiting = None, True
        trio.lowlevel.reschedule(self._task, outcome.Value(value))
        if self._tenant:
            self._tenant.charge(STEP)

    def _cancelled(self, _: object) -> trio.lowlevel.Abort:
        self._awaited.waiter = None
        return trio.lowlevel.Abort.SUCCEEDED


class Signal:
    """One waiter's wait for `send`."""

    def __init__(self, poller: Poller) -> None:
        self.poller = poller
        self.waiter: Waiter | None = None

    def send(self, value: object = None) -> None:
        if self.waiter:
            self.waiter.resume(value)


async def take_turn() -> None:
    """For whatever the poller did not wake. Thousands may wait for one leaf, one name or one timer."""
    if (tenant := current_tenant()) and not tenant.has_time():
        if _running:
            tenant.enqueue((signal := Signal(_running.poller)).send)
            await wait(signal)
        else:
            tenant.enqueue((turn := trio.Event()).set)
            await turn.wait()


async def finish_batch() -> None:
    """Lets the poller's present events run their course, and the connections that those end."""
    if _running:
        due, signal = _running.poller.due, Signal(_running.poller)
        due.append(partial(due.append, signal.send))
        await wait(signal)


@contextmanager
def move_on_after(seconds: float) -> Iterator[None]:
    """As Trio's, for a fiber."""
    fiber, reason = current_fiber(), object()
    timer = fiber.poller.timers.start(seconds, cancel := partial(fiber.cancel, reason))
    try:
        yield
    except Interrupted:
        if fiber.cancelled != (reason,):
            raise
    finally:
        timer.pop(cancel, None)
        fiber.forgive(reason)


async def in_fiber(poller: Poller, step: Awaitable[T], tenant: Tenant | None = None) -> T:
    """Lets a Trio task take a step that needs a fiber."""

    async def run() -> None:
        try:
            results.append(outcome.Value(await step))
        except (Exception, Interrupted) as error:
            results.append(outcome.Error(error))
        done.set()
        poller.tasks_waiting = True

    results: list[outcome.Outcome[T]] = []
    done, fiber = trio.Event(), Fiber(poller, tenant or poller.turns.nobody)
    fiber.start(run())
    try:
        await done.wait()
    finally:
        fiber.cancel(done)
    return results.pop().unwrap()


def in_trio(step: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    @wraps(step)
    async def call(*arguments: P.args, **options: P.kwargs) -> T:
        if not _running:
            return await step(*arguments, **options)
        results: list[outcome.Outcome[T]] = []  # emptied, or an exception's frames would hold it in a cycle
        await _hand_over(_running, partial(step, *arguments, **options), results)
        return results.pop().unwrap()

    return call


@coroutine
def _hand_over(
    fiber: Fiber, step: Callable[[], Awaitable[T]], results: list[Any]
) -> Generator[None, None, None]:
    """Even a cancelled fiber waits for the step to end, so that nothing which that opened is lost."""

    async def run() -> T:
        with scope:
            return await step()
        raise Interrupted

    async def task() -> None:
        TENANT.set(fiber.tenant)
        results.append(await outcome.acapture(run))
        fiber.scope = None
        fiber.resume(None)

    if fiber.cancelled:
        raise Interrupted
    scope = fiber.scope = trio.CancelScope()
    trio.lowlevel.spawn_system_task(task)
    fiber.poller.tasks_waiting = True
    yield
