"""HTTP/2's header blocks as the heads of requests and responses, and what makes a request malformed."""

import re
from functools import lru_cache
from itertools import permutations

from msgspec import Struct

from egress_proxy.connection.http.codec.header_decoder import MAX_BLOCK, Decoder
from egress_proxy.connection.http.codec.header_fields import (
    STATIC_TABLE,
    Block,
    Field,
    encode,
    is_secret,
    new_field,
)
from egress_proxy.connection.http.codec.message import Change, FieldNames, FixedFields
from egress_proxy.connection.http.codec.syntax import MAX_HEAD, bad_request, check_field, head_too_large

SMALL_HEAD = 2 << 10  # bytes; as nearly all are

_PSEUDO = frozenset([b":method", b":scheme", b":authority", b":path", b":protocol"])
_USUAL_STARTS = frozenset(permutations(_PSEUDO - {b":protocol"}))
_OF_HTTP1 = rb"connection|keep-alive|proxy-connection|transfer-encoding|upgrade"  # RFC 9113, 8.2.2
_NAME = re.compile(rb"(?!(?:%s)\Z)[-!#$%%&'*+.^_`|~0-9a-z]+" % _OF_HTTP1).fullmatch
_TOKEN = re.compile(rb"(?!(?i:connect)\Z)[-!#$%&'*+.^_`|~0-9A-Za-z]+|CONNECT").fullmatch
_WORD = re.compile(rb"[^\0- ]*").fullmatch
# A remote that turns these into HTTP/1 might find a second Host in one (RFC 9113, 8.2.1).
_TEXT = re.compile(rb"[^\0\r\n]*").fullmatch
_VALUES = dict.fromkeys(_PSEUDO, _WORD) | {
    b":method": _TOKEN,
    b":path": re.compile(rb"/[^\0- ]*|\*").fullmatch,
    b"te": re.compile(rb"trailers", re.I).fullmatch,
    b"content-length": re.compile(rb"[0-9]{1,18}").fullmatch,
}
_ADDED_LATER = b":authority", b"host", b":scheme"
_MALFORMED = b"\x80"  # in place of a field's encoding; it is none
_TOO_LARGE = head_too_large().outcome
_NOTHING = (), (), (), ()


def as_block(fields: list[Field]) -> Block:
    names, values, encodings, sizes = zip(*fields) if fields else _NOTHING  # noqa: B905 (half the cost)
    if (size := sum(sizes)) > MAX_BLOCK:
        return Block([], {}, b"", size, _TOO_LARGE)
    return Block(fields, dict(zip(names, values)), b"".join(encodings), size)  # noqa: B905


class _Head(Struct, gc=False):
    block: Block
    noted: dict[bytes, bytes]  # as it came

    def has(self, names: FieldNames) -> bool:
        return not names.isdisjoint(self.block.named)

    def values(self, names: FieldNames) -> bytes:
        return b",".join([field[1] for field in self.block.fields if field[0] in names]).lower()

    def edit(self, names: FieldNames, change: Change) -> None:
        if not names.isdisjoint(self.block.named):
            fields = (_changed(each, change) if each[0] in names else each for each in self.block.fields)
            self.block = as_block([field for field in fields if field])

    def add(self, name: bytes, value: bytes) -> None:
        check_field(name, value)
        self.block = as_block([*self.block.fields, new_field(name.lower(), value, secret=True)])


def _changed(field: Field, change: Change) -> Field | None:
    name, value, *_ = field
    if (changed := change(name, value)) is None:
        return None
    return field if changed == value else new_field(name, changed, is_secret(field))


