import re
from itertools import pairwise, product

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egress_proxy.connection.http.codec.http1_heads import parse_request
from egress_proxy.connection.http.codec.syntax import MAX_HEAD
from egress_proxy.connection.relay.rewriter import Progress
from tests.support.rewriters import ALIAS, REMOTE, Relayed, chain_for

GET = b"GET / HTTP/1.1\r\nHost: pay.shop.svc\r\n\r\n"


def rewriter(**route):
    return Relayed(chain_for(**route))


def get_with(fields):
    return GET[:-2] + fields + b"\r\n\r\n"


def feed(direction, data, cuts=()):
    edges = sorted({0, len(data), *(at % len(data) for at in cuts)})
    return b"".join(bytes(direction(memoryview(data)[a:b])) for a, b in pairwise(edges))


def as_h11_sees(stream):
    """The events other than Host, each request's Host, and whether h11 objected."""
    events, hosts = [], []
    while stream := stream.lstrip(b"\r\n"):  # RFC 9112, 2.2 allows it; h11 does not
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(stream)
        event = None
        while not isinstance(event, h11.EndOfMessage):
            try:
                event = parser.next_event()
            except h11.RemoteProtocolError:
                return events, hosts, True
            if event is h11.NEED_DATA:
                return events, hosts, False
            if isinstance(event, h11.Request):
                hosts.append(dict(event.headers).get(b"host"))
                events.append((event.method, [field for field in event.headers if field[0] != b"host"]))
            else:
                events.append(event)
        stream = parser.trailing_data[0]
    return events, hosts, False


bodies = st.sampled_from([GET, b"0\r\n\r\n", b"\r\n"]) | st.binary(min_size=1, max_size=20)
cuts = st.lists(st.integers(0, 9999)) | st.just(range(2000))


@st.composite
def framed(draw):
    """The end of a head, and its body."""
    parts = draw(st.lists(bodies, max_size=2))
    if draw(st.booleans()):
        return b"Content-Length: %d\r\n\r\n%s" % (sum(map(len, parts)), b"".join(parts))
    note, trailer = draw(st.sampled_from([b"", b";a=b"])), draw(st.sampled_from([b"", b"Sum: 1\r\n"]))
    chunks = b"".join(b"%x%s\r\n%s\r\n" % (len(part), note, part) for part in parts)
    return b"transfer-encoding: Chunked\r\n\r\n" + chunks + b"0\r\n" + trailer + b"\r\n"


heads = st.sampled_from(
    [
        b"POST /a HTTP/1.1\r\nHost: pay.shop.svc\r\n",
        b"PUT /b HTTP/1.1\r\nX-Host: a\r\nhOST:\tother.test:81 \r\n",
        b"\r\nPOST http://other.test/c HTTP/1.1\r\nHost: third.test\r\n",
    ]
)
requests = st.builds(bytes.__add__, heads, framed()) | st.sampled_from([GET, b"GET / HTTP/1.0\r\n\r\n"])
streams = st.lists(requests, min_size=1, max_size=3).map(b"".join)
LINES = [b"Host: x\r\n", b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"\r\n", b" x\r\n"]


@st.composite
def damaged(draw):
    data = bytearray(draw(streams))
    for _ in range(draw(st.integers(1, 2))):
        if draw(st.booleans()):
            at = draw(st.sampled_from([at + 1 for at, byte in enumerate(data) if byte == 10]))
            data[at:at] = draw(st.sampled_from(LINES))
        else:
            at = draw(st.integers(0, len(data)))
            odd = st.sampled_from(b"\r\n\0\t\v :;,+-019f\xff").map(lambda byte: bytes([byte]))
            data[at : at + draw(st.integers(0, 1))] = draw(odd | st.binary(max_size=1))
    return bytes(data) + GET


@given(streams, cuts)
def test_good_requests_pass_with_the_remote_host(stream, cuts):
    events, hosts, _ = as_h11_sees(stream)
    assert as_h11_sees(feed(rewriter().up, stream, cuts)) == (events, [REMOTE] * len(hosts), False)


def respelt(stream):
    """We relay three things that h11 refuses. Spelt otherwise, at the same length, it can frame them too."""
    for place, odd in (
        (rb" \S+ HTTP/", rb"[\x80-\xff]"),  # raw UTF-8 in a target
        (rb"(?i)\n(?!content-length|transfer-encoding)[!-9;-~]+:[^\r\n]*", rb"[\v\f]"),  # in a field's value
    ):
        stream = re.sub(place, lambda found, odd=odd: re.sub(odd, b"x", found[0]), stream)
    return re.sub(rb"(\n[0-9a-fA-F]+)([ \t]+);", rb"\1;\2", stream)  # space before a chunk extension


def has_stopped(http):
    return bool(http.failure or http.session.waiting or http.session._requests.error)


def refuses_or_agrees(stream, cuts=()):
    """Equal events mean equal bodies and ends. A Host left as it was would be a start that we missed."""
    whole, in_pieces = rewriter(), rewriter()
    out = feed(whole.up, stream)
    assert (feed(in_pieces.up, stream, cuts), has_stopped(in_pieces)) == (out, has_stopped(whole))

    sent, _, objected = as_h11_sees(respelt(stream))
    received, hosts, _ = as_h11_sees(respelt(out))
    assert set(hosts) <= {REMOTE}
    if has_stopped(whole):
        assert received == sent[: len(received)], stream
    else:
        assert (received, objected) == (sent, False), stream


@settings(max_examples=400)
@given(damaged(), cuts)
def test_damaged_requests_are_refused_or_framed_as_h11_frames_them(stream, cuts):
    refuses_or_agrees(stream, cuts)


