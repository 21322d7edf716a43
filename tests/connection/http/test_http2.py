"""The HTTP/2 rewriter between other people's encoders and decoders: hpack, hyperframe and h2."""

from itertools import pairwise

import hpack
import pytest
from egress_proxy.connection.downstream.h2c import H2cPreamble
from egress_proxy.connection.http.http2_settings import MAX_TABLE
from egress_proxy.connection.http.names import Names
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes
from hyperframe import frame as f
from hypothesis import example, given, settings
from hypothesis import strategies as st

from egress_proxy.connection.http.codec.http2_framing import MAX_FRAGMENTS, PREFACE, TURN
from egress_proxy.connection.http.codec.syntax import MAX_HEAD
from egress_proxy.connection.http.exchange import Exchange
from egress_proxy.connection.http.http2 import Http2
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.names import AliasId
from egress_proxy.model.results import Result
from egress_proxy.model.routing.route import Route
from egress_proxy.model.routing.target import Target
from egress_proxy.report.requests import RequestStats

ALIAS, REMOTE = b"pay.shop.svc", b"api.example.com"
SETTINGS = f.SettingsFrame(settings={SettingCodes.MAX_CONCURRENT_STREAMS: 100}).serialize()


def rewriter():
    host = REMOTE.decode()
    alias = Alias(AliasId("shop", "pay"), target=host)
    route = Route(alias.id, alias, Target(alias.id, host, 443, host, True), None)
    return Http2(
        Exchange(Names(route, ALIAS.decode(), 80, False), RequestStats())
    )  # originates TLS, so the scheme changes too


def request(host=ALIAS, scheme=b"http"):
    return [(b":authority", host), (b":method", b"POST"), (b":scheme", scheme), (b":path", b"/")]


def response(host=REMOTE, scheme=b"https"):
    location, cookie = b"%s://%s/a" % (scheme, host), b"a=b; Domain=" + host
    return [(b":status", b"302"), (b"location", location), (b"set-cookie", cookie)]


def headers(fields, stream=1):
    return f.HeadersFrame(stream, hpack.Encoder().encode(fields, False), flags=["END_HEADERS"]).serialize()


def pieces(data, cuts):
    edges = sorted({0, len(data), *(at % (len(data) + 1) for at in cuts)})
    return [data[a:b] for a, b in pairwise(edges)]


def feed(direction, data, cuts=()):
    out = b"".join(bytes(direction(memoryview(piece))) for piece in pieces(data, cuts))
    return out + b"".join(iter(lambda: bytes(direction(b"")), b""))  # what did not fit into one turn


def frames(data):
    while data:
        frame, size = f.Frame.parse_frame_header(memoryview(data[:9]))
        frame.parse_body(memoryview(data[9 : 9 + size]))
        yield frame, data[: 9 + size]
        data = data[9 + size :]


def decoded(data):
    """Each header block as its stream, weight, END_STREAM and fields; any other frame as its bytes."""
    decoder, seen = hpack.Decoder(), []
    for frame, raw in frames(data):
        if isinstance(frame, f.HeadersFrame):
            first, block = frame, b""
        elif not isinstance(frame, f.ContinuationFrame):
            seen.append(raw)
            continue
        block += frame.data
        if "END_HEADERS" in frame.flags:
            fields = decoder.decode(block, raw=True)
            seen.append((first.stream_id, first.stream_weight, "END_STREAM" in first.flags, fields))
    return seen


cuts = st.lists(st.integers(0, 99999), max_size=8) | st.just(range(1500))
# Few values, so that blocks repeat while the table under them changes. 127 and 255 lengthen a prefix.
values = st.sampled_from([b"", b"1", b"2", ALIAS, b"v" * 127, b"w" * 255])
extras = st.lists(st.tuples(st.sampled_from([b"x-a", b"x-b", b"accept"]), values), max_size=3)
others = st.sampled_from(
    [
        f.DataFrame(1, headers(request()), flags=["PADDED"], pad_length=3).serialize(),
        f.DataFrame(1).serialize(),
        f.WindowUpdateFrame(0, 7).serialize(),
        f.PingFrame(0, b"12345678").serialize(),
        f.RstStreamFrame(1).serialize(),
        b"\0\0\1\xf0\xff\0\0\0\0?",  # a type that nobody knows
    ]
)


