"""The few facts about HTTP that both versions share."""

import re

from egress_proxy.model.names import normalise
from egress_proxy.model.results import Refusal, Result

MAX_HEAD = 64 << 10
TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
FIELD = TOKEN + rb":[^\0\r\n]*+\r\n"

_FIELD = re.compile(FIELD).fullmatch
_ABSOLUTE = re.compile(rb"(?i:https?)://([^/?#]+)(.*)")
_AUTHORITY = re.compile(rb"(?:([-\w.]{1,254})|\[([0-9A-Fa-f:.]{2,45})\])(?::[0-9]{0,5})?")


def bad_request(cause: str, status: int = 400) -> Refusal:
    return Refusal(Result.BAD_HTTP, cause, status=status)


def head_too_large() -> Refusal:
    return bad_request(f"an HTTP head is larger than {MAX_HEAD >> 10} KiB", 431)


def split_target(method: bytes, target: bytes) -> tuple[bytes | None, bytes]:
    """The authority, if the target is in absolute form, and the path (RFC 9112, 3.2)."""
    if method.upper() == b"CONNECT":
        raise bad_request("CONNECT is not served on an alias's port")
    if target.startswith(b"/") or target == b"*":
        return None, target
    if not (absolute := _ABSOLUTE.fullmatch(target)):
        raise bad_request("the request's target is neither a path nor an http URL")
    authority, path = absolute.groups()
    return authority, path if path.startswith(b"/") else b"/" + path


def check_field(name: bytes, value: bytes) -> None:
    if not _FIELD(b"%s:%s\r\n" % (name, value)):
        raise ValueError("a header's name or value holds a control character")


def host_in(authority: bytes) -> str:
    if not (found := _AUTHORITY.fullmatch(authority)):
        raise bad_request("the request's host is not a name and a port")
    return normalise((found[1] or found[2]).decode())
