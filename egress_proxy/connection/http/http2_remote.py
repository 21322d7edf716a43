"""One remote connection in HTTP/2: it opens the client's streams there, and passes their responses back."""

import re
from collections import deque
from functools import partial
from typing import Protocol

from egress_proxy.connection.http import screen
from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_decoder import Decoder
from egress_proxy.connection.http.codec.header_fields import Block
from egress_proxy.connection.http.codec.http2_heads import SMALL_HEAD, Http2Response, as_block, encode_origin
from egress_proxy.connection.http.codec.http2_peer import TURN, Peer
from egress_proxy.connection.http.codec.http2_streams import Leg
from egress_proxy.connection.http.exchange import Chain, Exchange, Reply, Retry
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.relay.ending import Cause
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.routing.target import Target

MAX_PINGS = 1024  # unanswered; a client has one or two

_IS_WORD = re.compile(rb"too_many_pings|graceful_stop|max_age|max_idle").fullmatch  # gRPC acts on these
_STATUSES = {b"%d" % status: status for status in range(100, 1000) if status != 101}


class Owner(Protocol):
    flow: Flow
    chain: Chain
    needs_attention: bool

    @property
    def client(self) -> Peer: ...
    def fail(self, exchange: Exchange, outcome: Outcome) -> None: ...
    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None: ...
    def on_proof(self) -> None: ...
    def on_settings(self, remote: "Http2Remote") -> None: ...
    def on_goaway(self, remote: "Http2Remote", last: int, code: int, text: bytes) -> None: ...


