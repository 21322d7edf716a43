"""Shows each HTTP/2 response's DATA to its BodyScreen. A stream that holds a key is ended, and no other."""

from collections.abc import Callable
from typing import cast

from egress_proxy.connection.http import echo
from egress_proxy.connection.http import http2_framing as h2
from egress_proxy.connection.http.echo import BodyScreen
from egress_proxy.connection.http.exchange import ENTRY, Exchange
from egress_proxy.connection.http.http2_framing import DATA, END_STREAM, Frames
from egress_proxy.connection.http.http2_heads import Http2Response
from egress_proxy.connection.http.refusals import http2_response
from egress_proxy.connection.http.syntax import bad_request
from egress_proxy.model.results import Outcome, Refusal

_NO_KEYS = echo.Keys({})


class Http2Screen:
    def __init__(self, frames: Frames, exchange: Exchange, on_stop: Callable[[int, bool], None]) -> None:
        """`on_stop` gets a stream that we have ended, and whether the client has had a whole response."""
        self._frames, self._exchange, self._on_stop = frames, exchange, on_stop
        self._bodies: dict[int, BodyScreen] = {}  # DATA for any other stream goes no further
        self.heads: dict[int, bytearray] = {}  # those of this turn, which can still be taken back
        self.uncredited = 0  # bytes of the remote's window that the client will never give back
        self._done = 0  # of the frame whose turn ended before it did
        for stream, request in exchange.open.items():
            if request.status:
                self._bodies[stream] = _unscreened()

    def on_head(
        self, flags: int, stream: int, response: Http2Response, encode: Callable[[Http2Response], bytes]
    ) -> bytes:
        """A response's head, or its trailers."""
        body = self._bodies.get(stream)
        try:
            if body:
                body.check(response.text)
            else:
                body = self._exchange.screen(stream, response) or _unscreened()
        except Refusal as refusal:
            return self._stop(stream, refusal.outcome)
        self._frames.spent += body.work * h2.TURN // echo.TURN
        if flags & END_STREAM:
            self._bodies.pop(stream, None)
            return _data(stream, body.flush()) + encode(response)
        if response.status < 200:
            return encode(response)
        self._bodies[stream] = body
        head = self.heads[stream] = bytearray(encode(response))
        return cast(bytes, head)

    def on_data(self, flags: int, stream: int, payload: bytes) -> bytes:
        """Padding goes on in a frame of its own, so that both ends count the same against the windows."""
        padding = payload[0] + 1 if flags & h2.PADDED and payload else 0
        if padding > len(payload):
            raise bad_request("a frame has more padding than length")
        start = int(bool(padding))
        at, end, self._done = self._done or start, len(payload) - padding + start, 0
        if not (body := self._bodies.get(stream)):
            self.uncredited += end - at + padding
            return b""
        frames, out, held = self._frames, [], body.held_bytes
        first = at
        try:
            while at < end and not frames.again:
                at, screened = body.feed(payload, at, end, bool(flags & END_STREAM))
                out.append(screened)
                frames.spent += body.work * h2.TURN // echo.TURN
                frames.again = at < end and frames.spent > h2.TURN
        except Refusal as refusal:
            self.uncredited += end - first + padding + held - body.held_bytes
            return self._stop(stream, refusal.outcome)
        self.heads.pop(stream, None)
        if frames.again:
            self._done = at
            return _data(stream, b"".join(out))
        text = (
            h2.frame(DATA, h2.PADDED, stream, bytes([padding - 1]) + bytes(padding - 1)) if padding else b""
        )
        if not flags & END_STREAM:
            return text + _data(stream, b"".join(out))
        self._exchange.on_end(stream)
        return text + _data(stream, b"".join(out) + self._bodies.pop(stream).flush(), END_STREAM)

    def forget(self, stream: int) -> None:
        if body := self._bodies.pop(stream, None):
            self.uncredited += body.held_bytes

    def _stop(self, stream: int, outcome: Outcome) -> bytes:
        """Returns what the client is told in place of the rest."""
        head, request = self.heads.pop(stream, None), self._exchange.open.get(stream)
        begun = head is None and stream in self._bodies
        if head is not None and request:
            request.status = 502
        self.forget(stream)
        self._exchange.on_failure(stream, outcome)
        self._on_stop(stream, not begun)
        if head is None:
            return h2.reset(stream, h2.INTERNAL_ERROR) if begun else http2_response(outcome, stream)
        head[:] = http2_response(outcome, stream)
        return b""

    @property
    def held(self) -> int:
        return sum(ENTRY + body.held for body in self._bodies.values())


def _unscreened() -> BodyScreen:
    """For a response that was asked for with no key."""
    return BodyScreen(_NO_KEYS, 0, b"", False)


def _data(stream: int, data: bytes, flags: int = 0) -> bytes:
    """In frames that every client accepts."""
    pieces = [data[at : at + h2.FRAME_SIZE] for at in range(0, len(data), h2.FRAME_SIZE)] or [b""] * bool(
        flags
    )
    last = len(pieces) - 1
    return b"".join(h2.frame(DATA, flags * (at == last), stream, piece) for at, piece in enumerate(pieces))
