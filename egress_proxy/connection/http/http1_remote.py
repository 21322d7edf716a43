"""One remote connection's responses in HTTP/1, for as long as one client holds it."""

import re
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from egress_proxy.connection.http import reuse
from egress_proxy.connection.http.codec.http1_framing import CHUNKED, ENDLESS, LENIENT, Framing
from egress_proxy.connection.http.codec.http1_heads import Http1Request, Http1Response, parse_response
from egress_proxy.connection.http.codec.syntax import bad_request
from egress_proxy.connection.http.exchange import Exchange, Reply, Retry
from egress_proxy.connection.http.http1_screen import Http1Screen
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.connection.upstream.connect import Upstream

_PAST_THE_END = re.compile(rb"\A\s*(?:0\r?\n\r?\n)?")  # a spare line end, or the last chunk of no body


class Http1Exchange(Exchange):
    request: Http1Request
    awaits_100: bool = False  # before it sends its body
    read_by_then: int = 0  # the client's bytes as it began to wait; any more, and it has given that up


class Holder(Protocol):
    """The client's connection."""

    watching: bool  # `on_head` is to be called for a final response too, and not only for a 1xx

    def flag(self) -> None: ...
    def on_head(self, exchange: Http1Exchange, response: Http1Response) -> None: ...
    def on_proof(self) -> None: ...
    def abandon(self, exchange: Http1Exchange, verdict: Reply | Retry) -> None: ...

    @property
    def waiting(self) -> bool: ...


class Http1Remote:
    answering: Http1Exchange | None = None  # whose response is under way
    latest: Http1Exchange | None = None  # the last that it has answered
    head = b""  # of that response, as it came
    spent = False  # no other client may have it, whoever that is
    lost = False  # nothing more is read from it
    screen: Http1Screen | None = None
    # The remote may have closed a used one meanwhile. A client does not retry on what it takes for a new
    # connection, so the ramp must. That is why only a request that can be sent again is given one.
    unproven_since = 0.0
    _heard = b""  # too little to tell whether it is a response

    def __init__(self, holder: Holder, upstream: Upstream) -> None:
        self._holder, self.upstream, self.socket = holder, upstream, upstream.socket
        self.asked: deque[Http1Exchange] = deque()  # whose responses have not begun
        self.framing = Framing(LENIENT, self._response, self._ended, holder.flag)
        self._read: Callable[[Bytes], Bytes] = self.framing.feed
        if upstream.used:
            self.unproven_since, self.socket.rewrite = monotonic(), self._read_first
        else:
            self.socket.rewrite = self._read

    def start_screening(self) -> None:
        if not self.screen:
            self.screen, self._read = Http1Screen(self.framing), self._read_screened
            self.socket.rewrite = self._read_first if self.unproven_since else self._read

    def _read_first(self, data: Bytes) -> Bytes:
        data = self._heard + data
        if self.asked and reuse.is_answer(data):
            self.unproven_since, self.socket.rewrite = 0.0, self._read
            self._holder.on_proof()
            return self._read(data)
        if reuse.may_become_answer(data):
            self._heard = data
        else:
            self.disprove()
        return b""

    def disprove(self) -> None:
        """It was dead when it was taken. What its target may have seen all the same goes to no other."""
        if self.asked:
            self.asked[0].pinned = True
            self._holder.abandon(self.asked[0], Retry())

    def _read_screened(self, data: Bytes) -> Bytes:
        assert self.screen
        data = self.screen.feed(data)
        if self.screen.unread or self.socket.has_more:
            self.socket.has_more = self.socket.paused = bool(self.screen.unread)
            self._holder.flag()
        return data

    def _response(self, head: bytes) -> bytes:
        asked = self.asked
        if asked and head[0] == 72:  # an H
            exchange = asked[0]
        else:
            self.spent = True
            if not (head := _PAST_THE_END.sub(b"", head, 1)):
                return b""
            if asked:
                exchange = asked[0]
            elif self.latest and not self._holder.waiting and parse_response(head, False):
                exchange = self.latest  # a remote may say 408 unasked
            else:
                return self.lose()
        if not (response := parse_response(head, exchange.request.method == b"HEAD")):
            raise bad_request("the response is not HTTP/1")
        if verdict := exchange.on_response(response):
            self._holder.abandon(exchange, verdict)
            return self.lose()
        if self.screen:
            self.screen.body = exchange.screen
        if response.status < 200 or self._holder.watching:
            self._holder.on_head(exchange, response)
            if response.status < 200 and response.status != 101:
                return response.text
        self.head = head
        self.answering = self.latest = asked.popleft() if asked else exchange
        if response.length == CHUNKED:
            self.framing.expect_body(CHUNKED)
        else:
            self.framing.body = response.length
        return response.text

    def _ended(self) -> None:
        if exchange := self.answering:
            self.answering = None
            exchange.end()

    def lose(self) -> bytes:
        """Where what it is sending ends cannot be known, so the next response could not be told from it."""
        self.lost = self.spent = self.framing.dropping = True
        self._holder.flag()
        return b""

    def check_excess(self) -> None:
        if self.framing.partial and not self.asked and not self.answering:
            unasked = self.framing.partial.lstrip()[:5]
            if not b"HTTP/".startswith(unasked) and unasked.rstrip() != b"0":
                self.lose()

    @property
    def at_rest(self) -> bool:
        return not (self.asked or self.answering or self.socket.has_more)

    @property
    def mid_response(self) -> bool:
        """The client has had a part of one."""
        return bool(self.answering) and not (self.screen and self.screen.took_head_back)

    @property
    def holds_next(self) -> bool:
        """Nothing may be pipelined behind its latest request."""
        return bool(self.asked and (self.unproven_since or self.asked[-1].request.upgrades))

    @property
    def reusable(self) -> bool:
        if self.spent or self.asked or self.answering or self.socket.has_more:
            return False
        if self.framing.partial or self.framing.error or not self.latest:
            return False
        return reuse.stays_open(self.latest.request, self.head)

    @property
    def progress(self) -> Progress | None:
        if self.answering:
            if self.framing.body < ENDLESS // 2:
                return Progress.RESPONDING
            return Progress.AWAITING if self.asked else Progress.UNFRAMED
        if self.asked:
            return Progress.RESPONDING if self.framing.partial.strip() else Progress.AWAITING
        return None

    @property
    def held(self) -> int:
        requests = sum(2 * len(each.request.original) + 512 for each in self.asked)
        screened = self.screen.held if self.screen else 0
        return requests + screened + len(self.framing.partial) + len(self.head)

    def release(self) -> None:
        self.framing.release()
        del self._read, self._holder
