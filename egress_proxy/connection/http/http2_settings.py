"""What becomes of each side's SETTINGS on their way to the other."""

from struct import Struct

from egress_proxy.connection.http import http2_framing as h2
from egress_proxy.connection.http.syntax import MAX_HEAD

HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = range(1, 6)
ENABLE_CONNECT_PROTOCOL, NO_RFC7540_PRIORITIES = 8, 9
TRUE_BINARY = 0xFE03  # lets gRPC put any byte in a field; without it, gRPC uses base64
DEFAULT_TABLE = 4096
MAX_TABLE = 64 << 10  # the most that a peer may make us remember; Chrome asks for this much
MAX_STREAMS = 16384  # that we keep track of; servers mostly allow a few hundred

Settings = list[tuple[int, int]]  # in order, since a table may shrink and grow in one frame

setting = Struct("!HI")
# It is we who decode what the other end encodes, so its table and its frames are ours to bound.
_LIMITS = {HEADER_TABLE_SIZE: MAX_TABLE, MAX_CONCURRENT_STREAMS: MAX_STREAMS, MAX_FRAME_SIZE: MAX_HEAD}


def settings_frame(settings: Settings, flags: int = 0) -> bytes:
    return h2.frame(h2.SETTINGS, flags, 0, b"".join(setting.pack(*each) for each in settings))


# An h2c client is sent these before we know its remote. 100 streams is what clients assume, and the least
# that RFC 9113 advises. Extended CONNECT must be offered now for a WebSocket to be the first request.
H2C_GREETING = settings_frame([(MAX_CONCURRENT_STREAMS, 100), (ENABLE_CONNECT_PROTOCOL, 1)])


def bounded(payload: bytes) -> Settings:
    pairs = setting.iter_unpack(payload)
    return [(key, min(value, _LIMITS.get(key, value))) for key, value in pairs if key != TRUE_BINARY]


def after_h2c_greeting(settings: Settings) -> Settings:
    """Less those that may not change once a first SETTINGS has been sent (RFC 8441, 3; RFC 9218, 2.1)."""
    return [each for each in settings if each[0] not in (ENABLE_CONNECT_PROTOCOL, NO_RFC7540_PRIORITIES)]
