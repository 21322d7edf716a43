"""One remote connection in HTTP/2: it opens the client's streams there, and passes their responses back."""

import re
from collections import deque
from functools import partial
from typing import Protocol

from egress_proxy.connection.http import screen
from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_blocks import Blocks
from egress_proxy.connection.http.codec.header_decoder import Decoder
from egress_proxy.connection.http.codec.http2_heads import Block, Http2Response, response_block
from egress_proxy.connection.http.codec.http2_peer import TURN, Peer
from egress_proxy.connection.http.codec.http2_streams import Leg
from egress_proxy.connection.http.exchange import Chain, Exchange, Reply, Retry
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.relay.ending import Cause
from egress_proxy.connection.relay.flow import Flow
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.model.results import Outcome, Refusal, Result

_IS_WORD = re.compile(rb"too_many_pings|graceful_stop|max_age|max_idle").fullmatch  # gRPC acts on these
_STATUSES = {b"%d" % status: status for status in range(100, 1000) if status != 101}


class Holder(Protocol):
    client: Peer
    flow: Flow
    chain: Chain
    failure: Outcome | None
    needs_attention: bool

    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None: ...
    def on_settings(self, remote: "Http2Remote") -> None: ...
    def on_goaway(self, remote: "Http2Remote", last: int, code: int, text: bytes) -> None: ...


class Http2Remote(Peer):
    last = -1

    def __init__(self, holder: Holder, upstream: Upstream) -> None:
        super().__init__(self, Blocks(Decoder(), response_block), self._response, self._response_data)
        self._holder, self._client, self.upstream = holder, holder.client, upstream
        self._first_grant = self._client.initial_window
        self._heads: dict[Leg, bytes] = {}  # of this turn's screened responses, which can still be withheld
        self._screened = holder.chain.screens
        self.pings: deque[bytes] = deque(maxlen=1024)  # the client's, unanswered
        self.out += h2.PREFACE, h2.settings({h2.ENABLE_PUSH: 0, h2.INITIAL_WINDOW_SIZE: self._first_grant})
        self.grant(self._client.window)
        self._client.grant(self.window)
        upstream.socket.rewrite = self.down

    def down(self, data: Bytes) -> bytes:
        client = self._client
        try:
            self.feed(data)
        except Refusal as refusal:
            outcome = Outcome(Result.BAD_HTTP, f"from the remote: {refusal.detail}", status=502)
            self._holder.flow.finish(Cause.REFUSED, refusal=outcome)
        while self._heads:
            client.send_headers(*self._heads.popitem(), 0)
        if self.out or self.has_more or client.blocked:
            self._holder.needs_attention = True
        return client.take_output()

    def open(self, near: Leg, head: bytes, has_body: bool) -> None:
        self.last = stream = self.last + 2
        self.write_headers(stream, head, 0 if has_body else h2.END_STREAM)
        if far := near.other:  # it has waited, and may have a body by now
            self.take_over(far)
            far.id, far.window, far.granted = stream, self.initial_window, self._first_grant
            self.legs[stream] = far
            self.flush(far)
        else:
            far = Leg(
                self, stream, self.initial_window, self._first_grant, near.exchange, near, True, has_body
            )
            self.legs[stream] = near.other = far
        if near.window > far.granted:
            self.grant_stream(far, near.window)

    def ping(self, payload: bytes) -> None:
        self.pings.append(payload)
        self.out.append(h2.frame(h2.PING, 0, 0, payload))

    def _response(self, _: Peer, stream: int, block: Block, end: int) -> None:
        if not (far := self.legs.get(stream) or self.check_was_opened(stream)) or not (near := far.other):
            return
        exchange: Exchange = far.exchange
        response = Http2Response(block, block.named, _STATUSES.get(block.named.get(b":status", b""), 0))
        if exchange.status:
            if not (far.receiving and end) or block.fault:
                return self.fault(far, "a response's trailers are malformed")
            if exchange.screen and not self._screen_trailers(near, exchange.screen, response):
                return
        elif not response.status or (end and response.status < 200):
            return self.fault(far, "a response's head is malformed or too large")
        elif verdict := exchange.on_response(response):
            return self._holder.abandon(exchange, verdict)
        elif exchange.screen:
            self._screened = True
            self.spent += exchange.screen.work * TURN // screen.TURN
            if exchange.status and not end:
                self._heads[near] = response.block.encoded
                return
        self._client.send_headers(near, response.block.encoded, end)
        if end:
            grpc = block.named.get(b"grpc-status", b"")
            exchange.grpc = int(grpc) if grpc.isdigit() and len(grpc) < 4 else None
            exchange.end()
            self.received_end(far)

    def _response_data(self, far: Leg, data: bytes, end: int) -> None:
        exchange, near = far.exchange, far.other
        if not (exchange.status and near):
            return self.fault(far, "a response's body came ahead of its head")
        if exchange.screen:
            return self._screen_data(near, exchange.screen, data, end)
        self._client.send_data(near, data, end)
        if end:
            exchange.end()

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
        self._holder.abandon(near.exchange, outcome)

    def on_reset(self, far: Leg, code: int, fault: str | None) -> None:
        holder, exchange = self._holder, far.exchange
        if not (near := far.other):
            return
        near.other = None
        if fault:
            return self._withhold(near, Outcome(Result.BAD_HTTP, f"from the remote: {fault}", status=502))
        self._pass_screened(near, b"", 0)
        # curl 7.88 loses a response that shares its TLS record with the remote's reset.
        holder.flow.write(holder.flow.client, self._client.take_output())
        self._client.send_reset(near, code)
        if not exchange.ended:
            holder.failure = holder.failure or Outcome(
                Result.RESET, f"the remote reset a stream, with code {code}"
            )
            exchange.end(Result.RESET)

    def on_control(self, _: Peer, kind: int, flags: int, payload: bytes) -> None:
        if kind == h2.WINDOW_UPDATE:
            self._client.grant(self.window)
        elif kind == h2.SETTINGS:
            self._holder.on_settings(self)
        elif kind == h2.GOAWAY:
            text = b"" if self._screened and not _IS_WORD(payload, 8) else payload[8:]  # it could hold a key
            last, code = int.from_bytes(payload[:4]) & h2.LAST_STREAM, int.from_bytes(payload[4:8])
            self._holder.on_goaway(self, last, code, text)
        elif not flags & h2.ACK:
            self.out.append(h2.frame(h2.PING, h2.ACK, 0, payload))
        elif payload in self.pings:
            self.pings.remove(payload)
            self._client.out.append(h2.frame(h2.PING, h2.ACK, 0, payload))

    def release(self) -> None:
        super().release()
        del self._holder
