"""HTTP/2's frames, for detection, the refusal and the rewriter (RFC 9113)."""

import re
from collections.abc import Callable
from struct import Struct

from egress_proxy.connection.http.syntax import MAX_HEAD, bad_request, head_too_large
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.model.results import Outcome, Refusal, Result

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY_FRAME, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE = range(9)
CONTINUATION, ALTSVC = 9, 10
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 1, 1, 4, 8, 32
NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR, FLOW_CONTROL_ERROR = range(4)
FRAME_SIZE_ERROR, REFUSED_STREAM, CANCEL, COMPRESSION_ERROR = range(6, 10)
LAST_STREAM = (1 << 31) - 1

MAX_FRAGMENTS = 64  # frames in one header block: empty CONTINUATIONs could otherwise go on for ever
# Bytes of header blocks written in one turn: some 50 requests. One byte that is read can name 4 KiB.
TURN = 16 << 10
FRAME_SIZE = 16 << 10  # what every peer accepts

frame_header = Struct("!IBI")  # length and type together, flags, stream


class Http2Error(Refusal):
    def __init__(self, cause: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(Result.BAD_HTTP, cause)
        self.code = code

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.result, self.detail, error_code=self.code)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return frame_header.pack(len(payload) << 8 | kind, flags, stream) + payload


def goaway(code: int, last: int = LAST_STREAM) -> bytes:
    """The highest stream there can be promises nothing about which were served."""
    return frame(GOAWAY, 0, 0, last.to_bytes(4) + code.to_bytes(4))


def reset(stream: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream, code.to_bytes(4))


def header_frames(kind: int, flags: int, stream: int, block: bytes) -> bytes:
    if len(block) <= FRAME_SIZE:
        return frame_header.pack(len(block) << 8 | kind, flags | END_HEADERS, stream) + block
    first = frame(kind, flags & ~END_HEADERS, stream, block[:FRAME_SIZE])
    return first + header_frames(CONTINUATION, 0, stream, block[FRAME_SIZE:])


