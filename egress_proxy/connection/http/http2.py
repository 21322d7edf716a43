"""An HTTP/2 client's connection. The ramp is its server, so a stream can wait, be answered, or go again."""

from collections.abc import Iterator
from time import monotonic
from typing import Any

from egress_proxy.connection.http.codec import http2_framing as h2
from egress_proxy.connection.http.codec.header_fields import Block
from egress_proxy.connection.http.codec.http2_heads import as_request
from egress_proxy.connection.http.codec.http2_streams import STREAM, Leg
from egress_proxy.connection.http.codec.syntax import bad_request
from egress_proxy.connection.http.exchange import Exchange, Reply, Retry
from egress_proxy.connection.http.held_body import HeldBody
from egress_proxy.connection.http.http2_client import WRONG_LENGTH, Http2Client
from egress_proxy.connection.http.http2_remote import Http2Remote
from egress_proxy.connection.http.session import UNPLANNED, Session, Verdict
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.pool import H2, NoHttp2
from egress_proxy.model.results import Outcome, Refusal, Result

MAX_TURNED_AWAY = 2  # new connections in a row that take no request; one may meet a reload

_NO_BODY = bad_request(WRONG_LENGTH).outcome
_REMOTE_LEFT = Outcome(Result.RESET, "the remote closed the connection", status=502)
_TURNED_AWAY = Outcome(Result.CONNECT_FAILED, "the remote ends each connection before its first request")
_TRY_HTTP1 = Outcome(Result.RESET, "a stream was refused, for the client to send again")


