"""Stand-in remotes on loopback."""

import queue
import socket
import ssl
from contextlib import suppress

import trustme

from tests.support.messages import read_message, response
from tests.support.streams import Stream
from tests.support.waiting import PATIENCE, background

PUBLIC_CA = trustme.CA()  # stands for the roots that the world trusts
OWN_NAMES = ("remote.test", "*.remote.test")
ALIAS_NAMES = ("*.shop.svc", "*.shop.svc.cluster.local")  # passthrough by alias needs these as well


class Remote:
    """A server whose part the test plays: `accept()` returns the next connection, handshake done.

    It speaks TLS with a certificate for `names`, or plain TCP if there are none.
    """

    def __init__(self, names=OWN_NAMES, *, address=("127.0.0.1", 0), alpn=(), ca=PUBLIC_CA, **validity):
        self.context = server_context(ca.issue_cert(*names, **validity), alpn) if names else None
        self.connections = []  # every one, even if its handshake failed
        self._ready = queue.SimpleQueue()
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._listener = socket.create_server(address, family=family, backlog=512)
        self.port = self._listener.getsockname()[1]
        background(self._listen)

    def accept(self):
        return self._ready.get(timeout=PATIENCE)

    def forget(self):
        """Drops the connections that no test has accepted."""
        while not self._ready.empty():
            self._ready.get().close()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept
        self._listener.close()
        for stream in self.connections:
            stream.close()

    def handle(self, stream):
        self._ready.put(stream)

    def _listen(self):
        while True:
            sock, peer = self._listener.accept()
            stream = Stream(sock)
            stream.peer = peer[0]
            self.connections.append(stream)
            background(self._serve, stream)

    def _serve(self, stream):
        try:
            self.handle(stream.start_tls(self.context, server_side=True) if self.context else stream)
        except OSError:
            stream.close()


class AskedRemote(Remote):
    """`accept()` returns the next connection on which something was sent, so never an unused spare."""

    def __init__(self, *args, **options):
        self.asked = []
        super().__init__(*args, **options)

    def handle(self, stream):
        if stream.has_bytes(PATIENCE):
            self.asked.append(stream)
            super().handle(stream)


class HttpRemote(Remote):
    """Answers every request with `body`, and keeps each in `requests`, with its `stream` and `sni`."""

    def __init__(self, *args, body=b"hello", **options):
        self.body = body
        self.requests = []
        super().__init__(*args, **options)

    def handle(self, stream):
        while True:
            message = read_message(stream)
            message.sni, message.stream = stream.sni, stream
            self.requests.append(message)
            stream.send(response(self.body))


class DeadPort:
    """A port that is ours but serves nobody: it refuses, or if `silent` never answers a SYN."""

    def __init__(self, address=("127.0.0.1", 0), *, silent=False):
        self._sockets = [held := socket.socket()]
        held.bind(address)
        self.port = held.getsockname()[1]
        if silent:  # Linux drops SYNs while the accept queue is full
            held.listen(0)
            self._sockets.append(socket.create_connection(held.getsockname()))

    def close(self):
        for sock in self._sockets:
            sock.close()


def server_context(certificate, alpn=()):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    context.set_alpn_protocols(alpn)
    context.sni_callback = lambda tls, name, _: setattr(tls, "sni", name)
    return context
