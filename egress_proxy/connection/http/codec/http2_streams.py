"""Sends on the streams of one HTTP/2 connection, within its windows.

A request is two legs, one to the client and one to the remote. Each sender is granted just what the other
leg's receiver has granted us. So data seldom has to queue here, and each end still sets its own pace.
"""

from collections import deque
from typing import Any

from msgspec import Struct

from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_fields import NO_TABLE
from egress_proxy.connection.http.codec.http2_framing import DATA, END_HEADERS, FRAME_SIZE, HEADERS

MAX_QUEUED = 16 << 20  # bytes for one peer, which only one that takes back its windows can make us hold
STREAM = 1 << 10  # bytes of an exchange and its legs
TINY = 1 << 10  # a queued frame under this size is joined to the next, or its tuple would outweigh it

_pack = h2.frame_header.pack


class Leg(Struct, eq=False):
    peer: "Streams"
    id: int
    window: int  # what we may send
    granted: int  # what the peer may
    exchange: Any
    other: "Leg | None"
    receiving: bool
    sending: bool  # until our last frame has been written
    expected: int | None = None  # what is left of the content-length that the peer stated
    queue: deque[tuple[int, bytes, int]] | None = None  # frames: type, payload, and END_STREAM or a code


class Streams:
    """An `end` is END_STREAM or 0."""

    window = granted = h2.WINDOW  # the connection's
    initial_window = h2.WINDOW  # of each stream, as the peer sets it
    queued = 0  # bytes
    _lead = NO_TABLE  # for the first header block

    def __init__(self) -> None:
        self.out: list[bytes] = []
        self.legs: dict[int, Leg] = {}
        self.blocked: dict[Leg, None] = {}  # those that have a queue

    @property
    def full(self) -> bool:
        return self.queued + STREAM * len(self.blocked) > MAX_QUEUED

    def take_output(self) -> bytes:
        data = b"".join(self.out)
        self.out.clear()
        return data

    def send_headers(self, leg: Leg, block: bytes, end: int) -> None:
        if leg.queue:
            return self._enqueue(leg, HEADERS, block, end)
        self._write_headers(leg.id, block, end)
        if end:
            self._sent_end(leg)

    def send_data(self, leg: Leg, data: bytes, end: int) -> None:
        size = len(data)
        if leg.queue or size > leg.window or size > self.window or size > FRAME_SIZE:
            return self._enqueue(leg, DATA, data, end)
        leg.window -= size
        self.window -= size
        self.out += _pack(size << 8, end, leg.id), data
        if end:
            self._sent_end(leg)

    def send_reset(self, leg: Leg, code: int) -> None:
        """Behind whatever waits to be sent."""
        if leg.queue:
            self._enqueue(leg, h2.RST_STREAM, b"", code)
        else:
            self.cancel(leg, code)

    def cancel(self, leg: Leg, code: int) -> None:
        """At once."""
        if leg.id in self.legs:
            self.out.append(h2.reset(leg.id, code))
        self.close(leg)

    def close(self, leg: Leg) -> None:
        self.legs.pop(leg.id, None)
        leg.other, leg.sending, leg.receiving = None, False, False
        if leg.queue:
            self.queued -= sum(len(payload) for _, payload, _ in leg.queue)
            leg.queue = None
            del self.blocked[leg]

    def grant(self, window: int) -> None:
        """Lets the peer send this much on the connection, if it may not already."""
        if window > self.granted:
            self.out.append(h2.window_update(0, window - self.granted))
            self.granted = window

    def grant_stream(self, leg: Leg, window: int) -> None:
        if window > leg.granted and leg.receiving:
            self.out.append(h2.window_update(leg.id, window - leg.granted))
            leg.granted = window

    def flush(self, leg: Leg) -> None:
        """Sends what the windows now allow, and passes on what is left of the stream's."""
        while queue := leg.queue:
            kind, payload, end = queue.popleft()
            room = max(min(leg.window, self.window, FRAME_SIZE), 0)
            if kind == DATA and len(payload) > room:
                queue.appendleft((DATA, payload[room:], end))
                payload, end = payload[:room], 0
                if not room:
                    return
            elif not queue:
                leg.queue = None
                del self.blocked[leg]
            self.queued -= len(payload)
            self._write(leg, kind, payload, end)
        if leg.other:
            leg.other.peer.grant_stream(leg.other, leg.window)

    def _enqueue(self, leg: Leg, kind: int, payload: bytes, end: int) -> None:
        self.queued += len(payload)
        if not leg.queue:
            leg.queue, self.blocked[leg] = deque(), None
        elif kind == DATA == leg.queue[-1][0] and len(leg.queue[-1][1]) < TINY:
            payload = leg.queue.pop()[1] + payload
        leg.queue.append((kind, payload, end))
        self.flush(leg)

    def _write(self, leg: Leg, kind: int, payload: bytes, end: int) -> None:
        if kind == h2.RST_STREAM:
            return self.cancel(leg, end)
        if kind == HEADERS:
            self._write_headers(leg.id, payload, end)
        else:
            leg.window -= len(payload)
            self.window -= len(payload)
            self.out.append(h2.frame(DATA, end, leg.id, payload))
        if end:
            self._sent_end(leg)

    def _write_headers(self, stream: int, block: bytes, end: int) -> None:
        if self._lead or len(block) > FRAME_SIZE:
            self.out.append(h2.header_frames(HEADERS, end, stream, self._lead + block))
            self._lead = b""
        else:
            self.out += _pack(len(block) << 8 | HEADERS, end | END_HEADERS, stream), block

    def _sent_end(self, leg: Leg) -> None:
        if leg.receiving:
            leg.sending = False
        else:
            self.close(leg)