@st.composite
def streams(draw, given_fields, wanted_fields):
    """Frames in every legal shape, and what they should decode to once rewritten."""
    encoder, data, wanted = hpack.Encoder(), SETTINGS, [SETTINGS]
    for stream in range(1, 2 * draw(st.integers(1, 8)), 2):
        if (size := draw(st.sampled_from([None, None, 0, 150, 4096]))) is not None:
            encoder.header_table_size = size
        more = draw(extras)
        block = encoder.encode(given_fields + more, huffman=draw(st.booleans()))
        first, *rest = pieces(block, draw(st.lists(st.integers(0, 999), max_size=2)))
        flags = draw(st.sets(st.sampled_from(["PADDED", "PRIORITY", "END_STREAM"])))
        weight, padding = 9 * ("PRIORITY" in flags), 5 * ("PADDED" in flags)
        parts = [f.HeadersFrame(stream, first, flags=flags, stream_weight=weight, pad_length=padding)]
        parts += [f.ContinuationFrame(stream, piece) for piece in rest]
        parts[-1].flags.add("END_HEADERS")
        other = draw(others)
        data += b"".join(part.serialize() for part in parts) + other
        wanted += (stream, weight, "END_STREAM" in flags, wanted_fields + more), other
    return data, wanted


requests = streams(request(), request(REMOTE, b"https"))


@settings(max_examples=60)
@given(requests, cuts)
def test_requests_are_routed_and_rewritten_however_they_are_cut(stream, cuts):
    data, wanted = stream
    assert decoded(feed(rewriter().up, PREFACE + data, cuts).removeprefix(PREFACE)) == wanted
    opening = H2cPreamble()
    assert b"".join(map(opening.feed, pieces(data, cuts))) == f.SettingsFrame(flags=["ACK"]).serialize()
    assert opening.for_remote == PREFACE + data
    assert (opening.host, opening.stream) == (ALIAS.decode(), 1)


@settings(max_examples=60)
@given(streams(response(), response(ALIAS, b"http")), cuts, st.integers(0, 9999))
def test_responses_are_rewritten_and_a_drain_notice_falls_between_frames(stream, cuts, when):
    (data, wanted), http = stream, rewriter()
    when %= len(data)

    def down(piece):
        return bytes(http.down(piece)) + http.pending_output()[1]

    before = feed(down, data[:when], cuts)
    http.wind_down()
    seen = decoded(before + http.pending_output()[1] + feed(down, data[when:], cuts))
    seen.remove(f.GoAwayFrame(0, 2**31 - 1).serialize())
    assert seen == wanted


@given(requests, st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), min_size=1, max_size=3), cuts)
def test_damage_is_refused_or_passed_alike_however_it_is_cut(stream, damage, cuts):
    data = bytearray(stream[0])
    for at, byte in damage:
        data[at % len(data)] = byte
    whole, cut = rewriter(), rewriter()
    assert feed(cut.up, PREFACE + data, cuts) == feed(whole.up, PREFACE + data)
    assert str(cut.failure) == str(whole.failure)


tables = st.none() | st.sampled_from([0, 100, 4096, 1 << 20])
ONE, TWO = [(b"x-a", b"1")], [(b"x-a", b"2")]


@settings(max_examples=30)
@given(st.lists(st.tuples(tables, tables, extras), min_size=1, max_size=6), cuts)
@example([(None, None, []), (0, 0, [(b"x-a", b"~" * 20_000)])], ())
def test_h2_converses_while_either_end_resizes_its_table(exchanges, cuts):
    client, server = (H2Connection(H2Configuration(client_side=side)) for side in (True, False))
    http, heard = rewriter(), []

    def settle():
        for _ in range(2):
            heard.extend(server.receive_data(feed(http.up, client.data_to_send(), cuts)))
            heard.extend(client.receive_data(feed(http.down, server.data_to_send(), cuts)))

    def last(kind):
        return [event for event in heard if isinstance(event, kind)][-1]

    client.initiate_connection(), server.initiate_connection(), settle()
    for *sizes, more in exchanges:
        for end, size in zip((client, server), sizes, strict=True):
            if size is not None:
                end.update_settings({SettingCodes.HEADER_TABLE_SIZE: size})
        settle()
        assert max(client.encoder.header_table_size, server.encoder.header_table_size) <= MAX_TABLE
        client.send_headers(stream := client.get_next_available_stream_id(), request() + more, True)
        settle()
        assert (last(events.RequestReceived).headers, http.progress is Progress.IDLE) == (
            request(REMOTE, b"https") + more,
            False,
        )
        server.send_headers(stream, response() + more)
        server.send_headers(stream, ONE, end_stream=True)
        settle()
        assert last(events.ResponseReceived).headers == response(ALIAS, b"http") + more
        assert (last(events.TrailersReceived).headers, http.progress is Progress.IDLE) == (ONE, True)


