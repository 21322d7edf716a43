"""An HTTP/1 client's connection. Each request keeps the remote of the one before, if that suits it.

The usual request leaves from `_request`. Any other pauses the client's stream, and `attend` takes it on
once those ahead of it have been answered.
"""

from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from egress_proxy.connection.http import reuse
from egress_proxy.connection.http.codec.http1_framing import ENDLESS, STRICT, Framing
from egress_proxy.connection.http.codec.http1_heads import Http1Request, Http1Response, parse_request
from egress_proxy.connection.http.codec.message import FieldNames
from egress_proxy.connection.http.codec.replies import answer_for, http1_reply
from egress_proxy.connection.http.codec.syntax import bad_request
from egress_proxy.connection.http.exchange import Reply, Retry
from egress_proxy.connection.http.held_body import HeldBody
from egress_proxy.connection.http.http1_remote import Http1Exchange, Http1Remote
from egress_proxy.connection.http.session import DRAIN_IDLE, MAX_DRAIN, UNPLANNED, Session
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.io.socket import Socket
from egress_proxy.connection.io.timers import Pending
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.connection.upstream.connect import Upstream
from egress_proxy.connection.upstream.pool import HTTP1
from egress_proxy.model.results import Outcome, Refusal, Result

MAX_PIPELINED = 1024  # unanswered requests, after which the next one waits

_KEEP_ALIVE = FieldNames([b"connection", b"keep-alive"])
_UNREADABLE = Http1Request(b"", 0, {}, b"", b"", None, b"1", b"")
_CLIENT_LEFT = Outcome(Result.RESET, "a request had no answer: the client closed first")


