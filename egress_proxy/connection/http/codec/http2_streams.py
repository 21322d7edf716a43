"""Sends on the streams of one HTTP/2 connection, within its windows.

A request is two legs, one to the client and one to the remote. Each sender is granted just what the other
leg's receiver has granted us. So data seldom has to queue here, and each end still sets its own pace.
"""

from collections import deque
from typing import Any

from msgspec import Struct

from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_fields import NO_TABLE
from egress_proxy.connection.http.codec.http2_framing import DATA, FRAME_SIZE, HEADERS, RST_STREAM

_pack = h2.frame_header.pack


class Leg(Struct, eq=False):
    peer: "Streams"
    id: int  # 0 until it is opened; what is sent before then queues
    window: int  # what we may send
    granted: int  # what the peer may
    exchange: Any
    other: "Leg | None" = None
    receiving: bool = True
    sending: bool = True  # until our last frame has been written
    expected: int | None = None  # what is left of the content-length that the peer stated
    queue: deque[tuple[int, bytes, int]] | None = None  # frames: type, payload, and END_STREAM or a code


class Streams:
    window = granted = h2.WINDOW  # the connection's
    initial_window = h2.WINDOW  # of each stream, as the peer sets it
    queued = 0  # bytes
    _lead = NO_TABLE

    def __init__(self) -> None:
        self.out: list[bytes] = []
        self.legs: dict[int, Leg] = {}
        self.blocked: dict[Leg, None] = {}  # those that have a queue

    def take_output(self) -> bytes:
        data = b"".join(self.out)
        self.out.clear()
        return data

    def write_headers(self, stream: int, block: bytes, end: int) -> None:
        if self._lead:
            block, self._lead = self._lead + block, b""
        self.out.append(h2.header_frames(HEADERS, end, stream, block))

    def send_headers(self, leg: Leg, block: bytes, end: int) -> None:
        if leg.queue or not leg.id:
            return self._enqueue(leg, HEADERS, block, end)
        self.write_headers(leg.id, block, end)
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
            self._enqueue(leg, RST_STREAM, b"", code)
        else:
            self.cancel(leg, code)

    def cancel(self, leg: Leg, code: int) -> None:
        if leg.id and self.legs.get(leg.id) is leg:
            self.out.append(h2.reset(leg.id, code))
        self.close(leg)

    def close(self, leg: Leg) -> None:
        self.legs.pop(leg.id, None)
        leg.other, leg.sending, leg.receiving = None, False, False
        if leg.queue is not None:
            self.queued -= sum(len(each[1]) for each in leg.queue)
            leg.queue = None
            del self.blocked[leg]

    def _sent_end(self, leg: Leg) -> None:
        leg.sending = False
        if not leg.receiving:
            self.close(leg)

    def _enqueue(self, leg: Leg, kind: int, payload: bytes, end: int) -> None:
        if leg.queue is None:
            leg.queue, self.blocked[leg] = deque(), None
        elif kind == DATA == leg.queue[-1][0] and len(leg.queue[-1][1]) < 1 << 10:  # or tiny frames cost much
            self.queued -= len(before := leg.queue.pop()[1])
            payload = before + payload
        leg.queue.append((kind, payload, end))
        self.queued += len(payload)
        self.flush(leg)

    def flush(self, leg: Leg) -> None:
        """Sends what the windows now allow, and passes on what is left of them."""
        while leg.id and (queue := leg.queue):
            kind, payload, end = queue[0]
            size = (
                max(min(len(payload), leg.window, self.window, FRAME_SIZE), 0)
                if kind == DATA
                else len(payload)
            )
            if payload and not size:
                return
            self.queued -= size
            if size < len(payload):
                queue[0], payload, end = (kind, payload[size:], end), payload[:size], 0
            else:
                queue.popleft()
            if kind == RST_STREAM:
                return self.cancel(leg, end)
            if kind == HEADERS:
                self.write_headers(leg.id, payload, end)
            else:
                leg.window -= size
                self.window -= size
                self.out += _pack(size << 8, end, leg.id), payload
            if not queue:
                leg.queue = None
                del self.blocked[leg]
            if end:
                self._sent_end(leg)
        if leg.id and leg.other:
            leg.other.peer.grant_stream(leg.other, leg.window)

    def take_over(self, leg: Leg) -> None:
        """A leg that has queued frames at another peer, for want of one of its own."""
        before, size = leg.peer, sum(len(each[1]) for each in leg.queue or ())
        if leg.queue is not None:
            self.blocked[leg] = before.blocked.pop(leg)
        before.queued, self.queued, leg.peer = before.queued - size, self.queued + size, self

    def grant(self, window: int) -> None:
        """Lets the peer send this much on the connection, if it may not already."""
        if window > self.granted:
            self.out.append(h2.window_update(0, window - self.granted))
            self.granted = window

    def grant_stream(self, leg: Leg, window: int) -> None:
        if window > leg.granted and leg.receiving and leg.id:
            self.out.append(h2.window_update(leg.id, window - leg.granted))
            leg.granted = window
