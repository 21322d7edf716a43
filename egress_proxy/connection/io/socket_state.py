"""A socket's state and its system calls, up to its close. compiled/socket_state.c is its twin."""

import fcntl
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, Self

from egress_proxy.connection.io.buffers import CHUNK, FIRST_READ, Bytes, scratch
from egress_proxy.connection.io.kernel_buffers import bound_unsent
from egress_proxy.connection.io.portable import EPOLLIN, EPOLLOUT, NONBLOCKING_STREAM, TCP_INFO, SocketType

_SIOCOUTQNSD = 0x894B  # linux/sockios.h: bytes written and not yet sent
_ESTABLISHED = b"\1"  # the first byte of tcp_info
_ABORTIVE, _ORDERLY = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


def reset_unless_closed(raw: socket.SocketType) -> None:
    """Or a killed process would end its streams as if they were whole. Accepted sockets inherit this."""
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORTIVE)


def accept(listener: socket.socket) -> tuple[int, str] | None:
    """A descriptor, and the client's address."""
    try:
        raw, address = listener.accept()
    except BlockingIOError:
        return None
    raw.setblocking(False)
    return raw.detach(), address[0].removeprefix("::ffff:")


def open_socket(address: str) -> int:
    """One that can be connected to that address."""
    raw = SocketType(socket.AF_INET6 if ":" in address else socket.AF_INET, NONBLOCKING_STREAM)
    reset_unless_closed(raw)
    bound_unsent(raw)
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return raw.detach()


class TenantState:
    spent: float  # seconds, in this turn


class SocketState:
    raw: Any  # from the subclass, as is `keep`
    keep: Any
    tls: Any = None
    account: Any = None  # where its local port is counted, if we dialled it
    waiter: Any = None
    wrapper: Any = None  # `raw`, once that has been asked for
    received = 0
    last_read = 0  # its size
    read_size = FIRST_READ  # the most that the next one takes
    served = 0.0  # when it last had an event
    mask = 0  # what epoll watches for
    early = b""  # read during set-up, and still to be relayed
    backlog: Bytes = b""  # to be sent, when the kernel has room
    broken: OSError | None = None  # why writing to it failed
    lost = 0  # bytes that it never got
    paused = False  # it is not to be read for now
    has_more = False  # its last read is not yet all rewritten
    ended = False  # it has sent a close_notify or a FIN
    at_fin = False  # it has sent a FIN
    aborted = False
    owes_fin = False  # we send it one when its backlog has drained
    shut = False  # we have sent it one
    shut_first = False  # with an account: ours left before its own came
    skips_time_wait = False  # a reset would lose nothing, so it is closed with one
    bounded = False  # its receive buffer

    flow: Any = None  # takes its events while it is relayed; the rest are that flow's to set
    peer: Self | None = None  # where its bytes go
    rewrite: Callable[[Bytes], Bytes] | None = None
    rewriter: Any = None  # whose `needs_attention` is looked at after each `rewrite`
    splicing = False  # its bytes go through the pipe
    fast_path = False  # nothing stands between reading from it and writing to `peer`

    def __init__(self, poller: Any, fd: int, address: str, tenant: Any, /) -> None:
        self.poller, self.fd = poller, fd
        self.address = address  # of the other end
        self.tenant = tenant  # who pays for its events
        self.active: float = poller.now  # when a byte last moved
        poller.handlers[fd] = self

    def watch(self, mask: int, /) -> None:
        if mask == self.mask:
            return
        if not mask:  # a socket that is merely masked would still report its hang-up, for ever
            self.poller.epoll.unregister(self.fd)
        elif self.mask:
            self.poller.epoll.modify(self.fd, mask)
        else:
            self.poller.epoll.register(self.fd, mask)
        self.mask = mask

    def start_connecting(self, port: int, /) -> int:
        """An errno, or 0. Asking again gives the outcome, which a remote next door has by then."""
        code: int = self.raw.connect_ex((self.address, port))
        return code

    def read(self) -> bytes | None:
        """None if nothing has come."""
        try:
            size = self.raw.recv_into(scratch, self.read_size)
        except BlockingIOError:
            return None
        self.received += size
        return scratch[:size].tobytes()

    def send(self, data: Bytes, /) -> bool:
        """Whether the kernel took it all. If not, see `backlog` and `broken`."""
        if self.backlog or self.broken:
            return bool(self.keep(data))
        try:
            sent = self.raw.send(data) if data else 0
        except OSError as error:
            return bool(self.keep(data, error))
        return bool(sent == len(data) or self.keep(memoryview(data)[sent:]))

    def unsent(self) -> int:
        queued: int = struct.unpack("i", fcntl.ioctl(self.fd, _SIOCOUTQNSD, b"\0\0\0\0"))[0]
        return queued + len(self.backlog)

    @property
    def untroubled(self) -> bool:
        """Nothing has ended or failed in either direction, and nothing waits to be sent."""
        tls = self.tls and (self.tls.closed or self.tls.error or self.tls.unsent)
        return not (
            tls or self.ended or self.aborted or self.owes_fin or self.broken or self.backlog or self.early
        )

    def leave_flow(self) -> None:
        self.fast_path = False
        self.flow = self.peer = self.rewrite = self.rewriter = None

    def is_established(self) -> bool:
        """The kernel has seen no FIN or reset, read or unread. Whoever sends the first FIN gets TIME_WAIT."""
        return not self.at_fin and self.raw.getsockopt(socket.IPPROTO_TCP, TCP_INFO, 1) == _ESTABLISHED

    def send_fin(self) -> None:
        self.shut, self.shut_first = True, bool(self.account) and self.is_established()
        try:
            self.raw.shutdown(socket.SHUT_WR)
        except OSError:
            pass  # it has been reset, and reading will say so

    def close_descriptor(self, reset: bool, /) -> None:
        if not reset:
            self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ORDERLY)
        self.watch(0)
        del self.poller.handlers[self.fd]
        if self.wrapper:
            self.wrapper.detach()
        os.close(self.fd)
        self.fd = -1


def steer(client: SocketState, remotes: tuple[SocketState, ...], holds_fin: bool, /) -> None:
    """Has each socket of a flow watched for what it can do now, and sends the FINs that are due."""
    fullest = current = remotes[-1] if remotes else client
    has_more = client.has_more and not remotes  # with no remote, it feeds only itself
    for each in remotes:
        _steer(each, client, client.has_more and each is current, holds_fin and each is current)
        fullest, has_more = each if each.backlog else fullest, has_more or each.has_more
    _steer(client, fullest, has_more, False)


def _steer(each: SocketState, peer: SocketState, is_fed: bool, holds_fin: bool) -> None:
    if each.owes_fin and not (each.backlog or each.shut or holds_fin):
        each.send_fin()
    mask = EPOLLOUT if each.backlog or (is_fed and not each.broken) else 0
    held_up = (
        each.at_fin
        or each.paused
        or peer.backlog
        or (peer.tls and peer.tls.unsent and not peer.ended)
        or (peer.broken and not each.broken)
        or len(each.backlog) > 2 * CHUNK  # it provokes replies of our own, and reads none
    )
    each.fast_path = not (held_up or peer.broken)
    each.watch(mask if held_up else mask | EPOLLIN)
