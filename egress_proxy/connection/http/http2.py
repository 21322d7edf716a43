"""The relay's Rewriter for HTTP/2. Only header blocks change: data and flow control pass from end to end."""

from functools import partial
from itertools import takewhile

from egress_proxy.connection.http import http2_framing as h2
from egress_proxy.connection.http.credentials import Authoriser
from egress_proxy.connection.http.exchange import ENTRY, Exchange
from egress_proxy.connection.http.header_blocks import Blocks
from egress_proxy.connection.http.header_decoder import Decoder
from egress_proxy.connection.http.header_fields import NO_TABLE
from egress_proxy.connection.http.http2_framing import END_STREAM, HEADERS, RST_STREAM, SETTINGS, Frames
from egress_proxy.connection.http.http2_heads import (
    Http2Request,
    Http2Response,
    as_block,
    encode_authority,
    request_block,
    request_decoder,
    without,
)
from egress_proxy.connection.http.http2_screen import Http2Screen
from egress_proxy.connection.http.http2_settings import (
    DEFAULT_TABLE,
    HEADER_TABLE_SIZE,
    MAX_CONCURRENT_STREAMS,
    MAX_FRAME_SIZE,
    MAX_STREAMS,
    MAX_TABLE,
    after_h2c_greeting,
    bounded,
    settings_frame,
)
from egress_proxy.connection.http.message import FieldNames
from egress_proxy.connection.http.refusals import grpc_status, http2_response
from egress_proxy.connection.http.syntax import MAX_HEAD, bad_request
from egress_proxy.connection.io.buffers import Bytes
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.model.results import Outcome, Refusal, Result

MAX_REFUSED = 4096  # streams that are remembered, for frames that were on their way
MAX_DISCARDED = 16 << 20  # bytes of a refused body that are worth waiting for; a moment, inside a cluster

_IN_PROMISES = FieldNames([b":authority", b":scheme"])


