"""An HTTP/2 session frame by frame, between other people's encoders and decoders: hpack and hyperframe."""

import math
import tracemalloc
from itertools import pairwise

import hpack
import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe import frame as f
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from egress_proxy.connection.http.codec.header_decoder import MAX_BLOCK
from egress_proxy.connection.http.codec.http2_framing import FRAME_SIZE, MAX_WINDOW, PREFACE, WINDOW
from egress_proxy.connection.http.codec.http2_peer import MAX_FRAGMENTS, MAX_STREAMS, TURN
from egress_proxy.connection.http.codec.http2_streams import MAX_QUEUED
from egress_proxy.connection.http.codec.syntax import MAX_HEAD
from egress_proxy.connection.http.http2 import Http2
from egress_proxy.connection.relay.rewriter import Progress
from egress_proxy.model.aliases.rules import parse_rules
from egress_proxy.model.results import Result
from egress_proxy.model.secrets.credentials import Credentials
from tests.support.rewriters import ALIAS, REMOTE, Relayed, chain_for

OK, ONE = [(b":status", b"200")], [(b"x-a", b"1")]


def setting(**values):
    return f.SettingsFrame(settings={SettingCodes[key]: value for key, value in values.items()}).serialize()


def greeted(**options):
    """It originates TLS, so the scheme changes too."""
    chain = chain_for(client_tls=False, allow_requests=parse_rules(["POST /"]), **options)
    http = Relayed(chain, Http2, speaks_http1=False, extended_connect=False)
    http.up(PREFACE + setting())
    http.client.take_sent()
    return http


def asked(**options):
    """With a request on stream 1, and a remote that has greeted."""
    (http := greeted(**options)).up(headers(request()))
    http.down(setting())
    http.up()
    return http


def request(path=b"/"):
    return [(b":authority", ALIAS), (b":method", b"POST"), (b":scheme", b"http"), (b":path", path)]


FORBIDDEN = request(b"/admin")


def response(host=REMOTE, scheme=b"https"):
    location, cookie = b"%s://%s/a" % (scheme, host), b"a=b; Domain=" + host
    return [(b":status", b"302"), (b"location", location), (b"set-cookie", cookie)]


def headers(fields, stream=1, end=False, encoder=None):
    block = (encoder or hpack.Encoder()).encode(fields, huffman=False)
    first, *rest = (block[at : at + FRAME_SIZE] for at in range(0, len(block), FRAME_SIZE))
    parts = [f.HeadersFrame(stream, first, flags=["END_STREAM"] * end)]
    parts += [f.ContinuationFrame(stream, piece) for piece in rest]
    parts[-1].flags.add("END_HEADERS")
    return b"".join(part.serialize() for part in parts)


def data(stream, body, end=False):
    return f.DataFrame(stream, body, flags=["END_STREAM"] * end).serialize()


def reset(stream, code=0):
    return f.RstStreamFrame(stream, code).serialize()


def pieces(data, cuts):
    edges = sorted({0, len(data), *(at % (len(data) + 1) for at in cuts)})
    return [data[a:b] for a, b in pairwise(edges)]


def feed(direction, data, cuts=()):
    out = b"".join(direction(memoryview(piece)) for piece in pieces(data, cuts))
    return out + b"".join(iter(direction, b""))  # what did not fit into one turn


def frames(data):
    while data:
        frame, size = f.Frame.parse_frame_header(memoryview(data[:9]))
        frame.parse_body(memoryview(data[9 : 9 + size]))
        yield frame, data[: 9 + size]
        data = data[9 + size :]