@given(st.lists(st.tuples(st.sampled_from([ONE, TWO, ONE + TWO]), st.sampled_from([None, None, 40, 80]))))
@example([(fields, None) for fields in (ONE, ONE, TWO, TWO, ONE)])
def test_a_repeated_block_is_read_against_the_table_as_it_now_is(steps):
    encoder, http = hpack.Encoder(), rewriter()
    for fields, size in steps:
        encoder.header_table_size = size or encoder.header_table_size
        out = http.down(f.HeadersFrame(1, encoder.encode(fields), flags=["END_HEADERS"]).serialize())
        assert decoded(out) == [(1, 0, False, fields)]


def test_a_burst_is_rewritten_in_bounded_turns():
    encoder, http, field = hpack.Encoder(), rewriter(), [(b"x-a", b"b" * 4000)]
    blocks = [encoder.encode(request() + field) for _ in range(1000)]  # a few bytes each, after the first
    burst = [f.HeadersFrame(2 * n + 1, block, flags=["END_HEADERS"]) for n, block in enumerate(blocks)]
    turns = [http.up(PREFACE + b"".join(frame.serialize() for frame in burst))]
    while http.has_more[0]:
        turns.append(http.up(b""))
    assert (max(map(len, turns)) < 2 * TURN, http.failure) == (True, None)
    assert [each[0] for each in decoded(b"".join(turns).removeprefix(PREFACE))] == list(range(1, 2000, 2))


@given(cuts)
def test_nothing_of_a_refused_stream_passes_and_its_window_is_given_back(cuts):
    http = rewriter()
    http.down(SETTINGS)
    refused = [
        f.DataFrame(1, bytes(900)),
        f.WindowUpdateFrame(1, 5),
        f.DataFrame(1, b"end"),
        f.RstStreamFrame(1),
    ]
    allowed = headers(request(), 3) + f.DataFrame(3, b"body").serialize()
    data = headers(request(b"other.test")) + b"".join(each.serialize() for each in refused) + headers(ONE)
    assert feed(http.up, PREFACE + data + allowed, cuts) == feed(rewriter().up, PREFACE + allowed)
    assert decoded(http.pending_output()[1]) == [
        (1, 0, True, [(b":status", b"421")]),
        f.RstStreamFrame(1).serialize(),
        f.WindowUpdateFrame(0, 903).serialize(),
    ]


def test_a_refusal_does_not_wait_for_a_download_to_pause():
    http, data = rewriter(), f.DataFrame(1, bytes(100)).serialize()
    start = http.down(SETTINGS + data[:50])
    http.up(PREFACE + headers(request(b"other.test"), 3))
    assert http.pending_output()[1] == b""
    seen = decoded(start + http.down(data[50:] + data[:50]) + http.down(data[50:]))
    assert seen[1:3] == [data, (3, 0, True, [(b":status", b"421")])] and seen[-1] == data


def test_alternative_services_are_dropped():
    assert rewriter().down(SETTINGS + f.AltSvcFrame(0, b"https://a", b'h3=":443"').serialize()) == SETTINGS


def test_refused_requests_use_up_a_turn_too():
    encoder, http, fields = hpack.Encoder(), rewriter(), [*request(b"other.test"), (b"x-a", b"b" * 4000)]
    burst = [f.HeadersFrame(2 * n + 1, encoder.encode(fields), flags=["END_HEADERS"]) for n in range(100)]
    assert http.up(PREFACE + b"".join(frame.serialize() for frame in burst)) == PREFACE
    assert http.has_more[0]


def test_a_promise_names_the_alias():
    block = hpack.Encoder().encode(request(REMOTE, b"https"))
    promise = f.PushPromiseFrame(1, 2, block, flags=["END_HEADERS"])
    [(frame, _)] = frames(rewriter().down(promise.serialize()))
    assert (frame.promised_stream_id, hpack.Decoder().decode(frame.data, raw=True)) == (2, request())


