"""HTTP/2's header fields as we send them (RFC 7541).

We use no dynamic table, so a field's encoding can be used again, and no peer's setting can spoil it.
"""

from collections.abc import Iterable

from hpack.table import HeaderTable
from msgspec import Struct

from egress_proxy.model.results import Outcome

# Its name, its value, its encoding, and its size as HPACK counts. A plain tuple, since one is made so often.
Field = tuple[bytes, bytes, bytes, int]

OVERHEAD = 32  # bytes that each field counts for, beside its name and value
NEVER_INDEXED = 0x10  # in the first byte: no hop may put it in a table
NO_TABLE = b"\x20"  # sets the size of the peer's table to zero, which no later setting can undercut

STATIC_TABLE: list[Field] = [
    (name, value, bytes([128 | index]), len(name) + len(value) + OVERHEAD)
    for index, (name, value) in enumerate(HeaderTable.STATIC_TABLE, 1)
]
_STATIC_NAMES = {field[0]: index for index, field in enumerate(STATIC_TABLE, 1)}


class Block(Struct, gc=False):
    """A decoded header block. It may serve many streams, so an edit makes a new one."""

    fields: list[Field]
    named: dict[bytes, bytes]
    encoded: bytes  # a request's lacks its host and scheme
    size: int  # as HPACK counts, before we add to it
    fault: Outcome | None = None  # as the head of a request or a response
    length: int | None = None  # of the body, if a request states it


def new_field(name: bytes, value: bytes, secret: bool = False) -> Field:
    encoded = encode_name(name, NEVER_INDEXED * secret) + _integer(len(value), 127) + value
    return name, value, encoded, len(name) + len(value) + OVERHEAD


def is_secret(field: Field) -> bool:
    return bool(field[2]) and field[2][0] & 0xF0 == NEVER_INDEXED


def encode(fields: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(new_field(name, value)[2] for name, value in fields)


def encode_name(name: bytes, bits: int) -> bytes:
    if index := _STATIC_NAMES.get(name):
        return _integer(index, 15, bits)
    return bytes([bits]) + _integer(len(name), 127) + name


def _integer(value: int, room: int, bits: int = 0) -> bytes:
    if value < room:
        return bytes([bits | value])
    out, value = [bits | room], value - room
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])
