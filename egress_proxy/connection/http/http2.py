"""An HTTP/2 client's connection. The ramp is its server, so a stream can wait, be answered, or go again."""

from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any, cast

from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_blocks import Blocks
from egress_proxy.connection.http.codec.http2_heads import (
    Block,
    Http2Request,
    are_trailers,
    as_request,
    encode_origin,
    request_block,
    request_decoder,
    without,
)
from egress_proxy.connection.http.codec.http2_peer import FIRST_LIMIT, Peer
from egress_proxy.connection.http.codec.http2_streams import Leg
from egress_proxy.connection.http.codec.replies import answer_for, http2_reply
from egress_proxy.connection.http.codec.syntax import MAX_HEAD
from egress_proxy.connection.http.exchange import Exchange, Reply, Retry
from egress_proxy.connection.http.http2_remote import Http2Remote
from egress_proxy.connection.http.session import DRAIN_IDLE, MAX_DRAIN, UNPLANNED, Session
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.pool import H2, NoHttp2
from egress_proxy.model.results import Outcome, Refusal, Result
from egress_proxy.model.routing.target import Target

MAX_WAITING = 128  # streams that have no remote yet, after which the client is not read
MAX_QUEUED = 16 << 20  # bytes for one peer, which only one that takes back its windows can make us hold
SMALL_HEAD = 2 << 10  # bytes; a larger one is forgotten once it has left
STREAM = 1 << 10  # bytes of an exchange and its legs

_UNSERVED = Outcome(Result.RESET, "a stream was refused, for the client to send again")