def decoded(data):
    """Each header block as its stream, END_STREAM and fields. DATA, RST_STREAM and GOAWAY as their bytes."""
    decoder, seen = hpack.Decoder(MAX_BLOCK), []
    for frame, raw in frames(data.removeprefix(PREFACE)):
        if isinstance(frame, f.DataFrame | f.RstStreamFrame | f.GoAwayFrame):
            seen.append(raw)
        elif isinstance(frame, f.HeadersFrame):
            first, block = frame, b""
        if isinstance(frame, f.HeadersFrame | f.ContinuationFrame):
            assert len(frame.data) <= FRAME_SIZE
            block += frame.data
            if "END_HEADERS" in frame.flags:
                seen.append((first.stream_id, "END_STREAM" in first.flags, decoder.decode(block, raw=True)))
    return seen


def statuses(data):
    return [(each[0], int(each[2][0][1])) for each in decoded(data) if isinstance(each, tuple)]


cuts = st.lists(st.integers(0, 99999), max_size=8) | st.just(range(1500))
# Few values, so that blocks repeat while the table under them changes. 127 and 255 lengthen a prefix.
values = st.sampled_from([b"", b"1", b"2", ALIAS, b"v" * 127, b"w" * 255])
extras = st.lists(st.tuples(st.sampled_from([b"x-a", b"x-b", b"accept"]), values), max_size=3)
others = st.sampled_from(
    [
        f.WindowUpdateFrame(0, 7).serialize(),
        f.PingFrame(0, b"12345678").serialize(),
        f.PriorityFrame(99).serialize(),
        f.AltSvcFrame(0, b"https://a", b'h3=":443"').serialize(),
        b"\0\0\1\xf0\xff\0\0\0\0?",  # a type that nobody knows
    ]
)


@st.composite
def streams(draw, given_fields, wanted_fields):
    """Frames in every legal shape, and what they should decode to at the other end."""
    encoder, sent, wanted = hpack.Encoder(), b"", []
    for stream in range(1, 2 * draw(st.integers(1, 8)), 2):
        if (size := draw(st.sampled_from([None, None, 0, 150, 4096]))) is not None:
            encoder.header_table_size = size
        more = draw(extras)
        block = encoder.encode(given_fields + more, huffman=draw(st.booleans()))
        first, *rest = pieces(block, draw(st.lists(st.integers(0, 999), max_size=2)))
        flags = draw(st.sets(st.sampled_from(["PADDED", "PRIORITY", "END_STREAM"])))
        parts = [f.HeadersFrame(stream, first, flags=flags, pad_length=5 * ("PADDED" in flags))]
        parts += [f.ContinuationFrame(stream, piece) for piece in rest]
        parts[-1].flags.add("END_HEADERS")
        wanted.append((stream, "END_STREAM" in flags, wanted_fields + more))
        if "END_STREAM" not in flags:
            parts.append(f.DataFrame(stream, headers(request()), flags=["PADDED"], pad_length=3))
            wanted.append(data(stream, headers(request())))
        sent += b"".join(part.serialize() for part in parts) + draw(others)
    return sent, wanted


SENT_ON = [(b":authority", REMOTE), (b":scheme", b"https"), (b":method", b"POST"), (b":path", b"/")]
requests = streams(request(), SENT_ON)


@settings(max_examples=60)
@given(requests, cuts)
def test_requests_are_rewritten_however_they_are_cut(stream, cuts):
    sent, wanted = stream
    seen = decoded(feed(greeted().up, sent, cuts))
    bodies = [each for each in seen if isinstance(each, bytes)]
    assert [each for each in seen if each not in bodies] + bodies == sorted(wanted, key=bodies.__contains__)


@settings(max_examples=60)
@given(streams(response(), response(ALIAS, b"http")), cuts, st.integers(0, 9999))
def test_responses_are_rewritten_and_a_drain_notice_falls_between_frames(stream, cuts, when):
    (sent, wanted), http = stream, asked()
    http.up(b"".join(headers(request(), number) for number in range(3, 17, 2)))
    when %= len(sent)
    before = feed(http.down, sent[:when], cuts)
    http.session.wind_down()
    seen = decoded(before + feed(http.down, sent[when:], cuts))
    seen.remove(f.GoAwayFrame(0, 2**31 - 1).serialize())
    assert seen == wanted


