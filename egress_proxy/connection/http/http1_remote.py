"""One remote connection's responses in HTTP/1, for as long as one client holds it."""

import re
from collections import deque
from collections.abc import Callable
from typing import Protocol, cast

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


class Holder(Protocol):
    needs_attention: bool
    watching: bool  # `on_head` is to be called for a final response too

    def on_head(self, exchange: Exchange, response: Http1Response) -> None: ...
    def on_proof(self, answered: bool) -> None: ...
    def abandon(self, exchange: Exchange, verdict: Reply | Retry) -> None: ...

    @property
    def waiting(self) -> bool: ...


class Http1Remote:
    answering: Exchange | None = None  # whose response is under way
    latest: Exchange | None = None  # the last that it has answered
    head = b""  # of that response, as it came
    spent = False  # no other client may have it, whoever that is
    lost = False  # nothing more is read from it
    screen: Http1Screen | None = None
    _heard = b""  # too little to tell whether it is a response

    def __init__(self, holder: Holder, upstream: Upstream) -> None:
        self._holder, self.upstream, self.socket = holder, upstream, upstream.socket
        self.asked: deque[Exchange] = deque()  # whose responses have not begun
        self.framing = Framing(LENIENT, self._response, self._ended, self._flag)
        self._read: Callable[[Bytes], Bytes] = self.framing.feed
        # The remote may have closed a used one meanwhile. A client does not retry on what it takes for a new
        # connection, so the ramp must. That is why only a request that can be sent again is given one.
        self.unproven = upstream.used
        self.socket.rewrite = self._read_first if self.unproven else self._read

    def start_screening(self) -> None:
        if not self.screen:
            self.screen, self._read = Http1Screen(self.framing), self._read_screened
            self.socket.rewrite = self._read_first if self.unproven else self._read

    def _flag(self) -> None:
        self._holder.needs_attention = True

    def _read_first(self, data: Bytes) -> Bytes:
        data = self._heard + data
        if (
            self.lost
            or (self.asked and reuse.may_become_answer(data) and not reuse.is_answer(data))
            or not data
        ):
            self._heard = data[:32]
            return b""
        if not (self.asked and reuse.is_answer(data)):
            self._holder.on_proof(answered=False)
            return b""
        self.unproven, self.socket.rewrite = False, self._read
        self._holder.on_proof(answered=True)
        return self._read(data)

    def _read_screened(self, data: Bytes) -> Bytes:
        assert self.screen
        data = self.screen.feed(data)
        if self.screen.unread or self.socket.has_more:
            self.socket.has_more = self.socket.paused = bool(self.screen.unread)
            self._flag()
        return data

    def _response(self, head: bytes) -> bytes:
        asked = self.asked
        if head[0] != 72 or not asked:  # 72 is an H
            self.spent = True
            if not (head := _PAST_THE_END.sub(b"", head, 1)):
                return b""
            if not asked and (self._holder.waiting or not self.latest or not parse_response(head, False)):
                return self.lose()
        exchange = asked[0] if asked else self.latest  # a remote may say 408 unasked
        assert exchange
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
            self.framing.expect_chunks()
        else:
            self.framing.body = response.length
        return response.text

    def _ended(self) -> None:
        if exchange := self.answering:
            self.answering = None
            exchange.end()

    def lose(self) -> bytes:
        """Where what it is sending ends cannot be known, so the next response could not be told from it."""
        self.lost = self.spent = self.framing.dropping = self._holder.needs_attention = True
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
    def reusable(self) -> bool:
        if self.spent or self.framing.partial or self.framing.error or not self.at_rest:
            return False
        return not self.latest or reuse.stays_open(cast(Http1Request, self.latest.request), self.head)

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
        requests = sum(2 * len(cast(Http1Request, each.request).original) + 512 for each in self.asked)
        return (
            requests + len(self.framing.partial) + len(self.head) + (self.screen.held if self.screen else 0)
        )

    def release(self) -> None:
        self.framing.release()
        del self._read, self._holder
