"""No response that holds a key gets through either rewriter, and every other gets through unchanged."""

import gzip
import zlib
from base64 import b64encode
from itertools import pairwise
from urllib.parse import quote

import h11
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hypothesis import given
from hypothesis import strategies as st

from egress_proxy.connection.http import screen
from egress_proxy.connection.http.http2 import Http2
from egress_proxy.model.results import Result
from egress_proxy.model.secrets.kinds import BASIC_AUTH, parse_credentials
from tests.connection.http.test_http1 import GET
from tests.support.rewriters import ALIAS, Relayed, chain_for

KEY = b"sk_sk_live/0123+4567"
CODINGS = {
    b"identity": bytes,
    b"gzip": gzip.compress,
    b"x-gzip": lambda body: gzip.compress(body[: len(body) // 2]) + gzip.compress(body[len(body) // 2 :]),
    b"deflate": zlib.compress,
    b"Deflate": lambda body: zlib.compress(body, wbits=-15),
}
REQUEST = [(b":method", b"GET"), (b":scheme", b"https"), (b":authority", ALIAS), (b":path", b"/")]
near_misses = st.lists(
    st.sampled_from([KEY[:size] for size in (1, 3, 5, len(KEY) - 1)] + [b"x" * 900, b"\n"])
)
cuts = st.lists(st.integers(0, 9999), max_size=6) | st.just(range(300))


def keyed():
    return chain_for(credentials=parse_credentials("", {"Authorization": b"Bearer " + KEY}))


def http1():
    (rewriter := Relayed(keyed())).up(GET)
    return rewriter


def pieces(data, cuts):
    edges = sorted({0, len(data), *(at % (len(data) + 1) for at in cuts)})
    return [data[a:b] for a, b in pairwise(edges)]


def drained(rewriter, data, cuts=()):
    out = b""
    for piece in pieces(data, cuts):
        out += rewriter.down(piece)
        while rewriter.remotes[0].has_more and not rewriter.flow.ending:
            out += rewriter.down()
    return out


def framed(framing, coding, body, chunks):
    head = b"HTTP/1.1 401 No\r\nContent-Encoding: %s\r\n" % coding
    if framing == "chunks":
        body = b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in pieces(body, chunks)) + b"0\r\n\r\n"
    fields = {"length": b"Content-Length: %d\r\n" % len(body), "chunks": b"Transfer-Encoding: chunked\r\n"}
    return head + fields.get(framing, b"") + b"\r\n" + body


def readable(coding, body):
    """All that a client could get from a body that may be cut short."""
    text = b""
    while body and coding != b"identity":
        inflater = zlib.decompressobj(-15 if coding == b"Deflate" else 47)
        text, body = text + inflater.decompress(body), inflater.unused_data
    return text + body


def body_in(stream):
    (client := h11.Connection(h11.CLIENT)).send(
        h11.Request(method="GET", target="/", headers=[("host", "a")])
    )
    client.receive_data(stream or b"H")
    seen = iter(client.next_event, h11.NEED_DATA)
    return b"".join(event.data for event in seen if isinstance(event, h11.Data))


@given(st.sampled_from(["length", "chunks", "close"]), st.sampled_from([*CODINGS]), near_misses, cuts, cuts)
def test_http1_passes_near_misses_byte_for_byte(framing, coding, parts, chunks, reads):
    rewriter, response = http1(), framed(framing, coding, CODINGS[coding](b"".join(parts)), chunks)
    assert drained(rewriter, response, reads) + rewriter.remote_closes() == response
    assert not rewriter.failure


@given(st.sampled_from(["length", "chunks", "close"]), st.sampled_from([*CODINGS]), near_misses, cuts, cuts)
def test_http1_lets_no_byte_of_a_key_through(framing, coding, parts, chunks, reads):
    rewriter, before = http1(), b"".join(parts) + b" "
    out = drained(rewriter, framed(framing, coding, CODINGS[coding](before + KEY + b"."), chunks), reads)
    assert before.startswith(readable(coding, body_in(out)))
    assert rewriter.failure[:2] == (
        Result.CREDENTIAL_ECHOED,
        "the remote's 401 held the value of 'Authorization'",
    )
    assert rewriter.session.last_words(rewriter.failure)[:12] == (b"" if out else b"HTTP/1.1 502")


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 302 Found\r\nLocation: /?k=%s\r\n\r\n" % quote(KEY, safe="").encode(),
        b"HTTP/1.1 200 OK\r\nX-Echo: Bearer %s\r\n\r\n" % KEY,
        b"HTTP/1.1 401 %s\r\n\r\n" % KEY,
        b"HTTP/1.1 103 Hints\r\nLink: <%s>\r\n\r\n" % KEY,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Echo: %s\r\n\r\n" % KEY,
        b'HTTP/1.1 200 OK\r\n\r\n{"key": "%s"}' % KEY.replace(b"/", b"\\/"),
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nnot gzip at all: " + KEY,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n" + gzip.compress(KEY * 9, mtime=0),
    ],
)
def test_http1_wherever_it_stands(response):
    assert not drained(rewriter := http1(), response)
    assert rewriter.failure.result is Result.CREDENTIAL_ECHOED


@pytest.mark.parametrize("coding", [b"br", b"zstd", b"gzip, gzip"])
def test_a_coding_that_cannot_be_searched_is_refused(coding):
    assert not drained(rewriter := http1(), framed("length", coding, b"?", ()))
    assert (rewriter.failure.result, rewriter.failure.status) == (Result.BAD_HTTP, 502)


def test_only_a_tail_that_could_begin_the_key_waits():
    rewriter = http1()
    assert rewriter.down(b"HTTP/1.1 200 OK\r\n\r\ndata: 1\n\ndata: sk_").endswith(b"data: 1\n\ndata: ")
    assert rewriter.down(b"test\n\n") == b"sk_test\n\n"


