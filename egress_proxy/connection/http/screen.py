"""Finds an alias's keys in a response, across any split and under gzip or deflate."""

import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from urllib.parse import quote_from_bytes

from egress_proxy.connection.http.codec.syntax import MAX_HEAD, bad_request
from egress_proxy.model.names import quote
from egress_proxy.model.results import Refusal, Result

# Work is counted in bytes searched for one value. A turn of this much takes about a millisecond.
TURN = 1 << 20
CALL = 1 << 10  # what a search of nothing costs
INFLATING = 4  # what a byte costs to inflate
SLICE = 4 << 10  # compressed bytes that are let go or held together; well inside an HTTP/2 window
LEAD = 4  # bytes of a value that are rare enough to be searched for
CANDIDATES = 16  # places with those that are compared; from any further one on, all is held

_CODINGS = re.compile(rb"\b(?:gzip|deflate|br|zstd|compress|dcb|dcz)\b").findall
_GZIP = 0x1F


class Keys:
    def __init__(self, watched: Mapping[bytes, str]) -> None:
        """`watched` has each value, with the name of its key."""
        spelt = {spelling: name for value, name in watched.items() for spelling in _spellings(value)}
        self._names: dict[bytes, str] = {}
        for value in sorted(spelt, key=len):
            if not any(shorter in value for shorter in self._names):
                self._names[value] = spelt[value]
        self.count = len(self._names)
        self.most = TURN // (self.count + INFLATING)  # bytes that one step searches
        self.longest = max(map(len, self._names), default=1)

    def check(self, text: bytes, status: int) -> None:
        """Raises Refusal."""
        for value in self._names:
            if value in text:
                cause = f"the remote's {status} held the value of {quote(self._names[value])}"
                raise Refusal(Result.CREDENTIAL_ECHOED, cause, status=502)

    def overlap(self, text: bytes, least: int) -> int:
        """How many bytes at the end of `text` could begin a value, if that is `least` or more."""
        return max([_overlap(text, value, least) for value in self._names], default=0)


def _spellings(value: bytes) -> Iterator[bytes]:
    """As it is, in a URL, and in JSON."""
    yield value
    yield (encoded := quote_from_bytes(value, safe="").encode())
    yield encoded.replace(b"%2F", b"/")
    yield re.sub(rb"%..", lambda escape: escape[0].lower(), encoded)
    yield value.replace(b"/", b"\\/")


def _overlap(text: bytes, value: bytes, least: int) -> int:
    at = max(len(text) - len(value) + 1, 0)
    for tried in range(CANDIDATES + 1):
        if (at := text.find(value[:LEAD], at)) < 0:
            break
        if tried == CANDIDATES or value.startswith(text[at:]):
            return len(text) - at
        at += 1
    return next((size for size in range(LEAD - 1, least - 1, -1) if text.endswith(value[:size])), 0)


class BodyScreen:
    """One response's body. Bytes come out as they went in, but a tail that could begin a key comes late."""

    _inflater: "zlib._Decompress | None" = None
    _recent = b""  # the end of what the client will read
    _held_text = held_bytes = 0
    work = 0  # of its latest step

    def __init__(self, keys: Keys, status: int, codings: bytes, may_pause_anywhere: bool) -> None:
        """Binary messages end on any byte. To hold back a letter or two of one could stall a dialogue."""
        self._keys, self._status, self._least = keys, status, LEAD if may_pause_anywhere else 1
        self._codings = _CODINGS(codings) if codings and keys.count else []
        self._held: deque[tuple[bytes, int]] = deque()  # pieces, each with the size of what it reads as

    def is_plain(self, size: int) -> bool:
        """Whether `check` will do for a whole body of that size."""
        return not self._codings and size <= self._keys.most

    def feed(self, data: bytes, at: int, end: int, last: bool) -> tuple[int, bytes]:
        """Takes a bounded step into `data[at:end]`. Returns how far it got, and what may go. Raises Refusal.

        `last`: the body ends where that does.
        """
        if self._codings:
            piece, text = self._inflate(data[at : min(end, at + SLICE)])
        else:
            piece = text = data[at : min(end, at + self._keys.most)]
        keys, seen = self._keys, self._recent + text
        keys.check(seen, self._status)
        self.work = (len(seen) + CALL) * (keys.count + INFLATING * (text is not piece))
        at += len(piece)
        if last and at == end:
            return at, self.flush() + piece if self._held else piece
        self._recent = seen[max(len(seen) - keys.longest + 1, 0) :]
        tail = keys.overlap(self._recent, self._least)
        if not tail and not self._held:
            return at, piece
        if text is piece and 0 < tail < len(piece):
            self._hold(piece[:-tail], len(piece) - tail)
            piece = text = piece[-tail:]
        self._hold(piece, len(text))
        return at, self._release(tail)

    def framing(self, line: bytes) -> bytes:
        """What is no part of the body keeps its place behind what is held. Raises Refusal, for a trailer."""
        self.check(line)
        if not self._held:
            return line
        self._hold(line, 0)
        return self._release(self._held_text)

    def check(self, text: bytes) -> None:
        self._keys.check(text, self._status)
        self.work = (len(text) + CALL) * self._keys.count

    def flush(self) -> bytes:
        return self._release(0)

    @property
    def held(self) -> int:
        return self.held_bytes + len(self._recent) + 64 * len(self._held)  # a tuple for each

    def _hold(self, piece: bytes, size: int) -> None:
        self._held.append((piece, size))
        self._held_text += size
        self.held_bytes += len(piece)

    def _release(self, tail: int) -> bytes:
        held, out = self._held, []
        while held and (self._held_text - held[0][1] >= tail or self.held > 4 * MAX_HEAD):
            piece, size = held.popleft()
            self._held_text -= size
            self.held_bytes -= len(piece)
            out.append(piece)
        return b"".join(out)

    def _inflate(self, data: bytes) -> tuple[bytes, bytes]:
        """As much of `data` as one step takes, and all that a client could read from that."""
        if self._codings not in ([b"gzip"], [b"deflate"]):
            raise bad_request("the response is in a coding that cannot be searched for the alias's keys", 502)
        if not self._inflater or self._inflater.eof:
            if data[0] != _GZIP and (self._inflater or self._codings == [b"gzip"]):
                self._codings = []  # it is mislabelled, or has bytes past its end
                return data, data
            # Under the name deflate, servers send zlib's format or the bare stream.
            wrapped = data[0] == _GZIP or data[0] & 15 == zlib.DEFLATED
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32 if wrapped else -zlib.MAX_WBITS)
        inflater = self._inflater
        try:
            text = inflater.decompress(data, self._keys.most)
            unread = len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
            text += b"" if inflater.eof else inflater.decompress(b"")  # what it has read and not yet written
        except zlib.error:
            raise bad_request("the response's compression is damaged", 502) from None
        return data[: len(data) - unread], text
