"""Takes connections off a listening socket."""

import errno
import socket
from collections.abc import Callable
from typing import NamedTuple

import structlog
import trio

from egress_proxy.connection.io.compiled.load import accept
from egress_proxy.connection.io.kernel_buffers import bound_unsent
from egress_proxy.connection.io.poller import Poller
from egress_proxy.connection.io.portable import EPOLLIN
from egress_proxy.connection.io.socket import Socket
from egress_proxy.listen import BACKLOG

# Connections taken in one turn. The kernel's queue is everybody's, so it is emptied into each tenant's own.
BURST = 128
SINGLES = 3  # turns that take just one, after the queue was found short
PAUSE = 0.1  # seconds to wait for descriptors or memory to come free

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

log = structlog.get_logger()


class Listener(NamedTuple):
    sock: socket.socket
    port: int  # the port that its clients dialled


class Acceptor:
    """Calls `arrived` with each new client, which has no tenant yet, and the port that it dialled."""

    def __init__(
        self,
        nursery: trio.Nursery,
        poller: Poller,
        listener: Listener,
        arrived: Callable[[Socket, int], None],
    ) -> None:
        self._nursery = nursery
        self._poller = poller
        self._sock, self._port = listener
        self._arrived = arrived
        self._starved, self._singles = False, 0
        bound_unsent(self._sock)
        poller.handlers[self._sock.fileno()] = self
        poller.epoll.register(self._sock, EPOLLIN)

    def ready(self, events: int) -> None:
        """Mostly one is waiting, and asking for a second costs a system call and an exception."""
        self._singles -= 1
        if self._accept() and self._singles < 0:
            taken = 1
            while taken < BURST and self._accept():
                taken += 1
            self._singles = SINGLES if taken < 3 else 0

    def _accept(self) -> bool:
        try:
            accepted = accept(self._sock)
        except OSError as error:  # anything else is about that one connection, which is gone
            if error.errno in _EXHAUSTED and not self._poller.free_descriptors():
                self.crash(error)
            return False
        if not accepted:
            return False
        self._starved = False
        self._arrived(Socket(self._poller, *accepted, None), self._port)
        return True

    def crash(self, error: Exception) -> None:
        if not self._starved:
            log.warning("not accepting for now", port=self._port, cause=str(error))
        self._starved = True
        self._poller.epoll.modify(self._sock, 0)
        self._poller.tasks_waiting = True
        self._nursery.start_soon(self._resume)

    async def _resume(self) -> None:
        await trio.sleep(PAUSE)
        if self._sock.fileno() >= 0:
            self._poller.epoll.modify(self._sock, EPOLLIN)

    def close(self) -> None:
        """Clients in the queue believe that they are connected, so they are served first."""
        for _ in range(BACKLOG):
            if not self._accept():
                break
        self._poller.epoll.unregister(self._sock)
        del self._poller.handlers[self._sock.fileno()]
        self._sock.close()