class Http2Request(_Head):
    method: bytes
    path: bytes
    host: bytes | None
    has_body: bool
    original: Block

    def as_it_came(self) -> "Http2Request":
        return as_request(self.original, self.has_body)

    def forget(self) -> None:
        """All of a large head but what a log line and an answer of ours need, since a stream may last."""
        if self.original.size > SMALL_HEAD:
            kind = new_field(b"content-type", self.noted.get(b"content-type", b"")[:64])
            self.block = self.original = as_block([kind])
            self.noted = self.block.named
            self.path, self.method = self.path[:SMALL_HEAD], self.method[:SMALL_HEAD]

    def fields(self) -> list[tuple[bytes, bytes]]:
        return [field[:2] for field in self.block.fields]

    def set_path(self, path: bytes) -> None:
        ours, self.path = new_field(b":path", path, secret=True), path
        self.block = as_block([ours if field[0] == b":path" else field for field in self.block.fields])

    def set(self, fields: FixedFields) -> None:
        block = without(self.block, fields)
        self.block = Block(
            block.fields + fields.never_indexed, block.named, block.encoded + fields.encoded, block.size
        )


def as_request(block: Block, has_body: bool) -> Http2Request:
    get = block.named.get
    host = get(b":authority") or get(b"host")
    return Http2Request(block, block.named, get(b":method", b""), get(b":path", b""), host, has_body, block)


def without(block: Block, fields: FixedFields) -> Block:
    if not any(map(fields.has_name, block.named)):
        return block
    return as_block([field for field in block.fields if not fields.has_name(field[0])])


class Http2Response(_Head):
    status: int

    @property
    def text(self) -> bytes:
        return b"\n".join([part for field in self.block.fields for part in field[:2]])


@lru_cache(maxsize=1024)
def encode_origin(host: bytes, tls: bool) -> bytes:
    return encode([(b":authority", host)]) + STATIC_TABLE[5 + tls][2]  # the two schemes


def _checked(field: Field) -> Field:
    name, value, _, size = field
    if not (is_valid(value) if (is_valid := _VALUES.get(name)) else _NAME(name) and _TEXT(value)):
        return name, value, _MALFORMED, size
    return (name, value, b"", size) if name in _ADDED_LATER else field


_STATIC_TABLE = list(map(_checked, STATIC_TABLE))


def request_decoder() -> Decoder:
    return Decoder(_request_block, _checked, _STATIC_TABLE)


def _request_block(fields: list[Field]) -> Block:
    """A request's head, or its trailers."""
    names, values, encodings, sizes = zip(*fields) if fields else _NOTHING  # noqa: B905
    named = dict(zip(names, values))  # noqa: B905
    if (size := sum(sizes)) > MAX_HEAD:
        return Block([], named, b"", size, _TOO_LARGE)
    block = Block(fields, named, b"".join(encodings), size)
    usual = names[:4] in _USUAL_STARTS and _PSEUDO.isdisjoint(names[4:]) and named[b":method"] != b"CONNECT"
    if (not usual or _MALFORMED in encodings) and (cause := _flaw(block, names, encodings)):
        block.fault = bad_request(cause).outcome
    elif b"content-length" in named:
        if names.count(b"content-length") > 1:
            block.fault = bad_request("the request repeats its content-length").outcome
        else:
            block.length = int(named[b"content-length"])
    return block


def _flaw(block: Block, names: tuple[bytes, ...], encodings: tuple[bytes, ...]) -> str | None:
    pseudo = [name for name in names if name in _PSEUDO]
    if _MALFORMED in encodings:
        is_path = names[encodings.index(_MALFORMED)] == b":path"
        return "the request's :path is not a path" if is_path else "a header field is malformed"
    if len(set(pseudo)) < len(pseudo):  # we would judge the last, and a remote might obey the first
        return "the request repeats a pseudo-header"
    if list(names[: len(pseudo)]) != pseudo:
        return "a pseudo-header follows another field"
    if (block.named.get(b":method") == b"CONNECT") != (b":protocol" in pseudo):
        return "CONNECT is not served on an alias's port"
    return None if {b":method", b":scheme", b":path"} <= {*pseudo} else "the request lacks a pseudo-header"


def are_trailers(block: Block) -> bool:
    """Whether a client may end its request with this."""
    misplaced = block.named.keys() & {*_PSEUDO, b"host"}
    return not misplaced and block.size <= MAX_HEAD and all(field[2] != _MALFORMED for field in block.fields)