class Http1(Session[Http1Exchange]):
    protocol = HTTP1
    watching = False
    _remote: Http1Remote | None = None
    _current: Http1Exchange | None = None  # it has left `_pending`, and waits for a filter or a remote
    _winding_down = False  # each response asks the client to leave
    _closing = False  # the latest request is the last
    _finished = False  # the client has had its response, and our FIN
    _drainable = 0  # bytes of a refused body that are still worth reading
    _timer: Pending | None = None  # for `_on_silence`

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._requests = Framing(STRICT, self._request, None, self.flag)
        self.flow.client.rewrite = self._requests.feed

    def flag(self) -> None:
        self.needs_attention = True

    # A request and its response.

    def _request(self, head: bytes) -> bytes:
        if head[0] < 32 and not (head := head.lstrip(b"\r\n")):  # RFC 9112, 2.2
            return b""
        request = parse_request(head)
        if self.chain.stale:
            self._follow(request)
        self.record.requests += 1
        chain, remote = self.chain, self._remote
        exchange = Http1Exchange(chain, self, request, request.host, self._target, monotonic())
        verdict = exchange.judge(chain.on_request)
        if exchange.target is self._ready_for and remote and not verdict:
            if not (remote.asked and (chain.retries or len(remote.asked) >= MAX_PIPELINED)):
                return self._send(exchange, request, remote)
        self._pending.append((exchange, verdict))
        self._requests.paused = self.needs_attention = True  # its body waits too
        return b""

    def _send(self, exchange: Http1Exchange, request: Http1Request, remote: Http1Remote) -> bytes:
        remote.asked.append(exchange)
        if request.noted:
            self._heed_fields(exchange, request, remote)
        return request.text.replace(b"\0", request.host or b"")

    def _heed_fields(self, exchange: Http1Exchange, request: Http1Request, remote: Http1Remote) -> None:
        noted, requests = request.noted, self._requests
        if request.length:
            requests.expect_body(0 if exchange.body else request.length)
            requests.drops_trailer = exchange.credentials.has_name if exchange.credentials else None
            remote.spent = True  # if it does not read that, it will take it for the start of the next request
        if b"expect" in noted:
            exchange.awaits_100 = self.watching = True
            exchange.read_by_then = self.flow.client.received
        if request.upgrades:  # what follows is HTTP or not, depending on an answer that we do not have yet
            requests.paused = self.needs_attention = True
        if b"authorization" in noted or b"cookie" in noted:
            remote.upstream.owner = self._who.identity
            remote.spent |= b"authorization" in noted and bool(reuse.binds_identity(request.text))
        if noted.get(b"connection", b"keep-alive") != b"keep-alive" and exchange.chain.destination.pooled:
            if not remote.spent and reuse.drop_close(request):  # we close instead, and keep the remote
                self._closing = self.watching = requests.paused = self.needs_attention = True

    def on_head(self, exchange: Http1Exchange, response: Http1Response) -> None:
        requests, remote = self._requests, self._remote
        if response.status == 100:
            exchange.awaits_100 = False
        elif response.status == 101:
            if not (exchange.request.upgrades and requests.between_messages):
                raise bad_request("it switched protocols unasked")
            requests.body = ENDLESS
        elif response.status >= 200 and remote and len(remote.asked) <= 1 and not self._pending:
            # With no 100, the client may send its body or its next request, and we could not tell which.
            if exchange.awaits_100 and not requests.between_messages:
                self._closing = requests.dropping = requests.paused = self.needs_attention = True
            if self._closing or self._winding_down:
                response.drop(_KEEP_ALIVE)
                response.add(b"Connection", b"close")

    # Everything but the usual request.

    def attend(self) -> None:
        requests, remote = self._requests, self._remote
        if remote and (remote.framing.partial or remote.framing.error or remote.lost):
            self._check_remote(remote)
        while not (self._current or self.flow.ending):
            remote = self._remote
            if self._pending:
                if remote and not remote.at_rest:
                    break
                self._current, verdict = self._pending.popleft()
                self._advance(self._current, verdict)
            elif self._closing or not requests.paused or self._drainable or (remote and remote.holds_next):
                break
            else:
                requests.paused = False
                if requests.partial and (data := requests.resume()) and remote:
                    self.flow.write(remote.socket, data)
        if requests.error:
            self._check_request(requests.error.outcome)
        if self._closing and not (remote and (remote.asked or remote.answering)):
            self._finish()
        if requests.error or (requests.partial and requests.paused and requests.between_messages):
            self.flow.client.paused = self.needs_attention = True
        else:
            self.flow.client.paused, self.needs_attention = False, requests.paused

    def _check_remote(self, remote: Http1Remote) -> None:
        remote.check_excess()
        if error := remote.framing.error:
            ours = error.result is Result.CREDENTIAL_ECHOED
            detail = error.detail if ours else f"from the remote: {error.detail}"
            self._break_off(Outcome(error.result, detail, status=None if remote.mid_response else 502))
        elif remote.lost and self.waiting:
            self._let_go(remote)
        elif remote.lost:
            self._finish()

    def _check_request(self, fault: Outcome) -> None:
        """A bad request waits for the answers to those before it."""
        remote = self._remote
        if not self._requests.between_messages:  # in its body
            alone = remote and len(remote.asked) == 1 and not remote.answering
            self._break_off(fault if alone else Outcome(Result.BAD_HTTP, fault.detail))
        elif not (self.waiting or (remote and not remote.at_rest) or self.flow.ending):
            self.record.requests += 1
            self._current = Http1Exchange(self.chain, self, _UNREADABLE, None, self._target, monotonic())
            self._break_off(fault)

    def hold_body(self, exchange: Http1Exchange) -> HeldBody:
        requests, client = self._requests, self.flow.client
        body = HeldBody(client, exchange.request.length)
        if not body.too_long:
            if b"expect" in exchange.request.noted:
                self.flow.write(client, b"HTTP/1.1 100 Continue\r\n\r\n")
            early, requests.partial = requests.partial, bytearray()
            requests.expect_body(exchange.request.length)
            requests.drops_trailer = bool  # all, since they could contradict the head
            exchange.body, client.rewrite = body, partial(body.take_http1, requests)
            body.take_http1(requests, bytes(early))
            client.poller.due.append(self.flow.attend_soon)
        return body

    def _finish(self) -> None:
        """A body that the client is sending still goes on, and whatever follows that is dropped."""
        requests, client = self._requests, self.flow.client
        self._finished = self._closing = True
        if requests.between_messages:
            requests.paused, requests.dropping = False, True
        else:
            requests.paused = True
        if not client.owes_fin:
            self.flow.hang_up(client, close_notify=True, fin=True)

    # Its remote.

    def _dispatch(self, exchange: Http1Exchange) -> None:
        if exchange.sent and not self.flow.client.is_open():
            return self._break_off(_CLIENT_LEFT)
        if self._remote and (self._remote.lost or self._remote.upstream.target != exchange.target):
            self._let_go(self._remote)
        if not self._remote:
            may_be_used = exchange.chain.destination.pooled and not exchange.sent and exchange.repeatable
            if not self._find_remote(exchange, may_be_used):
                return
        remote = self._remote
        assert remote
        self._current, self._ready_for = None, exchange.target
        if exchange.chain.screens:
            remote.start_screening()
        if remote.unproven_since:
            self._timer = self.flow.poller.timers.start(reuse.SILENCE, self._on_silence)
        data = self._send(exchange, exchange.request, remote)
        if exchange.body:
            data += exchange.body.wire
            exchange.body, self.flow.client.rewrite = None, self._requests.feed
        elif exchange.request.length:
            data += self._requests.resume()
        self.flow.write(remote.socket, data)

    def _adopt(self, upstream: Upstream) -> None:
        self.flow.attach(upstream.socket)
        self._remote = Http1Remote(self, upstream)

    def _let_go(self, remote: Http1Remote, reset: bool = False) -> None:
        upstream, where = remote.upstream, self.chain.destination
        if remote.unproven_since:
            self._stop_timer()
            self._pool.distrust(upstream.target, remote.unproven_since)
        reusable = remote.socket.untroubled and self.keeps_remote and upstream.target in where.targets
        self._detach(upstream)
        self._remote = None
        remote.release()
        if reusable:
            self._pool.give_back(where, self._who, upstream, reuse.stated_timeout(remote.head))
        else:  # a reset keeps the kernel from delivering later what the remote has not acknowledged yet
            reset = reset or remote.socket.aborted
            self._pool.connector.close(upstream, reset, close_notify=not (reset or self.flow.ending))

    def on_proof(self) -> None:
        self._stop_timer()
        self._remotes_given[self.record.alias or "", True] += 1

    def _on_silence(self) -> None:
        """Of a refused upload. Or of a used connection, whose remote may have gone without closing it."""
        if self._drainable:
            self.flow.close()
        elif (remote := self._remote) and remote.asked:
            self._pool.distrust(remote.upstream.target, remote.unproven_since)
            if not remote.socket.is_acknowledged():
                remote.socket.aborted = True
                self.abandon(remote.asked[0], Retry())
                self.flow.attend_soon()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.pop(self._on_silence, None)
            self._timer = None

    def abandon(self, exchange: Http1Exchange, verdict: Reply | Retry) -> None:
        if not isinstance(verdict, Retry):
            self._break_off(verdict)
        elif (remote := self._remote) and not exchange.ended:
            remote.asked.clear()  # nothing was pipelined behind it
            remote.lose()
            exchange.sent, self._closing = True, False
            self._pending.appendleft((exchange, verdict))

    def outlives(self, socket: Socket) -> bool:
        remote = self._remote
        assert remote
        if remote.unproven_since and not self.flow.client.ended:
            remote.disprove()
        if self.waiting and not (remote.asked or remote.answering):
            self._let_go(remote)
            return True
        if remote.screen and remote.screen.body and self.progress is Progress.UNFRAMED:
            self.flow.write(self.flow.client, remote.screen.body.flush())
        return False

    # The ramp's own answers.

    def _reply(self, exchange: Http1Exchange, reply: Reply) -> None:
        """The connection stays open if the client wants that, and its next request can be found."""
        request, answer = exchange.request, answer_for(reply)
        closes = request.minor == b"0" or reuse.says_close(request.original) or self._winding_down
        may_keep_body = b"expect" in request.noted and not exchange.body
        unsure = (
            request.upgrades or may_keep_body or (reply.result is Result.BAD_HTTP and reply.status != 413)
        )
        if closes or unsure or request.length > MAX_DRAIN or not (answer and reply.status):
            return self._break_off(reply)
        self.flow.write(self.flow.client, http1_reply(answer, close=False, to_head=request.method == b"HEAD"))
        self.fail(exchange, reply, answer.status)
        self._current = None
        if request.length and not exchange.body:
            self._requests.expect_body(request.length)
            self._requests.resume()
        if request.length:
            self._drainable, self.flow.client.rewrite = MAX_DRAIN, self._drain
            self._drain(b"")

    def _drain(self, data: Bytes) -> bytes:
        """Reads a refused request's body. The next request is held back."""
        requests = self._requests
        requests.feed(data)
        self._drainable -= len(data)
        self._stop_timer()
        if requests.between_messages:
            self._drainable, self.flow.client.rewrite = 0, requests.feed
        elif self._drainable <= 0:
            self.flow.close()
        else:
            self._timer = self.flow.poller.timers.start(DRAIN_IDLE, self._on_silence)
        return b""

    def last_words(self, outcome: Outcome) -> bytes:
        """None lands inside a response. A request that has left gets none unless `outcome` has a status."""
        remote, exchange, answer = self._remote, next(self.unfinished(), None), answer_for(outcome)
        if not answer or (remote and (remote.mid_response or not (remote.at_rest or outcome.status))):
            return b""
        if not exchange:
            return http1_reply(answer) if self.chain is UNPLANNED else b""
        if exchange.status:
            exchange.take_back_status()
        exchange.end(outcome.result, answer.status)
        return http1_reply(answer, to_head=exchange.request.method == b"HEAD")

    # What the relay and the connection ask of it.

    def wind_down(self) -> None:
        self._winding_down = self.watching = True

    def recheck_upgrade(self) -> None:
        """Another protocol lasts for as long as the request that began it would pass. Raises Refusal."""
        for exchange in self.unfinished():
            if exchange.request.upgrades and self._replanned(exchange):
                again = Http1Exchange(self.chain, self, exchange.request, exchange.host, self._target, 0.0)
                verdict = again.judge_again(self.chain)
                if isinstance(verdict, Outcome) and verdict.result is Result.DENIED:
                    raise Refusal(Result.DENIED, verdict.detail or "")

    def has_sent(self, exchange: Http1Exchange) -> bool:
        remote = self._remote
        if not (remote and remote.asked and remote.asked[0] is exchange) or remote.answering:
            return False
        waits = exchange.awaits_100 and exchange.read_by_then == self.flow.client.received
        return len(remote.asked) > 1 or waits or self._requests.between_messages

    def heard(self, exchange: Http1Exchange) -> float:
        return self.flow.last_heard(self._remote.socket) if self._remote else monotonic()

    def unfinished(self) -> Iterator[Http1Exchange]:
        if remote := self._remote:
            if remote.answering:
                yield remote.answering
            yield from remote.asked
        if self._current:
            yield self._current
        for exchange, _ in self._pending:
            yield exchange

    @property
    def waiting(self) -> bool:
        return bool(self._current or self._pending)

    @property
    def keeps_remote(self) -> bool:
        """One that was sent any body is spent, so it cannot be in the middle of a request."""
        if self.chain.destination.pooled and self._remote:
            return self._remote.reusable
        return False

    @property
    def progress(self) -> Progress:
        requests = self._requests
        if self._finished:
            return Progress.IDLE if requests.dropping else Progress.UPLOADING
        if self._remote and (progress := self._remote.progress):
            return progress
        if not requests.between_messages:
            return Progress.UPLOADING
        if self._current or self._pending or requests.partial.strip():
            return Progress.AWAITING
        return Progress.IDLE if self.record.requests else Progress.UNUSED

    @property
    def held(self) -> int:
        body = len(self._current.body.wire) if self._current and self._current.body else 0
        return body + len(self._requests.partial) + (self._remote.held if self._remote else 0)

    def _release(self, reset: bool) -> None:
        if self._remote:
            self._let_go(self._remote, reset)
        self._stop_timer()
        self._requests.release()
        self._current = None
