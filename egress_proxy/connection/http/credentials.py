"""Puts an alias's credentials in each request, and keeps them out of each response."""

import re

from egress_proxy.connection.http.echo import BodyScreen, Keys
from egress_proxy.connection.http.message import FieldNames, FixedFields, Request, Response
from egress_proxy.connection.http.syntax import bad_request, host_in
from egress_proxy.model.credentials import ECHOES, ECHOING, Credentials
from egress_proxy.model.names import covers
from egress_proxy.model.results import Refusal, Result

_STEERING = FieldNames(
    b"connection proxy-connection accept-encoding grpc-accept-encoding sec-websocket-extensions".split()
)
_SET_COOKIE, _TYPE = FieldNames([b"set-cookie"]), FieldNames([b"content-type"])
_CODINGS = FieldNames([b"content-encoding", b"transfer-encoding"])
_READABLE = re.compile(rb"(?:(?:x-)?gzip|deflate|identity)[ \t]*+(?:;|\Z)", re.I).match
_BINARY = re.compile(rb"(?!text/|[^;]*?(?:json|xml)).|application/(?:grpc|connect)").match


class Authoriser:
    def __init__(self, credentials: Credentials, hosts: frozenset[str] | None) -> None:
        """`hosts` are those that a request may name, where it is the client that chooses."""
        self.fields, self.keys = FixedFields(credentials.headers), Keys(credentials.watched())
        self._hosts, self._pass_cookies = hosts, credentials.pass_cookies

    def on_request(self, request: Request) -> None:
        """Raises Refusal."""
        if request.method.upper() in ECHOING:
            raise Refusal(Result.DENIED, *ECHOES, status=403)
        if self._hosts is not None and not covers(self._hosts, host_in(request.host or b"")):
            raise bad_request("the alias's credentials may not go to the request's host", 421)
        request.edit(_STEERING, self._steer)
        request.set(self.fields)

    def _steer(self, name: bytes, value: bytes) -> bytes | None:
        """No hop may be told to strip our fields, and no answer may come in a coding that we cannot read."""
        if name == b"sec-websocket-extensions":
            return None
        if name == b"grpc-accept-encoding":
            return b"identity"
        items = [item.strip() for item in value.split(b",")]
        if name == b"accept-encoding":
            kept = list(filter(_READABLE, items)) or [b"identity"]
        else:
            kept = [item for item in items if item.lower() != b"host" and not self.fields.has_name(item)]
        return value if kept == items else b", ".join(kept) or None

    def on_response(self, response: Response, tunnel: bool) -> BodyScreen:
        """Returns what its body is to pass through. Raises Refusal."""
        if b"set-cookie" in response.noted and not self._pass_cookies:
            response.edit(_SET_COOKIE, lambda *_: None)  # a session is as good as the key
        binary = b"content-length" not in response.noted and _BINARY(response.values(_TYPE))
        body = BodyScreen(self.keys, response.status, response.values(_CODINGS), tunnel or bool(binary))
        body.check(response.text)
        return body
