"""One of a connection's two sockets, from accept or connect to close."""

import errno
import fcntl
import math
import os
import socket
import termios
from collections.abc import Awaitable
from contextlib import suppress
from typing import Literal, Protocol

import trio

from egress_proxy.connection.io.buffers import CHUNK, LEAST_READ, Bytes
from egress_proxy.connection.io.compiled.load import SocketState
from egress_proxy.connection.io.fibers import Waiter, wait
from egress_proxy.connection.io.kernel_buffers import bound_unread
from egress_proxy.connection.io.poller import LONG_READ, Poller
from egress_proxy.connection.io.portable import EPOLLIN, EPOLLOUT, NONBLOCKING_STREAM, SocketType
from egress_proxy.connection.io.tls import Session

_UNDER_WAY = errno.EINPROGRESS, errno.EALREADY


class PortAccount(Protocol):
    """Where the local port of a socket that we dialled is counted."""

    @property
    def scarce(self) -> bool:
        """So many ports toward this remote are held that TIME_WAIT is worth avoiding."""

    def release(self, remote: "Socket", time_wait: bool) -> None: ...


class Socket(SocketState):
    """An async call tries the socket first and sleeps only if it must, so none is sure to be a checkpoint."""

    __slots__ = ("_failure",)
    poller: Poller
    tls: Session | None
    account: PortAccount | None
    waiter: Waiter | None
    _failure: Exception  # for the waiter to raise

    @property
    def raw(self) -> socket.SocketType:
        """For the calls that few connections need."""
        if not self.wrapper:
            if self.fd < 0:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
            self.wrapper = SocketType(family, NONBLOCKING_STREAM, 0, self.fd)
        raw: socket.SocketType = self.wrapper
        return raw

    async def connect(self, port: int) -> None:
        code = self.start_connecting(port)
        while code in _UNDER_WAY:
            if code == errno.EALREADY:
                await self._sleep(EPOLLOUT)
            code = self.start_connecting(port)
        if code:
            raise OSError(code, os.strerror(code))

    def receive(self) -> Awaitable[bytes]:
        """Some bytes, or none at the end. Where they may be there already, `read` first."""
        return self._sleep(EPOLLIN)

    async def send_all(self, data: bytes) -> None:
        """Sends the backlog, then `data`, as they are."""
        while not self.send(data):
            if self.broken:
                raise OSError(self.broken.errno, self.broken.strerror)
            await self._sleep(EPOLLOUT)
            data, self.backlog = bytes(self.backlog), b""

    def write(self, data: Bytes) -> bool:
        """Like `send`, but through TLS if there is any."""
        if self.tls:
            try:
                data = self.tls.encrypt(data)
            except OSError as error:
                return self.keep(data, error)
            return self.send(data) and not self.tls.unsent
        return self.send(data)

    def keep(self, data: Bytes, error: OSError | None = None) -> Literal[False]:
        """Queues what the kernel did not take. After a write has failed it is only counted."""
        if error and not self.broken and not isinstance(error, BlockingIOError):
            self.broken = error.with_traceback(None)  # its frames would make a cycle
        if self.broken:
            self.lost += len(self.backlog) + len(data)
            self.backlog = b""
        elif data:
            self.backlog = memoryview(b"".join((self.backlog, data)))
        return False

    async def settle(self, patience: float) -> None:
        """Waits while what was written is still leaving, since a reset discards whatever has not."""
        least = math.inf
        with trio.CancelScope() as scope:
            while unsent := self.sending:
                if unsent < least:
                    least, scope.relative_deadline = unsent, patience
                with trio.move_on_after(0.02):
                    await self.send_all(b"")
                    await trio.sleep_forever()

    @property
    def sending(self) -> int:
        """What is unsent and can still leave."""
        if self.aborted and not self.tls:  # it was reset
            return 0
        try:
            if unsent := self.unsent():
                self.raw.getpeername()
        except OSError:
            return 0
        return unsent

    def is_quiet(self) -> bool:
        """Nothing waits to be read, not even an ending. The poller may not have been told yet."""
        try:
            self.raw.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def is_acknowledged(self) -> bool:
        """The other end's kernel has all that was written."""
        return not self.backlog and not any(fcntl.ioctl(self.fd, termios.TIOCOUTQ, b"\0\0\0\0"))

    def is_open(self) -> bool:
        """The other end has not ended in any way, so it is still there to read an answer."""
        return not self.ended and self.is_established()

    def close(self, reset: bool = False) -> None:
        if self.fd < 0:
            return
        if self.skips_time_wait:
            reset = True
        if self.account:
            if reset or self.aborted:
                self.account.release(self, False)
            else:
                self.account.release(self, self.shut_first if self.shut else self.is_established())
        self.close_descriptor(reset)

    async def _sleep(self, mask: int) -> bytes:
        self.watch(mask)
        data: bytes | None = await wait(self)
        if data is None:
            try:
                raise self._failure
            finally:
                del self._failure  # its frames lead back here
        return data

    def ready(self, events: int) -> None:
        if self.flow:
            self.flow.ready(self, events)
        elif not self.waiter:
            self.watch(0)
        elif self.mask == EPOLLOUT:
            self.watch(EPOLLIN)
            self.waiter.resume(b"")
        elif (data := self.read()) is not None:  # read here, or epoll would report it again
            self.waiter.resume(data)

    def resize(self, seconds: float) -> None:
        """After a read that filled `read_size` or took long. Tiny chunks cost far more than their size."""
        filled = self.last_read >= self.read_size
        if seconds > LONG_READ:  # which a busy machine can cause too, so that alone does nothing that lasts
            self.read_size = max(self.read_size // 4, LEAST_READ)
        elif seconds < LONG_READ / 2:
            self.read_size = min(self.read_size * 2, CHUNK)
        if filled and not self.bounded:
            self.bounded = True
            with suppress(OSError):  # it has been closed
                bound_unread(self.raw)

    def crash(self, error: Exception) -> None:
        if self.flow:
            self.flow.crash(error)
        elif self.waiter:
            self._failure = error.with_traceback(None) if isinstance(error, OSError) else error
            self.poller.due.append(self._fail)

    def _fail(self) -> None:
        if self.waiter:
            self.waiter.resume(None)
