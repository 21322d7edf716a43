"""Decodes one direction's header blocks (RFC 7541). A property test holds it to the hpack package.

Most of a block was in the one before it too. So a block is cut into parts, each a literal or a run of
indexes, and a part is decoded, checked and encoded once. Whole blocks repeat as well: gRPC's, and responses.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from hpack import HPACKError

from egress_proxy.connection.http.codec import huffman
from egress_proxy.connection.http.codec.header_fields import (
    NEVER_INDEXED,
    OVERHEAD,
    STATIC_TABLE,
    Block,
    Field,
    encode_name,
)
from egress_proxy.connection.http.codec.http2_framing import COMPRESSION_ERROR, TABLE_SIZE, Http2Error
from egress_proxy.connection.http.codec.syntax import MAX_HEAD

# A head over MAX_HEAD costs its own stream, yet must be decoded to keep the table right, up to this size.
MAX_BLOCK = 4 * MAX_HEAD
MAX_FIELDS = MAX_BLOCK // OVERHEAD
PARTS, BLOCKS, LARGEST = 64, 16, 2048  # how many are remembered, and the bytes of each
TOO_LARGE = "a header block is far larger than we allow"

_RESIZE, _ADDED, _INDEXED = 0x20, 0x40, 0x80  # where the first bytes of each kind of part begin
_DYNAMIC = 1 + len(STATIC_TABLE)  # the first such index
_LOW_BITS = bytes(byte & 127 for byte in range(256))
_STRING = b"(?:%s)" % b"|".join(rb"[\x%02x\x%02x].{%d}" % (size, size | 128, size) for size in range(127))
_NAME = rb"(?:[\x01-\x0e\x11-\x1e\x41-\x7e]|[\x0f\x1f\x7f][\0-\x7f]|[\0\x10\x40]%s)" % _STRING
# The parts with no long number in them. At any other it stops, with an empty string.
_SHORT_PARTS = re.compile(rb"([\x81-\xfe]++|%s%s)|.+" % (_NAME, _STRING), re.DOTALL).findall


class Decoder(dict[bytes, list[Field]]):
    """As a dictionary, it holds the fields of the parts that came lately."""

    def __init__(
        self,
        parse: Callable[[list[Field]], Block],
        prepare: Callable[[Field], Field] = lambda field: field,
        static: Sequence[Field] = STATIC_TABLE,
    ) -> None:
        """`prepare` sees each new field, and returns the one to use in its place."""
        self._parse, self._prepare = parse, prepare
        self._table = [static[0], *static]  # indexes begin at 1. The dynamic table follows, the newest first.
        self._size, self._capacity = 0, TABLE_SIZE
        self._blocks: dict[bytes, tuple[Block, list[Field]]] = {}  # each with what it adds to the table
        self._dependent: list[bytes] = []  # the parts that hold only until the table changes
        # nginx adds each field of each response, and never reads one back. So its table can be filled late.
        self._table_is_read = False
        self._unadded = deque[Field](maxlen=TABLE_SIZE // OVERHEAD + 1)

    @property
    def held(self) -> int:
        """A field is kept as text and encoded, in objects that outweigh a short one."""
        parts = sum(2 * len(fields) + fields[0][3] for fields in self.values())
        return 4 * (self._size + parts + sum(block.size for block, _ in self._blocks.values()))

    def decode(self, data: bytes) -> Block:
        """Raises Http2Error."""
        if known := self._blocks.get(data):
            self._unadded += known[1]
            return known[0]
        if self._unadded:
            self._add(self._unadded)
            self._unadded.clear()
        self._added: list[Field] = []
        self._novel, self._room = False, MAX_BLOCK
        try:
            fields = list(chain.from_iterable(map(self.__getitem__, _split(data))))
        except (IndexError, HPACKError):
            raise Http2Error("a header block is malformed", COMPRESSION_ERROR) from None
        if len(fields) > MAX_FIELDS:
            raise Http2Error(TOO_LARGE)
        block = self._parse(fields)
        if not (self._novel or (self._added and self._table_is_read)) and block.size + len(data) <= LARGEST:
            if len(self._blocks) >= BLOCKS:
                self._blocks.clear()
            self._blocks[data] = block, self._added
        return block

    def __missing__(self, part: bytes) -> list[Field]:
        first = part[0]
        if first < _RESIZE:
            return self._literal(part, part, 15)
        if first >= _INDEXED:
            indexes = part.translate(_LOW_BITS) if first < 255 else _integer(part, 0, 127)[:1]
            fields = list(map(self._table.__getitem__, indexes))
            if self._added and self._table_is_read:  # as Go does in each block, so it would not hold for long
                return fields
            return self._remember(part, fields, max(indexes))
        if first < _ADDED:
            return self._resize(_integer(part, 0, 31)[0])
        key = b"\x80" + part  # which no part is, since this one must be missed each time
        fields = self.get(key) or self._literal(key, part, 63)
        self._added += fields
        self._add(fields)
        return fields

    def _literal(self, key: bytes, part: bytes, mask: int) -> list[Field]:
        index, at = _integer(part, 0, mask)
        name = self._table[index][0] if index else _text(part[1 : (at := _end_of_string(part, 1))])
        value, encoded = _text(part[at:]), part
        if key is not part or index >= _DYNAMIC:  # as it came, it would touch the next hop's table
            encoded = encode_name(name, part[0] & NEVER_INDEXED if key is part else 0) + part[at:]
            self._room -= len(name)  # two bytes can have a long one copied
            if self._room < 0:
                raise Http2Error(TOO_LARGE)
        field = self._prepare((name, value, encoded, len(name) + len(value) + OVERHEAD))
        return self._remember(key, [field], index)

    def _remember(self, key: bytes, fields: list[Field], highest_index: int) -> list[Field]:
        if len(key) <= LARGEST:
            if len(self) >= PARTS:
                self.clear()
                self._dependent.clear()
            self[key], self._novel = fields, True
            if highest_index >= _DYNAMIC:
                self._dependent.append(key)
                if not self._table_is_read:
                    self._table_is_read = True
                    self._blocks.clear()
        return fields

    def _resize(self, capacity: int) -> list[Field]:
        if capacity > TABLE_SIZE:
            raise HPACKError
        self._capacity, self._novel = capacity, True
        self._add([])
        return []

    def _add(self, fields: Iterable[Field]) -> None:
        table, size = self._table, self._size
        for field in fields:
            table.insert(_DYNAMIC, field)
            size += field[3]
        while size > self._capacity:
            size -= table.pop()[3]
        self._size = size
        if self._table_is_read:
            self._blocks.clear()
            while self._dependent:
                del self[self._dependent.pop()]


def _split(block: bytes) -> list[bytes]:
    parts, at, measured = _SHORT_PARTS(block), 0, 0
    while parts and not parts[-1] and len(parts) <= MAX_FIELDS:
        at += sum(map(len, parts[measured:]))
        if block[at] >> 5 == 1 and any(each[0] >> 5 != 1 for each in parts[-2:-1]):
            raise HPACKError  # a resize must come first
        end = _end_of_part(block, at)
        parts[-1], at, measured = block[at:end], end, len(parts)
        parts += _SHORT_PARTS(block, at)
    if len(parts) > MAX_FIELDS:
        raise Http2Error(TOO_LARGE)
    return parts


def _end_of_part(block: bytes, at: int) -> int:
    first = block[at]
    if first == _INDEXED:  # there is no index 0
        raise HPACKError
    mask = 127 if first > _INDEXED else 63 if first >= _ADDED else 31 if first >= _RESIZE else 15
    index, at = _integer(block, at, mask)
    return at if mask in (31, 127) else _end_of_string(block, at if index else _end_of_string(block, at))


def _integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    """And its end."""
    if (value := block[at] & mask) < mask:
        return value, at + 1
    for shift in 0, 7, 14, 21:
        at += 1
        value += (block[at] & 127) << shift
        if block[at] < 128:
            return value, at + 1
    raise HPACKError


def _end_of_string(block: bytes, at: int) -> int:
    if (end := sum(_integer(block, at, 127))) > len(block):
        raise HPACKError
    return end


def _text(string: bytes) -> bytes:
    text = string[1:] if len(string) < 128 else string[_integer(string, 0, 127)[1] :]
    return huffman.decode(text) if string[0] & 128 else text
