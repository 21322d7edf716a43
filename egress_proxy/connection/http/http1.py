"""An HTTP/1 client's connection. Each request keeps the remote of the one before, if that suits it."""

from collections.abc import Iterator
from time import monotonic
from typing import Any, cast

from egress_proxy.connection.http import reuse
from egress_proxy.connection.http.codec.http1_framing import CHUNKED, ENDLESS, STRICT, Framing
from egress_proxy.connection.http.codec.http1_heads import Http1Request, Http1Response, parse_request
from egress_proxy.connection.http.codec.message import FieldNames
from egress_proxy.connection.http.codec.replies import answer_for, http1_reply
from egress_proxy.connection.http.codec.syntax import bad_request
from egress_proxy.connection.http.exchange import Exchange, Reply, Retry
from egress_proxy.connection.http.http1_remote import Http1Remote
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


class Http1(Session):
    protocol = HTTP1
    watching = False  # one of the next three is set
    _expecting: Exchange | None = None  # it waits for a 100 before it sends its body
    _winding_down = False
    closing = False  # the response to the latest request is the last
    _last: Exchange | None = None  # whose response is that one
    _finished = False  # the client has had it, and has been told so
    _remote: Http1Remote | None = None
    _current: Exchange | None = None  # it has left `_pending`, and waits for a filter or a remote
    _drainable = 0  # bytes of a refused body that are still worth reading
    _timer: Pending | None = None  # for the silence of a used connection, or of a refused upload
    _sent_at = 0.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._requests = Framing(STRICT, self._request, None, self._flag)
        self.flow.client.rewrite = self._requests.feed

    def _flag(self) -> None:
        self.needs_attention = True

    def _request(self, head: bytes) -> bytes:
        if head[0] < 32 and not (head := head.lstrip(b"\r\n")):  # RFC 9112, 2.2
            return b""
        request = parse_request(head)
        if self.chain.stale:
            self._follow(request)
        self.record.requests += 1
        chain, remote = self.chain, self._remote
        exchange = Exchange(chain, self, request, request.host, self._target, monotonic())
        verdict = exchange.judge(chain.on_request)
        if not verdict and exchange.target is self._ready_for and remote:
            if not (remote.asked and (chain.retries or len(remote.asked) >= MAX_PIPELINED)):
                return self._send(exchange, request, remote)
        self._pending.append((exchange, verdict))
        self._requests.paused = self.needs_attention = True  # its body waits too
        return b""

    def _send(self, exchange: Exchange, request: Http1Request, remote: Http1Remote) -> bytes:
        remote.asked.append(exchange)
        if request.noted:
            self._note(exchange, request, remote)
        return request.text.replace(b"\0", request.host or b"")

    def _note(self, exchange: Exchange, request: Http1Request, remote: Http1Remote) -> None:
        noted = request.noted
        if request.length:
            self._expect_body(request)
            self._requests.drops_trailer = exchange.credentials.has_name if exchange.credentials else None
            remote.spent = True  # if it does not read that, it will take it for the start of the next request
        if b"expect" in noted:
            self._expecting, self.watching = exchange, True
        if request.upgrades:  # what follows is HTTP or not, depending on an answer that we do not have yet
            self._requests.paused = self.needs_attention = True
        if b"authorization" in noted or b"cookie" in noted:
            remote.upstream.owner = self._who.identity
            remote.spent |= b"authorization" in noted and bool(reuse.binds_identity(request.text))
        if noted.get(b"connection", b"keep-alive") != b"keep-alive" and exchange.chain.destination.pooled:
            if (
                request.minor == b"1"
                and not (request.upgrades or remote.spent)
                and reuse.says_close(request.text)
            ):
                reuse.drop_close(request)
                self.closing = self.watching = self._requests.paused = self.needs_attention = True

    def _expect_body(self, request: Http1Request) -> None:
        if request.length == CHUNKED:
            self._requests.expect_chunks()
        else:
            self._requests.body = request.length

    def on_head(self, exchange: Exchange, response: Http1Response) -> None:
        """Of a 1xx; or of any response, while `watching`."""
        requests, expecting = self._requests, self._expecting is exchange
        if expecting and response.status not in (102, 103):
            self._expecting, self.watching = None, self._winding_down or self.closing
        if response.status == 101:
            if not (cast(Http1Request, exchange.request).upgrades and requests.between_messages):
                raise bad_request("it switched protocols unasked")
            requests.body = ENDLESS
        elif response.status >= 200 and self._remote and len(self._remote.asked) <= 1 and not self._pending:
            # With no 100, the client may send its body or its next request, and we could not tell which.
            if expecting and not requests.between_messages:
                requests.dropping = self.closing = True
            if self.closing:
                self._last, self.needs_attention = exchange, True
            if self.closing or self._winding_down:
                response.edit(_KEEP_ALIVE, lambda *_: None)
                response.add(b"Connection", b"close")

    # Its remote.

    def _dispatch(self, exchange: Exchange) -> None:
        client = self.flow.client
        if exchange.sent and not client.is_open():
            return self._break_off(_CLIENT_LEFT)
        if self._remote and (self._remote.lost or self._remote.upstream.target != exchange.target):
            self._let_go(self._remote)
        if not (self._remote or self._find_remote(exchange, not exchange.sent and exchange.repeatable)):
            return
        remote, self._current, self._ready_for = cast(Http1Remote, self._remote), None, exchange.target
        if exchange.chain.screens:
            remote.start_screening()
        if remote.unproven:
            self._sent_at, self._timer = (
                monotonic(),
                client.poller.timers.start(reuse.SILENCE, self._on_silence),
            )
        self.flow.write(remote.socket, self._send(exchange, cast(Http1Request, exchange.request), remote))

    def _adopt(self, upstream: Upstream) -> None:
        self.flow.attach(upstream.socket)
        self._remote = Http1Remote(self, upstream)

    def _let_go(self, remote: Http1Remote, reset: bool = False) -> None:
        upstream, where = remote.upstream, self.chain.destination
        if remote.unproven and self._sent_at:
            self._pool.distrust(upstream.target, self._sent_at)
        reusable = self.keeps_remote and remote.socket.untroubled and upstream.target in where.targets
        self._stop_timer()
        self._detach(upstream)
        self._remote, self._sent_at = None, 0.0
        remote.release()
        if reusable:
            upstream.idle_timeout = (
                reuse.stated_timeout(remote.head) if remote.head else upstream.idle_timeout
            )
            self._pool.give_back(where, self._who, upstream)
        else:  # a reset keeps the kernel from delivering later what the remote has not acknowledged yet
            reset = reset or remote.socket.aborted
            self._pool.connector.close(upstream, reset, close_notify=not (reset or self.flow.ending))

    def on_proof(self, answered: bool) -> None:
        """Whether a used connection still works."""
        self._stop_timer()
        if answered:
            self._remotes_given[self.record.alias or "", True] += 1
        elif remote := self._remote:
            if remote.asked:
                remote.asked[0].pinned = True  # what one target may have seen goes to no other
                self.abandon(remote.asked[0], Retry())
            remote.lose()

    def _on_silence(self) -> None:
        """A remote that has gone silent closes nothing, so only a request that waits can show it."""
        if (remote := self._remote) and remote.asked:
            self._pool.distrust(remote.upstream.target, self._sent_at)
            if not remote.socket.is_acknowledged():
                remote.socket.aborted = True
                self.abandon(remote.asked[0], Retry())
                self.flow.attend_soon()

    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None:
        if not isinstance(verdict, Retry):
            self._break_off(verdict)
        elif (remote := self._remote) and not exchange.ended:
            remote.asked.clear()  # nothing was pipelined behind it
            remote.lose()
            exchange.sent, self.closing = True, False
            self._pending.appendleft((exchange, verdict))

    def outlives(self, socket: Socket) -> bool:
        remote = cast(Http1Remote, self._remote)
        if remote.unproven and not self.flow.client.ended:
            self.on_proof(answered=False)
        if self.waiting and not (remote.asked or remote.answering):
            self._let_go(remote)
            return True
        if remote.screen and remote.screen.body and self.progress is Progress.UNFRAMED:
            self.flow.write(self.flow.client, remote.screen.body.flush())
        return False

    # The ramp's own answers.

    def _reply(self, exchange: Exchange, reply: Reply) -> None:
        request, answer = cast(Http1Request, exchange.request), answer_for(reply)
        closes = request.minor == b"0" or b"close" in request.noted.get(b"connection", b"") or self.closing
        unsure = request.upgrades or b"expect" in request.noted or reply.result is Result.BAD_HTTP
        if (
            closes
            or unsure
            or not (answer and reply.status)
            or request.length > MAX_DRAIN
            or self._winding_down
        ):
            return self._break_off(reply)
        self.flow.write(self.flow.client, http1_reply(answer, False, request.method == b"HEAD"))
        self._fail(exchange, reply, answer.status)
        self._current = None
        if request.length:
            self._expect_body(request)
            self._drainable, self.flow.client.rewrite = MAX_DRAIN, self._drain
            self._requests.resume()
            self._drain(b"")

    def _drain(self, data: Bytes) -> bytes:
        """Reads a refused request's body. The next request is held back."""
        client, requests = self.flow.client, self._requests
        requests.feed(data)
        self._drainable -= len(data)
        self._stop_timer()
        if requests.between_messages:
            self._drainable, client.rewrite, self.needs_attention = 0, requests.feed, True
        elif self._drainable <= 0:
            self.flow.close()
        else:
            self._timer = client.poller.timers.start(DRAIN_IDLE, self.flow.close)
        return b""

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.pop(self._on_silence, None)
            self._timer.pop(self.flow.close, None)
            self._timer = None

    def last_words(self, outcome: Outcome) -> bytes:
        """No status may land inside a response, or answer a request that has had its answer."""
        remote, exchange = self._remote, next(self.unfinished(), None)
        withheld = remote and remote.screen and remote.screen.took_head_back
        left = remote and not remote.at_rest
        if (remote and remote.answering and not withheld) or (left and not outcome.status):
            return b""
        if not (exchange or self.chain is UNPLANNED) or not (answer := answer_for(outcome)):
            return b""
        if exchange:
            if exchange.status:
                exchange.take_back_status()
            exchange.end(outcome.result, answer.status)
        return http1_reply(answer, to_head=bool(exchange and exchange.request.method == b"HEAD"))

    # As the relay's Rewriter.

    def attend(self) -> None:
        flow, requests = self.flow, self._requests
        client = flow.client
        while not flow.ending:
            if (remote := self._remote) and (remote.framing.partial or remote.framing.error or remote.lost):
                self._check_remote(remote)
                remote = self._remote
            if self._current:
                break
            if self._pending:
                if remote and not remote.at_rest:
                    break
                self._current, verdict = self._pending.popleft()
                self._advance(self._current, verdict)
            elif requests.paused and not self._holds_next(remote):
                requests.paused = False
                if requests.partial and (data := requests.resume()):
                    flow.write(cast(Socket, flow.remote), data)
            elif requests.partial and remote and (requests.body or requests.chunked) and not self._drainable:
                flow.write(remote.socket, requests.resume())  # the body of a request that waited
                break
            else:
                break
        if requests.error:
            self._check_request(requests.error.outcome)
        if self._last and self._last.ended and not self._finished:
            self._finish()
        waits = requests.paused and not (self._finished and requests.between_messages)
        client.paused = bool(requests.error or (waits and requests.partial and requests.between_messages))
        requests.dropping |= self._finished and requests.between_messages
        self.needs_attention = bool(
            waits
            or requests.error
            or (remote and remote.socket.has_more)
            or (self._last and not self._finished)
        )

    def _holds_next(self, remote: Http1Remote | None) -> bool:
        if self._drainable or self._finished or (self.closing and (self._last or (remote and remote.asked))):
            return True
        if not (remote and remote.asked):
            return False
        return remote.unproven or cast(Http1Request, remote.asked[-1].request).upgrades

    def _check_remote(self, remote: Http1Remote) -> None:
        remote.check_excess()
        if error := remote.framing.error:
            unanswered = not remote.answering or (remote.screen and remote.screen.took_head_back)
            ours = error.result is Result.CREDENTIAL_ECHOED
            detail = error.detail if ours else f"from the remote: {error.detail}"
            self._break_off(Outcome(error.result, detail, status=502 if unanswered else None))
        elif remote.lost and self.waiting:
            self._let_go(remote)
        elif remote.lost and not self._finished:
            self._finish()

    def _check_request(self, fault: Outcome) -> None:
        """A bad request waits for the answers to those before it."""
        remote = self._remote
        if not self._requests.between_messages:  # in its body
            alone = remote and len(remote.asked) == 1 and not remote.answering
            self._break_off(fault if alone else Outcome(Result.BAD_HTTP, fault.detail))
        elif not (self.waiting or (remote and not remote.at_rest) or self.flow.ending):
            self.record.requests += 1
            self._current = Exchange(self.chain, self, _UNREADABLE, None, self._target, monotonic())
            self._break_off(fault)

    def _finish(self) -> None:
        """A body that the client is sending still goes on."""
        self._finished = self.closing = self._requests.paused = True
        if not self.flow.client.owes_fin:
            self.flow.hang_up(self.flow.client, close_notify=True, fin=True)

    def wind_down(self) -> None:
        self._winding_down = self.watching = True

    def unfinished(self) -> Iterator[Exchange]:
        if remote := self._remote:
            yield from [remote.answering] if remote.answering else ()
            yield from remote.asked
        yield from [self._current] if self._current else ()
        yield from (exchange for exchange, _ in self._pending)

    def recheck_upgrade(self) -> None:
        """Another protocol lasts for as long as the request that began it would pass. Raises Refusal."""
        for exchange in self.unfinished():
            if cast(Http1Request, exchange.request).upgrades and self._replanned(exchange):
                again = Exchange(self.chain, self, exchange.request, exchange.host, self._target, 0.0)
                verdict = again.judge_again(self.chain)
                if isinstance(verdict, Outcome) and verdict.result is Result.DENIED:
                    raise Refusal(Result.DENIED, verdict.detail or "")

    @property
    def waiting(self) -> bool:
        return bool(self._current or self._pending)

    @property
    def keeps_remote(self) -> bool:
        remote = self._remote
        sending = not self._requests.between_messages and not self._drainable
        return bool(remote and self.chain.destination.pooled and not sending and remote.reusable)

    @property
    def progress(self) -> Progress:
        requests = self._requests
        if self._finished:
            return Progress.IDLE if requests.dropping else Progress.UPLOADING
        if self._remote and (progress := self._remote.progress):
            return progress
        if self.waiting or (requests.between_messages and requests.partial.strip()):
            return Progress.AWAITING
        if not requests.between_messages:
            return Progress.UPLOADING
        return Progress.IDLE if self.record.requests else Progress.UNUSED

    @property
    def held(self) -> int:
        return len(self._requests.partial) + (self._remote.held if self._remote else 0)

    def _release(self, reset: bool) -> None:
        if self._remote:
            self._let_go(self._remote, reset)
        self._stop_timer()
        self._requests.release()
        self._current = self._last = self._expecting = None