class Http2(Session):
    protocol = H2
    _current: Http2Remote | None = None  # the one that the relay takes `_up`'s output to
    _ceiling = h2.LAST_STREAM  # from our GOAWAY
    _timer: Pending | None = None

    def __init__(self, *arguments: Any, speaks_http1: bool, extended_connect: bool) -> None:
        """`speaks_http1`: the client offered that too. `extended_connect` is what it is told at first."""
        super().__init__(*arguments)
        self._speaks_http1 = speaks_http1
        client = self.client = Peer(
            self, Blocks(request_decoder(), request_block), self._request, self._request_data
        )
        client.preface, self.flow.client.rewrite, self.needs_attention = h2.PREFACE, self._up, True
        self._told = {
            h2.MAX_CONCURRENT_STREAMS: FIRST_LIMIT,
            h2.ENABLE_CONNECT_PROTOCOL: int(extended_connect),
        }
        client.out.append(h2.settings(self._told | {h2.MAX_HEADER_LIST_SIZE: MAX_HEAD}))
        self._remotes: dict[Socket, Http2Remote] = {}
        self._accepting: dict[Target, Http2Remote] = {}  # those that take new streams
        self._unsent: dict[Exchange, None] = {}
        self._crowded: deque[Exchange] = deque()  # those of them whose remote is at its limit of streams
        self._deferred: dict[Leg, Reply] = {}  # our answers that wait for their request's end

    def _up(self, data: Bytes) -> bytes:
        client = self.client
        try:
            client.feed(data)
        except Refusal as refusal:
            self._break_off(refusal.outcome)
        remote = self._current
        if client.out or client.has_more or (remote and remote.blocked):
            self.needs_attention = True
        return remote.take_output() if remote else b""

    def _request(self, client: Peer, stream: int, block: Block, end: int) -> None:
        if stream <= client.last or not stream & 1:
            return self._trailers(stream, block, end)
        client.last, request = stream, as_request(block, not end)
        if self.chain.stale:
            self._follow(request)
        self.record.requests += 1
        exchange = Exchange(self.chain, self, request, request.host, self._target, monotonic(), stream)
        near = client.legs[stream] = Leg(
            client, stream, client.initial_window, h2.WINDOW, exchange, None, not end
        )
        verdict = block.fault or exchange.judge(self.chain.on_request)
        if b"content-length" in block.named and not block.fault:
            near.expected = int(block.named[b"content-length"])
            if end and near.expected:
                return client.fault(near, "a request's body is not as long as it says")
        remote = self._current
        if not verdict and exchange.target is self._ready_for and remote and len(remote.legs) < remote.limit:
            return self._send(exchange, near, remote)
        if stream > self._ceiling:  # it crossed our GOAWAY, which tells the client to send it again
            exchange.end(Result.RESET)
            return client.close(near)
        self._hold(exchange, near)
        self._pending.append((exchange, verdict))

    def _hold(self, exchange: Exchange, near: Leg) -> None:
        near.other = Leg(self.client, 0, -1, 0, exchange, near, True, exchange.request.has_body)
        self._unsent[exchange], self.needs_attention = None, True

    def _send(self, exchange: Exchange, near: Leg, remote: Http2Remote) -> None:
        request = cast(Http2Request, exchange.request)
        head = encode_origin(request.host, exchange.target.tls) + request.block.encoded
        remote.open(near, head, request.has_body)
        if request.original.size > SMALL_HEAD and not (exchange.chain.retries and exchange.repeatable):
            request.forget()

    def _request_data(self, near: Leg, data: bytes, end: int) -> None:
        if near.expected is not None:
            near.expected -= len(data)
            if near.expected < 0 or (end and near.expected):
                return self.client.fault(near, "a request's body is not as long as it says")
        if (far := near.other) and far.sending:
            far.peer.send_data(far, data, end)
        elif near in self._deferred:
            self._drain(near, end)

    def _trailers(self, stream: int, block: Block, end: int) -> None:
        client = self.client
        if not (near := client.legs.get(stream) or client.check_was_opened(stream)):
            return
        if not near.receiving:
            return client.fault(near, "a header block came past a stream's end", h2.STREAM_CLOSED)
        if not end or near.expected or not are_trailers(block):
            return client.fault(near, "a request's trailers are malformed")
        if (far := near.other) and far.sending:
            credentials = near.exchange.credentials
            far.peer.send_headers(far, (without(block, credentials) if credentials else block).encoded, end)
        elif near in self._deferred:
            self._drain(near, end)
        client.received_end(near)

    def on_reset(self, near: Leg, code: int, fault: str | None) -> None:
        self._deferred.pop(near, None)
        self._cut_loose(near, code if code and not fault else h2.CANCEL)
        if fault:
            self._fail(near.exchange, Outcome(Result.BAD_HTTP, fault))
        near.exchange.end(Result.RESET)  # a client may cancel what it likes

    def _cut_loose(self, near: Leg, code: int = h2.CANCEL) -> None:
        self._unsent.pop(near.exchange, None)
        if far := near.other:
            far.peer.cancel(far, code)
        near.other, self.needs_attention = None, True

    def on_control(self, client: Peer, kind: int, flags: int, payload: bytes) -> None:
        if kind == h2.WINDOW_UPDATE:
            for remote in self._remotes.values():
                remote.grant(client.window)
        elif kind == h2.PING and not flags & h2.ACK:
            if self._current:  # gRPC sizes its windows by the time that this takes, and finds dead remotes
                self._current.ping(payload)
            else:
                client.out.append(h2.frame(h2.PING, h2.ACK, 0, payload))

    # Its remotes.

    def _dispatch(self, exchange: Exchange) -> None:
        if exchange.target in self._accepting or self._find_remote(exchange):
            remote = self._accepting[exchange.target]
            if len(remote.legs) >= remote.limit or self._crowded:
                return self._crowded.append(exchange)
            self._leave(exchange, remote)

    def _leave(self, exchange: Exchange, remote: Http2Remote) -> None:
        del self._unsent[exchange]
        self._send(exchange, self.client.legs[exchange.stream], remote)
        if remote is self._current and not self._crowded and self._ceiling == h2.LAST_STREAM:
            self._ready_for = exchange.target

    def _admit_crowded(self) -> None:
        crowded, self._ready_for = self._crowded, None
        while crowded:
            remote = self._accepting.get((exchange := crowded[0]).target)
            if exchange.ended or not remote:
                self._pending.append((crowded.popleft(), None))
            elif len(remote.legs) < remote.limit:
                self._leave(crowded.popleft(), remote)
            elif remote.greeted and len(crowded) >= MAX_WAITING:  # the client has ignored the limit
                self.refuse_stream(crowded.pop())
            else:
                break

    def _adopt(self, upstream: Upstream) -> None:
        self.flow.attach(upstream.socket)
        remote = self._current = self._remotes[upstream.socket] = Http2Remote(self, upstream)
        wanted = self.chain.destination.targets
        self._accepting = {key: each for key, each in self._accepting.items() if key in wanted}
        self._accepting[upstream.target], self._ready_for = remote, None
        self.flow.write(self.flow.client, remote.down(upstream.greeting))

    def _dial_failed(self, refusal: Refusal) -> Reply:
        return _UNSERVED if isinstance(refusal, NoHttp2) and self._speaks_http1 else refusal.outcome

    def on_settings(self, remote: Http2Remote) -> None:
        """The client gets the remote's limits, as it would have directly."""
        self._pool.habits(remote.upstream.target).extended_connect = remote.extended_connect
        offered = self._told[h2.ENABLE_CONNECT_PROTOCOL] | remote.extended_connect  # it cannot be taken back
        settings = {h2.MAX_CONCURRENT_STREAMS: remote.limit, h2.ENABLE_CONNECT_PROTOCOL: offered}
        if settings != self._told:
            self.client.out.append(h2.settings(settings))
            self._told = settings

    def on_goaway(self, remote: Http2Remote, last: int, code: int, text: bytes) -> None:
        """The client is asked to move too. With the highest stream there is, that is only a first notice."""
        if code:
            self.failure = self.failure or Outcome(Result.RESET, f"the remote sent GOAWAY, with code {code}")
        if self._accepting.get(remote.upstream.target) is remote:
            if last < h2.LAST_STREAM:
                del self._accepting[remote.upstream.target]
                self._ceiling, self._ready_for = min(self._ceiling, self.client.last), None
            self.client.out.append(h2.goaway(code, self._ceiling, text))
        for far in [leg for leg in remote.legs.values() if leg.id > last]:
            remote.close(far)
            self.refuse_stream(far.exchange)

    def outlives(self, socket: Socket) -> bool:
        if len(self._remotes) == 1 and not (self._unsent or self.client.blocked or self._deferred):
            return False
        self._let_go(self._remotes[socket], reset=socket.aborted)
        return True

    def _let_go(self, remote: Http2Remote, reset: bool = False) -> None:
        for far in list(remote.legs.values()):
            self.abandon(far.exchange, Outcome(Result.RESET, "the remote closed the connection", status=502))
        self.client.out += [h2.frame(h2.PING, h2.ACK, 0, payload) for payload in remote.pings]
        self.client.grant(h2.WINDOW)
        self._forget(remote, reset)
        self._accepting = {key: each for key, each in self._accepting.items() if each is not remote}
        self._current, self.needs_attention = self._remotes.get(cast(Socket, self.flow.remote)), True

    def _forget(self, remote: Http2Remote, reset: bool) -> None:
        self._detach(remote.upstream)
        del self._remotes[remote.upstream.socket]
        remote.release()
        self._pool.connector.close(remote.upstream, reset, close_notify=not (reset or self.flow.ending))

    # The ramp's own answers.

    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None:
        if not (near := self.client.legs.get(exchange.stream)):
            return
        self._cut_loose(near)
        if isinstance(verdict, Retry):
            self._hold(exchange, near)
            self._pending.append((exchange, verdict))
        elif exchange.status:
            self.client.send_reset(near, h2.NO_ERROR if exchange.ended else h2.INTERNAL_ERROR)
            self._fail(exchange, verdict)
        else:
            self._reply(exchange, verdict)

    def refuse_stream(self, exchange: Exchange) -> None:
        """No remote has acted on it."""
        if near := self.client.legs.get(exchange.stream):
            self._cut_loose(near)
            self.client.cancel(near, h2.REFUSED_STREAM)
        exchange.end(Result.RESET)

    def _reply(self, exchange: Exchange, reply: Reply) -> None:
        if reply is _UNSERVED:  # on a new connection it will be given HTTP/1
            self.wind_down()
            return self.refuse_stream(exchange)
        if not (reply.status or self._remotes):
            return self._break_off(reply)
        self._cut_loose(near := self.client.legs[exchange.stream])
        # curl 7.88 loses a response that comes with a reset, and hangs after an early one without.
        if (
            near.receiving
            and 0 < (near.expected or 0) <= MAX_DRAIN
            and b"expect" not in exchange.request.noted
        ):
            self._deferred[near] = reply
            self._drain(near, 0)
        else:
            self._answer(near, reply)

    def _drain(self, near: Leg, end: int) -> None:
        self._stop_timer()
        if end:
            near.receiving = False
            self._answer(near, self._deferred.pop(near))
        self.client.grant_stream(near, 4 * h2.WINDOW)
        if self._deferred:
            self._timer = self.flow.poller.timers.start(DRAIN_IDLE, self._stop_draining)

    def _stop_draining(self) -> None:
        while self._deferred:
            self._answer(*self._deferred.popitem())
        self.needs_attention = True
        self.flow.attend_soon()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.pop(self._stop_draining, None)

    def _answer(self, near: Leg, reply: Reply) -> None:
        client, exchange = self.client, near.exchange
        if not (answer := answer_for(reply)):
            self._fail(exchange, reply)
            return client.cancel(near, h2.INTERNAL_ERROR)
        head, exchange.grpc = http2_reply(answer, exchange.request.noted.get(b"content-type", b""))
        bare = exchange.grpc is not None or exchange.request.method == b"HEAD"
        client.send_headers(near, head, h2.END_STREAM if bare else 0)
        if not bare:
            client.send_data(near, answer.body, h2.END_STREAM)
        if near.receiving:  # the rest of its body is not wanted (RFC 9113, 8.1)
            client.send_reset(near, h2.NO_ERROR)
        self._fail(exchange, reply, answer.status)

    def last_words(self, outcome: Outcome) -> bytes:
        client, clients_fault = self.client, outcome.error_code is not None
        if not (clients_fault or outcome.status or self._unsent or self.chain is UNPLANNED):
            return b""
        for near in [] if clients_fault else list(client.legs.values()):
            if not near.exchange.status and (outcome.status or near.exchange in self._unsent):
                near.receiving = False  # the GOAWAY says enough
                self._answer(near, self._deferred.pop(near, outcome))
        code = outcome.error_code or h2.NO_ERROR
        return client.take_output() + h2.goaway(code, min(self._ceiling, client.last))

    # As the relay's Rewriter.

    def attend(self) -> None:
        flow, client = self.flow, self.client
        while self._pending or self._crowded:
            while self._pending:
                self._advance(*self._pending.popleft())
            self._admit_crowded()
            if not self._pending:
                break
        for socket, remote in list(self._remotes.items()):
            if not remote.legs and len(self._remotes) > 1 and remote not in self._accepting.values():
                flow.write(socket, remote.take_output() + h2.goaway(h2.NO_ERROR, 0))
                self._let_go(remote)
                continue
            socket.has_more = remote.has_more and client.queued <= MAX_QUEUED
            socket.paused = remote.has_more or client.queued > MAX_QUEUED
            flow.write(socket, remote.take_output())
        flow.write(flow.client, client.take_output())
        remotes = self._remotes.values()
        full = len(self._unsent) > MAX_WAITING or any(each.queued > MAX_QUEUED for each in remotes)
        flow.client.has_more, flow.client.paused = client.has_more and not full, client.has_more or full
        busy = any(each.has_more or each.blocked for each in (client, *remotes))
        self.needs_attention = bool(busy or self._unsent or len(remotes) > 1)

    def wind_down(self) -> None:
        self.client.out.append(h2.goaway(h2.NO_ERROR, self._ceiling))
        self.needs_attention = True

    def unfinished(self) -> Iterator[Exchange]:
        return (leg.exchange for leg in self.client.legs.values() if not leg.exchange.ended)

    @property
    def waiting(self) -> bool:
        return bool(
            self._unsent or self.client.has_more or any(each.blocked for each in self._remotes.values())
        )

    @property
    def keeps_remote(self) -> bool:
        return False

    @property
    def progress(self) -> Progress:
        statuses = [each.status for each in self.unfinished()]
        if any(statuses) or any(each.has_more for each in self._remotes.values()):
            return Progress.RESPONDING
        if statuses or self.client.has_more:
            return Progress.AWAITING
        return Progress.IDLE if self.record.requests else Progress.UNUSED

    @property
    def held(self) -> int:
        exchanges = [leg.exchange for leg in self.client.legs.values()]
        streams = sum(
            STREAM + 2 * each.request.original.size + (each.screen.held if each.screen else 0)
            for each in exchanges
        )
        return streams + sum(each.held for each in (self.client, *self._remotes.values()))

    def _release(self, reset: bool) -> None:
        for remote in list(self._remotes.values()):
            self._forget(remote, reset)
        self._stop_timer()
        self.client.release()
        self._current = None
        for held in self._accepting, self._unsent, self._crowded, self._deferred:
            held.clear()
