"""One of a connection's two sockets, from accept or connect to close."""

import errno
import fcntl
import math
import os
import socket
import struct
import termios
from contextlib import suppress
from typing import Literal, Protocol

import trio

from egress_proxy.connection.io.buffers import CHUNK, FIRST_READ, LEAST_READ, Bytes, scratch
from egress_proxy.connection.io.compiled.load import SocketState
from egress_proxy.connection.io.fibers import Waiter, wait
from egress_proxy.connection.io.kernel_buffers import bound_unread
from egress_proxy.connection.io.poller import LONG_READ, Poller
from egress_proxy.connection.io.portable import EPOLLIN, EPOLLOUT, TCP_INFO
from egress_proxy.connection.io.tls import Session
from egress_proxy.connection.io.turns import Tenant

_SIOCOUTQNSD = 0x894B  # linux/sockios.h: bytes written and not yet sent
_ESTABLISHED = b"\1"  # the first byte of tcp_info
_ABORTIVE, _ORDERLY = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


def reset_unless_closed(raw: socket.SocketType) -> None:
    """Or a killed process would end its streams as if they were whole. Accepted sockets inherit this."""
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORTIVE)


class PortAccount(Protocol):
    """Where the local port of a socket that we dialled is counted."""

    @property
    def scarce(self) -> bool:
        """So many ports toward this remote are held that TIME_WAIT is worth avoiding."""

    def release(self, remote: "Socket", time_wait: bool) -> None: ...