class Http2Remote(Peer):
    """Of a request's two legs, `near` is the one to the client and `far` the one to this remote."""

    last = -1
    retired = False  # it gets no new stream

    def __init__(self, owner: Owner, upstream: Upstream) -> None:
        super().__init__(Decoder(as_block))
        self._owner, self._client, self.upstream = owner, owner.client, upstream
        self.unproven = upstream.spare  # its GOAWAY may be on its way already
        self._first_grant = self._client.initial_window
        self._heads: dict[Leg, bytes] = {}  # of this turn's screened responses, which can still be withheld
        self._screened = owner.chain.screens
        self.crowded: deque[Exchange] = deque()  # those that wait for it to be under its limit of streams
        self.pings: deque[bytes] = deque(maxlen=MAX_PINGS)  # the client's, unanswered
        self.out += h2.PREFACE, h2.settings({h2.ENABLE_PUSH: 0, h2.INITIAL_WINDOW_SIZE: self._first_grant})
        self.grant(self._client.window)
        upstream.socket.rewrite = self.down

    def serves(self, target: Target) -> bool:
        return self.upstream.target == target and not self.retired

    def unanswered_above(self, last: int) -> list[Leg]:
        return [far for far in self.legs.values() if far.id > last and not far.exchange.status]

    def open(self, near: Leg) -> Leg:
        exchange, request = near.exchange, near.exchange.request
        self.last = stream = self.last + 2
        far = self.legs[stream] = near.other = Leg(
            self, stream, self.initial_window, self._first_grant, exchange, near, True, request.has_body
        )
        head = encode_origin(request.host, exchange.target.tls) + request.block.encoded
        self._write_headers(stream, head, not request.has_body)
        if near.window > far.granted:
            self.grant_stream(far, near.window)
        if request.original.size > SMALL_HEAD and not self.unproven:
            if not (exchange.chain.retries and exchange.repeatable):
                request.forget()
        return far

    def ping(self, payload: bytes) -> None:
        self.pings.append(payload)
        self.out.append(h2.frame(h2.PING, 0, 0, payload))

    # What it sends.

    def down(self, data: Bytes) -> bytes:
        client = self._client
        try:
            self.feed(data)
        except Refusal as refusal:
            self._owner.flow.finish(Cause.REFUSED, refusal=_bad_response(refusal.detail))
        while self._heads:
            client.send_headers(*self._heads.popitem(), 0)
        if self.out or self.has_more or client.blocked:
            self._owner.needs_attention = True
        return client.take_output()

    def on_headers(self, stream: int, block: Block, end: int) -> None:
        far = self.legs.get(stream) or self.find(stream)
        if not (far and (near := far.other)):
            return
        exchange, named = far.exchange, block.named
        exchange.heard = self.upstream.socket.active
        response = Http2Response(block, named, _STATUSES.get(named.get(b":status", b""), 0))
        if exchange.status:
            if not (far.receiving and end) or block.fault:
                return self.fault(far, "a response's trailers are malformed")
            if exchange.screen and not self._screen_trailers(near, exchange.screen, response):
                return
        elif not response.status or (end and response.status < 200):
            return self.fault(far, "a response's head is malformed or too large")
        elif verdict := exchange.on_response(response):
            return self._owner.abandon(exchange, verdict)
        elif exchange.screen:
            self._screened = True
            self.spent += exchange.screen.work * TURN // screen.TURN
            if exchange.status and not end:
                self._heads[near] = response.block.encoded
                return
        self._client.send_headers(near, response.block.encoded, end)
        if end:
            grpc = named.get(b"grpc-status", b"")
            exchange.grpc = int(grpc) if grpc.isdigit() and len(grpc) < 4 else None
            exchange.end()
            self.received_end(far)

    def on_data(self, far: Leg, data: bytes, end: int) -> None:
        exchange, near = far.exchange, far.other
        if not (exchange.status and near):
            return self.fault(far, "a response's body came ahead of its head")
        exchange.heard = self.upstream.socket.active
        if exchange.screen:
            return self._screen_data(near, exchange.screen, data, end)
        self._client.send_data(near, data, end)
        if end:
            exchange.end()

    def on_reset(self, far: Leg, code: int, fault: str | None) -> None:
        if not (near := far.other):
            return
        near.other, flow = None, self._owner.flow
        if fault:
            return self._withhold(near, _bad_response(fault))
        self._pass_screened(near, b"", 0)
        # curl 7.88 loses a response that shares its TLS record with the remote's reset.
        flow.write(flow.client, self._client.take_output())
        self._client.send_reset(near, code)
        self._owner.fail(far.exchange, Outcome(Result.RESET, f"the remote reset a stream, with code {code}"))

    def on_window(self) -> None:
        self._client.grant(self.window)

    def on_pong(self, payload: bytes) -> None:
        if payload in self.pings:
            self.pings.remove(payload)
            self._client.pong(payload)

    def on_settings(self) -> None:
        self._owner.on_settings(self)

    def on_settings_ack(self) -> None:
        if self.unproven:
            self.unproven = False
            self._owner.on_proof()

    def on_goaway(self, last: int, code: int, text: bytes) -> None:
        could_hold_a_key = self._screened and not _IS_WORD(text)
        self._owner.on_goaway(self, last, code, b"" if could_hold_a_key else text)

    # Responses that are searched for the alias's keys.

    def _screen_data(self, near: Leg, body: screen.BodyScreen, data: bytes, end: int, at: int = 0) -> None:
        if near.exchange.ended:  # between two turns
            return
        passed = []
        try:
            while at < len(data) and not self.unfinished:
                at, piece = body.feed(data, at, len(data), bool(end))
                passed.append(piece)
                self.spent += body.work * TURN // screen.TURN
                if at < len(data) and self.spent > TURN:
                    self.unfinished, end = partial(self._screen_data, near, body, data, end, at), 0
        except Refusal as refusal:
            return self._withhold(near, refusal.outcome)
        self._pass_screened(near, b"".join(passed) + (body.flush() if end else b""), end)
        if end:
            near.exchange.end()

    def _screen_trailers(self, near: Leg, body: screen.BodyScreen, trailers: Http2Response) -> bool:
        try:
            body.check(trailers.text)
        except Refusal as refusal:
            self._withhold(near, refusal.outcome)
            return False
        self._pass_screened(near, body.flush(), 0)
        return True

    def _pass_screened(self, near: Leg, data: bytes, end: int) -> None:
        if (head := self._heads.pop(near, None)) is not None:
            self._client.send_headers(near, head, 0)
        if data or end:
            self._client.send_data(near, data, end)

    def _withhold(self, near: Leg, outcome: Outcome) -> None:
        if self._heads.pop(near, None) is not None:
            near.exchange.take_back_status()
        self._owner.abandon(near.exchange, outcome)

    def release(self) -> None:
        super().release()
        del self._owner


def _bad_response(cause: str | None) -> Outcome:
    return Outcome(Result.BAD_HTTP, f"from the remote: {cause}", status=502)
