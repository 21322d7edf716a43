"""HTTP/2's frames and settings (RFC 9113)."""

from struct import Struct

from egress_proxy.model.results import Outcome, Refusal, Result

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY_FRAME, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE = range(9)
CONTINUATION = 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 1, 1, 4, 8, 32
NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR, FLOW_CONTROL_ERROR, _, STREAM_CLOSED = range(6)
FRAME_SIZE_ERROR, REFUSED_STREAM, CANCEL, COMPRESSION_ERROR = range(6, 10)
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(2, 7)
ENABLE_CONNECT_PROTOCOL = 8
LAST_STREAM = MAX_WINDOW = (1 << 31) - 1

# What every peer accepts before it has said otherwise. We ask for no other frame or table.
FRAME_SIZE, TABLE_SIZE, WINDOW = 16 << 10, 4 << 10, 65535

frame_header = Struct("!IBI")  # length and type together, flags, stream
setting = Struct("!HI")


class Http2Error(Refusal):
    """It ends the connection."""

    def __init__(self, cause: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(Result.BAD_HTTP, cause)
        self.code = code

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.result, self.detail, error_code=self.code)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return frame_header.pack(len(payload) << 8 | kind, flags, stream) + payload


def settings(values: dict[int, int]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join([setting.pack(*each) for each in values.items()]))


def goaway(code: int, last: int, text: bytes = b"") -> bytes:
    return frame(GOAWAY, 0, 0, last.to_bytes(4) + code.to_bytes(4) + text)


def window_update(stream: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, increment.to_bytes(4))


def reset(stream: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream, code.to_bytes(4))


def header_frames(kind: int, flags: int, stream: int, block: bytes) -> bytes:
    if len(block) <= FRAME_SIZE:
        return frame_header.pack(len(block) << 8 | kind, flags | END_HEADERS, stream) + block
    first = frame(kind, flags & ~END_HEADERS, stream, block[:FRAME_SIZE])
    return first + header_frames(CONTINUATION, 0, stream, block[FRAME_SIZE:])


def unpadded(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise Http2Error("a frame has more padding than length")
    return payload[1 : len(payload) - payload[0]]
