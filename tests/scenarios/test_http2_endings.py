"""What the log says of an HTTP/2 connection. Each test plays both the client and the remote."""

import pytest
from h2 import events
from hyperframe.frame import GoAwayFrame

from tests.support.clients import connect_tls
from tests.support.http2 import H2Peer
from tests.support.remotes import Remote
from tests.support.services import reencrypt


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote(alpn=["h2"]))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return lab.serve(reencrypt("shop/pay", {443: remote.port}, host_header="preserve", pool="false"))


@pytest.fixture
def ends(proxy, remote):
    """With a request on stream 1."""
    with connect_tls(proxy, "pay.shop.svc", alpn=["h2"]) as stream:
        (client := H2Peer(stream, client_side=True)).request("pay.shop.svc")
        with remote.accept() as server:
            (server := H2Peer(server, client_side=False)).wait_for(events.RequestReceived)
            yield client, server


def begin_response(server):
    server.h2.send_headers(1, [(":status", "200")])
    server.h2.send_data(1, b"part")


ANSWERS = {
    "whole": (lambda server: (begin_response(server), server.h2.end_stream(1)), "ok", None),
    "none": (lambda server: None, "reset", "a request had no answer: the remote closed first"),
    "cut between frames": (begin_response, "reset", "the response was cut short: the remote closed first"),
    "reset": (
        lambda server: (begin_response(server), server.h2.reset_stream(1, 2)),
        "reset",
        "the remote reset a stream, with code 2",
    ),
    "an error's GOAWAY": (
        lambda server: server.h2.close_connection(1, last_stream_id=0),
        "reset",
        "the remote sent GOAWAY, with code 1",
    ),
    "a graceful GOAWAY": (lambda server: server.h2.close_connection(0, last_stream_id=0), "ok", None),
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_only_a_whole_response_is_ok(proxy, ends, answer):
    (client, server), (act, result, detail) = ends, ANSWERS[answer]
    act(server)
    server.flush()
    server.stream.half_close()
    client.stream.read_to_end()
    client.stream.half_close()
    line = proxy.logged(client.stream)
    assert (line["result"], line["detail"]) == (result, detail)


def test_a_stream_that_the_client_cancels_is_no_failure(proxy, ends):
    client, server = ends
    client.h2.reset_stream(1, 8)
    client.flush()
    server.wait_for(events.StreamReset)
    server.stream.half_close()
    client.stream.read_to_end()
    client.stream.half_close()
    assert proxy.logged(client.stream)["result"] == "ok"


def test_a_request_that_crosses_a_graceful_goaway_is_no_failure(proxy, ends):
    client, server = ends
    server.h2.send_headers(1, [(":status", "204")], end_stream=True)
    server.h2.close_connection(0)
    server.flush()
    received = b""
    while GoAwayFrame(last_stream_id=1).serialize() not in received:
        received += client.stream.receive()
    client.request("pay.shop.svc")
    client.stream.half_close()
    server.stream.read_to_end()
    server.stream.half_close()
    assert proxy.logged(client.stream)["result"] == "ok"


def test_a_preserved_authority_for_another_site_gets_421(proxy, ends):
    client, server = ends
    client.request("other.test")
    assert dict(client.wait_for(events.ResponseReceived).headers)[b":status"] == b"421"
    client.request("pay.shop.svc", path="/next")
    assert dict(server.wait_for(events.RequestReceived).headers)[b":path"] == b"/next"
    for stream in 1, 3:
        server.h2.send_headers(stream, [(":status", "204")], end_stream=True)
    server.flush()
    server.stream.half_close()
    client.stream.read_to_end()
    client.stream.half_close()
    assert proxy.logged(client.stream)["result"] == "bad_http"
