"""The head of a request or a response, as it looks in either HTTP version."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Protocol, Self

from egress_proxy.connection.http.codec.header_fields import new_field

Change = Callable[[bytes, bytes], bytes | None]  # a lower-case name and its value -> the new value, or None

# HTTP/1's parser notes these in its one pass. Editing a field costs a search, so look here first.
NOTED_IN_REQUESTS = frozenset(
    b"content-length transfer-encoding upgrade expect connection authorization cookie"
    b" origin referer destination proxy-connection".split()
)
NOTED_IN_RESPONSES = frozenset(
    b"content-length transfer-encoding location set-cookie link content-location operation-location refresh"
    b" azure-asyncoperation access-control-allow-origin www-authenticate alt-svc content-encoding".split()
)
HTTPS_URL = b":https"  # noted in an HTTP/1 request whose target was such a URL, as a proxy is sent


class FieldNames(frozenset[bytes]):
    """Lower-case names, prepared once."""

    def __init__(self, names: list[bytes]) -> None:
        self.lines = re.compile(
            rb"\n((?i:%s))([ \t]*+:[ \t]*+)([^\r\n]*+)(\r?)" % b"|".join(map(re.escape, names))
        )


class FixedFields:
    """Fields that are the same in every request, prepared once. They must be well formed."""

    def __init__(self, fields: Sequence[tuple[bytes, bytes]]) -> None:
        self.names = frozenset(name.lower() for name, _ in fields)
        self._is_name, self.clients_lines = _spellings(self.names)
        self.lines = b"".join(b"%s: %s\r\n" % field for field in fields) + b"\r\n"
        self.never_indexed = [new_field(name.lower(), value, secret=True) for name, value in fields]
        self.encoded = b"".join(field[2] for field in self.never_indexed)

    def has_name(self, name: bytes) -> bool:
        return bool(self._is_name(name))


@lru_cache(maxsize=256)
def _spellings(names: frozenset[bytes]) -> tuple[Callable[[bytes], object], re.Pattern[bytes]]:
    """CGI and its heirs turn every separator into _, and would join the client's value to ours."""
    spelt = b"|".join(re.sub(rb"[^a-z0-9]", rb"[^a-z0-9:\\s]", name) for name in sorted(names))
    return re.compile(spelt, re.I).fullmatch, re.compile(rb"\n(?i:%s):[^\n]*+" % spelt)


class Head(Protocol):
    @property
    def noted(self) -> Collection[bytes]:
        """Names of its fields: at least those that HTTP/1's parser notes."""

    def has(self, names: FieldNames) -> bool: ...

    def values(self, names: FieldNames) -> bytes:
        """Of the fields that have one of `names`, as one list in lower case."""

    def edit(self, names: FieldNames, change: Change) -> None:
        """Calls `change` for each field that has one of `names`. None drops the field."""

    def add(self, name: bytes, value: bytes) -> None:
        """Raises ValueError for what would not stay one field."""


class Request(Head, Protocol):
    host: bytes | None  # Host, or :authority; it may be assigned

    @property
    def method(self) -> bytes: ...

    @property
    def path(self) -> bytes:
        """With its query."""

    @property
    def has_body(self) -> bool: ...

    def as_it_came(self) -> Self:
        """A copy with no edit."""

    def fields(self) -> list[tuple[bytes, bytes]]:
        """With their names in lower case. The host is not to be read from here."""

    def set_path(self, path: bytes) -> None: ...

    def set(self, fields: FixedFields) -> None:
        """They replace whatever the client sent under their names."""


class Response(Head, Protocol):
    status: int

    @property
    def text(self) -> bytes:
        """All of its names and values."""
