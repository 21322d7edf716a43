"""HTTP/1 that real clients put up with, tried directly and through the ramp."""

import http.client

import botocore.awsrequest
import botocore.httpsession
import pytest

from tests.support.both_ways import both_ways, way_to
from tests.support.clients import connect
from tests.support.messages import Message, get, head, read_message, request, response
from tests.support.remotes import Remote
from tests.support.services import service
from tests.support.waiting import PATIENCE

CHUNKED = head("HTTP/1.1 200 OK", "Transfer-Encoding: chunked")
REPLIES = {
    "spare-crlf": response(b"ok") + b"\r\n",
    "spare-lines": response(b"ok") + b"\n\r\n\r\n",
    "excess": response(b"ok") + b"and more",
    "excess-lines": response(b"ok") + b"<p>\n\nmore\n\n</p>",
    "head-chunk": CHUNKED + b"0\r\n\r\n",
    "head-body": response(b"ok"),
    "length-list": head("HTTP/1.1 200 OK", "Content-Length: 2, 2") + b"ok",
    "length-twice": response(b"ok", "Content-Length: 2"),
    "length-zeros": head("HTTP/1.1 200 OK", f"Content-Length: {2:022}") + b"ok",
    "long-size": CHUNKED + b"0000000000000002\r\nok\r\n0\r\n\r\n",
    "bare-lf": CHUNKED + b"2\nok\n0\n\n",
    "bare-lf-head": b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok",
    "length-trailer": CHUNKED + b"2\r\nok\r\n0\r\nContent-Length: 2\r\n\r\n",
    "no-reason": b"HTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok",
}


class Odd(Remote):
    def handle(self, stream):
        while True:
            asked = Message(stream.read_head())
            _, path, _ = asked.line.split()
            if path == "/login":
                stream.send(response(b"", "Set-Cookie: a=b; Domain=remote.test; Path=/"))
            elif path in ("/204", "/304"):
                stream.send(head(f"HTTP/1.1 {path[1:]} None", "Transfer-Encoding: chunked") + b"0\r\n\r\n")
            elif asked.all("x-reply"):
                stream.send(bytes.fromhex(asked["x-reply"]))
            elif asked.all("expect"):
                stream.send(response(b"no", status="403 Forbidden"))
            else:
                told = " ".join([asked["host"].partition(":")[0], *asked.all("cookie")])
                stream.send(REPLIES.get(path[1:]) or response(told.encode()))


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Odd(names=None))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return lab.serve(service("shop/pay", {80: remote.port}))


@pytest.fixture
def way(proxy, remote, direct):
    return way_to(proxy, "pay.shop.svc", remote.port, direct, tls=False)


@both_ways
@pytest.mark.parametrize("reply", REPLIES)
def test_curl_reads_an_odd_response_and_the_next(way, reply):
    headless = reply.startswith("head-")
    first = ("--head", "--output", "/dev/null") * headless
    again = "--next", "--connect-to", "::{}:{}".format(*way.address), f"{way.url}/next"
    done = way.curl(*first, f"{way.url}/{reply}", *again)
    assert (done.returncode, done.stdout) == (0, "ok" * (not headless) + "remote.test"), done.stderr


@pytest.mark.parametrize("reply", REPLIES)
def test_the_ramp_relays_it_and_stays_in_step_or_closes(proxy, reply):
    with connect(proxy) as client:
        client.send(
            request("pay", line=f"{'HEAD' if reply.startswith('head-') else 'GET'} /{reply} HTTP/1.1")
        )
        received = client.receive()
        assert REPLIES[reply].startswith(received)
        if not reply.startswith(("spare", "excess", "head-")):
            assert received == REPLIES[reply]
        if reply.startswith(("excess", "head-body")):  # where that ends cannot be known
            assert client.read_to_end() == b""
        else:
            assert get(client, "pay").body == b"remote.test"
    assert proxy.logged(client)["result"] == "ok"


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        (
            b"HTTP/1.1 200 OK\r\nContent-Length:\r\n\t2\r\n\r\nok",
            b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        ),
        (b"HTTP/1.2 200 OK\r\nContent-Length: 2\r\n\r\nok", None),
        (b"HTTP/1.1  200\tOK\r\nContent-Length: 2 \r\n\r\nok", None),
        (b"HTTP/1.1 799 \xff\r\nContent-Length: 2\r\n\r\nok", None),
        (head("HTTP/1.1 199 New") + response(b"ok"), None),
        (CHUNKED[:-2] + b"Content-Length: 99\r\n\r\n2 ; a=b\r\nok\r\n0\r\n\r\n", None),
    ],
    ids=["folded", "later version", "white space", "unknown status", "unknown 1xx", "chunks over length"],
)
def test_what_rfc_9112_has_a_recipient_take_is_relayed_and_the_next_response_is_found(proxy, sent, seen):
    with connect(proxy) as client:
        client.send(request("pay", f"X-Reply: {sent.hex()}"))
        assert client.read(len(seen or sent)) == (seen or sent)
        assert get(client, "pay").body == b"remote.test"