@given(requests, st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), min_size=1, max_size=3), cuts)
def test_damage_is_refused_or_passed_alike_however_it_is_cut(stream, damage, cuts):
    sent = bytearray(stream[0])
    for at, byte in damage:
        sent[at % len(sent)] = byte
    whole, cut = greeted(), greeted()
    feed(cut.up, sent, cuts), feed(whole.up, sent)
    assert (cut.flow.ending, cut.record.requests) == (whole.flow.ending, whole.record.requests)


@pytest.mark.parametrize("name", [b"authorization", b"set-cookie"])
def test_a_field_that_must_never_be_indexed_stays_so(name):
    [(*_, [_, field])] = decoded(asked().down(headers([*OK, hpack.NeverIndexedHeaderTuple(name, b"a=b")])))
    assert not field.indexable


@pytest.mark.parametrize("extra", [[(b"x-large", b"0" * 16_350)], [(b"x-same", b"v" * 2000)] * 20])
def test_a_block_may_leave_in_more_frames_than_it_came_in(extra):
    assert decoded(feed(greeted().up, headers(request() + extra))) == [(1, False, SENT_ON + extra)]


def test_the_trailers_of_a_request_that_waited_cannot_contradict_a_credential():
    http = asked(credentials=Credentials(((b"X-Api-Key", b"sk_live_0123456789"),)))
    http.down(setting(MAX_CONCURRENT_STREAMS=1))
    waiting = headers(request(), 3) + data(3, b"body") + headers([(b"x-api-key", b"mine"), *ONE], 3, True)
    assert http.up(waiting) == f.SettingsFrame(flags=["ACK"]).serialize()
    assert decoded(http.up(reset(1)))[-2:] == [data(3, b"body"), (3, True, ONE)]


# Faults

