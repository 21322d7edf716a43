"""Reads the frames of one HTTP/2 connection, from a client or from a remote, and keeps its rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_decoder import MAX_BLOCK, TOO_LARGE, Decoder
from egress_proxy.connection.http.codec.header_fields import Block
from egress_proxy.connection.http.codec.http2_framing import (
    END_HEADERS,
    END_STREAM,
    FLOW_CONTROL_ERROR,
    FRAME_SIZE_ERROR,
    LAST_STREAM,
    MAX_WINDOW,
    PADDED,
    Http2Error,
)
from egress_proxy.connection.http.codec.http2_streams import Leg, Streams
from egress_proxy.connection.io.buffers import Bytes

MAX_FRAGMENTS = 64  # frames in one header block: empty CONTINUATIONs could otherwise go on for ever
# Bytes of header fields handled in one turn: some 50 requests. One byte that is read can name 4 KiB.
TURN = 32 << 10
FIRST_LIMIT = 100  # streams; what clients assume before they are told, and the least that RFC 9113 advises
MAX_STREAMS = 16384  # that we keep track of; servers mostly allow a few hundred

_TOO_LONG = h2.FRAME_SIZE + 1 << 8
_SHAPE = END_HEADERS | PADDED | h2.PRIORITY
_RANGES = {
    h2.ENABLE_PUSH: range(2),
    h2.INITIAL_WINDOW_SIZE: range(MAX_WINDOW + 1),
    h2.MAX_FRAME_SIZE: range(1 << 14, 1 << 24),
}
_unpack = h2.frame_header.unpack_from


class Peer(Streams, ABC):
    last = 0  # the highest stream that has been opened
    limit = FIRST_LIMIT  # the streams that the peer allows
    extended_connect = False
    greeted = False  # its first SETTINGS has come
    spent = 0  # of this turn
    has_more = False  # its turn ended before its input did
    unfinished: Callable[[], None] | None = None  # work on a frame that did not fit into the last turn
    preface = b""  # what is still to come of it

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._decoder = decoder
        self._handlers = _AT_FIRST
        self._unread = bytearray()
        self._wanted = 0  # how much of it makes a whole frame
        self._fragments: list[tuple[int, int, bytes]] = []

    # What a client and a remote each do in their own way, once a frame has passed the rules.

    @abstractmethod
    def on_headers(self, stream: int, block: Block, end: int) -> None: ...

    @abstractmethod
    def on_data(self, leg: Leg, data: bytes, end: int) -> None: ...

    @abstractmethod
    def on_reset(self, leg: Leg, code: int, fault: str | None) -> None:
        """By the peer; or by us, for a `fault` of the peer's."""

    @abstractmethod
    def on_window(self) -> None:
        """The connection's has grown."""

    def on_ping(self, payload: bytes) -> None:
        self.pong(payload)

    def on_pong(self, payload: bytes) -> None: ...
    def on_settings(self) -> None: ...
    def on_settings_ack(self) -> None: ...
    def on_goaway(self, last: int, code: int, text: bytes) -> None: ...

    def pong(self, payload: bytes) -> None:
        self.out.append(h2.frame(h2.PING, h2.ACK, 0, payload))

    def find(self, stream: int) -> Leg | None:
        """Frames may still come for a stream that has ended, but not for one that has not begun."""
        if not stream & 1 or stream > self.last:
            raise Http2Error("a frame names a stream that was never opened")
        return self.legs.get(stream)

    def fault(self, leg: Leg, cause: str, code: int = h2.PROTOCOL_ERROR) -> None:
        """It costs that stream only."""
        self.on_reset(leg, code, cause)
        self.cancel(leg, code)

    def received_end(self, leg: Leg) -> None:
        if leg.sending:
            leg.receiving = False
        else:
            self.close(leg)

    # From bytes to frames.

    def feed(self, data: Bytes) -> None:
        """Raises Refusal, which ends the connection."""
        self.spent = at = end = 0
        data = self._resume(data) if self._unread or self.preface or self.has_more else bytes(data)
        size = len(data)
        while (start := at + 9) <= size and self.spent <= TURN:
            word, flags, stream = _unpack(data, at)
            if word >= _TOO_LONG:
                raise Http2Error("a frame is larger than its receiver allows", FRAME_SIZE_ERROR)
            if (end := start + (word >> 8)) > size:
                break
            self._handlers[word & 255](self, flags, stream & LAST_STREAM, data[start:end])
            at = end
        if at < size or self.unfinished:
            self._unread += memoryview(data)[at:]
            self.has_more = self.spent > TURN
            self._wanted = 0 if self.has_more else end - at

    def _resume(self, data: Bytes) -> bytes:
        if preface := self.preface:
            if not preface.startswith(data[: len(preface)]):
                raise Http2Error("the client does not speak HTTP/2")
            self.preface, data = preface[len(data) :], data[len(preface) :]
        self.has_more, work, self.unfinished = False, self.unfinished, None
        if work:
            work()
        if len(self._unread) + len(data) < self._wanted:
            self._unread += data
            return b""
        unread, self._wanted = b"".join((self._unread, data)), 0
        self._unread.clear()
        return unread

    # Each type of frame.

    def _headers(self, flags: int, stream: int, payload: bytes) -> None:
        if flags & _SHAPE == END_HEADERS:
            block = self._decoder.decode(payload)
            self.spent += block.size
            return self.on_headers(stream, block, flags & END_STREAM)
        payload = h2.unpadded(payload) if flags & PADDED else payload
        if len(payload) < (priority := 5 if flags & h2.PRIORITY else 0):
            raise Http2Error("a frame is too short", FRAME_SIZE_ERROR)
        self._handlers = _IN_BLOCK
        self._continuation(flags, stream, payload[priority:])

    def _continuation(self, flags: int, stream: int, payload: bytes) -> None:
        (fragments := self._fragments).append((flags, stream, payload))
        first_flags, first_stream, _ = fragments[0]
        if stream != first_stream:
            self._interruption(flags, stream, payload)
        if len(fragments) > MAX_FRAGMENTS or sum(len(each[2]) for each in fragments) > MAX_BLOCK:
            raise Http2Error(TOO_LARGE)
        if flags & END_HEADERS:
            self._fragments, self._handlers = [], _USUAL
            block = b"".join(each[2] for each in fragments)
            self._headers(first_flags & END_STREAM | END_HEADERS, stream, block)

    def _data(self, flags: int, stream: int, payload: bytes) -> None:
        size = len(payload)
        self.granted -= size
        if self.granted < 0:
            raise Http2Error("a frame exceeds the connection's window", FLOW_CONTROL_ERROR)
        if flags & PADDED:
            payload = h2.unpadded(payload)
        if leg := self.legs.get(stream) or self.find(stream):
            leg.granted -= size
            if not leg.receiving:
                self.fault(leg, "DATA came past a stream's end", h2.STREAM_CLOSED)
            elif leg.granted < 0:
                self.fault(leg, "DATA came past a stream's window", FLOW_CONTROL_ERROR)
            else:
                other = leg.other
                self.on_data(leg, payload, end := flags & END_STREAM)
                if end:
                    self.received_end(leg)
                elif other and not other.queue:
                    self.grant_stream(leg, other.window)
                if other:
                    return self.grant(other.peer.window)
        self.grant(self.granted + size)  # it has gone to no peer, so nobody else will give that back

    def _reset(self, flags: int, stream: int, payload: bytes) -> None:
        _check(len(payload) == 4, stream != 0)
        if leg := self.find(stream):
            self.on_reset(leg, int.from_bytes(payload), None)
            self.close(leg)

    def _window_update(self, flags: int, stream: int, payload: bytes) -> None:
        _check(len(payload) == 4)
        increment = int.from_bytes(payload) & MAX_WINDOW
        code = FLOW_CONTROL_ERROR if increment else h2.PROTOCOL_ERROR
        if not stream:
            self.window += increment
            if not increment or self.window > MAX_WINDOW:
                raise Http2Error("a WINDOW_UPDATE is out of range", code)
            for leg in list(self.blocked):
                self.spent += 64
                self.flush(leg)
            self.on_window()
        elif updated := self.find(stream):
            updated.window += increment
            if not increment or updated.window > MAX_WINDOW:
                return self.fault(updated, "a WINDOW_UPDATE is out of range", code)
            self.flush(updated)

    def _settings(self, flags: int, stream: int, payload: bytes) -> None:
        _check(not (payload and flags & h2.ACK) and not len(payload) % 6, not stream)
        if flags & h2.ACK:
            return self.on_settings_ack()
        values = {} if self.greeted else {h2.MAX_CONCURRENT_STREAMS: MAX_STREAMS}
        for key, value in h2.setting.iter_unpack(payload):
            values[key] = value
            if key in _RANGES and value not in _RANGES[key]:
                code = FLOW_CONTROL_ERROR if key == h2.INITIAL_WINDOW_SIZE else h2.PROTOCOL_ERROR
                raise Http2Error("a setting is out of range", code)
        self._handlers, self.greeted = _USUAL, True
        self.out.append(h2.frame(h2.SETTINGS, h2.ACK, 0))
        self.limit = min(values.get(h2.MAX_CONCURRENT_STREAMS, self.limit), MAX_STREAMS)
        self.extended_connect |= values.get(h2.ENABLE_CONNECT_PROTOCOL) == 1
        if change := values.get(h2.INITIAL_WINDOW_SIZE, self.initial_window) - self.initial_window:
            self.initial_window += change
            for leg in list(self.legs.values()):
                leg.window += change
                if leg.window > MAX_WINDOW:
                    raise Http2Error("a stream's window is out of range", FLOW_CONTROL_ERROR)
                self.spent += 64
                self.flush(leg)
        self.on_settings()

    def _ping(self, flags: int, stream: int, payload: bytes) -> None:
        _check(len(payload) == 8, not stream)
        (self.on_pong if flags & h2.ACK else self.on_ping)(payload)

    def _goaway(self, flags: int, stream: int, payload: bytes) -> None:
        _check(len(payload) >= 8, not stream)
        self.on_goaway(int.from_bytes(payload[:4]) & LAST_STREAM, int.from_bytes(payload[4:8]), payload[8:])

    def _priority(self, flags: int, stream: int, payload: bytes) -> None:
        """RFC 9113 has given these up, and the `priority` header passes as any other does."""
        _check(len(payload) == 5, stream != 0)

    def _unknown(self, flags: int, stream: int, payload: bytes) -> None:
        """An extension holds for one hop only. ALTSVC would also lead the client round the ramp."""

    def _out_of_place(self, flags: int, stream: int, payload: bytes) -> None:
        raise Http2Error("a frame is out of place" if self.greeted else "the first frame is not SETTINGS")

    def _interruption(self, flags: int, stream: int, payload: bytes) -> None:
        raise Http2Error("a header block is interrupted")

    @property
    def held(self) -> int:
        return self._decoder.held + self.queued + len(self._unread) + sum(len(f[2]) for f in self._fragments)

    def release(self) -> None:
        """Drops the references that would leave a finished connection to the cycle collector."""
        for leg in list(self.legs.values()):
            self.close(leg)
        self.unfinished = None


def _check(right_size: bool, right_stream: bool = True) -> None:
    if not right_size:
        raise Http2Error("a frame has the wrong size", FRAME_SIZE_ERROR)
    if not right_stream:
        raise Http2Error("a frame names the wrong stream")


# By a frame's type. We allow no push.
_USUAL = [Peer._data, Peer._headers, Peer._priority, Peer._reset, Peer._settings, Peer._out_of_place]
_USUAL += [Peer._ping, Peer._goaway, Peer._window_update, Peer._out_of_place, *[Peer._unknown] * 246]
_AT_FIRST = [Peer._settings if kind == h2.SETTINGS else Peer._out_of_place for kind in range(256)]
_IN_BLOCK = [Peer._continuation if kind == h2.CONTINUATION else Peer._interruption for kind in range(256)]
