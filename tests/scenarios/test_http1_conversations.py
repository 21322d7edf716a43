"""Generated conversations, cut into arbitrary reads, are the same to h11 through the ramp as directly."""

import time
from itertools import pairwise

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.both_ways import way_to
from tests.support.remotes import AskedRemote
from tests.support.services import reencrypt

HOST = b"pay.shop.svc"
texts = st.sampled_from([b"HTTP/1.1 200 OK\r\n\r\n", b"0\r\n\r\n", b"\r\n"]) | st.binary(
    min_size=1, max_size=40
)
fields = st.lists(st.sampled_from([b"X-A: 1\r\n", b"x-b:  two words \r\n", b"X-Empty:\r\n"]), max_size=2).map(
    b"".join
)
cuts = st.lists(st.integers(0, 9999), max_size=5)


@st.composite
def bodies(draw):
    """The end of a head, and what follows it."""
    parts = draw(st.lists(texts, max_size=3))
    if draw(st.booleans()):
        return b"Content-Length: %d\r\n\r\n" % sum(map(len, parts)), b"".join(parts)
    size = draw(st.sampled_from([b"%x", b"%X;a=b", b"%016x"]))
    chunks = b"".join(size % len(part) + b"\r\n" + part + b"\r\n" for part in parts)
    return b"Transfer-Encoding: chunked\r\n\r\n", chunks + b"0\r\n" + draw(fields) + b"\r\n"


@st.composite
def exchanges(draw):
    method = draw(st.sampled_from([b"GET", b"HEAD", b"POST", b"PROPFIND"]))
    asked = b"%s /a?b HTTP/1.1\r\n%sHost: %s\r\n" % (method, draw(fields), HOST)
    asked += b"\r\n" if method in (b"GET", b"HEAD") else b"".join(draw(bodies()))
    status, (end, body) = draw(st.sampled_from([200, 200, 204, 304, 404])), draw(bodies())
    if status in (204, 304) and b"chunked" in end:  # the ramp drops that header; see test_odd_http1.py
        end = b"\r\n"
    hints = b"HTTP/1.1 103 Early Hints\r\n\r\n" * draw(st.integers(0, 2))
    answer = hints + b"HTTP/1.1 %d X\r\n" % status + draw(fields) + end
    return asked, answer + (b"" if method == b"HEAD" or status in (204, 304) else body)


def send_cut(stream, data, cuts):
    for start, end in pairwise(sorted({0, len(data), *(at % len(data) for at in cuts)})):
        stream.send(data[start:end])
        time.sleep(0.0005)  # so that the ramp reads each piece by itself


def hear(parser, stream):
    """One message, with its body in one piece."""
    heads, body = [], b""
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(stream.receive())
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            heads.append(event)
    return heads, body, event


def converse(way, remote, conversation, pipelined, cuts):
    heard, requests = [], [asked for asked, _ in conversation]
    with way.connect() as client:
        send_cut(client, b"".join(requests) if pipelined else requests[0], cuts)
        with remote.accept() as server:
            unread = b""
            for number, (asked, answer) in enumerate(conversation):
                if number and not pipelined:
                    send_cut(client, asked, cuts)
                at_remote = h11.Connection(h11.SERVER)
                if unread:
                    at_remote.receive_data(unread)
                heard.append(hear(at_remote, server))
                unread = at_remote.trailing_data[0]
                send_cut(server, answer, cuts)
                at_client = h11.Connection(h11.CLIENT)
                at_client.send(h11.Request(method=asked.split()[0], target="/", headers=[("Host", HOST)]))
                heard.append(hear(at_client, client))
                assert at_client.trailing_data[0] == b""
    return heard


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(AskedRemote())


@pytest.fixture(scope="module")
def ways(lab, remote):
    proxy = lab.serve(reencrypt("shop/pay", {443: remote.port, 80: remote.port}, host_header="preserve"))
    to = [(True, True), (False, True), (False, False)]
    return [way_to(proxy, HOST.decode(), remote.port, direct, tls) for direct, tls in to]


@settings(max_examples=60)
@given(st.lists(exchanges(), min_size=1, max_size=3), st.booleans(), cuts)
def test_the_same_messages_arrive(ways, remote, conversation, pipelined, cuts):
    directly, *through = (converse(way, remote, conversation, pipelined, cuts) for way in ways)
    assert through == [directly, directly]