class Http2:
    finished = wants_new_remote = may_redial = reusable = False
    _screen: Http2Screen | None = None
    _moved = False  # new streams belong on a connection to another remote

    def __init__(self, exchange: Exchange, acknowledged: int | None = None) -> None:
        """In h2c we have greeted the client ourselves, and have `acknowledged` that many of its SETTINGS."""
        self._exchange = exchange
        self._h2c = self._awaits_ack = acknowledged is not None
        self._acknowledged = acknowledged or 0
        self._requests = Frames(self._request, self._client_settings, self._client_end)
        self._responses = Frames(self._response, self._remote_settings, self._remote_end)
        self._request_blocks = Blocks(request_decoder(exchange.names.remote_scheme), request_block)
        self._response_blocks = Blocks(Decoder(), as_block)
        self._requests.max_frame = h2.FRAME_SIZE
        # curl 7.88 loses a response that shares its TLS record with the remote's reset.
        self._responses.resets_apart = True
        self._request_blocks.decoder.allowed = DEFAULT_TABLE
        self._up_lead = self._down_lead = NO_TABLE
        self._preface = h2.PREFACE  # what is still to come of it
        self._last = 0
        self._ceiling = h2.LAST_STREAM  # from the remote's GOAWAY; ours may not name a higher one
        self._greeted = False  # the remote's first frame has gone down
        self._ours = bytearray()  # frames for the client, which wait for a gap between the remote's
        self._for_remote = bytearray()  # the same, the other way
        self._after_body: dict[int, bytes] = {}  # our responses that wait for their request's end
        self._leaving = False  # our GOAWAY is to follow those
        self.needs_attention = False

    def authorise_with(self, authoriser: Authoriser | None) -> None:
        """From the next request on."""
        self._exchange.authoriser = authoriser
        if authoriser and not self._screen:
            self._screen = Http2Screen(self._responses, self._exchange, self._stopped)
            self._responses.hold_data(self._screen.on_data)

    def _stopped(self, stream: int, answered: bool) -> None:
        self._for_remote += h2.reset(stream, h2.CANCEL)
        self._ours += h2.reset(stream, h2.NO_ERROR) * answered  # the client may still be sending
        self._ignore(stream)

    def held_back(self) -> bytes:
        return b""

    def move(self) -> None:
        """Streams that are open run to their end. The client is told to send the rest again."""
        if not self._moved:
            self._moved, self._ceiling = True, min(self._ceiling, self._last)
            self.wind_down()

    def up(self, data: Bytes) -> Bytes:
        requests = self._requests
        if self._preface and data:
            start, rest = bytes(data[: len(self._preface)]), data[len(self._preface) :]
            if not self._preface.startswith(start):
                requests.error, self.needs_attention = bad_request("the client does not speak HTTP/2"), True
                return b""
            self._preface = self._preface[len(start) :]
            return start + bytes(self.up(rest))
        if self._for_remote and 0 < (gap := requests.body) <= len(data):
            return b"".join((requests.feed(data[:gap]), self._take_for_remote(), self.up(data[gap:])))
        data = requests.feed(data)
        if requests.error or requests.has_more or requests.dropped:
            self.needs_attention = True
        return data

    def down(self, data: Bytes) -> Bytes:
        responses = self._responses
        if self._ours and self._greeted and 0 < (gap := responses.body) <= len(data):
            return b"".join((responses.feed(data[:gap]), self._take_ours(), self.down(data[gap:])))
        data = responses.feed(data)
        if screen := self._screen:
            screen.heads.clear()
            self.needs_attention |= bool(screen.uncredited)
        if responses.error or responses.has_more:
            self.needs_attention = True
        return data

    def pending_output(self) -> tuple[Bytes, Bytes]:
        if self._requests.dropped:
            self._discard()
        ours = self._take_ours() if self._greeted and not self._responses.body else b""
        if (screen := self._screen) and screen.uncredited:
            self._for_remote += h2.frame(h2.WINDOW_UPDATE, 0, 0, screen.uncredited.to_bytes(4))
            screen.uncredited = 0
        theirs = b"" if self._requests.body else self._take_for_remote()
        self.needs_attention = bool(self._ours or self._for_remote or self._leaving or any(self.has_more))
        return theirs, ours

    def _take_for_remote(self) -> bytes:
        frames, self._for_remote = bytes(self._for_remote), bytearray()
        return frames

    def _discard(self) -> None:
        """The remote never saw this DATA, so it is we who give the windows back."""
        dropped, self._requests.dropped = self._requests.dropped, []
        if total := sum(size for _, _, size in dropped):
            self._ours += h2.frame(h2.WINDOW_UPDATE, 0, 0, total.to_bytes(4))
        for stream, flags, size in dropped:
            if flags & END_STREAM:
                self._ours += self._after_body.pop(stream, b"")
            elif size and stream in self._after_body:
                self._ours += h2.frame(h2.WINDOW_UPDATE, 0, stream, size.to_bytes(4))

    def _take_ours(self) -> bytes:
        ours = bytes(self._ours) + h2.goaway(h2.NO_ERROR, self._ceiling) * self._leaving
        self._ours, self._leaving = bytearray(), False
        return ours

    @property
    def holding(self) -> bool:
        return len(self._ours) > MAX_HEAD

    @property
    def has_more(self) -> tuple[bool, bool]:
        return self._requests.has_more, self._responses.has_more

    @property
    def failure(self) -> Outcome | None:
        if error := self._responses.error:
            return Outcome(Result.BAD_HTTP, f"from the remote: {error.detail}")
        return self._requests.error.outcome if self._requests.error else None

    def error_reply(self, outcome: Outcome) -> bytes | None:
        if self._responses.body or not (outcome.status or outcome.result is Result.BAD_HTTP):
            return b""
        reply = b"" if self._greeted or self._h2c else h2.frame(SETTINGS, 0, 0)
        reply += self._ours
        if outcome.status != 502:
            return reply + h2.goaway(outcome.error_code or h2.PROTOCOL_ERROR, self._ceiling)
        unanswered = [stream for stream, request in self._exchange.open.items() if not request.status]
        reply += b"".join(http2_response(outcome, stream) for stream in unanswered)
        return reply + h2.goaway(h2.NO_ERROR, min(self._ceiling, self._last))

    @property
    def progress(self) -> Progress:
        unfinished = self._exchange.open.values()
        if self._responses.body or self._responses.has_more or any(each.status for each in unfinished):
            return Progress.RESPONDING
        if unfinished or self._after_body or self._requests.has_more:
            return Progress.AWAITING
        return Progress.IDLE if self._greeted else Progress.UNUSED

    @property
    def held(self) -> int:
        parts = self._exchange, self._requests, self._responses, self._request_blocks, self._response_blocks
        refused = len(self._requests.refused) + 2 * len(self._after_body)
        screened = self._screen.held + len(self._for_remote) if self._screen else 0
        return sum(each.held for each in parts) + len(self._ours) + screened + ENTRY * refused

    def wind_down(self) -> None:
        self._leaving = self.needs_attention = True

    def release(self) -> None:
        self._screen = None
        self._requests.release()
        self._responses.release()

    def _request(self, kind: int, flags: int, stream: int, ahead: bytes, data: bytes) -> bytes:
        if kind != HEADERS:
            raise bad_request("a client cannot push")
        block = self._request_blocks.decode(data)
        named, encoded = block.named, block.encoded
        if b":method" in named:  # not trailers
            if stream <= self._last:
                raise bad_request("a request reuses a stream")
            if len(self._exchange.open) >= MAX_STREAMS:
                raise bad_request(f"more than {MAX_STREAMS} requests are unanswered")
            host, self._last = named.get(b":authority") or named.get(b"host"), stream
            if self._moved:
                self._ours += h2.reset(stream, h2.REFUSED_STREAM)
                return self._ignore(stream)
            request = Http2Request(block, named, named[b":method"], named.get(b":path", b""), host)
            try:
                self._exchange.on_request(stream, request)
            except Refusal as refusal:
                self._requests.spent += len(encoded)  # judging it took as long as sending it would
                return self._refuse(stream, flags, named, refusal.outcome)
            if stream > self._ceiling:  # it crossed the remote's GOAWAY
                self._exchange.on_end(stream, Result.RESET)
            encoded = encode_authority(request.host) + request.block.encoded
        elif stream in self._requests.refused:  # its trailers end it, as empty DATA would
            self._requests.dropped.append((stream, flags, 0))
            return b""
        elif authoriser := self._exchange.authoriser:
            encoded = without(block, authoriser.fields).encoded
        if self._up_lead:
            ahead, self._up_lead = ahead + self._up_lead, b""
        return h2.header_frames(kind, flags, stream, ahead + encoded)

    def _refuse(self, stream: int, flags: int, named: dict[bytes, bytes], outcome: Outcome) -> bytes:
        """It costs that stream only. The remote sees a gap in the numbers, which is allowed."""
        grpc = named.get(b"content-type", b"").startswith(b"application/grpc")
        self._exchange.on_failure(stream, outcome, grpc_status(outcome) if grpc else None)
        response, length = http2_response(outcome, stream, grpc), named.get(b"content-length", b"")[:18]
        if flags & END_STREAM:
            self._ours += response
        elif length.isdigit() and int(length) <= MAX_DISCARDED and b"expect" not in named:
            # curl 7.88 loses a response that comes with a reset, and hangs after an early one without.
            self._after_body[stream] = response
        else:  # the rest of its body is not wanted (RFC 9113, 8.1)
            self._ours += response + h2.reset(stream, h2.NO_ERROR)
        return self._ignore(stream)

    def _ignore(self, stream: int) -> bytes:
        """Whatever more the client sends on it."""
        refused = self._requests.refused
        if len(refused) >= MAX_REFUSED:
            del refused[oldest := next(iter(refused))]
            self._ours += self._after_body.pop(oldest, b"")
        refused[stream], self.needs_attention = None, True
        return b""

    def _response(self, kind: int, flags: int, stream: int, ahead: bytes, data: bytes) -> bytes:
        block = self._response_blocks.decode(data)
        status = block.named.get(b":status", b"")
        response = Http2Response(
            block, block.named, int(status) if len(status) == 3 and status.isdigit() else 0
        )
        if self._screen:
            return self._screened(self._screen, kind, flags, stream, ahead, response)
        return self._pass(kind, flags, stream, ahead, response)

    def _screened(
        self, screen: Http2Screen, kind: int, flags: int, stream: int, ahead: bytes, response: Http2Response
    ) -> bytes:
        if kind != HEADERS:  # a push may always be declined
            self._for_remote += h2.reset(int.from_bytes(ahead) & h2.LAST_STREAM, h2.CANCEL)
            self.needs_attention = True
        if kind != HEADERS or stream not in self._exchange.open:
            return b""
        return screen.on_head(flags, stream, response, partial(self._pass, kind, flags, stream, ahead))

    def _pass(self, kind: int, flags: int, stream: int, ahead: bytes, response: Http2Response) -> bytes:
        if kind != HEADERS:
            names = self._exchange.names
            response.edit(
                _IN_PROMISES, lambda name, _: names.client_scheme if name == b":scheme" else names.asked
            )
        elif response.status:  # not trailers
            self._exchange.on_response(stream, response)
        if kind == HEADERS and flags & END_STREAM:
            grpc = response.noted.get(b"grpc-status", b"")
            self._exchange.on_end(stream, grpc=int(grpc) if grpc.isdigit() and len(grpc) < 4 else None)
        if self._down_lead:
            ahead, self._down_lead = ahead + self._down_lead, b""
        return h2.header_frames(kind, flags, stream, ahead + response.block.encoded)

    def _client_end(self, kind: int, stream: int, code: int) -> None:
        if kind == RST_STREAM:  # it may cancel what it likes
            self._after_body.pop(stream, None)
            if self._screen:
                self._screen.forget(stream)
                self.needs_attention = True
            self._exchange.on_end(stream, Result.RESET)

    def _remote_end(self, kind: int, stream: int, code: int) -> None:
        exchange = self._exchange
        if kind == h2.DATA:
            exchange.on_end(stream)
        elif kind == RST_STREAM:
            if self._screen:
                self._screen.forget(stream)
            exchange.on_failure(stream, Outcome(Result.RESET, f"the remote reset a stream, with code {code}"))
        else:  # with no error, it only asks the client to send the rest on a new connection
            failure = Outcome(Result.RESET, f"the remote sent GOAWAY, with code {code}") if code else None
            self._ceiling, exchange.failure = stream, exchange.failure or failure
            for unserved in list(takewhile(lambda each: each > stream, reversed(exchange.open))):
                exchange.on_end(unserved, Result.RESET)

    def _client_settings(self, flags: int, payload: bytes) -> bytes:
        if flags & h2.ACK and self._awaits_ack:
            self._awaits_ack = False
            return b""
        return settings_frame(bounded(payload), flags)

    def _remote_settings(self, flags: int, payload: bytes) -> bytes:
        if flags & h2.ACK and self._acknowledged:
            self._acknowledged -= 1
            return b""
        settings = after_h2c_greeting(bounded(payload)) if self._h2c else bounded(payload)
        if not self._greeted and MAX_CONCURRENT_STREAMS not in dict(settings):
            settings.append((MAX_CONCURRENT_STREAMS, MAX_STREAMS))
        self._greeted = True
        # The remote sees only what we write anew, so it is we who hold the client to these two.
        for key, value in settings:
            if key == MAX_FRAME_SIZE:
                self._requests.max_frame = min(max(value, self._requests.max_frame), MAX_HEAD)
            elif key == HEADER_TABLE_SIZE and value > DEFAULT_TABLE:
                self._request_blocks.decoder.allowed = MAX_TABLE
        return settings_frame(settings, flags)