class Http2(Session[Exchange]):
    protocol = H2
    keeps_remote = False
    _current: Http2Remote | None = None  # the newest, to which the relay takes `_up`'s output
    _turned_away = 0

    def __init__(self, *arguments: Any, speaks_http1: bool, extended_connect: bool) -> None:
        """`speaks_http1`: the client offered that too. `extended_connect` is what it is told at first."""
        super().__init__(*arguments)
        self.client, self._speaks_http1 = Http2Client(self, extended_connect), speaks_http1
        self._remotes: list[Http2Remote] = []
        self.flow.client.rewrite, self.needs_attention = self._up, True

    # What the client sends.

    def _up(self, data: Bytes) -> bytes:
        client, remote = self.client, self._current
        try:
            client.feed(data)
        except Refusal as refusal:
            self._break_off(refusal.outcome)
        if client.out or client.has_more or (remote and remote.blocked):
            self.needs_attention = True
        return remote.take_output() if remote else b""

    def on_request(self, stream: int, block: Block, end: int) -> None:
        client, request = self.client, as_request(block, not end)
        if self.chain.stale:
            self._follow(request)
        self.record.requests += 1
        exchange = Exchange(self.chain, self, request, request.host, self._target, monotonic(), stream)
        near = client.legs[stream] = Leg(
            client, stream, client.initial_window, h2.WINDOW, exchange, None, not end, True, block.length
        )
        verdict = _NO_BODY if block.length and end else block.fault or exchange.judge(self.chain.on_request)
        remote = self._current
        if not verdict and exchange.target is self._ready_for and remote and len(remote.legs) < remote.limit:
            remote.open(near)
        elif stream > client.ceiling:  # it has crossed our GOAWAY
            client.refuse(exchange)
        else:
            client.hold(near)
            self._pending.append((exchange, verdict))

    def on_client_window(self) -> None:
        for remote in self._remotes:
            remote.grant(self.client.window)

    def on_client_ping(self, payload: bytes) -> None:
        """gRPC sizes its windows by the time that one takes, and finds dead remotes with them."""
        if self._current:
            self._current.ping(payload)
        else:
            self.client.pong(payload)

    # A request that could not leave at once.

    def _advance(self, exchange: Exchange, verdict: Verdict) -> None:
        super()._advance(exchange, verdict)
        if exchange.ended:
            self.client.take_unsent(exchange)

    def hold_body(self, exchange: Exchange) -> HeldBody:
        self.needs_attention = True
        self.flow.poller.due.append(self.flow.attend_soon)
        return self.client.hold_body(self.client.legs[exchange.stream])

    def _dispatch(self, exchange: Exchange) -> None:
        while not (remote := next((each for each in self._remotes if each.serves(exchange.target)), None)):
            if self._turned_away > MAX_TURNED_AWAY:
                self.wind_down()
                return self._reply(exchange, _TURNED_AWAY)
            if not self._find_remote(exchange):
                return
        self._ready_for = None
        if len(remote.legs) >= remote.limit:
            return remote.crowded.append(exchange)
        near, self._turned_away = self.client.legs[exchange.stream], 0
        self.client.send_unsent(near, remote.open(near), keep_copy=remote.unproven and not exchange.sent)
        usual = remote is self._current and not (remote.crowded or remote.unproven)
        if usual and self.client.ceiling == h2.LAST_STREAM:
            self._ready_for = exchange.target

    def _dial_failed(self, refusal: Refusal) -> Reply:
        return _TRY_HTTP1 if isinstance(refusal, NoHttp2) and self._speaks_http1 else refusal.outcome

    def _reply(self, exchange: Exchange, reply: Reply) -> None:
        client = self.client
        if not (reply.status or self._remotes or client.blocked or reply is _TRY_HTTP1):
            return self._break_off(reply)
        client.take_unsent(exchange)
        if reply is _TRY_HTTP1:  # which the pool now knows to give its next connection
            self.wind_down()
            client.refuse(exchange)
        else:
            client.reply(client.legs[exchange.stream], reply)

    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None:
        client = self.client
        if not (near := client.legs.get(exchange.stream)):
            return
        client.cut_loose(near)
        if isinstance(verdict, Retry):
            client.hold(near)
            self._pending.append((exchange, verdict))
        elif exchange.status:
            client.send_reset(near, h2.NO_ERROR if exchange.ended else h2.INTERNAL_ERROR)
            self.fail(exchange, verdict)
        else:
            client.reply(near, verdict)

    # Its remotes. There are several after an edit, a GOAWAY, or a retry at another host.

    def _adopt(self, upstream: Upstream) -> None:
        for each in self._remotes:
            if each.upstream.target not in self.chain.destination.targets:
                self._retire(each)
        self.flow.attach(upstream.socket)
        remote = self._current = Http2Remote(self, upstream)
        self._remotes.append(remote)
        self._ready_for = None
        self.flow.write(self.flow.client, remote.down(upstream.greeting))

    def on_proof(self) -> None:
        self.client.drop_copies()

    def on_settings(self, remote: Http2Remote) -> None:
        """The client gets the remote's limits, as it would have directly."""
        self._pool.habits(remote.upstream.target).extended_connect = remote.extended_connect
        self.client.announce(remote.limit, remote.extended_connect)

    def on_goaway(self, remote: Http2Remote, last: int, code: int, text: bytes) -> None:
        """The client is asked to move too. With the highest stream there is, that is only a first notice."""
        client, is_final = self.client, last < h2.LAST_STREAM
        unserved = {far.exchange.stream: far for far in remote.unanswered_above(last)}
        copied = all(far.exchange in client.copies for far in unserved.values())
        if remote.last < 0 or (remote.unproven and not last and copied):  # the client knows of no spare
            for far in unserved.values():
                remote.close(far)
                client.take_back(far.exchange)
                self._pending.append((far.exchange, None))
            return self._retire(remote)
        if code:
            self.failure = self.failure or Outcome(Result.RESET, f"the remote sent GOAWAY, with code {code}")
        if is_final:
            self._retire(remote)
        if remote is self._current:
            client.ceiling = min(client.ceiling, client.last) if is_final else client.ceiling
            while client.ceiling in unserved:  # some clients heed nothing that follows a GOAWAY
                client.ceiling = max(client.ceiling - 2, 0)
            client.out.append(h2.goaway(code, client.ceiling, text))
        for far in unserved.values():
            remote.close(far)
            client.refuse(far.exchange)

    def _retire(self, remote: Http2Remote) -> None:
        """It gets no new stream."""
        if remote.last < 0 and not remote.retired and (self._dialling or remote.crowded):
            self._turned_away += 1
        remote.retired, self._ready_for, self.needs_attention = True, None, True
        while remote.crowded:
            self._pending.append((remote.crowded.popleft(), None))

    def outlives(self, socket: Socket) -> bool:
        client = self.client
        if len(self._remotes) == 1 and not (client.unsent or client.blocked or client.draining):
            return False
        self._let_go(next(each for each in self._remotes if each.upstream.socket is socket), socket.aborted)
        return True

    def _let_go(self, remote: Http2Remote, reset: bool) -> None:
        client = self.client
        for near in [each for each in client.legs.values() if each.other and each.other.peer is remote]:
            self.abandon(near.exchange, _REMOTE_LEFT)
        for payload in remote.pings:
            client.pong(payload)
        client.grant(h2.WINDOW)
        self._retire(remote)
        self._close_remote(remote, reset)

    def _close_remote(self, remote: Http2Remote, reset: bool) -> None:
        self._detach(remote.upstream)
        self._remotes.remove(remote)
        self._current = self._remotes[-1] if self._remotes else None
        remote.release()
        self._pool.connector.close(remote.upstream, reset, close_notify=not (reset or self.flow.ending))

    # As the relay's Rewriter.

    def attend(self) -> None:
        flow, client, remotes = self.flow, self.client, self._remotes
        for remote in remotes.copy():
            while remote.crowded and len(remote.legs) < remote.limit:
                self._advance(remote.crowded.popleft(), None)
        while self._pending:
            self._advance(*self._pending.popleft())
        for remote in remotes.copy():
            self._attend_to(remote)
        output = client.take_output()
        if not (flow.remote and flow.remote.ended):  # or the client has been told that nothing more comes
            flow.write(flow.client, output)
        full = any(each.full for each in remotes)
        flow.client.has_more, flow.client.paused = client.has_more and not full, client.has_more or full
        busy = any(each.has_more or each.blocked for each in (client, *remotes))
        self.needs_attention = bool(busy or client.unsent or len(remotes) > 1)

    def _attend_to(self, remote: Http2Remote) -> None:
        flow, client, socket = self.flow, self.client, remote.upstream.socket
        done = remote.retired and not (remote.legs or remote.has_more) and len(self._remotes) > 1
        output = remote.take_output() + h2.goaway(h2.NO_ERROR, 0) * done
        socket.has_more, socket.paused = remote.has_more and not client.full, remote.has_more or client.full
        client.grant(remote.window)  # another remote's may be shut
        if flow.ending_held or not flow.client.ended:  # or it has been told that nothing more comes
            flow.write(socket, output)
        if done and remote in self._remotes:
            self._let_go(remote, reset=False)

    def wind_down(self) -> None:
        self.client.out.append(h2.goaway(h2.NO_ERROR, self.client.ceiling))
        self.needs_attention = True

    def has_sent(self, exchange: Exchange) -> bool:
        near = self.client.legs.get(exchange.stream)
        return bool(near and near.other and not near.receiving)

    def heard(self, exchange: Exchange) -> float:
        return exchange.heard

    def unfinished(self) -> Iterator[Exchange]:
        return (near.exchange for near in self.client.legs.values() if not near.exchange.ended)

    @property
    def waiting(self) -> bool:
        unsent = any(not each.ended for each in self.client.unsent)
        return unsent or self.client.has_more or any(each.blocked for each in self._remotes)

    @property
    def progress(self) -> Progress:
        statuses = [each.status for each in self.unfinished()]
        if any(statuses) or self.client.blocked or any(each.has_more for each in self._remotes):
            return Progress.RESPONDING
        if statuses or self.client.has_more:
            return Progress.AWAITING
        return Progress.IDLE if self.record.requests else Progress.UNUSED

    @property
    def held(self) -> int:
        client = self.client
        sent = [near.exchange for near in client.legs.values() if near.exchange not in client.unsent]
        heads = sum(STREAM + 2 * each.request.original.size for each in sent)
        screens = sum(each.screen.held for each in sent if each.screen)
        bodies = client.unsent_size + client.copied
        return heads + screens + bodies + sum(each.held for each in (client, *self._remotes))

    # Its end.

    def last_words(self, outcome: Outcome) -> bytes:
        client, clients_fault = self.client, outcome.error_code is not None
        if not (clients_fault or outcome.status or client.unsent or self.chain is UNPLANNED):
            return b""
        for near in [] if clients_fault else list(client.legs.values()):
            if not near.exchange.status and (outcome.status or not near.other):
                client.answer(near, client.draining.pop(near, outcome), last=True)
        code = outcome.error_code or h2.NO_ERROR
        return client.take_output() + h2.goaway(code, min(client.ceiling, client.last))

    def _release(self, reset: bool) -> None:
        for remote in self._remotes.copy():
            self._close_remote(remote, reset)
        self.client.release()
