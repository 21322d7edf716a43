"""The small HTTP servers beside the data path."""

import os
import socket
import ssl
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import structlog
import trio
from hypercorn.config import Config
from hypercorn.trio import serve

from egress_proxy.model.policy.guard import parse_address
from egress_proxy.report.metrics import Samples, collector_paused, exposition

MAX_BODY = 8 << 20  # the API server takes objects of 3 MiB at most
# The API server keeps a connection to a webhook for 90 idle seconds, and does not retry if we close first.
KEEP_ALIVE = 120.0

log = structlog.get_logger()


class Reply(NamedTuple):
    status: int
    body: bytes | list[bytearray]  # a long one is in pieces
    content_type: bytes = b"text/plain; charset=utf-8"


class Peer(NamedTuple):
    address: str
    token: str  # its bearer token, or empty


Route = Callable[[bytes], Awaitable[Reply]]  # given the request's body
Check = Callable[[Peer], Awaitable[Reply | None]]  # returns the refusal, if any


class Guarded(NamedTuple):
    """A route that not everyone may call. The check comes before the body is read."""

    check: Check
    route: Route


Routes = Mapping[str, Route | Guarded]


def admin_routes(
    ready: Callable[[], bool], samples: Callable[[], AsyncIterable[Samples]], check: Check | None = None
) -> Routes:
    """A process whose samples name a tenant must give a `check`."""

    async def livez(_: bytes) -> Reply:
        return Reply(200, b"alive\n")

    async def readyz(_: bytes) -> Reply:
        return Reply(200, b"ready\n") if ready() else Reply(503, b"not ready\n")

    async def metrics(_: bytes) -> Reply:
        with collector_paused():
            return Reply(200, await exposition(samples()), b"text/plain; version=0.0.4; charset=utf-8")

    return {"/livez": livez, "/readyz": readyz, "/metrics": Guarded(check, metrics) if check else metrics}


class _Config(Config):
    """Hands hypercorn a context of ours, whose certificate can be replaced while it runs."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__()
        self._tls = tls

    @property
    def ssl_enabled(self) -> bool:
        return self._tls is not None

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self._tls


async def _read_body(receive: Any, limit: int) -> bytes | None:
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > limit:
            return None
        if not message.get("more_body"):
            return bytes(body)


def _peer(scope: Any) -> Peer:
    """The address is the socket's. No header can change it."""
    scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1").partition(" ")
    return Peer(str(parse_address(scope["client"][0])), token.strip() if scheme.lower() == "bearer" else "")


async def _answer(routes: Routes, scope: Any, receive: Any, max_body: int) -> Reply:
    if not (route := routes.get(scope["path"])):
        return Reply(404, f"try {', '.join(routes)}\n".encode())
    if isinstance(route, Guarded):
        if refusal := await route.check(_peer(scope)):
            return refusal
        route = route.route
    body = await _read_body(receive, max_body)
    return Reply(413, b"too large\n") if body is None else await route(body)


async def serve_routes(
    sock: socket.socket, routes: Routes, tls: ssl.SSLContext | None = None, max_body: int = MAX_BODY
) -> None:
    async def application(scope: Any, receive: Any, send: Any) -> None:
        while scope["type"] == "lifespan":
            await send({"type": f"{(await receive())['type']}.complete"})
        if scope["type"] != "http":
            return
        reply = await _answer(routes, scope, receive, max_body)
        pieces = reply.body if isinstance(reply.body, list) else [reply.body]
        length = sum(len(piece) for piece in pieces)
        headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % length)]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        for piece in pieces[:-1]:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": pieces[-1]})

    config = _Config(tls)
    config.errorlog = None
    config.graceful_timeout = 0
    if tls:
        config.keep_alive_timeout, config.keep_alive_max_requests = KEEP_ALIVE, sys.maxsize
    while True:
        try:
            config.bind = [f"fd://{os.dup(sock.fileno())}"]
            await serve(application, config, mode="asgi")
        except Exception as error:  # hypercorn lets one malformed request end the whole server
            log.warning("restarting an HTTP server", cause=repr(error))
            await trio.sleep(0.1)
