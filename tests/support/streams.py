"""One end of a connection, plain or TLS, that can end in each of the ways a real peer does."""

import ctypes
import select
import socket
import ssl
import struct
import threading
from contextlib import suppress

from tests.support.waiting import PATIENCE

SO_ATTACH_FILTER = 26


class Truncated(ConnectionError):
    """The peer's bytes ended early: before what was expected, or in TLS without a close_notify."""


class Stream:
    """Blocking calls with a deadline. One thread may read while another writes.

    TLS runs on memory BIOs, because `ssl.SSLSocket` can neither half-close nor reshape its hello.
    """

    def __init__(self, sock):
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.source = sock.getsockname()[0]
        self.peer = None  # at a remote, the address that it was dialled from
        self.tls = None
        self.sni = None  # at a remote, the name that the peer asked for
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._lock = threading.Lock()
        self._unread = bytearray()
        self._ended = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start_tls(self, context, send_hello=None, **options):
        """Shakes hands. `send_hello(socket, hello)` takes over sending a client's first flight."""
        self.tls = context.wrap_bio(self._incoming, self._outgoing, **options)
        while True:
            try:
                self.tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                if send_hello:
                    send_hello(self.socket, self._outgoing.read())
                    send_hello = None
            finally:
                with suppress(OSError):  # the peer's alert says more than a broken pipe
                    self.socket.sendall(self._outgoing.read())
            if not (data := self.socket.recv(65536)):
                raise Truncated("closed during the handshake, with no alert")
            self._incoming.write(data)
        self.sni = getattr(self.tls, "sni", None)
        self._decrypt(b"")
        return self

    @property
    def alpn(self):
        return self.tls.selected_alpn_protocol()

    def send(self, data):
        for start in range(0, len(data), 65536):
            piece = data[start : start + 65536]
            if self.tls:
                with self._lock:
                    self.tls.write(piece)
                    piece = self._outgoing.read()
            self.socket.sendall(piece)

    def receive(self, most=65536):
        """Some bytes, or none after a clean end. Any other end raises a ConnectionError."""
        while not self._unread and self._fill():
            pass
        return self._take(most)

    def has_bytes(self, timeout=0):
        """Whether some have come, or do within that time. They stay to be read."""
        with suppress(OSError, ValueError):  # it has ended
            while not self._unread and select.select([self.socket], [], [], timeout)[0] and self._fill():
                pass
        return bool(self._unread)

    def read(self, count):
        while len(self._unread) < count:
            self._expect_more()
        return self._take(count)

    def read_head(self):
        """Everything up to the blank line that ends an HTTP head, and that line."""
        while (end := self._unread.find(b"\r\n\r\n")) < 0:
            self._expect_more()
        return self._take(end + 4)

    def read_to_end(self):
        while self._fill():
            pass
        return self._take(len(self._unread))

    def half_close(self):
        """Says that nothing more will be sent: a close_notify in TLS, else a FIN."""
        if not self.tls:
            return self.socket.shutdown(socket.SHUT_WR)
        with self._lock:
            with suppress(ssl.SSLWantReadError):
                self.tls.unwrap()
            farewell = self._outgoing.read()
        self.socket.sendall(farewell)

    def close(self):
        with suppress(OSError):
            self.socket.setblocking(False)
            self.half_close()
        self.socket.close()

    def abort(self):
        """Ends with a reset."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def drop_packets(self):
        """As a host that has lost power does: nothing that comes is acknowledged, or refused."""
        keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF: return 0
        program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
        self.socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)

    def _take(self, count):
        data = bytes(self._unread[:count])
        del self._unread[:count]
        return data

    def _expect_more(self):
        if not self._fill():
            raise Truncated(f"ended after {bytes(self._unread[-200:])!r}")

    def _fill(self):
        if self._ended:
            return False
        data = self.socket.recv(262144)
        if not self.tls:
            self._unread += data
            self._ended = not data
        elif data:
            self._decrypt(data)
        else:
            raise Truncated("a FIN with no close_notify")
        return True

    def _decrypt(self, data):
        # Always to the last whole record: `unwrap` fails on one that is still waiting.
        with self._lock, suppress(ssl.SSLWantReadError):
            self._incoming.write(data)
            with suppress(ssl.SSLZeroReturnError):
                while plain := self.tls.read(16384):
                    self._unread += plain
            self._ended = True
