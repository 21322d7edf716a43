"""An HTTP/2 client's streams: their bodies on the way to a remote, and the ramp's own answers to them."""

from typing import Protocol

from msgspec import Struct

from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_fields import Block, encode
from egress_proxy.connection.http.codec.http2_heads import are_trailers, request_decoder, without
from egress_proxy.connection.http.codec.http2_peer import FIRST_LIMIT, MAX_STREAMS, Peer
from egress_proxy.connection.http.codec.http2_streams import MAX_QUEUED, STREAM, Leg
from egress_proxy.connection.http.codec.replies import answer_for, http2_reply
from egress_proxy.connection.http.codec.syntax import MAX_HEAD
from egress_proxy.connection.http.exchange import Exchange, Reply
from egress_proxy.connection.http.held_body import MAX_HELD, HeldBody
from egress_proxy.connection.http.session import DRAIN_IDLE, MAX_DRAIN
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.model.results import Outcome, Result

MAX_COPIED = 1 << 20  # bytes; more than most remotes let a client send in its first round trip
WRONG_LENGTH = "a request's body is not as long as it says"


class Owner(Protocol):
    flow: Flow
    needs_attention: bool

    def on_request(self, stream: int, block: Block, end: int) -> None: ...
    def on_client_window(self) -> None: ...
    def on_client_ping(self, payload: bytes) -> None: ...
    def fail(self, exchange: Exchange, outcome: Outcome, status: int = 0) -> None: ...


class Unsent(Struct):
    """What has come of a request that has no remote yet. Unless it is held, it gets only its first window."""

    head_size: int
    body: bytearray
    trailers: Block | None = None

    @property
    def size(self) -> int:
        return self.head_size + len(self.body) + (self.trailers.size if self.trailers else 0)


