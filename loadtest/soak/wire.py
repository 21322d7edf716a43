"""What a client and the remote say. Each body is the expansion of a seed, so a part can be checked too."""

import hashlib
import secrets
import socket
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse

STALL = 3  # Seconds. Long enough to fill every buffer on the way, and shorter than any timeout.


class Corrupted(Exception):
    """Bytes arrived that nobody sent."""


class Misdelivered(Exception):
    """The response is that of another request."""


@dataclass(frozen=True)
class Call:
    """One request, which names itself and its caller."""

    namespace: str
    up: int | None  # Bytes to POST. With None it is a GET.
    down: int
    act: str = "answer"  # What the remote is to do.
    last: bool = False  # It says `Connection: close`.
    seed: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def method(self) -> str:
        return "GET" if self.up is None else "POST"


def payload(seed: str, size: int) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(size)


def open_tunnel(sock: socket.socket, name: str) -> None:
    sock.sendall(f"CONNECT {name}:443 HTTP/1.1\r\n\r\n".encode())
    with HTTPResponse(sock, method="CONNECT") as answer:
        answer.begin()
        if answer.status != 200:
            raise HTTPException(f"status {answer.status} for CONNECT")


def send(connection: HTTPConnection, call: Call) -> None:
    body = None if call.up is None else payload(f"up {call.seed}", call.up)
    path = f"/{call.act}/{call.namespace}/{call.seed}/{call.down}"
    connection.request(call.method, path, body, {"Connection": "close"} if call.last else {})


def receive(connection: HTTPConnection, call: Call, pause: float = 0) -> tuple[str, str]:
    """Read the reply's body after `pause`. Returns the SNI and the credential that the remote saw."""
    with connection.getresponse() as reply:
        if reply.status != 200:
            raise HTTPException(f"status {reply.status}")
        if (seed := reply.headers["Seen-Seed"]) != call.seed:
            raise Misdelivered(f"{call.seed} got the response to {seed}")
        time.sleep(pause)
        expected, offset = payload(f"down {call.seed}", call.down), 0
        while chunk := reply.read1(1 << 16):
            if not expected.startswith(chunk, offset):
                raise Corrupted(f"a download differs in the {len(chunk)} bytes from {offset}")
            offset += len(chunk)
        if offset != call.down:
            raise HTTPException(f"the reply ended after {offset} of {call.down} bytes")
        return reply.headers["Seen-Name"], bytes.fromhex(reply.headers["Seen-Token"]).decode()
