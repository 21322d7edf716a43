"""The headers that a Secret adds to requests, and the values in them that must never come back."""

import re
from base64 import b64decode, b64encode
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from egress_proxy.model.names import quote
from egress_proxy.model.results import Reason
from egress_proxy.model.secrets.pem import tidy_roots

BASIC_AUTH = "kubernetes.io/basic-auth"
ROOTS = "ca.crt"  # the one key that is no header
MAX_CREDENTIALS = 16 << 10  # bytes of names and values; few servers take a larger head
MAX_HEADERS = 32  # each is added to each request, while every other tenant waits
SHORTEST = 12  # bytes; a shorter value could be in any response by chance
ECHOING = (b"TRACE", b"TRACK")
ECHOES = Reason("TRACE would show the caller the alias's credentials", "use another method")

# These frame a message, steer it, or would undo `allow-requests`. CGI and its heirs read _ as -.
_NOT_CREDENTIALS = re.compile(
    "host|content-length|transfer-encoding|(proxy-)?connection|keep-alive|te|trailer|upgrade|expect"
    "|http2-settings|max-forwards|forwarded|x-forwarded-host|x-(original|rewrite)-url"
    "|x-http-method(-override)?|x-method-override|accept-encoding"
).fullmatch
_KEY = re.compile(r"[-._a-zA-Z0-9]{1,253}").fullmatch  # every such key is a header's name too
_CONTROL = re.compile(rb"[\0-\x1f\x7f]").search
_SENSITIVE = re.compile(rb"auth|key|token|secret|password|cookie", re.I).search
_SCHEME = re.compile(rb"([A-Za-z][-\w]*+) ++(.+)").fullmatch
_PARAMETER = re.compile(rb'="?([^\s",;=]++=*+)')  # as in `Token token="…"`, or a cookie
# What a shell leaves of `Bearer $TOKEN` when the variable is unset, or in single quotes.
_UNFILLED = re.compile(
    rb'(?i:bearer|basic|token|api-?key|bot|oauth|key)(?: ++(?:Og==|\w++=(?:"")?))?'
    rb"|(?:[-\w]++ ++)?\$(?:[A-Z_][A-Z0-9_]*+|[{(]\w++[})])"
).fullmatch

Header = tuple[bytes, bytes]


@dataclass(frozen=True, slots=True, repr=False)
class Credentials:
    headers: tuple[Header, ...]
    roots: bytes | None = None  # of a private remote, in PEM
    pass_cookies: bool = False

    def __repr__(self) -> str:
        return "<credentials>"

    def watched(self) -> dict[bytes, str]:
        """Each value that no response may hold, with the name of its key."""
        sensitive = [header for header in self.headers if _SENSITIVE(header[0])]
        return {
            part: name.decode()
            for name, value in sensitive or self.headers
            for part in _parts(value)
            if len(part) >= SHORTEST
        }


def _parts(value: bytes) -> Iterator[bytes]:
    """The value, and each piece of it that would be as good as the whole."""
    yield value
    yield from _PARAMETER.findall(value)[:MAX_HEADERS]
    if found := _SCHEME(value):
        scheme, rest = found.groups()
        yield rest
        if scheme.lower() == b"basic":
            yield _basic_secret(rest)


def _basic_secret(encoded: bytes) -> bytes:
    """Many APIs take their key as the user's name, with no password or a dummy."""
    try:
        user, _, password = b64decode(encoded).partition(b":")
    except ValueError:
        return b""
    return user if password.lower() in (b"", b"x", b"_", b"api_token", b"x-oauth-basic") else password


def parse_credentials(kind: str, data: Mapping[str, bytes], pass_cookies: bool = False) -> Credentials:
    """Raises ValueError, which may name a key but never holds a value."""
    keys, roots = dict(data), None
    if pem := keys.pop(ROOTS, None):
        roots = tidy_roots(pem)
        if not roots:
            raise ValueError(f"holds no PEM certificate in {ROOTS}, or a damaged one")
    if sum(len(key) + len(value) for key, value in keys.items()) > MAX_CREDENTIALS:
        raise ValueError(f"is larger than {MAX_CREDENTIALS >> 10} KiB")
    return Credentials((_basic(keys),) if kind == BASIC_AUTH else _headers(keys), roots, pass_cookies)


def _basic(keys: Mapping[str, bytes]) -> Header:
    user, password = (_one_line(key, keys.get(key, b"")) for key in ("username", "password"))
    if b":" in user or not (user or password):
        raise ValueError("has a colon in its username" if user else "has no username and no password")
    return b"Authorization", b"Basic " + b64encode(user + b":" + password)


def _headers(keys: Mapping[str, bytes]) -> tuple[Header, ...]:
    if not keys:
        raise ValueError("has no keys; each is a header's name")
    if len(keys) > MAX_HEADERS:
        raise ValueError(f"has more than {MAX_HEADERS} keys")
    if len({key.lower() for key in keys}) < len(keys):
        raise ValueError("has two keys that name one header")
    return tuple(_header(*item) for item in sorted(keys.items()))


def _header(key: str, value: bytes) -> Header:
    if not _KEY(key):
        raise ValueError("has a key that is not a header's name")  # it may be a value in the wrong place
    if _NOT_CREDENTIALS(key.lower().replace("_", "-")):
        raise ValueError(f"has the key {quote(key)}, a header that frames or routes a message")
    if not (value := _one_line(key, value).strip(b" ")):
        raise ValueError(f"has no value for {quote(key)}")
    if _SENSITIVE(key.encode()) and "type" not in key.lower() and _UNFILLED(value):
        raise ValueError(f"has no token in {quote(key)}, as when a shell variable is unset or not expanded")
    if "\N{NO-BREAK SPACE}".encode() in value:
        raise ValueError(f"has a no-break space in {quote(key)}, as copied from a web page")
    return key.encode(), value


def _one_line(key: str, value: bytes) -> bytes:
    """Less what an editor or `echo` puts round it."""
    value = re.sub(rb"\r?\n\Z", b"", value.removeprefix(BOM_UTF8))
    if _CONTROL(value):
        raise ValueError(f"has a second line or a control character in {quote(key)}")
    return value
