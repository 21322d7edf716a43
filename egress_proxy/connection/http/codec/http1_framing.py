"""Finds where HTTP/1 messages start and end in one direction of a stream (RFC 9112, 6 and 7).

Heads are handed to a callback. Every other byte comes out as it went in, and a body's bytes are
counted rather than looked at.
"""

import re
from collections.abc import Callable
from re import Pattern
from typing import NamedTuple

from msgspec import Struct

from egress_proxy.connection.http.codec.syntax import FIELD, MAX_HEAD, bad_request, head_too_large
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.model.results import Refusal

ENDLESS = 1 << 62  # a body that lasts until the connection ends
CHUNKED = -1

# These match a bare LF too, so that such a message is judged at once instead of awaited for ever.
END_OF_HEAD = re.compile(rb"\n\r?\n").search
_END_OF_LINE = re.compile(rb"\n").search


class Chunks(NamedTuple):
    """What the lines of a chunked body must look like."""

    size: Pattern[bytes]
    blank: tuple[bytes, ...]
    trailer: Pattern[bytes]


STRICT = Chunks(
    re.compile(rb"0*([0-9A-Fa-f]{1,15})[ \t]*(?:;[^\0\r\n]*)?\r\n"),
    (b"\r\n",),
    re.compile(rb"(?!(?i:host|content-length|transfer-encoding):)" + FIELD),
)
# All that some common client takes. It is the client that judges a response.
LENIENT = Chunks(
    re.compile(rb"[ \t]*+(?:0[xX])?0*([0-9A-Fa-f]{1,15})(?![0-9A-Za-z]).*\n"),
    (b"\r\n", b"\n"),
    re.compile(rb".*\n"),
)


class Framing(Struct, eq=False):
    """`on_head` returns the head to send, and sets `body` or calls `expect_body`.

    `on_end` is called at the end of each message, and `on_attention` at a fault or an unfinished head.
    """

    _chunks: Chunks
    _on_head: Callable[[bytes], bytes]
    _on_end: Callable[[], None] | None
    _on_attention: Callable[[], None]
    _on_line: Callable[[bytes], bytes] | None = None  # for the next one of a chunked body
    drops_trailer: Callable[[bytes], bool] | None = None  # by its name
    body: int = 0  # bytes that pass before the next head or line
    chunked: bool = False
    partial: bytearray = bytearray()  # an unfinished head or line, or what came while paused
    paused: bool = False  # holds back the next message
    dropping: bool = False  # nothing more is passed on
    error: Refusal | None = None

    @property
    def between_messages(self) -> bool:
        return not (self.body or self.chunked)

    def feed(self, data: Bytes) -> Bytes:
        """What may be sent on. After a fault that is all that came before it, and `error` is set."""
        if self.body or self.chunked or self.partial or self.paused or self.dropping:
            return self._continue(data)
        # The usual read holds one head, and then no more than its body.
        if type(data) is not bytes:
            data = bytes(data)
        if not (found := END_OF_HEAD(data, 0, MAX_HEAD)):
            return self._scan(data)
        end = found.end()
        try:
            changed = self._on_head(head := data[:end])
        except Refusal as refusal:
            return self.fail(refusal)
        if (to_come := self.body + end - len(data)) < 0:
            self._count(0)
            return changed + self._scan(data[end:])
        self.body = to_come
        if self._on_end and not to_come and not self.chunked:
            self._on_end()
        return data if changed is head else changed + data[end:]

    def _continue(self, data: Bytes) -> Bytes:
        if self.dropping:
            return b""
        if 0 < len(data) <= self.body:
            self._count(len(data))
            return data
        if not self.partial:
            return self._scan(bytes(data))
        searched = max(len(self.partial) - 2, 0)
        self.partial += data
        if len(self.partial) <= MAX_HEAD and not self._find_end(self.partial, searched):
            return b""
        return self.resume()

    def resume(self) -> bytes:
        data = bytes(self.partial)
        self.partial.clear()
        return self._scan(data)

    def next_end(self, data: bytes, at: int) -> int:
        """Where the head, line or piece of body that goes on at `at` ends, at the earliest."""
        if self.body:
            return min(at + self.body, len(data))
        found = (_END_OF_LINE if self.chunked or self.partial else END_OF_HEAD)(data, at)
        return found.end() if found else len(data)

    def _find_end(self, data: bytes | bytearray, at: int) -> re.Match[bytes] | None:
        return (_END_OF_LINE if self.chunked else END_OF_HEAD)(data, at, at + MAX_HEAD)

    def _count(self, size: int) -> None:
        self.body -= size
        if not self.body and self._on_end and not self.chunked:
            self._on_end()

    def fail(self, refusal: Refusal) -> bytes:
        self.error, self.dropping = refusal.detached(), True
        self._on_attention()
        return b""

    def _scan(self, data: bytes) -> bytes:
        out = []
        at, size = 0, len(data)
        try:
            while at < size and not self.dropping:
                if self.body:
                    out.append(piece := data[at : at + self.body])
                    at += len(piece)
                    self._count(len(piece))
                elif self.paused and not self.chunked:
                    break
                elif found := self._find_end(data, at):
                    start, at = at, found.end()
                    out.append((self._on_line or self._on_head)(data[start:at]))
                    self._count(0)
                elif size - at > MAX_HEAD:
                    raise head_too_large()
                else:
                    break
        except Refusal as refusal:
            self.fail(refusal)
        if at < size and not self.dropping:
            self.partial += data[at:]
            if not self.chunked:
                self._on_attention()
        return b"".join(out)

    def expect_body(self, length: int) -> None:
        if length == CHUNKED:
            self.chunked, self._on_line = True, self._chunk_size
        else:
            self.body = length

    def _chunk_size(self, line: bytes) -> bytes:
        if not (found := self._chunks.size.fullmatch(line)):
            raise bad_request("a chunk's size is malformed")
        self.body = int(found[1], 16)
        self._on_line = self._chunk_end if self.body else self._trailer
        return line

    def _chunk_end(self, line: bytes) -> bytes:
        if line not in self._chunks.blank:
            raise bad_request("a chunk is longer than it said")
        self._on_line = self._chunk_size
        return line

    def _trailer(self, line: bytes) -> bytes:
        if line in self._chunks.blank:
            self.chunked, self._on_line = False, None
        elif not self._chunks.trailer.fullmatch(line):
            raise bad_request("a trailer is malformed")
        elif self.drops_trailer and self.drops_trailer(line.partition(b":")[0]):
            return b""
        return line

    def release(self) -> None:
        """Drops the references that would leave a finished connection to the cycle collector."""
        del self._on_head, self._on_end, self._on_attention, self._on_line