class Frames:
    """Finds the frames in one direction. Header blocks, settings and resets are held back and handed over."""

    def __init__(
        self,
        on_block: Callable[[int, int, int, bytes, bytes], bytes],
        on_settings: Callable[[int, bytes], bytes],
        on_end: Callable[[int, int, int], object],
    ) -> None:
        """`on_block` gets a type, flags, a stream, the bytes ahead of the block, and the block.

        `on_end` gets the type of a frame that ends streams, the stream that it names, and its error code.
        """
        self._on_block, self._on_settings, self._on_end = on_block, on_settings, on_end
        self._on_data: Callable[[int, int, bytes], bytes] | None = None
        self._held_kinds = _HELD
        self.again = False  # `on_data` is not done with its frame, and gets it again in the next turn
        self.body = 0  # bytes that pass before the next frame
        self.error: Refusal | None = None
        self.refused: dict[int, None] = {}  # streams whose frames go no further
        self.dropped: list[tuple[int, int, int]] = []  # their DATA frames: stream, flags and size
        self._dropping = False  # `body` is theirs
        self.max_frame = MAX_HEAD  # of those that are held
        self.resets_apart = False  # a RST_STREAM begins a turn, and so a write
        self.spent = 0  # of this turn
        self.has_more = False  # its turn ended before its input did
        self._rest = b"", 0  # that input, and how far it got
        self._partial = bytearray()
        self._fragments: list[tuple[int, int, int, bytes]] = []

    def hold_data(self, on_data: Callable[[int, int, bytes], bytes]) -> None:
        """From now on, whole DATA frames are handed over too: flags, stream and payload."""
        self._on_data, self._held_kinds = on_data, _HELD | {DATA}

    def feed(self, data: Bytes) -> Bytes:
        """What may be sent on. After a fault that is all that came before it, and `error` is set."""
        at = self.body
        if self.has_more:
            (held, at), self._rest, self.has_more = self._rest, (b"", 0), False
            data = held + data
        elif len(data) <= at:
            self.body -= len(data)
            return b"" if self._dropping and data else data
        elif self.error:
            return b""
        elif partial := self._partial:
            partial += data
            size = 9 + int.from_bytes(partial[:3])
            if len(partial) < 9 or (
                partial[3] in self._held_kinds and len(partial) < size <= 9 + self.max_frame
            ):
                return b""
            data = bytes(partial)
            partial.clear()
        out: list[bytes] = []
        try:
            self._scan(bytes(data), at if self._dropping or at != self.body else 0, at, out)
        except Refusal as refusal:
            self.error, self.body = refusal.detached(), 0
        return b"".join(out)

    def _scan(self, data: bytes, start: int, at: int, out: list[bytes]) -> None:
        unpack, size = frame_header.unpack_from, len(data)
        self.spent, self._dropping = 0, False  # data[start:at] passes unchanged
        while at + 9 <= size:
            word, flags, stream = unpack(data, at)
            kind, end = word & 255, at + 9 + (word >> 8)
            stream &= LAST_STREAM
            if kind in self._held_kinds or self._fragments:
                out.append(data[start:at])
                start = at
                if self._fragments and (kind != CONTINUATION or stream != self._fragments[0][2]):
                    raise bad_request("a header block is interrupted")
                if word >> 8 > self.max_frame:
                    raise Http2Error("a frame is larger than its receiver allows", FRAME_SIZE_ERROR)
                if self.spent > TURN or (kind == RST_STREAM and self.resets_apart and any(out)):
                    self.has_more, self._rest, self.body = True, (data, at), 0
                    return
                if end > size:
                    break
                if kind == HEADERS and flags & _SHAPE == END_HEADERS:
                    rewritten = self._on_block(kind, flags, stream, b"", data[at + 9 : end])
                elif kind == DATA and self._on_data:
                    out.append(self._on_data(flags, stream, data[at + 9 : end]))
                    start = at = at if self.again else end
                    self.again = False
                    continue
                else:
                    rewritten = self._handle_frame(kind, flags, stream, data[at + 9 : end])
                out.append(rewritten)
                self.spent += len(rewritten) + 9
                start = end
            elif self.refused and stream in self.refused:
                out.append(data[start:at])
                start, self._dropping = end, end > size
                if kind == DATA:
                    self.dropped.append((stream, flags, word >> 8))
            elif kind == DATA and flags & END_STREAM:
                self._on_end(kind, stream, 0)
            at = end
        out.append(data[start:at])
        self.body = max(at - size, 0)
        self._partial += data[at:]

    def _handle_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        if kind == ALTSVC:
            return b""  # as the header is
        if kind == SETTINGS:
            if stream or len(payload) % 6:
                raise bad_request("a SETTINGS frame is malformed")
            return self._on_settings(flags, payload)
        if kind in (GOAWAY, RST_STREAM):
            named = int.from_bytes(payload[:4]) & LAST_STREAM if kind == GOAWAY else stream
            self._on_end(kind, named, int.from_bytes(payload[4:8] if kind == GOAWAY else payload))
            if kind == GOAWAY and self._on_data and not _IS_WORD(payload, 8):
                payload = payload[:8]  # free text could hold a key
            return b"" if stream in self.refused else frame(kind, flags, stream, payload)
        fragments = self._fragments
        if kind == CONTINUATION and not fragments:
            raise bad_request("a CONTINUATION frame continues nothing")
        fragments.append((kind, flags, stream, payload))
        if len(fragments) > MAX_FRAGMENTS or sum(len(each[3]) for each in fragments) > MAX_HEAD:
            raise head_too_large()
        if not flags & END_HEADERS:
            return b""
        self._fragments = []
        (kind, flags, stream, first), *rest = fragments
        if flags & PADDED:
            if not first or first[0] >= len(first):
                raise bad_request("a frame has more padding than length")
            first = first[1 : len(first) - first[0]]
        ahead = 4 if kind == PUSH_PROMISE else 5 if flags & PRIORITY else 0
        if len(first) < ahead:
            raise bad_request("a frame is too short")
        block = b"".join([first[ahead:], *(each[3] for each in rest)])
        return self._on_block(kind, flags & ~(PADDED | END_HEADERS), stream, first[:ahead], block)

    @property
    def held(self) -> int:
        return len(self._rest[0]) + len(self._partial) + sum(len(each[3]) for each in self._fragments)

    def release(self) -> None:
        del self._on_block, self._on_settings, self._on_end, self._on_data


_IS_WORD = re.compile(rb"too_many_pings|graceful_stop|max_age|max_idle").fullmatch  # gRPC acts on these
_SHAPE = END_HEADERS | PADDED | PRIORITY
_HELD = frozenset([HEADERS, RST_STREAM, SETTINGS, PUSH_PROMISE, GOAWAY, CONTINUATION, ALTSVC])