def test_a_binary_message_that_ends_as_the_key_begins_does_not_wait():
    response = b"HTTP/1.1 200 OK\r\nContent-Type: application/x-protobuf\r\n\r\nask"
    assert http1().down(response) == response


def test_a_body_that_inflates_a_thousandfold_takes_many_turns():
    rewriter, response = http1(), framed("length", b"gzip", gzip.compress(bytes(32 * screen.TURN)), ())
    turns = [rewriter.down(response)]
    while rewriter.remotes[0].has_more:
        turns.append(rewriter.down(b""))
    assert len(turns) > 32 and b"".join(turns) == response


@pytest.mark.parametrize(
    ("kind", "data", "watched"),
    [
        ("", {"X-Api-Key": b"k" * 12, "X-Account": b"a" * 12, "X-Token": b"short"}, [b"k" * 12]),
        ("", {"X-One": b"k" * 12, "X-Two": b"a" * 12}, [b"k" * 12, b"a" * 12]),
        ("", {"Authorization": b'Token token="' + KEY + b'"'}, [KEY]),
        ("", {"Cookie": b"lang=en; sid=" + KEY}, [KEY]),
        (BASIC_AUTH, {"username": b"someone@example.com", "password": KEY}, [KEY]),
        (BASIC_AUTH, {"username": KEY}, [KEY, b64encode(KEY + b":")]),
        (BASIC_AUTH, {"username": KEY, "password": b"X"}, [KEY]),
    ],
)
def test_which_values_are_watched(kind, data, watched):
    found = parse_credentials(kind, data).watched()
    assert set(watched) <= set(found)
    assert not {b"a" * 12, b"short", b"someone@example.com"} - set(watched) & set(found)


class Http2Pair:
    """h2's client and server, with the rewriter between them."""

    def __init__(self, reads=()):
        self.rewriter = Relayed(keyed(), Http2, speaks_http1=False, extended_connect=False)
        self.client, self.remote = (H2Connection(H2Configuration(side)) for side in (True, False))
        self.reads, self.seen, self.heard = reads, [], []
        for each in self.client, self.remote:
            each.initiate_connection()
        for stream in 1, 3:
            self.client.send_headers(stream, REQUEST, end_stream=True)
        self.settle()

    def settle(self):
        for _ in range(3):
            self.heard += self.remote.receive_data(self.rewriter.up(self.client.data_to_send()))
            down = drained(self.rewriter, self.remote.data_to_send(), self.reads)
            self.seen += (seen := self.client.receive_data(down + self.rewriter.client.take_sent()))
            for event in seen:
                if isinstance(event, events.DataReceived):
                    self.client.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def answer(self, stream, coding, body, frames, padding=None, trailers=None):
        self.remote.send_headers(stream, [(b":status", b"401"), (b"content-encoding", coding)])
        for piece in pieces(CODINGS[coding](body), [*frames, 9000, 18000]):
            self.remote.send_data(stream, piece, pad_length=padding)
        if trailers:
            self.remote.send_headers(stream, trailers, end_stream=True)
        else:
            self.remote.end_stream(stream)

    def of(self, kind, stream):
        return [each for each in self.seen if isinstance(each, kind) and each.stream_id == stream]

    def body(self, stream):
        return b"".join(each.data for each in self.of(events.DataReceived, stream))

    def loses_no_window(self):
        """What was withheld is not charged to the remote for ever."""
        return self.remote.outbound_flow_control_window >= self.client.inbound_flow_control_window // 2


@given(st.sampled_from([*CODINGS]), near_misses, cuts, cuts, st.none() | st.integers(0, 9), st.booleans())
def test_http2_ends_the_one_stream_and_keeps_the_windows_true(coding, parts, frames, reads, padding, trailed):
    pair, clean = Http2Pair(reads), b"".join(parts[:20])
    pair.answer(1, coding, clean + b" " + KEY + clean, frames, padding)
    pair.answer(3, coding, clean, frames, padding, trailed and [(b"grpc-status", b"0")])
    pair.settle()
    [status] = [dict(each.headers)[b":status"] for each in pair.of(events.ResponseReceived, 1)]
    if status == b"502":
        assert pair.body(1).startswith(b"egress-proxy: ")
    else:
        assert (clean + b" ").startswith(readable(coding, pair.body(1)))
        assert pair.of(events.StreamReset, 1) and not pair.of(events.StreamEnded, 1)
    assert readable(coding, pair.body(3)) == clean and pair.of(events.StreamEnded, 3)
    assert pair.loses_no_window() and not pair.rewriter.flow.ending


def test_http2_heads_trailers_and_last_words():
    pair = Http2Pair()
    assert not pair.remote.remote_settings.enable_push
    pair.remote.send_headers(1, [(b":status", b"302"), (b"location", KEY)])
    pair.answer(3, b"identity", b"body", (), trailers=[(b"grpc-message", KEY)])
    pair.settle()
    assert {each.stream_id for each in pair.heard if isinstance(each, events.StreamReset)} == {1}
    assert dict(pair.of(events.ResponseReceived, 1)[0].headers)[b":status"] == b"502"
    assert pair.of(events.StreamReset, 3) and pair.loses_no_window()
    pair.remote.close_connection(11, KEY)
    assert KEY not in pair.rewriter.down(pair.remote.data_to_send()) + repr(pair.seen).encode()


def test_http2_a_client_cannot_read_it_by_resetting_its_stream_first():
    pair = Http2Pair()
    pair.answer(1, b"identity", KEY, ())
    pair.client.reset_stream(1)
    pair.rewriter.up(pair.client.data_to_send())
    assert KEY not in pair.rewriter.down(pair.remote.data_to_send())
