"""The relay's Rewriter for HTTP/1: pairs each response with its request, and shows both to the Exchange."""

import re
from collections import deque
from collections.abc import Callable

from egress_proxy.connection.http.credentials import Authoriser
from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.http1_framing import CHUNKED, ENDLESS, LENIENT, STRICT, Framing
from egress_proxy.connection.http.http1_heads import (
    Http1Request,
    parse_request,
    parse_response,
)
from egress_proxy.connection.http.http1_screen import Http1Screen
from egress_proxy.connection.http.message import FieldNames
from egress_proxy.connection.http.refusals import http1_response, sentence_for
from egress_proxy.connection.http.syntax import MAX_HEAD, bad_request
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.model.results import Outcome, Refusal, Result

MAX_PIPELINED = 1024  # unanswered requests, after which the client is not read

_PLAIN, _HEAD, _UPGRADE = range(3)
_PAST_THE_END = re.compile(rb"\A\s*(?:0\r?\n\r?\n)?")  # a spare line end, or the last chunk of no body
_KEEP_ALIVE = FieldNames([b"connection", b"keep-alive"])


class Http1:
    has_more = False, False
    wants_new_remote = may_redial = False
    _screen: Http1Screen | None = None
    _moving = False  # the next request waits for a connection to another remote

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._cleartext = exchange, exchange.names.remote_scheme == b"http"
        self._requests = Framing(STRICT, self._request, None, self._flag)
        self._responses = Framing(LENIENT, self._response, self._response_ended, self._flag)
        self.up: Callable[[Bytes], Bytes] = self._requests.feed
        self._read_responses: Callable[[Bytes], Bytes] = self._responses.feed
        self.down: Callable[[Bytes], Bytes] = self._read_responses
        self._asked: deque[int] = deque()  # the kind of each request whose response has not begun
        self._sent = self._answered = 0
        self._expecting = False  # the latest request waits for a 100 before it sends its body
        self._closing = False  # the response to the latest request is the last
        self._last = False  # that response is under way
        self._refusals = b""
        self._out_of_step = False  # the remote has sent what nobody asked for
        self._latest_request: Http1Request | None = None
        self._remotes_head = b""  # of its latest response, as it came
        self._refused = self._winding_down = self.needs_attention = self.finished = False

    def _flag(self) -> None:
        self.needs_attention = True

    def authorise_with(self, authoriser: Authoriser | None) -> None:
        """From the next request on."""
        self._exchange.authoriser = authoriser
        self._requests.drops_trailer = authoriser.fields.has_name if authoriser else None
        if authoriser and not self._screen:
            self._screen, self._read_responses = Http1Screen(self._responses), self._read_screened
            self.down = self.down if self.may_redial else self._read_responses
            self.needs_attention = True

    def _read_screened(self, data: Bytes) -> Bytes:
        screen = self._screen
        assert screen
        data = screen.feed(data)
        if screen.unread or self.has_more[1]:
            self.has_more, self.needs_attention = (False, bool(screen.unread)), True
        if screen.took_head_back and (request := self._exchange.open.get(self._answered)):
            request.status = 502
        return data

    def held_back(self) -> bytes:
        body = self._screen and self._screen.body
        return body.flush() if body and self.progress is Progress.UNFRAMED else b""

    def move(self) -> None:
        """Requests that have left are answered. The next one waits for `start_over`."""
        self._moving = self._requests.paused = self.needs_attention = True

    @property
    def ready_to_move(self) -> bool:
        at_rest = self._requests.between_messages and self._responses.between_messages and not self._asked
        return self._moving and at_rest and not (self.finished or self.has_more[1])

    def _request(self, head: bytes) -> bytes:
        if head[0] < 32 and not (head := head.lstrip(b"\r\n")):  # RFC 9112, 2.2
            return b""
        request = parse_request(head, self._cleartext)
        try:
            self._exchange.on_request(self._sent + 1, request)
        except Refusal as refusal:
            self._exchange.on_failure(self._sent + 1, refusal.outcome)
            if not self._answer_and_go_on(request, refusal.outcome):
                raise
            return b""
        self._sent += 1
        self._latest_request = request
        self._asked.append(_UPGRADE if request.upgrades else request.method == b"HEAD")
        self._expecting = False
        if request.noted:
            self._note(request)
        if request.length == CHUNKED:
            self._requests.expect_chunks()
        else:
            self._requests.body = request.length
        # What follows an upgrade is HTTP or not, depending on an answer that we do not have yet.
        if request.upgrades or self._sent - self._answered >= MAX_PIPELINED:
            self._requests.paused = self.needs_attention = True
        return request.text.replace(b"\0", request.host or b"")

    def _note(self, request: Http1Request) -> None:
        self._expecting = b"expect" in request.noted

    def _answer_and_go_on(self, request: Http1Request, outcome: Outcome) -> bool:
        """Unless it must wait its turn, or has a body to skip. Then the refusal ends the connection."""
        waits = self._asked or not self._responses.between_messages or len(self._refusals) > MAX_HEAD
        closes = request.minor == b"0" or b"close" in request.noted.get(b"connection", b"")
        if waits or closes or request.length or request.upgrades or outcome.result is Result.BAD_HTTP:
            return False
        self._refusals += http1_response(outcome, sentence_for(outcome), False, request.method == b"HEAD")
        self.needs_attention = self._refused = True
        return True

    def _finish(self) -> None:
        """A body that the client is sending still goes on, unless it may never have begun."""
        self.finished = self.needs_attention = True
        self._requests.dropping = self._expecting or self._requests.between_messages
        self._requests.paused = self._closing = True

    def _end_on_excess(self) -> None:
        """Where it ends cannot be known, so the next response could not be told from it."""
        self._out_of_step = self._responses.dropping = True
        self._finish()

    def _response(self, head: bytes) -> bytes:
        asked = self._asked
        if head[0] != 72 or not asked:  # 72 is an H
            self._out_of_step = True
            if not (head := _PAST_THE_END.sub(b"", head, 1)):
                return b""
        self._remotes_head = head
        response = parse_response(head, asked[0] == _HEAD if asked else False)
        if not response or self.finished:
            if asked:
                raise bad_request("the response is not HTTP/1")
            self._end_on_excess()
            return b""
        if self._screen:
            self._screen.body = self._exchange.screen(self._answered + 1, response)
        self._exchange.on_response(self._answered + 1, response)
        if response.status < 200:
            self._expecting &= response.status != 100 or len(asked) > 1
            if response.status != 101:
                return response.text
            if not (asked and asked[0] == _UPGRADE and self._requests.between_messages):
                raise bad_request("it switched protocols unasked")
            self._requests.body = ENDLESS
        elif (self._winding_down or self._expecting or self._closing) and len(asked) <= 1:
            # With no 100, the client may send its body or its next request, and we could not tell which.
            self._last = self._closing or (self._expecting and not self._requests.between_messages)
            if self._winding_down or self._last:
                response.edit(_KEEP_ALIVE, lambda *_: None)
                response.add(b"Connection", b"close")
        if asked:  # a remote may say 408 unasked
            asked.popleft()
            self._answered += 1
        if response.length == CHUNKED:
            self._responses.expect_chunks()
        else:
            self._responses.body = response.length
        return response.text

    def _response_ended(self) -> None:
        """After a 1xx this names the request before, which has ended already."""
        self._exchange.on_end(self._answered)
        if self._last:
            self._finish()

    def pending_output(self) -> tuple[Bytes, Bytes]:
        requests, responses, asked = self._requests, self._responses, self._asked
        if responses.partial and not asked and responses.between_messages:
            unasked = responses.partial.lstrip()[:5]
            if not b"HTTP/".startswith(unasked) and unasked.rstrip() != b"0":
                self._end_on_excess()
        if self.finished and requests.between_messages:
            requests.dropping = True
        data = b""
        if self._moving and requests.partial.strip() and self.ready_to_move:
            self.wants_new_remote = True
        waits = self._closing or self.may_redial or self._moving or len(asked) >= MAX_PIPELINED
        if requests.paused and not waits and not (asked and asked[-1] == _UPGRADE):
            requests.paused = False
            data = requests.resume()
        refusals, self._refusals = self._refusals, b""
        self.needs_attention = bool(requests.error or (requests.paused and not requests.dropping))
        return data, refusals

    @property
    def upgrade(self) -> Http1Request | None:
        """The request that has switched protocols, or is asking to."""
        request = self._latest_request
        return request if request and request.upgrades and self._sent in self._exchange.open else None

    @property
    def holding(self) -> bool:
        requests = self._requests
        held = requests.partial and requests.paused and requests.between_messages and not self.finished
        return bool(requests.error or held)

    @property
    def reusable(self) -> bool:
        return False

    @property
    def failure(self) -> Outcome | None:
        """A bad request waits for the answers to those before it. No status may land inside a response."""
        if error := self._responses.error:
            if error.result is Result.CREDENTIAL_ECHOED:
                return error.outcome
            awaited = self._asked or (self._screen and self._screen.took_head_back)
            return Outcome(
                Result.BAD_HTTP, f"from the remote: {error.detail}", status=502 if awaited else None
            )
        if not (error := self._requests.error):
            return None
        answered = self._responses.between_messages
        if self._requests.between_messages:
            return error.outcome if answered and not self._asked else None
        return error.outcome if answered and len(self._asked) == 1 else Outcome(Result.BAD_HTTP, error.detail)

    def error_reply(self, outcome: Outcome) -> bytes | None:
        return None if outcome.status and self._responses.between_messages else b""

    @property
    def progress(self) -> Progress:
        requests, responses = self._requests, self._responses
        if self.finished:
            return Progress.IDLE if requests.dropping else Progress.UPLOADING
        if not responses.between_messages:
            if responses.body < ENDLESS // 2:
                return Progress.RESPONDING
            return Progress.AWAITING if self._asked else Progress.UNFRAMED
        if self._asked and responses.partial.strip():
            return Progress.RESPONDING
        if self._asked or (requests.between_messages and requests.partial.strip()):
            return Progress.AWAITING
        if not requests.between_messages:
            return Progress.UPLOADING
        return Progress.IDLE if self._answered or self._refused else Progress.UNUSED

    @property
    def held(self) -> int:
        buffers = self._requests.partial, self._responses.partial, self._refusals, self._remotes_head
        request = len(self._latest_request.text) if self._latest_request else 0
        screened = self._screen.held if self._screen else 0
        return self._exchange.held + request + screened + sum(map(len, buffers))

    def start_over(self) -> bytes:
        """Returns what a new remote connection is to be sent first."""
        self._moving &= not self.ready_to_move
        self.wants_new_remote = False
        return b""

    def wind_down(self) -> None:
        self._winding_down = True

    def release(self) -> None:
        del self._read_responses, self.up, self.down
        self._requests.release()
        self._responses.release()