class Socket(SocketState):
    """An async call tries the socket first and sleeps only if it must, so none is sure to be a checkpoint."""

    __slots__ = (
        "_bounded", "_failure", "aborted", "account", "address", "at_fin", "backlog", "broken", "early",
        "ended", "has_more", "lost", "mask", "owes_fin", "paused", "poller", "raw", "shut", "shut_first",
        "skips_time_wait", "waiter",
    )  # fmt: skip
    tls: Session | None
    account: PortAccount | None
    _failure: Exception  # for the waiter to raise
    shut_first: bool  # once `shut`, with an account: our FIN left before the remote's came

    def __init__(
        self, poller: Poller, raw: socket.SocketType, address: str, tenant: Tenant | None = None
    ) -> None:
        self.poller, self.raw, self.fd = poller, raw, raw.fileno()
        self.address = address  # of the other end
        self.tls = self.flow = self.account = self.peer = self.rewrite = self.rewriter = None
        self.tenant = tenant or poller.turns.nobody
        self.received = self.last_read = self.served = 0
        self.active = poller.now
        self.read_size, self._bounded = FIRST_READ, False
        self.fast_path = self.splicing = False
        self.mask = 0  # what epoll watches for
        self.early = b""  # read during set-up, and still to be relayed
        self.paused = False  # it is not to be read for now
        self.has_more = False  # its last read is not yet all rewritten
        self.ended = False  # it has sent a close_notify or a FIN
        self.aborted = False
        self.skips_time_wait = False  # a reset would lose nothing, so it is closed with one
        self.at_fin = False  # it has sent a FIN
        self.backlog: Bytes = b""  # to be sent, when the kernel has room
        self.owes_fin = False  # we send it one when its backlog has drained
        self.shut = False  # we have sent it one
        self.broken: OSError | None = None  # why writing to it failed
        self.lost = 0  # bytes that it never got
        self.waiter: Waiter | None = None
        poller.handlers[self.fd] = self

    def watch(self, mask: int) -> None:
        if mask == self.mask:
            return
        if not mask:  # a socket that is merely masked would still report its hang-up, for ever
            self.poller.epoll.unregister(self.fd)
        elif self.mask:
            self.poller.epoll.modify(self.fd, mask)
        else:
            self.poller.epoll.register(self.fd, mask)
        self.mask = mask

    async def connect(self, address: tuple[str, int]) -> None:
        code = self.raw.connect_ex(address)
        while code in (errno.EINPROGRESS, errno.EALREADY):
            if code == errno.EALREADY:
                await self._sleep(EPOLLOUT)
            code = self.raw.connect_ex(address)  # asking again gives the outcome
        if code:
            raise OSError(code, os.strerror(code))

    async def receive(self, expected: bool = False) -> bytes:
        """Some bytes, or none at the end. `expected`: they may be there already, so look before sleeping."""
        data = self.read() if expected else None
        return await self._sleep(EPOLLIN) if data is None else data

    async def send_all(self, data: bytes) -> None:
        """Sends the backlog, then `data`, as they are."""
        self.backlog = b"".join((self.backlog, data)) if self.backlog else data
        while self.backlog:
            try:
                self.backlog = self.backlog[self.raw.send(self.backlog) :]
            except BlockingIOError:
                await self._sleep(EPOLLOUT)

    def write(self, data: Bytes) -> bool:
        """Like `send`, but through TLS if there is any."""
        if self.tls:
            try:
                data = self.tls.encrypt(data)
            except OSError as error:
                return self.keep(data, error)
            return self.send(data) and not self.tls.unsent
        return self.send(data)

    def send(self, data: Bytes) -> bool:
        """Whether the kernel took it all. If not, see `backlog` and `broken`."""
        if self.backlog or self.broken:
            return self.keep(data)
        try:
            sent = self.raw.send(data)
        except OSError as error:
            return self.keep(data, error)
        return sent == len(data) or self.keep(memoryview(data)[sent:])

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

    @property
    def untroubled(self) -> bool:
        """Nothing has ended or failed in either direction, and nothing waits to be sent."""
        tls = self.tls and (self.tls.closed or self.tls.error or self.tls.unsent)
        return not (
            tls or self.ended or self.aborted or self.owes_fin or self.broken or self.backlog or self.early
        )

    def is_quiet(self) -> bool:
        """Nothing waits to be read, not even an ending. The poller may not have been told yet."""
        try:
            self.raw.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def unsent(self) -> int:
        queued: int = struct.unpack("i", fcntl.ioctl(self.fd, _SIOCOUTQNSD, b"\0\0\0\0"))[0]
        return queued + len(self.backlog)

    def is_acknowledged(self) -> bool:
        """The other end's kernel has all that was written."""
        return not self.backlog and not any(fcntl.ioctl(self.fd, termios.TIOCOUTQ, b"\0\0\0\0"))

    def is_established(self) -> bool:
        """The kernel has seen no FIN or reset, read or unread. Whoever sends the first FIN gets TIME_WAIT."""
        return not self.at_fin and self.raw.getsockopt(socket.IPPROTO_TCP, TCP_INFO, 1) == _ESTABLISHED

    def is_open(self) -> bool:
        """The other end has not ended in any way, so it is still there to read an answer."""
        return not self.ended and self.is_established()

    def send_fin(self) -> None:
        self.shut, self.shut_first = True, bool(self.account) and self.is_established()
        try:
            self.raw.shutdown(socket.SHUT_WR)
        except OSError:
            pass  # it has been reset, and reading will say so

    def close(self, reset: bool = False) -> None:
        if self.fd < 0:
            return
        reset = reset or self.skips_time_wait
        if self.account:
            first = not (reset or self.aborted) and (self.shut_first if self.shut else self.is_established())
            self.account.release(self, first)
        if not reset:
            self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ORDERLY)
        self.watch(0)  # closing alone would not, while a forked credential plug-in holds a copy
        del self.poller.handlers[self.fd]
        self.fd = -1
        self.raw.close()

    def read(self) -> bytes | None:
        """None if nothing has come."""
        try:
            size = self.raw.recv_into(scratch, self.read_size)
        except BlockingIOError:
            return None
        self.received += size
        return scratch[:size].tobytes()

    async def _sleep(self, mask: int) -> bytes:
        if mask != self.mask:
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
        if seconds > LONG_READ:
            self.read_size = max(self.read_size // 4, LEAST_READ)
        elif seconds < LONG_READ / 2:
            self.read_size = min(self.read_size * 2, CHUNK)
        if not self._bounded:
            self._bounded = True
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
