"""Keeps the keys that a request left with out of its response."""

import re

from egress_proxy.connection.http.codec.message import FieldNames, Response
from egress_proxy.connection.http.exchange import Exchange, Filter
from egress_proxy.connection.http.filters.site import Site
from egress_proxy.connection.http.screen import BodyScreen

_OFFERS = FieldNames([b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions"])
_SET_COOKIE, _TYPE = FieldNames([b"set-cookie"]), FieldNames([b"content-type"])
_CODINGS = FieldNames([b"content-encoding", b"transfer-encoding"])
_READABLE = re.compile(rb"(?:(?:x-)?gzip|deflate|identity)[ \t]*+(?:;|\Z)", re.I).match
_BINARY = re.compile(rb"(?!text/|[^;]*?(?:json|xml)).|application/(?:grpc|connect)").match


class Echo(Filter):
    screens = True

    def __init__(self, pass_cookies: bool) -> None:
        self._pass_cookies = pass_cookies

    def on_request(self, exchange: Exchange) -> None:
        if exchange.request.has(_OFFERS):
            exchange.request.edit(_OFFERS, _readable)

    def on_response(self, exchange: Exchange, response: Response) -> None:
        if not exchange.keys:
            return
        noted = response.noted
        if b"set-cookie" in noted and not self._pass_cookies:
            response.edit(_SET_COOKIE, lambda *_: None)  # a session is as good as the key
        tunnel = response.status == 101 or exchange.request.method == b"CONNECT"
        binary = tunnel or (b"content-length" not in noted and _BINARY(response.values(_TYPE)))
        codings = b"" if _CODINGS.isdisjoint(noted) else response.values(_CODINGS)
        exchange.screen = BodyScreen(exchange.keys, response.status, codings, bool(binary))
        exchange.screen.check(response.text)


def _readable(name: bytes, value: bytes) -> bytes | None:
    """No answer may come in a coding that we cannot search."""
    if name != b"accept-encoding":
        return b"identity" if name == b"grpc-accept-encoding" else None
    items = [item.strip() for item in value.split(b",")]
    kept = list(filter(_READABLE, items)) or [b"identity"]
    return value if kept == items else b", ".join(kept)


def make(site: Site) -> Echo | None:
    return Echo(site.route.credentials.pass_cookies) if site.route.credentials else None
