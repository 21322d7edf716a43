"""The soak's remote. It records each request, and under one of its names closes idle connections."""

import itertools
import random
import select
import socket
import ssl
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from loadtest.soak.wire import STALL, payload
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, PUBLIC_CA, server_context
from tests.support.waiting import background

CLOSING_NAME = "shared.remote.test"
LONGEST_IDLE = 3  # Seconds. A little longer than the clients' pauses, so that closes fall among them.
# Seconds for which a close is on its way, as from a distant remote. On loopback none would cross a request.
CLOSE_IN_FLIGHT = 0.4
DAWDLE = 0.1  # Seconds before a response whose client has left, in which another could take its connection.


@dataclass(frozen=True)
class Arrival:
    """One request's head, as it reached the remote."""

    connection: int
    name: str  # The SNI.
    method: str
    namespace: str
    seed: str
    idle: float | None  # Seconds since the connection's last response, if it had one.
    crossed: bool  # The remote had already closed, so it did not answer.


class Remote(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.context = server_context(PUBLIC_CA.issue_cert(*OWN_NAMES, *ALIAS_NAMES))
        self.corruptions: list[str] = []
        self.arrivals: list[Arrival] = []
        self.open: set[tuple[str, int]] = set()  # The peers of the connections that it still has.
        self.numbers = itertools.count()
        background(self.serve_forever)

    def finish_request(self, request: socket.socket, address: tuple[str, int]) -> None:
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.open.add(address)
        # A connection that breaks is judged at its client.
        with suppress(OSError), self.context.wrap_socket(request, server_side=True) as tls:
            _Handler(tls, address, self)
        self.open.discard(address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Remote
    connection: ssl.SSLSocket

    def handle(self) -> None:
        self._number, self._closed = next(self.server.numbers), False
        self._idle_since: float | None = None
        self.handle_one_request()
        while not self.close_connection:
            self._idle_since = time.monotonic()
            if self.connection.sni == CLOSING_NAME:
                self._wait_or_close()
            self.handle_one_request()

    def _wait_or_close(self) -> None:
        """It goes on reading once it has closed, to record a request that crosses the close."""
        incoming = select.poll()
        incoming.register(self.connection, select.POLLIN)
        self._closed = not incoming.poll(1000 * random.uniform(0, LONGEST_IDLE))
        if self._closed and not incoming.poll(1000 * CLOSE_IN_FLIGHT):
            socket.socket.shutdown(self.connection, socket.SHUT_WR)  # SSLSocket's own would stop decrypting.

    def do_POST(self) -> None:
        _, act, namespace, seed, down = self.path.split("/")
        idle = None if self._idle_since is None else time.monotonic() - self._idle_since
        arrival = Arrival(
            self._number, self.connection.sni, self.command, namespace, seed, idle, self._closed
        )
        self.server.arrivals.append(arrival)
        self._read_upload(seed)
        if self._closed:
            self._end(random.choice(("reset", "close_notify", "fin")))
        if act == "dawdle":
            time.sleep(DAWDLE)
        body = payload(f"down {seed}", int(down))
        self.send_response_only(200)
        self.send_header("Content-Length", down)
        self.send_header("Seen-Name", self.connection.sni)
        token = self.headers.get("X-Token", "")
        self.send_header("Seen-Token", token.encode().hex())  # The ramp would withhold it as it is.
        self.send_header("Seen-Seed", seed)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        self._interrupt(act)
        self.wfile.write(body[len(body) // 2 :])

    do_GET = do_POST

    def _read_upload(self, seed: str) -> None:
        size = int(self.headers.get("Content-Length", 0))
        upload = self.rfile.read(size)
        if upload != payload(f"up {seed}", len(upload)):
            self.server.corruptions.append(f"an upload of {size} bytes differs")
        if len(upload) < size:
            self._end("fin")

    def _interrupt(self, act: str) -> None:
        if act == "reset":
            self._end("reset")
        if act == "stall":
            time.sleep(STALL)
        if act == "hang":  # Until the ramp lets go, which it has to if it is to regain its descriptors.
            self.rfile.read(1)
            self._end("fin")

    def _end(self, how: str) -> None:
        if how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if how == "close_notify":
            self.connection.setblocking(False)  # Or it would wait for the peer's.
            self.connection.unwrap()
        raise ConnectionAbortedError
