"""HTTP/2's header blocks as heads. A Block may serve many streams, so an edit makes a new one."""

import re
from functools import lru_cache, partial

from msgspec import Struct

from egress_proxy.connection.http.header_decoder import Decoder
from egress_proxy.connection.http.header_fields import STATIC_TABLE, Field, is_secret, new_field
from egress_proxy.connection.http.message import Change, FieldNames, FixedFields
from egress_proxy.connection.http.syntax import MAX_HEAD, bad_request, check_field, head_too_large

_NAME = re.compile(rb":?[-!#$%&'*+.^_`|~0-9a-z]+").fullmatch
_UNSAFE, _UNSAFE_PSEUDO = re.compile(rb"[\0\r\n]").search, re.compile(rb"[\0- ]").search
_PATH = re.compile(rb"/[^\0- ]*|\*").fullmatch
_HOSTS = b":authority", b"host"


class Block(Struct, gc=False):
    fields: list[Field]
    named: dict[bytes, bytes]
    encoded: bytes  # a request's lacks its host
    size: int  # as HPACK counts, before we add to it


def as_block(fields: list[Field], most: int = MAX_HEAD) -> Block:
    if not fields:
        return Block(fields, {}, b"", 0)
    names, values, encodings, sizes = zip(*fields)  # noqa: B905 (a keyword would double its cost)
    if (size := sum(sizes)) > most:
        raise head_too_large()
    return Block(fields, dict(zip(names, values)), b"".join(encodings), size)  # noqa: B905


_edited = partial(as_block, most=1 << 62)  # what we add is not held against the sender


class _Head(Struct, gc=False):
    block: Block
    noted: dict[bytes, bytes]  # as it came

    def has(self, names: FieldNames) -> bool:
        return not names.isdisjoint(self.block.named)

    def edit(self, names: FieldNames, change: Change) -> None:
        if not names.isdisjoint(self.block.named):
            fields = (_changed(each, change) if each[0] in names else each for each in self.block.fields)
            self.block = _edited([field for field in fields if field])

    def add(self, name: bytes, value: bytes) -> None:
        check_field(name, value)
        self.block = _edited([*self.block.fields, new_field(name.lower(), value, secret=True)])


def _changed(field: Field, change: Change) -> Field | None:
    name, value, *_ = field
    if (changed := change(name, value)) is None:
        return None
    return field if changed == value else new_field(name, changed, is_secret(field))


class Http2Request(_Head):
    method: bytes
    path: bytes
    host: bytes | None

    def set(self, fields: FixedFields) -> None:
        block = without(self.block, fields)
        self.block = Block(
            block.fields + fields.never_indexed, block.named, block.encoded + fields.encoded, block.size
        )


def without(block: Block, fields: FixedFields) -> Block:
    if not any(map(fields.has_name, block.named)):
        return block
    return _edited([field for field in block.fields if not fields.has_name(field[0])])


class Http2Response(_Head):
    status: int

    @property
    def text(self) -> bytes:
        return b"\n".join([part for field in self.block.fields for part in field[:2]])

    def values(self, names: FieldNames) -> bytes:
        return b",".join([field[1] for field in self.block.fields if field[0] in names]).lower()


@lru_cache(maxsize=1024)
def encode_authority(host: bytes) -> bytes:
    return new_field(b":authority", host)[2]


def request_decoder(scheme: bytes) -> Decoder:
    """Its fields are checked, and encoded with no host and with the remote's `scheme`."""
    return Decoder(partial(_for_remote, scheme), _static_table(scheme))


@lru_cache
def _static_table(scheme: bytes) -> list[Field]:
    return [_for_remote(scheme, field) for field in STATIC_TABLE]


def _for_remote(scheme: bytes, field: Field) -> Field:
    name, value, _, size = field
    if name == b":path":
        if not _PATH(value):
            raise bad_request("the request's :path is not a path")
    # A remote that turns these into HTTP/1 might find a second Host in one (RFC 9113, 8.2.1).
    elif not _NAME(name) or (_UNSAFE_PSEUDO if name[0] == 58 else _UNSAFE)(value):
        raise bad_request("a header field is malformed")
    elif name in _HOSTS:
        return name, value, b"", size
    elif name == b":scheme" and value != scheme:
        return name, value, new_field(name, scheme)[2], size
    return field


def request_block(fields: list[Field]) -> Block:
    """A request's head, or its trailers."""
    named = (block := as_block(fields)).named
    if len(named) < len(fields):  # we would judge the last, and a remote might obey the first
        names = [field[0] for field in fields]
        if names.count(b":method") > 1 or names.count(b":path") > 1:
            raise bad_request("the request repeats :method or :path")
    if b":method" not in named:
        if named.keys() & _HOSTS:
            raise bad_request("a trailer names a host")
    elif named[b":method"].upper() == b"CONNECT" and b":protocol" not in named:
        raise bad_request("CONNECT is not served on an alias's port")
    return block