class Http2Client(Peer):
    preface = h2.PREFACE
    ceiling = h2.LAST_STREAM  # the last stream that our GOAWAY names
    unsent_size = copied = _drained = 0
    _timer: Pending | None = None

    def __init__(self, owner: Owner, extended_connect: bool) -> None:
        super().__init__(request_decoder())
        self._owner = owner
        self.unsent: dict[Exchange, Unsent] = {}
        self.copies: dict[Exchange, Unsent] = {}  # of those on a spare, until it has shown that it is open
        self.draining: dict[Leg, Reply] = {}  # our answers that wait for their request's end
        self._told = {h2.MAX_CONCURRENT_STREAMS: FIRST_LIMIT, h2.ENABLE_CONNECT_PROTOCOL: +extended_connect}
        self.out.append(h2.settings(self._told | {h2.MAX_HEADER_LIST_SIZE: MAX_HEAD}))

    def announce(self, limit: int, extended_connect: bool) -> None:
        offered = self._told[h2.ENABLE_CONNECT_PROTOCOL] | extended_connect  # it cannot be taken back
        settings = {h2.MAX_CONCURRENT_STREAMS: limit, h2.ENABLE_CONNECT_PROTOCOL: offered}
        if settings != self._told:
            self.out.append(h2.settings(settings))
            self._told = settings

    # What it sends.

    def on_headers(self, stream: int, block: Block, end: int) -> None:
        if stream > self.last and stream & 1:
            self.last = stream
            self._owner.on_request(stream, block, end)
        elif near := self.find(stream):
            if not near.receiving:
                return self.fault(near, "a header block came past a stream's end", h2.STREAM_CLOSED)
            if not end or near.expected or not are_trailers(block):
                return self.fault(near, "a request's trailers are malformed")
            self._pass_trailers(near, block)
            self.received_end(near)

    def _pass_trailers(self, near: Leg, block: Block) -> None:
        if (far := near.other) and far.sending:
            if copy := self.copies.get(near.exchange):
                copy.trailers = block
                self._count_copied(block.size)
            if credentials := near.exchange.credentials:
                block = without(block, credentials)
            far.peer.send_headers(far, block.encoded, h2.END_STREAM)
        elif unsent := self.unsent.get(near.exchange):
            unsent.trailers = block
            self._add_to_held(near, b"", h2.END_STREAM)
            self._count_unsent(near, block.size)
        elif near in self.draining:
            self._drain(near, h2.END_STREAM)

    def on_data(self, near: Leg, data: bytes, end: int) -> None:
        if near.expected is not None:
            near.expected -= len(data)
            if near.expected < 0 or (end and near.expected):
                return self.fault(near, WRONG_LENGTH)
        if (far := near.other) and far.sending:
            far.peer.send_data(far, data, end)
            if self.copies and (copy := self.copies.get(near.exchange)):
                copy.body += data
                self._count_copied(len(data))
        elif unsent := self.unsent.get(near.exchange):
            unsent.body += data
            self._add_to_held(near, data, end)
            self._count_unsent(near, len(data))
        elif near in self.draining:
            self._drained += len(data)
            self._drain(near, end)

    def on_reset(self, near: Leg, code: int, fault: str | None) -> None:
        self.draining.pop(near, None)
        self._add_to_held(near, b"", h2.END_STREAM)  # which ends the filter's wait
        self.cut_loose(near, code if code and not fault else h2.CANCEL)
        if fault:
            self._owner.fail(near.exchange, Outcome(Result.BAD_HTTP, fault))
        near.exchange.end(Result.RESET)  # a client may cancel what it likes

    def on_window(self) -> None:
        self._owner.on_client_window()

    def on_ping(self, payload: bytes) -> None:
        self._owner.on_client_ping(payload)

    def cut_loose(self, near: Leg, code: int = h2.CANCEL) -> None:
        """From its remote, if it has one."""
        if far := near.other:
            far.peer.cancel(far, code)
        near.other, self._owner.needs_attention = None, True

    # Requests that have no remote.

    def hold(self, near: Leg) -> None:
        """It counts until `take_unsent`, even if it is cancelled, since a dial or a filter still has it."""
        size = STREAM + 2 * near.exchange.request.original.size
        self.unsent[near.exchange], self._owner.needs_attention = Unsent(size, bytearray()), True
        self._count_unsent(near, size)

    def hold_body(self, near: Leg) -> HeldBody:
        early = bytes(self.unsent[near.exchange].body)
        body = near.exchange.body = HeldBody(self._owner.flow.client, len(early) + (near.expected or 0))
        if b"expect" in near.exchange.request.noted and not body.too_long:
            self.send_headers(near, encode([(b":status", b"100")]), 0)
        self._add_to_held(near, early, not near.receiving)
        return body

    def _add_to_held(self, near: Leg, data: bytes, end: int) -> None:
        if body := near.exchange.body:
            body.add(data, bool(end))
            self.grant(self.granted + len(data))
            if not (body.too_long or end):
                self.grant_stream(near, 4 * h2.WINDOW)

    def _count_unsent(self, near: Leg, size: int) -> None:
        """To stop reading instead would hold up the streams that have a remote."""
        self.unsent_size += size
        if self.unsent_size > MAX_QUEUED + MAX_HELD or len(self.legs) > MAX_STREAMS:
            self.refuse(near.exchange)

    def take_unsent(self, exchange: Exchange) -> Unsent | None:
        if unsent := self.unsent.pop(exchange, None):
            self.unsent_size -= unsent.size
        return unsent

    def send_unsent(self, near: Leg, far: Leg, keep_copy: bool) -> None:
        """Its head has left."""
        if (unsent := self.take_unsent(near.exchange)) and far.sending:
            end = not (near.receiving or unsent.trailers)
            body, size = memoryview(unsent.body), h2.FRAME_SIZE
            for at in range(0, len(body) or end, size):
                far.peer.send_data(far, bytes(body[at : at + size]), end and at + size >= len(body))
            if unsent.trailers:
                self._pass_trailers(near, unsent.trailers)
            far.peer.flush(far)
        if unsent and keep_copy:
            self.copies[near.exchange] = unsent
            self._count_copied(unsent.size)

    def _count_copied(self, size: int) -> None:
        self.copied += size
        if self.copied > MAX_COPIED:
            self.drop_copies()

    def drop_copies(self) -> None:
        self.copies, self.copied = {}, 0

    def take_back(self, exchange: Exchange) -> None:
        """No remote has acted on it, so its copy waits for another."""
        unsent = self.unsent[exchange] = self.copies.pop(exchange)
        self.unsent_size += unsent.size
        self.legs[exchange.stream].other, exchange.sent = None, True

    # The ramp's own answers.

    def refuse(self, exchange: Exchange) -> None:
        """No remote has acted on it, so the client may send it again. Above the ceiling, GOAWAY says so."""
        if near := self.legs.get(exchange.stream):
            self._add_to_held(near, b"", h2.END_STREAM)
            self.cut_loose(near)
            if near.id <= self.ceiling:
                self.cancel(near, h2.REFUSED_STREAM)
            self.close(near)
        exchange.end(Result.RESET)

    def reply(self, near: Leg, reply: Reply) -> None:
        """curl 7.88 loses a response that comes with a reset, and hangs after an early one without."""
        request = near.exchange.request
        sized = near.expected is not None and near.expected <= MAX_DRAIN
        uploading = near.receiving and (sized or near.exchange.body) and b"expect" not in request.noted
        request.forget()
        if uploading:
            self.draining[near] = reply
            self._drain(near, 0)
        else:
            self.answer(near, reply)

    def answer(self, near: Leg, reply: Reply, last: bool = False) -> None:
        """`last`: the connection ends, so no body can wait for a window."""
        exchange, request = near.exchange, near.exchange.request
        if not (answer := answer_for(reply)):
            self._owner.fail(exchange, reply)
            return self.cancel(near, h2.INTERNAL_ERROR)
        head, exchange.grpc = http2_reply(answer, request.noted.get(b"content-type", b""))
        no_room = last and min(near.window, self.window) < len(answer.body)
        if exchange.grpc is not None or request.method == b"HEAD" or no_room:
            self.send_headers(near, head, h2.END_STREAM)
        else:
            self.send_headers(near, head, 0)
            self.send_data(near, answer.body, h2.END_STREAM)
        if near.receiving and not last:  # the rest of its body is not wanted (RFC 9113, 8.1)
            self.send_reset(near, h2.NO_ERROR)
        self._owner.fail(exchange, reply, answer.status)

    def _drain(self, near: Leg, end: int) -> None:
        self._stop_timer()
        if end:
            near.receiving = False
            self.answer(near, self.draining.pop(near))
        self.grant_stream(near, 4 * h2.WINDOW)
        if not self.draining or self._drained > MAX_DRAIN:
            self._drained = 0
            self._answer_drained()
        else:
            self._timer = self._owner.flow.poller.timers.start(DRAIN_IDLE, self._stop_draining)

    def _answer_drained(self) -> None:
        while self.draining:
            self.answer(*self.draining.popitem())

    def _stop_draining(self) -> None:
        self._answer_drained()
        self._owner.needs_attention = True
        self._owner.flow.attend_soon()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.pop(self._stop_draining, None)

    def release(self) -> None:
        super().release()
        self._stop_timer()
        self.unsent.clear()
        self.copies.clear()
        self.draining.clear()
        del self._owner
