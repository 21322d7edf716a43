"""Linux's epoll and sockets or, on another system, stand-ins that are enough for `explain` to dial."""

import errno
import select
import selectors
import socket
from typing import TYPE_CHECKING, Any

ON_LINUX = hasattr(select, "epoll")
EPOLLIN, EPOLLOUT, EPOLLERR, EPOLLHUP = 1, 4, 8, 16  # sys/epoll.h
TCP_INFO = 11  # linux/tcp.h
NONBLOCKING_STREAM = int(socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0))

_TO_SELECTOR = {
    EPOLLIN: selectors.EVENT_READ,
    EPOLLOUT: selectors.EVENT_WRITE,
    EPOLLIN | EPOLLOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}
_TO_EPOLL = {events: mask for mask, events in _TO_SELECTOR.items()}


class _SelectorEpoll:
    """On macOS the selector is a kqueue, which Trio can wait for as it does for an epoll set."""

    def __init__(self) -> None:
        self._selector: Any = selectors.DefaultSelector()
        self.fileno, self.unregister = self._selector.fileno, self._selector.unregister

    def register(self, descriptor: int, mask: int) -> None:
        self._selector.register(descriptor, _TO_SELECTOR[mask])

    def modify(self, descriptor: int, mask: int) -> None:
        self._selector.modify(descriptor, _TO_SELECTOR[mask])

    def poll(self, timeout: float, _most: int) -> list[tuple[int, int]]:
        return [(key.fd, _TO_EPOLL[events]) for key, events in self._selector.select(timeout)]

    def close(self) -> None:
        self._selector.close()


class _PlainSocket(socket.socket):
    """Has no options. Ours only tune a socket for traffic, and their numbers mean other things here."""

    def __init__(self, family: int, kind: int, protocol: int = 0, descriptor: int | None = None) -> None:
        super().__init__(family, kind, protocol, descriptor)
        self.setblocking(False)

    def setsockopt(self, *_: Any) -> None:
        pass

    def getsockopt(self, *_: Any) -> Any:
        return b""

    def connect_ex(self, address: Any) -> int:
        """Asked again, Linux gives the outcome. BSD gives EISCONN for success, and may hide a failure."""
        code = super().getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or super().connect_ex(address)
        return 0 if code == errno.EISCONN else code


if TYPE_CHECKING or ON_LINUX:
    epoll = select.epoll
    SocketType = socket.SocketType
else:
    epoll, SocketType = _SelectorEpoll, _PlainSocket