def test_an_odd_byte_at_any_place_is_refused_or_framed_as_h11_frames_it():
    sized = get_with(b"X: y\r\nContent-Length: 2") + b"ab"
    stream = sized + get_with(b"Transfer-Encoding: chunked") + b"1;a\r\nx\r\n0\r\nS: 1\r\n\r\n"
    for at, odd in product(range(len(stream)), b"\r\n\0\v ,+1\xff"):
        refuses_or_agrees(stream[:at] + bytes([odd]) + stream[at:] + GET, [at])


@given(st.lists(framed(), min_size=1, max_size=3), cuts)
def test_response_heads_are_mapped_and_bodies_are_not_however_they_are_cut(endings, cuts):
    def stream(host):
        head = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 302 Found\r\nLocation: https://%s/\r\n" % host
        return b"".join(head + ending for ending in endings)

    http = rewriter()
    http.up(GET * len(endings))
    assert feed(http.down, stream(REMOTE), cuts) == stream(ALIAS)
    assert http.session.progress is Progress.IDLE


@pytest.mark.parametrize(
    "fields",
    [
        b"Host: other.test",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Content-Length: 1\r\nContent-Length: 2",
        b"Content-Length: +1",
        b"Content-Length : 1",
        b"Transfer-Encoding: gzip, chunked",
        b"A: b\r\n folded",
        b"A: b\nHost: other.test",
        b"A: b\rHost: other.test",
    ],
)
def test_an_ambiguous_request_goes_no_further(fields):
    http = rewriter()
    assert http.up(get_with(fields) + GET) == b""
    assert http.failure.status == 400


@pytest.mark.parametrize("cuts", [(), range(0, MAX_HEAD, 1000)], ids=["whole", "cut"])
@pytest.mark.parametrize(("over", "status"), [(0, None), (1, 431)])
def test_head_limit(over, status, cuts):
    http = rewriter()
    out = feed(http.up, get_with(b"A:" + b"a" * (MAX_HEAD + over - len(get_with(b"A:")))), cuts)
    assert (bool(out), http.failure and http.failure.status) == (not over, status)


@pytest.mark.parametrize(("status", "host"), [(b"101", ALIAS), (b"204", REMOTE)])
def test_what_follows_an_upgrade_waits_for_the_answer(status, host):
    http, upgrade = rewriter(), get_with(b"Upgrade: websocket")
    assert http.up(upgrade + GET) == upgrade.replace(ALIAS, REMOTE)
    http.down(b"HTTP/1.1 %s X\r\n\r\n" % status)
    assert http.up() == GET.replace(ALIAS, host)


@pytest.mark.parametrize(
    ("route", "host"),
    [
        ({"port": 8443}, REMOTE + b":8443"),
        ({"port": 80}, REMOTE + b":80"),
        ({"port": 80, "remote_tls": False}, REMOTE),
        ({"preserve_host": True}, ALIAS),
    ],
)
def test_host(route, host):
    assert rewriter(**route).up(GET) == GET.replace(ALIAS, host)


@pytest.mark.parametrize("value", [b"a\r\nX-B: b", b"a\nb", b"\0"])
def test_an_added_field_stays_one_field(value):
    with pytest.raises(ValueError, match="control character"):
        parse_request(GET).add(b"X-A", value)


def test_a_preserved_host_cannot_change():
    http = rewriter(preserve_host=True)
    assert http.up(GET + GET.replace(ALIAS, b"other.test")) == GET
    http.down(b"HTTP/1.1 204 X\r\n\r\n")
    assert http.failure.status == 421


@pytest.mark.parametrize(
    ("route", "field", "mapped"),
    [
        ({}, b"location: HTTPS://API.example.com.:443?q", b"location: https://pay.shop.svc:8?q"),
        ({}, b"Location: //api.example.com", b"Location: https://pay.shop.svc:8"),
        ({"client_tls": False}, b"Location: https://api.example.com/a", b"Location: http://pay.shop.svc:8/a"),
        ({"port": 80, "remote_tls": False}, b"Location: https://api.example.com/", None),
        ({}, b"Location: https://api.example.com:9000/", None),
        ({}, b"Location: https://api.example.com.other.test/", None),
        ({}, b"Location: https://api.example.com@other.test/", None),
        ({}, b"Location: /next?to=https://api.example.com/", None),
        ({}, b"Set-Cookie: a=b; Domain=api.example.com; X", b"Set-Cookie: a=b; Domain=pay.shop.svc; X"),
        ({}, b"Set-Cookie: a=b;domain=.Example.com", b"Set-Cookie: a=b;domain=pay.shop.svc"),
        ({}, b"Set-Cookie: a=b; Domain=ample.com", None),
        ({}, b"Set-Cookie: domain=api.example.com", None),
    ],
)
def test_location_and_cookie(route, field, mapped):
    http, response = rewriter(**route), b"HTTP/1.1 302 Found\r\n%s\r\nContent-Length: 0\r\n\r\n"
    http.up(GET.replace(ALIAS, ALIAS + b":8"))
    assert http.down(response % field) == response % (mapped or field)


@pytest.mark.parametrize("message", [GET, get_with(b"Content-Length: 2") + b"ab"], ids=["no body", "a body"])
def test_a_request_leaves_once_though_its_dial_never_has_to_wait(message):
    """On a busy machine a near remote can have answered at every step of the handshake."""
    http = rewriter()
    pool = http.session._pool
    dial, pool.take = pool.take, lambda *_: None

    async def obtain(where, who, *rest):
        return dial(where, who, rest[-1], False)

    pool.obtain = obtain
    assert http.up(message) == message.replace(ALIAS, REMOTE)
