"""Decodes one direction's header blocks (RFC 7541).

A field keeps the bytes of its value as they came, and the table keeps whole fields. So a field is decoded,
checked and encoded once, however many blocks name it. A property test holds this to the hpack package.
"""

import re
from collections.abc import Callable

from hpack import HPACKError

from egress_proxy.connection.http.codec import huffman
from egress_proxy.connection.http.codec.header_fields import (
    NEVER_INDEXED,
    OVERHEAD,
    STATIC_TABLE,
    Field,
    encode_name,
)
from egress_proxy.connection.http.codec.http2_framing import COMPRESSION_ERROR, TABLE_SIZE, Http2Error
from egress_proxy.connection.http.codec.syntax import MAX_HEAD

# A head over MAX_HEAD costs its own stream, yet must be decoded to keep the table right, up to this size.
MAX_BLOCK = 4 * MAX_HEAD
REMEMBERED, LARGEST = 32, 2048  # literals, and the bytes of each

_STATIC = len(STATIC_TABLE)
_SHORT_INDEXES = re.compile(rb"[\x81-\xfe]+").match  # of one byte each; most of a block, after the first
_PLACES = bytes((byte - 1) & 127 for byte in range(256))  # in the table, of each of those


class Decoder:
    """`prepare` sees each new field. It returns the one to use in its place."""

    __slots__ = (
        "_capacity",
        "_later",
        "_literals",
        "_prepare",
        "_room",
        "_size",
        "_table",
        "added",
        "consulted",
        "novel",
        "version",
    )

    def __init__(
        self, prepare: Callable[[Field], Field] = lambda field: field, static: list[Field] = STATIC_TABLE
    ) -> None:
        self._prepare = prepare
        self._table = static.copy()  # and then the dynamic one, the newest first
        self._size, self._capacity = 0, TABLE_SIZE
        self._later: list[Field] = []  # for the table, before it is next read
        self._literals: dict[bytes, Field] = {}  # by their bytes; a token is sent in full each time
        self._room = 0  # for the rest of a block's literals: two bytes can have a long name copied
        self.version = 0  # of the table
        self.added: list[Field] = []  # by the latest block
        self.consulted = False  # that block depended on the table
        self.novel = False  # it had a literal that was not remembered

    @property
    def held(self) -> int:
        """A field is kept as text and encoded, in objects that outweigh a short one."""
        return 4 * (self._size + sum(map(len, self._literals)))

    def decode(self, block: bytes) -> list[Field]:
        fields: list[Field] = []
        self.added, self._room = [], MAX_BLOCK
        self.consulted = self.novel = False
        if self._later:
            self._add(self._later)
            self._later = []
        try:
            at, size = self._resize(block) if block and block[0] >> 5 == 1 else 0, len(block)
            while at < size:
                if block[at] < 128:
                    at = self._literal(block, at, fields)
                elif run := _SHORT_INDEXES(block, at):
                    fields += map(self._table.__getitem__, places := run[0].translate(_PLACES))
                    self.consulted |= max(places) >= _STATIC
                    at = run.end()
                else:
                    index, at = _integer(block, at, 127)
                    fields.append(self._entry(index))
        except (IndexError, HPACKError):
            raise Http2Error("a header block is malformed", COMPRESSION_ERROR) from None
        if len(fields) > MAX_BLOCK // OVERHEAD:
            raise Http2Error("a header block is far larger than we allow")
        return fields

    def add_again(self, fields: list[Field]) -> None:
        """For a block that repeats. nginx adds each field of each response, and never reads one back."""
        self._later += fields
        self.version += 1
        if len(self._later) > 2 * (fitting := self._capacity // OVERHEAD + 1):
            del self._later[:-fitting]

    def _add(self, fields: list[Field]) -> None:
        table, size = self._table, self._size
        for field in fields:
            table.insert(_STATIC, field)
            size += field[3]
        while size > self._capacity:
            size -= table.pop()[3]
        self._size = size

    def _resize(self, block: bytes) -> int:
        """That may happen twice, and only at the start."""
        at, self.consulted = 0, True
        for _ in range(2):
            if at < len(block) and block[at] >> 5 == 1:
                self._capacity, at = _integer(block, at, 31)
                if self._capacity > TABLE_SIZE:
                    raise HPACKError
                self._add([])
                self.version += 1
        return at

    def _entry(self, index: int) -> Field:
        if not index:
            raise HPACKError
        self.consulted |= index > _STATIC
        return self._table[index - 1]

    def _literal(self, block: bytes, start: int, fields: list[Field]) -> int:
        """Appends it, and returns its end."""
        first = block[start]
        room = 63 if first & 64 else 15
        index, at = first & room, start + 1
        if index == room:
            index, at = _integer(block, start, room)
        value_at = at if index else _end_of_string(block, at)
        end = _end_of_string(block, value_at)
        if not (field := self._literals.get(whole := block[start:end])):
            if first >> 5 == 1:  # a resize
                raise HPACKError
            name = self._entry(index)[0] if index else _text(block[at:value_at])
            value = _text(as_sent := block[value_at:end])
            if room == 15 and index <= _STATIC:
                encoded = whole
            else:
                encoded = encode_name(name, 0 if first & 64 else first & NEVER_INDEXED) + as_sent
            field = self._prepare((name, value, encoded, len(name) + len(value) + OVERHEAD))
            if index <= _STATIC and end - start <= LARGEST:
                if len(self._literals) >= REMEMBERED:
                    self._literals.clear()
                self._literals[whole], self.novel = field, True
        self._room -= field[3]
        if self._room < 0:
            raise Http2Error("a header block is far larger than we allow")
        fields.append(field)
        if first & 64:
            self.added.append(field)
            self._add([field])
            self.version += 1
        return end


def _integer(block: bytes, at: int, room: int) -> tuple[int, int]:
    """And its end."""
    if (value := block[at] & room) < room:
        return value, at + 1
    for shift in 0, 7, 14, 21:
        at += 1
        value += (block[at] & 127) << shift
        if block[at] < 128:
            return value, at + 1
    raise HPACKError


def _end_of_string(block: bytes, at: int) -> int:
    end = at + 1 + size if (size := block[at] & 127) < 127 else sum(_integer(block, at, 127))
    if end > len(block):
        raise HPACKError
    return end


def _text(string: bytes) -> bytes:
    text = string[1:] if string[0] & 127 < 127 else string[_integer(string, 0, 127)[1] :]
    return huffman.decode(text) if string[0] & 128 else text