@pytest.mark.parametrize("name", [b"authorization", b"set-cookie"])
def test_a_field_that_must_never_be_indexed_stays_so(name):
    [(*_, [field])] = decoded(rewriter().down(headers([hpack.NeverIndexedHeaderTuple(name, b"a=b")])))
    assert not field.indexable


def test_a_drain_notice_never_raises_the_last_stream_that_the_remote_named():
    http = rewriter()
    http.wind_down()
    out = bytes(http.down(SETTINGS + f.GoAwayFrame(0, 5).serialize())) + http.pending_output()[1]
    assert {frame.last_stream_id for frame, _ in frames(out) if isinstance(frame, f.GoAwayFrame)} == {5}


def continued(count):
    start, end = f.HeadersFrame(1, b"\x82"), f.ContinuationFrame(1, flags=["END_HEADERS"])
    return start.serialize() + f.ContinuationFrame(1).serialize() * (count - 2) + end.serialize()


def weighing(size):
    """HPACK counts 32 bytes for each field."""
    return headers([(b"a", b"b" * (size - 33))])


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize(("block", "limit"), [(continued, MAX_FRAGMENTS), (weighing, MAX_HEAD)])
@pytest.mark.parametrize("over", [0, 1])
def test_bounds(direction, block, limit, over):
    http = rewriter()
    http.up(PREFACE)
    http.down(f.SettingsFrame(settings={SettingCodes.MAX_FRAME_SIZE: 1 << 20}).serialize())
    out = getattr(http, direction)(block(limit + over))
    assert (bool(out), bool(http.failure)) == (not over, bool(over))


REPEATED = hpack.Encoder().encode([(b"a", b"b" * 4000)] * 17)
FAULTS = {
    "a small block that decodes to a large list": f.HeadersFrame(
        1, REPEATED, flags=["END_HEADERS"]
    ).serialize(),
    "a frame too long to wait for": b"\xff\xff\xff\1\4\0\0\0\1",
    "an interrupted block": f.HeadersFrame(1).serialize() + f.DataFrame(1).serialize(),
    "a continuation of nothing": f.ContinuationFrame(1, flags=["END_HEADERS"]).serialize(),
    "an index past the table": f.HeadersFrame(1, b"\xc0", flags=["END_HEADERS"]).serialize(),
    "CONNECT": headers([(b":method", b"CONNECT"), (b":authority", ALIAS)]),
    "a path that is a URL": headers([*request()[:3], (b":path", b"https://other.test/")]),
    "a host in a trailer": headers([(b"host", b"other.test")]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_passes_after_a_fault(fault):
    http = rewriter()
    assert http.up(PREFACE + SETTINGS + FAULTS[fault]) == PREFACE + SETTINGS
    assert (http.failure.result, http.up(headers(request(), 3))) == (Result.BAD_HTTP, b"")


def test_the_remotes_reset_is_written_apart_from_the_response_before_it():
    body, reset = f.DataFrame(1, b"done", flags=["END_STREAM"]).serialize(), f.RstStreamFrame(1).serialize()
    http = rewriter()
    assert bytes(http.down(SETTINGS + headers(response()) + body + reset)).endswith(body)
    assert http.needs_attention and http.has_more == (False, True)
    assert http.down(b"") == reset and http.has_more == (False, False)


@pytest.mark.parametrize("size", [16_300, 20_000, 40_000])
def test_a_block_that_leaves_larger_than_a_frame_ends_only_in_its_last(size):
    http, large = rewriter(), (b"x-large", b"0" * size)  # with Huffman's code it comes smaller than it leaves
    repeated = [(b"x-same", b"v" * 2000)] * 10
    for stream, extra in (1, [large]), (3, repeated):
        block = hpack.Encoder().encode([*request(), *extra])
        parts = [block[at : at + 16384] for at in range(0, len(block), 16384)]
        sent = [f.HeadersFrame(stream, parts[0]), *(f.ContinuationFrame(stream, part) for part in parts[1:])]
        sent[-1].flags.add("END_HEADERS")
        start = PREFACE * (stream == 1)
        out = feed(http.up, start + b"".join(each.serialize() for each in sent)).removeprefix(start)
        assert [fields for *_, fields in decoded(out)] == [[*request(REMOTE, b"https"), *extra]]
