"""One epoll set for every socket on the data path, served whenever Trio would wait for I/O.

A turn of Trio's loop costs more than forwarding a small message does. So sockets are served here in
a plain loop, and Trio gets its turn only when it has work: a task is to be started or woken,
a timer is due, or one of Trio's own descriptors is ready.
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import Any, Protocol

import trio

from egress_proxy.connection.io.buffers import CHUNK, Pipe
from egress_proxy.connection.io.compiled import load as compiled
from egress_proxy.connection.io.portable import EPOLLIN, epoll
from egress_proxy.connection.io.timers import Timers
from egress_proxy.connection.io.turns import Turns

BATCH = 1024  # events at a time: enough that a quiet tenant's is among a busy one's
LONG_READ = 0.002  # seconds of work for one read, above which a socket's reads are made smaller
QUEUE_PATIENCE = 0.02  # seconds

Events = list[tuple[int, int]]


class Handler(Protocol):
    """It runs outside any task. If it starts one, it sets `tasks_waiting`."""

    def ready(self, events: int) -> None: ...

    def crash(self, error: Exception) -> None:
        """`ready` raised, which is a bug. It must cost one connection and not all of them."""


class Poller:
    def __init__(self) -> None:
        self.epoll = epoll()
        self.handlers: dict[int, Handler] = {}
        self.pipe = Pipe()
        self.now = monotonic()  # read once a batch, so that handlers need not
        self.tasks_waiting = False
        self.due: deque[Callable[[], object]] = deque()  # to be called once the present batch is through
        self.timers = Timers(partial(setattr, self, "tasks_waiting", True))  # which ends the present wait
        turns = self.turns = Turns()
        # With the compiled part.
        self.shared = (
            self.epoll.fileno(),
            self.handlers,
            self.pipe.ends,
            turns.charged,
            turns.queued,
            self.due,
        )
        self._crowded = False  # the last turn left events waiting
        self._trios_turn = False
        self.free_descriptors: Callable[[], bool] = lambda: False  # says whether it could

    async def run(self) -> None:
        """The public way, which costs a turn of Trio's loop for each batch."""
        with closing(self.epoll), closing(self.pipe):
            while True:
                # A task that queues a step cannot end this wait, so the wait is kept short.
                with trio.move_on_after(0 if self.turns.queued or self.due else QUEUE_PATIENCE):
                    await trio.lowlevel.wait_readable(self.epoll)
                self._serve(None, 0)

    async def replace_trios_wait(self) -> None:
        """Stands in for Trio's epoll object, which becomes one more descriptor in our set.

        That object is private to Trio, so ramp/preflight.py tries this before a ramp relies on it.
        """
        manager: Any = trio._core._run.GLOBAL_RUN_CONTEXT.runner.io_manager
        trios = manager._epoll
        with self.epoll, closing(self.pipe):
            self.epoll.register(trios, EPOLLIN)
            self.handlers[trios.fileno()] = SimpleNamespace(ready=self._trio_is_ready)
            methods = {name: getattr(trios, name) for name in dir(trios) if not name.startswith("_")}
            manager._epoll = SimpleNamespace(**methods | {"poll": partial(self._serve, trios)})
            try:
                await trio.sleep_forever()
            finally:
                manager._epoll = trios

    def _trio_is_ready(self, _: int) -> None:
        self._trios_turn = self.tasks_waiting = True

    def _serve(self, trios: epoll | None, timeout: float, maxevents: int = -1) -> Events:
        """What Trio calls to wait. Returns Trio's own events."""
        turns, due, timers, now = self.turns, self.due, self.timers, monotonic()
        until = now + timeout
        self._trios_turn = self.tasks_waiting = False
        while True:
            if turns.begin():
                self.tasks_waiting = True
            if timers.next_due <= now:
                timers.fire(now)
            while due:
                due.popleft()()
            timeout = 0 if self.tasks_waiting or turns.queued else max(min(until, timers.next_due) - now, 0)
            if compiled.IN_USE:
                compiled.take_turn(self, self.shared, turns.slice, timeout)
            else:
                self._take_turn(timeout)
            while due:
                due.popleft()()
            if self.tasks_waiting or until <= (now := monotonic()):
                return trios.poll(0, maxevents) if trios and self._trios_turn else []

    def _take_turn(self, timeout: float) -> None:
        """compiled/turn.c is its twin."""
        handlers: dict[int, Any] = self.handlers
        batch = self.epoll.poll(timeout, BATCH)
        clock = self.now = monotonic()
        if self._crowded:  # or the same ones would be left every time
            batch.sort(key=lambda event: getattr(handlers.get(event[0]), "served", 0))
        self._crowded = False
        for descriptor, events in batch:
            if not (handler := handlers.get(descriptor)):  # an earlier event has closed it
                continue
            tenant, received = getattr(handler, "tenant", None), getattr(handler, "received", 0)
            if tenant and tenant.spent >= self.turns.slice:
                self._crowded = True  # epoll will report it again
                continue
            relayed = getattr(handler, "flow", None)  # only a relay's reads are sized
            try:
                handler.ready(events)
            except Exception as error:
                handler.crash(error)
            started, clock = clock, monotonic()
            if tenant:
                tenant.charge(seconds := clock - started)
                handler.served, size = self.now, handler.received - received
                if relayed and size and (seconds > LONG_READ or handler.read_size <= size < CHUNK):
                    handler.resize(seconds)