@pytest.mark.parametrize("late", [b"\r\n", b"0\r\n\r\n"])
def test_a_spare_ending_that_crosses_the_next_request_is_dropped(lab, late):
    remote = lab.add(Remote(names=None))
    with lab.serve(service("shop/pay", {80: remote.port})) as proxy, connect(proxy) as client:
        client.send(request("pay", line="HEAD / HTTP/1.1") + request("pay"))
        server = remote.accept()
        server.read_head(), server.read_head()
        server.send(CHUNKED + late + response(b"ok"))
        assert (client.read_head(), read_message(client).body) == (CHUNKED, b"ok")


@both_ways
@pytest.mark.parametrize("status", [204, 304])
def test_http_client_reads_a_last_chunk_where_there_is_no_body(way, status):
    client = http.client.HTTPConnection(*way.address, timeout=PATIENCE)
    for path, expected in (f"/{status}", (status, b"")), ("/", (200, b"remote.test")):
        client.request("GET", path, headers={"Host": way.name})
        reply = client.getresponse()
        assert (reply.status, reply.read()) == expected
    client.close()


@pytest.mark.parametrize("is_first", [True, False])
def test_a_request_for_an_https_url_is_not_sent_on_in_the_clear(proxy, is_first):
    with connect(proxy) as client:
        assert is_first or get(client, "pay").status == 200
        client.send(request("pay", line="GET HTTPS://pay.shop.svc/x HTTP/1.1"))
        reply = read_message(client)
    assert (reply.status, b"in the clear" in reply.body) == (400, True)


@both_ways
def test_botocore_goes_on_after_a_refusal_with_no_100(way, monkeypatch):
    way.session(monkeypatch)
    session = botocore.httpsession.URLLib3Session()
    put = botocore.awsrequest.AWSRequest("PUT", f"{way.url}/", {"Expect": "100-continue"}, data=b"x" * 30)
    assert session.send(put.prepare()).status_code == 403
    after = session.send(botocore.awsrequest.AWSRequest("GET", f"{way.url}/").prepare())
    assert (after.status_code, after.content) == (200, b"remote.test")


def test_a_refusal_with_no_100_ends_the_connection(proxy):
    with connect(proxy) as client:
        client.send(request("pay", "Expect: 100-continue", "Content-Length: 9", line="PUT / HTTP/1.1"))
        assert read_message(client)["connection"] == "close"
        client.send(request("pay"))
        assert client.read_to_end() == b""
    assert proxy.logged(client)["result"] == "ok"


@pytest.mark.parametrize(
    "name", [None, "pay", "pay.", "pay.shop", "pay.shop.svc", "pay.shop.svc.", "PAY.shop.svc.cluster.local."]
)
def test_a_cookie_is_returned_under_every_form_of_the_name(proxy, remote, name, monkeypatch):
    way = way_to(proxy, name, remote.port, direct=not name, tls=False)
    assert way.curl("--cookie", "", f"{way.url}/login", f"{way.url}/").stdout == "remote.test a=b"
    if name and name.lower().endswith(("svc.", "local.")):
        return  # requests leaves that dot out of Host, and loses such a cookie directly too
    with way.session(monkeypatch) as session:
        session.get(f"{way.url}/login")
        assert session.get(way.url).text == "remote.test a=b"