MALFORMED = {
    "CONNECT": [(b":method", b"CONNECT"), (b":authority", ALIAS)],
    "a path that is a URL": request(b"https://other.test/"),
    "a space in the path": request(b"/a b"),
    "two paths": [*request(), (b":path", b"/")],
    "no method": request()[2:],
    "a late pseudo-header": ONE + request(),
    "upper case": [*request(), (b"X-A", b"1")],
    "a line end": [*request(), (b"x-a", b"1\r\nhost: other.test")],
    "a field of HTTP/1": [*request(), (b"transfer-encoding", b"chunked")],
    "two lengths": [*request(), (b"content-length", b"1"), (b"content-length", b"0")],
    "a length and no body": [*request(), (b"content-length", b"1")],
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_request_gets_400_and_costs_no_other(fault):
    http = asked()
    assert decoded(http.up(headers(MALFORMED[fault], 3, True) + headers(request(), 5))) == [
        (3, False, SENT_ON)
    ]
    assert statuses(http.down(headers(OK, 3))) == [(3, 400), (5, 200)]


LATE_FAULTS = {
    "a host in a trailer": data(3, b"ab") + headers([(b"host", b"other.test")], 3, True),
    "trailers that end nothing": data(3, b"ab") + headers(ONE, 3),
    "too long a body": data(3, b"abc"),
    "too short a body": data(3, b"a", True),
    "too large a window": f.WindowUpdateFrame(3, MAX_WINDOW).serialize(),
}


@pytest.mark.parametrize("fault", LATE_FAULTS)
def test_a_fault_in_a_request_that_has_left_resets_its_stream_only(fault):
    http = asked()
    http.up(headers([*request(), (b"content-length", b"2")], 3))
    assert decoded(http.up(LATE_FAULTS[fault]))[-1] == reset(3, ErrorCodes.CANCEL)
    code = ErrorCodes.FLOW_CONTROL_ERROR if "window" in fault else ErrorCodes.PROTOCOL_ERROR
    assert decoded(http.down(headers(OK))) == [reset(3, code), (1, False, OK)]


@pytest.mark.parametrize("fault", [headers(ONE), headers([(b":status", b"101")]), data(1, b"early")])
def test_a_malformed_response_is_a_502_on_its_stream(fault):
    http = asked()
    assert (statuses(http.down(fault)), http.flow.ending) == ([(1, 502)], None)
    assert decoded(http.up()) == [reset(1, ErrorCodes.PROTOCOL_ERROR)]


def continued(count):
    start, end = f.HeadersFrame(3, b"\x82"), f.ContinuationFrame(3, flags=["END_HEADERS"])
    return start.serialize() + f.ContinuationFrame(3).serialize() * (count - 2) + end.serialize()


FATAL = {
    "a frame too long to wait for": b"\xff\xff\xff\1\4\0\0\0\1",
    "an interrupted block": f.HeadersFrame(1).serialize() + data(1, b""),
    "a continuation of nothing": f.ContinuationFrame(1, flags=["END_HEADERS"]).serialize(),
    "an index past the table": f.HeadersFrame(1, b"\xd0", flags=["END_HEADERS"]).serialize(),
    "too many continuations": continued(MAX_FRAGMENTS + 1),
    "a push": f.PushPromiseFrame(1, 2, b"\x82", flags=["END_HEADERS"]).serialize(),
}


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("fault", FATAL)
def test_nothing_passes_after_a_fault_of_the_connection(fault, direction):
    http = asked()
    assert getattr(http, direction)(FATAL[fault] + data(1, b"more")) == b""
    assert http.flow.ending.refusal.result is Result.BAD_HTTP


@pytest.mark.parametrize("over", [0, 1])
def test_a_head_past_the_limit_gets_431_and_leaves_the_table_right(over):
    http, encoder = greeted(), hpack.Encoder()
    room = MAX_HEAD - sum(len(name + value) + 32 for name, value in [*request(), *ONE, (b"a", b"")])
    large = hpack.NeverIndexedHeaderTuple(b"a", b"b" * (room + over))
    sent = headers([*request(), large, *ONE], 1, True, encoder) + headers(request() + ONE, 3, True, encoder)
    assert [each[2][-1:] for each in decoded(feed(http.up, sent))] == [ONE] * (2 - over)
    assert statuses(http.client.take_sent()) == [(1, 431)] * over


@given(cuts)
def test_nothing_of_a_refused_stream_passes_and_its_window_is_given_back(cuts):
    http = asked()
    refused = headers(FORBIDDEN, 3) + data(3, bytes(900)) + data(3, b"end") + headers(ONE, 3, True)
    assert decoded(feed(http.up, refused + headers(request(), 5), cuts)) == [(3, False, SENT_ON)]
    answer = http.client.take_sent()
    updates = [each for each, _ in frames(answer) if isinstance(each, f.WindowUpdateFrame)]
    assert (statuses(answer), sum(each.window_increment for each in updates)) == ([(3, 403)], 903)


def test_an_upload_that_stalls_is_refused_in_the_end():
    http = greeted()
    http.up(headers([*FORBIDDEN, (b"content-length", b"10")]) + data(1, b"some"))
    assert statuses(http.client.take_sent()) == []
    http.flow.poller.timers.fire(math.inf)
    answer = http.client.take_sent()
    assert (statuses(answer), decoded(answer)[-1]) == ([(1, 403)], reset(1))


# Endings


def test_a_remotes_goaway_names_the_clients_last_stream_that_it_served_and_is_never_raised():
    http = asked()
    http.up(headers(FORBIDDEN, 3, True))
    http.up(b"".join(headers(request(), number) for number in (5, 7, 9)))
    http.client.take_sent()
    assert decoded(http.down(f.GoAwayFrame(0, 3).serialize())) == [goaway := f.GoAwayFrame(0, 5).serialize()]
    http.session.wind_down()
    assert (http.up(headers(request(), 11)), decoded(http.down())) == (b"", [goaway])


def test_an_unserved_stream_below_one_that_we_answered_is_refused_by_name():
    http = asked()
    http.up(headers(FORBIDDEN, 3, True))
    http.client.take_sent()
    told = decoded(http.down(f.GoAwayFrame(0, 0).serialize()))
    assert told == [f.GoAwayFrame(0, 3).serialize(), reset(1, ErrorCodes.REFUSED_STREAM)]


def test_a_spare_that_has_sent_goaway_is_passed_over(monkeypatch):
    http, greetings = greeted(), [b"", setting() + f.GoAwayFrame(0, 0).serialize()]
    take = http.session._pool.take
    monkeypatch.setattr(
        http.session._pool, "take", lambda *args: replace(take(*args), greeting=greetings.pop())
    )
    http.read(http.client, headers(request()))
    assert decoded(http.remotes[1].take_sent()) == [(1, False, SENT_ON)]
    assert (decoded(http.client.take_sent()), http.flow.remotes) == ([], (http.remotes[1],))


def on_spares():
    http = greeted()
    take = http.session._pool.take
    http.session._pool.take = lambda *args: replace(take(*args), spare=True, greeting=setting())
    return http


@pytest.mark.parametrize("ending", [data(1, b"", True), headers(ONE, end=True), b""])
def test_requests_that_cross_a_spares_goaway_go_again_with_their_bodies(ending):
    http, large = on_spares(), [(b"x-large", b"a" * 5000)]
    http.up(headers(request() + large) + data(1, b"one"))
    http.up(data(1, b"two") + ending + headers(request(), 3, True))
    http.read(http.remotes[0], f.GoAwayFrame(0, 0).serialize())
    rest = [(1, True, ONE)] * (ending == headers(ONE, end=True))
    body = data(1, b"onetwo", ending == data(1, b"", True))
    assert decoded(http.remotes[1].take_sent()) == [
        (1, False, SENT_ON + large),
        body,
        *rest,
        (3, True, SENT_ON),
    ]
    assert decoded(http.down(headers(OK, 3, True))) == [(3, True, OK)]
    assert (http.failure, http.session.client.unsent_size) == (None, 0)


@pytest.mark.parametrize("why", ["it was open", "it may have acted", "once is all", "too large to keep"])
def test_a_request_that_cannot_go_again_leaves_the_goaway_to_the_client(why, monkeypatch):
    if why == "too large to keep":
        monkeypatch.setattr("egress_proxy.connection.http.http2_client.MAX_COPIED", 5000)
    (http := on_spares()).up(headers(request()) + data(1, bytes(5000)))
    goaway = f.GoAwayFrame(0, int(why == "it may have acted")).serialize()
    http.down(
        {"it was open": f.SettingsFrame(flags=["ACK"]).serialize(), "once is all": goaway}.get(why, b"")
    )
    remotes = len(http.remotes)
    assert (decoded(http.down(goaway)), len(http.remotes)) == ([goaway], remotes)


def test_a_remote_that_greets_every_connection_with_goaway_is_not_dialled_for_ever():
    http = greeted()
    pool, take = http.session._pool, http.session._pool.take

    async def dial(targets, _):
        assert len(http.remotes) < 10
        return replace(
            take(None, None, targets[0], False), greeting=setting() + f.GoAwayFrame(0, 0).serialize()
        )

    pool.take, pool.obtain, pool.failover.connect = lambda *_: None, dial, dial
    http.read(http.client, headers(request()))
    [head] = [each for each in decoded(http.client.take_sent()) if isinstance(each, tuple)]
    assert (head[2][0], len(http.remotes)) == ((b":status", b"502"), 3)


def test_a_response_that_waits_for_a_window_outlives_its_remote():
    http = asked()
    http.up(setting(INITIAL_WINDOW_SIZE=0) + data(1, b"", True))
    http.down(headers(OK) + data(1, b"body", True))
    assert (decoded(http.remote_closes()), http.session.progress) == ([], Progress.RESPONDING)
    http.up(f.WindowUpdateFrame(1, 4).serialize())
    assert (decoded(http.client.take_sent()), http.session.progress) == (
        [data(1, b"body", True)],
        Progress.IDLE,
    )


def test_nothing_is_written_to_a_remote_after_the_clients_ending():
    (http := greeted()).up(headers(request(), end=True))
    http.flow.end_of_file(http.client)
    assert statuses(http.down(setting() + headers(OK, end=True))) == [(1, 200)]
    assert http.remotes[0].take_sent() == b""


# Bounds on time and memory


def burst(fields, count, end=False):
    """A few bytes each, after the first."""
    encoder = hpack.Encoder()
    first, other = encoder.encode(fields), encoder.encode(fields)
    flags = ["END_HEADERS"] + ["END_STREAM"] * end
    return b"".join(
        f.HeadersFrame(3 + 2 * n, other if n else first, flags=flags).serialize() for n in range(count)
    )


@pytest.mark.parametrize("head", [request(), FORBIDDEN], ids=["served", "refused"])
def test_a_burst_is_taken_in_bounded_turns(head):
    http, field = asked(), (b"x-a", b"b" * 3000)
    turns = [http.up(burst([*head, field], 1000))]
    while http.client.has_more:
        turns.append(http.up())
    assert len(turns) >= 1000 * 3000 // (2 * TURN) and max(map(len, turns)) < 2 * TURN
    assert len(decoded(b"".join(turns)) or statuses(http.client.take_sent())) == 1000


def growth(http, source, sent):
    """The most memory that a session takes as it reads that, for as long as the relay would let it."""
    tracemalloc.start()
    try:
        for piece in sent:
            if not source.paused:
                http.read(source, piece)
            while source.has_more:
                http.read(source, b"")
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_burst_for_a_full_remote_is_refused_past_a_bound_and_holds_up_no_other_stream():
    http = asked()
    http.down(setting(MAX_CONCURRENT_STREAMS=1))
    assert growth(http, http.client, [burst(request() + [(b"x-a", b"b" * 3000)] * 20, 2000)]) < 2 * MAX_QUEUED
    assert reset(4001, ErrorCodes.REFUSED_STREAM) in http.client.take_sent()
    assert decoded(http.up(data(1, b"more"))) == [data(1, b"more")]


def test_answers_that_a_client_has_no_window_for_are_bounded():
    http = asked()
    http.up(setting(INITIAL_WINDOW_SIZE=0))
    http.up(burst(FORBIDDEN, MAX_STREAMS + 1, end=True))
    while http.client.has_more:
        http.up()
    assert reset(2 * MAX_STREAMS + 3, ErrorCodes.REFUSED_STREAM) in http.client.take_sent()
    assert len(http.session.client.legs) == MAX_STREAMS


def test_a_remote_is_granted_nothing_for_a_client_that_has_stalled():
    http = asked()
    http.down(headers(OK) + data(1, bytes(WINDOW // 5)) * 5)
    assert (http.up(), http.session.held < 16 << 10) == (b"", True)


@pytest.mark.parametrize("taker", ["client", "remote"])
def test_a_peer_that_takes_back_its_window_stops_the_other_from_being_read(taker):
    http, wide = asked(), f.WindowUpdateFrame(0, 1 << 30).serialize() + setting(INITIAL_WINDOW_SIZE=1 << 30)
    tell, sender = (http.up, http.remotes[0]) if taker == "client" else (http.down, http.client)
    http.down(headers(OK))
    tell(wide + setting(INITIAL_WINDOW_SIZE=0))
    assert growth(http, sender, [data(1, bytes(FRAME_SIZE))] * 4000) < 1.1 * MAX_QUEUED
    assert sender.paused and http.session.held > MAX_QUEUED - FRAME_SIZE
    tell(setting(INITIAL_WINDOW_SIZE=1 << 30))
    assert not sender.paused and http.session.held < 16 << 10
