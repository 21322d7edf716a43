"""Whether an HTTP/1 connection to a remote may serve another client, and whether a used one still works."""

import re

from egress_proxy.connection.http.codec.http1_heads import Http1Request
from egress_proxy.connection.http.codec.message import FieldNames

SILENCE = 1.0  # seconds; enough for a request to cross the world, be lost once, and be acknowledged

_CONNECTION = FieldNames([b"connection"])
_CLOSE = rb"connection[ \t]*+:(?:[^\n,]*+,)*?[^\S\n]*+close[^\S\n]*+[,\n]"
_JUST_CLOSE = re.compile(rb"\n(?i:connection: close)\r")
_TIMEOUT = re.compile(rb"\nkeep-alive\s*:[^\n]*?\btimeout\s*=\s*([0-9]{1,9})", re.I).search
# These authenticate the connection, and not the request.
_IDENTITY = rb"(?:authorization|www-authenticate)\s*:[^\n]*?\b(?:ntlm|negotiate|kerberos)\b"
says_close, binds_identity, _ENDS_REUSE = (
    re.compile(rb"\n(?i:%s)" % fields).search for fields in (_CLOSE, _IDENTITY, _CLOSE + b"|" + _IDENTITY)
)
# A 408 is how some servers close an idle connection, so it answers no request.
is_answer = re.compile(rb"HTTP/1\.[0-9] +(?!408)[0-9]{3}").match
may_become_answer = re.compile(rb"H?T?T?P?/?1?\.?[0-9]? {0,8}[0-9]{0,2}").fullmatch


def stays_open(request: Http1Request, response_head: bytes) -> bool:
    return request.minor == b"1" and response_head.startswith(b"HTTP/1.1") and not _ENDS_REUSE(response_head)


def stated_timeout(response_head: bytes) -> int | None:
    """Seconds for which the remote says that it keeps an idle connection."""
    found = _TIMEOUT(response_head)
    return int(found[1]) if found else None


def drop_close(request: Http1Request) -> bool:
    """Whether it said close, and the remote will stay open now that it does not."""
    if request.minor != b"1" or request.upgrades or not says_close(request.text):
        return False
    request.text = _JUST_CLOSE.sub(b"", request.text)
    if says_close(request.text):
        request.edit(_CONNECTION, _without_close)
    return True


def _without_close(_: bytes, value: bytes) -> bytes | None:
    return (
        b", ".join([each.strip() for each in value.split(b",") if each.strip().lower() != b"close"]) or None
    )
