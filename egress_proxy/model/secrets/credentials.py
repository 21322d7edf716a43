"""What a Secret adds to requests, and the values in it that must never come back."""

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from egress_proxy.model.names import Endpoint
from egress_proxy.model.results import Reason

ROOTS = "ca.crt"  # the one key that every kind may have
MAX_KEYS = 32  # each is added to each request, while every other tenant waits
SHORTEST = 12  # bytes; a shorter value could be in any response by chance
ECHOING = (b"TRACE", b"TRACK")
ECHOES = Reason("TRACE would show the caller the alias's credentials", "use another method")

# X-Auth-Email and X-Auth-User say who, and responses often do too.
is_sensitive = re.compile(
    rb"(?!.*(?:e-?mail|user|username)\Z).*(?:auth|key|token|secret|password|cookie)", re.I
).match
_SCHEME = re.compile(rb"([A-Za-z][-\w]*+) ++(.+)").fullmatch
_PARAMETER = re.compile(rb'="?([^\s",;=]++=*+)')  # as in `Token token="…"`, or a cookie

Pair = tuple[bytes, bytes]


class Auth(StrEnum):
    """The kinds of key, as the Secret's `egress-proxy/auth` names them."""

    HEADERS = auto()
    QUERY = auto()
    OAUTH2 = auto()
    GOOGLE = auto()
    AWS = auto()
    POSTGRESQL = auto()


@dataclass(frozen=True, slots=True, repr=False)
class Credentials:
    values: tuple[Pair, ...]  # headers, parameters, or the keys of another kind
    auth: Auth = Auth.HEADERS
    roots: bytes | None = None  # of a private remote, in PEM
    pass_cookies: bool = False
    token_server: Endpoint | None = None
    login: Pair | None = None  # a user and a password, if a PostgreSQL port may be given them

    def __repr__(self) -> str:
        return "<credentials>"

    def get(self, key: str) -> bytes:
        return dict(self.values).get(key.encode(), b"")

    def watched(self, more: Iterable[Pair] = ()) -> dict[bytes, str]:
        """Each value that no response may hold, with the name of its key."""
        if self.auth in (Auth.HEADERS, Auth.QUERY):
            pairs = [pair for pair in self.values if is_sensitive(pair[0])] or list(self.values)
        else:
            pairs = [pair for pair in self.values if pair[0] in _KEPT_BACK]
        return {
            part: name.decode()
            for name, value in (*pairs, *more)
            for part in _parts(value)
            if len(part) >= SHORTEST
        }


_KEPT_BACK = b"client_secret", b"AWS_SECRET_ACCESS_KEY", b"AWS_SESSION_TOKEN"


def _parts(value: bytes) -> Iterator[bytes]:
    """The value, and each piece of it that would be as good as the whole."""
    yield value
    yield from _PARAMETER.findall(value)[:MAX_KEYS]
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
