"""HTTP/1.1 through a re-encrypting alias. Each test plays both the client and the remote."""

import os
from contextlib import ExitStack, suppress

import pytest

from tests.support.clients import connect, connect_tls
from tests.support.hellos import trickle
from tests.support.messages import Message, get, head, read_message, request, response
from tests.support.proxy import write_manifests
from tests.support.remotes import AskedRemote, HttpRemote
from tests.support.services import reencrypt, service

PAY = "pay.shop.svc"
UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(AskedRemote(alpn=["http/1.1"]))


@pytest.fixture(scope="module")
def site(lab):
    return lab.add(HttpRemote(["front.test", "remote.test"]))


@pytest.fixture(scope="module")
def proxy(lab, remote, site):
    to_site = dict.fromkeys((443, 80, 8443), site.port)
    return lab.serve(
        reencrypt("shop/pay", dict.fromkeys((443, 80, 8443), remote.port)),
        reencrypt("shop/site", to_site),
        reencrypt("shop/signed", to_site, host_header="preserve", also_hosts="*.s3.test"),
        reencrypt("shop/fronted", to_site, "127.0.0.1", server_name="front.test"),
        reencrypt("shop/declared", to_site, app_protocol="https"),
        reencrypt("shop/opaque", to_site, app_protocol="example.com/custom"),
        ports=(443, 80, 8443),
    )


@pytest.fixture
def begin(proxy, remote):
    """Sends a client's first bytes, and returns both ends."""

    def begin(first=None, port=443):
        client = connect(proxy) if port == 80 else connect_tls(proxy, PAY, port, alpn=["http/1.1"])
        ends.enter_context(client).send(first or request(PAY))
        return client, ends.enter_context(remote.accept())

    remote.forget()
    with ExitStack() as ends:
        yield begin


@pytest.fixture
def host(remote):
    return f"remote.test:{remote.port}"


def passes(sender, receiver, data):
    """Whether `data` arrives unchanged, with nothing sent after it to push it along."""
    sender.send(data)
    return receiver.read(len(data)) == data


def still_rewrites(client, server, host):
    client.send(request(PAY, line="GET /next HTTP/1.1"))
    return server.read_head() == request(host, line="GET /next HTTP/1.1") and passes(
        server, client, response(b"ok")
    )


# Host


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(("scheme", "port"), [("https", 443), ("http", 80)])
def test_every_request_on_a_connection_gets_the_remotes_name(begin, host, scheme, port, pipelined):
    requests = [
        request(PAY, line="GET /0 HTTP/1.1"),
        request(f"{PAY}:{port}", line="GET /1 HTTP/1.1"),
        request(PAY, line=f"GET {scheme}://{PAY}/2 HTTP/1.1"),
    ]
    client, server = begin(b"".join(requests) if pipelined else requests[0], port)
    for number, sent in enumerate(requests):
        if number and not pipelined:
            client.send(sent)
        seen = read_message(server)
        assert seen["host"] == host
        assert seen.line.split()[1] in {f"/{number}", f"https://{host}/{number}"}
        assert passes(server, client, response(b"%d" % number))


def test_a_default_port_is_left_out_of_host_and_lifting_turns_80_into_443(lab):
    address = "127.44.{}.{}".format(*divmod(os.getpid() % 65536, 256))  # apart from another run's
    try:
        secure = lab.add(HttpRemote(address=(address, 443)))
        plain = lab.add(HttpRemote(names=None, address=(address, 80)))
    except OSError as error:
        pytest.skip(f"cannot listen on ports 80 and 443: {error}")
    lab.dns.records["std.remote.test"] = [address]
    aliases = reencrypt("shop/pay", None, "std.remote.test"), service("shop/clear", None, "std.remote.test")
    with (
        lab.serve(*aliases) as proxy,
        connect_tls(proxy, PAY) as tls,
        connect(proxy) as a,
        connect(proxy) as b,
    ):
        assert [get(tls, PAY).status, get(a, PAY).status, get(b, "clear.shop").status] == [200] * 3
    assert [seen["host"] for seen in secure.requests] == ["std.remote.test"] * 2
    assert [seen["host"] for seen in plain.requests] == ["std.remote.test"]


@pytest.mark.parametrize(
    ("alias", "port", "sni", "host", "protocol"),
    [
        ("signed", 443, "remote.test", "signed.shop.svc", "http"),
        ("fronted", 443, "front.test", "front.test:{}", "http"),
        ("declared", 8443, "remote.test", "remote.test:{}", "http"),
        ("site", 8443, "remote.test", "site.shop.svc", "opaque"),
        ("opaque", 443, "remote.test", "opaque.shop.svc", "opaque"),
    ],
)
def test_what_decides_the_names_that_the_remote_sees(proxy, site, alias, port, sni, host, protocol):
    name = f"{alias}.shop.svc"
    with connect_tls(proxy, name, port) as client:
        assert get(client, name).body == b"hello"
    seen = site.requests.pop()
    assert (seen.sni, seen["host"]) == (sni, host.format(site.port))
    assert proxy.logged(client)["protocol"] == protocol


@pytest.mark.parametrize("offer", [["http/1.1"], ["h2", "http/1.1"]])
def test_the_clients_offer_shows_http_when_the_remote_ignores_alpn(proxy, site, offer):
    with connect_tls(proxy, "site.shop.svc", 8443, alpn=offer) as client:
        assert client.alpn in (None, "http/1.1")
        assert get(client, "site.shop.svc").body == b"hello"
    assert site.requests.pop()["host"] == f"remote.test:{site.port}"


@pytest.mark.parametrize(
    "later", [request("other.test"), request("signed.shop.svc", line="GET http://other.test/ HTTP/1.1")]
)
@pytest.mark.parametrize(
    ("name", "port"), [("signed.shop.svc", 443), ("signed.shop.svc", 80), ("site.shop", 80)]
)
def test_a_later_request_for_another_name_is_misdirected(proxy, site, name, port, later):
    site.requests.clear()
    with connect(proxy) if port == 80 else connect_tls(proxy, name) as client:
        assert get(client, name).status == 200
        client.send(later)
        assert read_message(client).status == 421
    assert len(site.requests) == 1


def test_under_tls_another_name_is_rewritten_like_any_other(proxy, site):
    with connect_tls(proxy, "site.shop.svc") as client:
        assert [get(client, name).status for name in ("site.shop.svc", "other.test")] == [200, 200]
    assert site.requests.pop()["host"] == f"remote.test:{site.port}"


def test_only_host_changes_even_when_the_request_trickles_in(begin, proxy, host):
    def message(name):
        fields = ("X-First:  spaced ", f"hOsT: {name}", f"X-Host: {PAY}", "x-twice: 1", "X-Twice: 2")
        return head("PUT /a%2Fb?c HTTP/1.1", *fields, "Content-Length: 3") + b"abc"

    client, server = begin(port=80)
    server.read_head()
    trickle(client.socket, message(PAY))
    assert server.read(len(message(host))).lower() == message(host).lower()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_that_looks_like_a_request_is_left_alone(begin, host, chunked):
    body = request(PAY)
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    client, server = begin(request(PAY, framing, line="POST / HTTP/1.1") + body)
    server.read_head()
    assert server.read(len(body)) == body
    assert passes(server, client, response())
    assert still_rewrites(client, server, host)


# Location and cookies


@pytest.mark.parametrize(
    ("port", "sent", "seen"),
    [
        (443, "https://{host}/a?b=c#d", "https://pay.shop.svc/a?b=c#d"),
        (443, "https://{host}", "https://pay.shop.svc"),
        (443, "https://REMOTE.test/a", "https://pay.shop.svc/a"),
        (80, "https://{host}/a", "http://pay.shop.svc/a"),
        (8443, "https://{host}/a", "https://pay.shop.svc:8443/a"),
        (443, "https://remote.test.other.test/a", None),
        (443, "https://sub.remote.test/a", None),
        (443, "https://remote.test:1/a", None),
        (443, "https://remote.test:443/a", None),
        (443, "http://remote.test:80/a", None),
        (443, "https://other.test/?next=https://{host}/", None),
        (443, "/relative", None),
    ],
)
def test_a_location_that_names_the_remote_is_mapped_back(begin, host, port, sent, seen):
    sent = sent.format(host=host)
    client, server = begin(request(f"{PAY}:8443" if port == 8443 else PAY), port)
    server.read_head()
    server.send(response(b"", f"Location: {sent}", status="302 Found"))
    assert read_message(client)["location"] == (seen or sent)


def test_a_cookie_domain_that_names_the_remote_is_mapped_back(begin):
    cookies = {
        "a=1; Domain=remote.test; Secure": f"a=1; Domain={PAY}; Secure",
        "b=2; Domain=.Remote.Test": f"b=2; Domain={PAY}",
        "c=3; Domain=remote.test.other.test": "c=3; Domain=remote.test.other.test",
        "domain=remote.test; Path=/": "domain=remote.test; Path=/",
    }
    client, server = begin()
    server.read_head()
    server.send(response(b"", *(f"Set-Cookie: {cookie}" for cookie in cookies)))
    seen = [cookie.replace("Domain=.", "Domain=") for cookie in read_message(client).all("set-cookie")]
    assert seen == list(cookies.values())


# Relayed at once and unchanged


def test_100_continue(begin, host):
    client, server = begin(request(PAY, "Expect: 100-continue", "Content-Length: 4", line="PUT / HTTP/1.1"))
    assert Message(server.read_head())["expect"] == "100-continue"
    assert passes(server, client, head("HTTP/1.1 100 Continue"))
    assert passes(client, server, b"body")
    assert passes(server, client, response(b"stored"))
    assert still_rewrites(client, server, host)


def test_an_early_413(begin):
    client, server = begin(request(PAY, "Content-Length: 1000000", line="PUT / HTTP/1.1"))
    server.read_head()
    assert passes(client, server, b"the first part")
    refusal = response(b"too large", "Connection: close", status="413 Content Too Large")
    server.send(refusal)
    server.close()
    assert client.read_to_end() == refusal


def test_trailers_and_chunk_extensions_both_ways(begin, host):
    fields = ("Transfer-Encoding: chunked", "Trailer: Digest")
    body = b"4;note=x\r\nbody\r\n0\r\nDigest: abc\r\n\r\n"
    client, server = begin(request(PAY, *fields, line="POST / HTTP/1.1"))
    server.read_head()
    assert passes(client, server, body)
    assert passes(server, client, head("HTTP/1.1 200 OK", *fields) + body)
    assert still_rewrites(client, server, host)


@pytest.mark.parametrize(
    ("method", "reply"),
    [
        ("HEAD", head("HTTP/1.1 200 OK", "Content-Length: 500")),
        ("HEAD", head("HTTP/1.1 200 OK", "Transfer-Encoding: chunked")),
        ("HEAD", head("HTTP/1.1 103 Early Hints") + head("HTTP/1.1 200 OK", "Content-Length: 500")),
        ("GET", head("HTTP/1.1 204 No Content")),
        ("GET", head("HTTP/1.1 304 Not Modified", "Content-Length: 500")),
    ],
    ids=["HEAD", "HEAD chunked", "HEAD after 103", "204", "304"],
)
def test_a_reply_with_no_body_does_not_swallow_the_next(begin, host, method, reply):
    client, server = begin(request(PAY, line=f"{method} / HTTP/1.1"))
    server.read_head()
    assert passes(server, client, reply)
    client.send(request(PAY))
    server.read_head()
    server.send(response(b"", f"Location: https://{host}/", status="302 Found"))
    assert read_message(client)["location"] == f"https://{PAY}/"


@pytest.mark.parametrize("port", [443, 80])
def test_http_1_0_with_a_body_that_ends_with_the_connection(begin, host, port):
    client, server = begin(request(PAY, line="GET / HTTP/1.0"), port)
    assert server.read_head() == request(host, line="GET / HTTP/1.0")
    reply = head("HTTP/1.0 200 OK") + b"until the end"
    server.send(reply)
    server.close()
    assert client.read_to_end() == reply


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (response(b"whole")[:-1], "reset"),
        (head("HTTP/1.1 200 OK", "Transfer-Encoding: chunked") + b"4\r\npart\r\n", "reset"),
        (head("HTTP/1.1 200 OK") + b"until the end", "ok"),
    ],
    ids=["length", "chunked", "unframed"],
)
def test_a_response_cut_short_by_a_clean_close_is_logged_as_reset(begin, proxy, reply, result):
    client, server = begin()
    server.read_head()
    server.send(reply)
    server.half_close()
    assert client.read_to_end() == reply
    client.close()
    assert proxy.logged(client)["result"] == result


def test_a_request_behind_a_response_that_only_the_close_ends_is_not_ok(begin, proxy):
    client, server = begin(request(PAY) * 2)
    server.read_head(), server.read_head()
    server.send(head("HTTP/1.1 200 OK") + b"until the end")
    server.half_close()
    client.read_to_end()
    client.close()
    assert proxy.logged(client)["result"] == "reset"


def test_server_sent_events(begin):
    client, server = begin()
    server.read_head()
    fields = ("Content-Type: text/event-stream", "Transfer-Encoding: chunked")
    assert passes(server, client, head("HTTP/1.1 200 OK", *fields))
    for number in range(3):
        assert passes(server, client, b"9\r\ndata: %d\n\n\r\n" % number)


@pytest.mark.parametrize("port", [443, 80])
def test_the_remote_closes_an_idle_connection(begin, proxy, remote, port):
    client, server = begin(port=port)
    server.read_head()
    assert passes(server, client, response(b"ok"))
    dialled = len(remote.asked)
    server.close()
    assert client.read_to_end() == b""
    client.close()
    assert proxy.logged(client)["result"] == "ok"
    assert len(remote.asked) == dialled


def test_a_request_that_crosses_the_remotes_close_is_neither_replayed_nor_answered(begin, remote):
    client, server = begin(request(PAY, "Content-Length: 0", line="POST /charge HTTP/1.1"))
    server.read_head()
    dialled = len(remote.asked)
    server.close()
    assert client.read_to_end() == b""
    assert len(remote.asked) == dialled


# Upgrades


@pytest.mark.parametrize("port", [443, 80])
def test_frames_in_the_same_read_as_the_upgrade_arrive(begin, host, port):
    up, down = b"\x81\x82\0\0\0\0up", b"\x81\x04down"
    client, server = begin(request(PAY, *UPGRADE) + up, port)
    assert server.read_head() == request(host, *UPGRADE)
    assert passes(server, client, head("HTTP/1.1 101 Switching Protocols", *UPGRADE) + down)
    assert server.read(len(up)) == up
    assert passes(client, server, request(PAY))  # no longer HTTP


@pytest.mark.parametrize("pipelined", [False, True])
def test_after_a_refused_upgrade_host_is_still_rewritten(begin, host, pipelined):
    client, server = begin(request(PAY, *UPGRADE) + (request(PAY) if pipelined else b""))
    server.read_head()
    assert passes(server, client, response(b"no", status="403 Forbidden"))
    if not pipelined:
        client.send(request(PAY))
    assert server.read_head() == request(host)


# Requests that two parsers could read differently

SITE = "site.shop.svc"
AMBIGUOUS = {
    "two Hosts": request(SITE, "Host: other.test"),
    "no Host": head("GET / HTTP/1.1"),
    "length and chunked": request(SITE, "Content-Length: 5", "Transfer-Encoding: chunked") + b"0\r\n\r\n",
    "two lengths": request(SITE, "Content-Length: 0", "Content-Length: 5") + b"12345",
    "space before the colon": request(SITE, "Host : other.test"),
    "CONNECT": request(SITE, line=f"CONNECT {SITE}:443 HTTP/1.1"),
}


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("port", [443, 80])
@pytest.mark.parametrize("fault", AMBIGUOUS)
def test_an_ambiguous_request_gets_400_and_a_close(proxy, site, fault, port, earlier):
    site.requests.clear()
    with connect(proxy) if port == 80 else connect_tls(proxy, SITE) as client:
        if earlier:
            assert get(client, SITE).status == 200
        client.send(AMBIGUOUS[fault])
        assert read_message(client).status == 400
        assert client.read_to_end() == b""
    opening = port == 80 and not earlier
    assert proxy.logged(client)["result"] in (
        {"bad_http", "bad_opening", "no_name"} if opening else {"bad_http"}
    )
    assert len(site.requests) == earlier


def test_an_endless_head_is_cut_off(proxy):
    with connect_tls(proxy, SITE) as client:
        with suppress(ConnectionError):
            client.send(request(SITE)[:-2] + b"X-Filler: 0123456789\r\n" * 3100)
        assert read_message(client).status == 431


# The first request is read as any other


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("port", [443, 80])
@pytest.mark.parametrize(
    "sent",
    [
        request(SITE, line="GET /café?q=é HTTP/1.1"),
        request(SITE, line='GET /a"b{c}|\\^` HTTP/1.1'),
        request(SITE, "X-Name: Zoë\tand\vmore"),
        b"\r\n\r\n" + request(SITE),
    ],
    ids=["UTF-8", "punctuation", "odd value", "blank lines"],
)
def test_what_common_servers_take_is_passed_on(proxy, site, sent, port, earlier):
    with connect(proxy) if port == 80 else connect_tls(proxy, SITE) as client:
        if earlier:
            assert get(client, SITE).status == 200
        trickle(client.socket, sent) if port == 80 else client.send(sent)
        assert read_message(client).status == 200
    assert site.requests.pop().head == sent.lstrip().replace(SITE.encode(), b"remote.test:%d" % site.port)


@pytest.mark.parametrize(
    ("first", "status"),
    [
        (request("other.test"), 421),
        (request("site.shop.svc"), 421),
        (request("signed.shop.svc", line="GET https://other.test/ HTTP/1.1"), 421),
        (request("signed.shop.svc.cluster.local:443"), 200),
        (request("signed"), 200),
        (request("remote.test"), 200),
        (request("bucket.s3.test"), 200),
    ],
)
def test_a_preserved_host_must_name_the_alias_or_its_hosts(proxy, site, first, status):
    site.requests.clear()
    with connect_tls(proxy, "signed.shop.svc") as client:
        client.send(first)
        assert read_message(client).status == status
    assert [seen.head for seen in site.requests] == [first] * (status == 200)


@pytest.mark.parametrize("host", ["other.test", "signed.shop"])  # .shop is a real top-level domain
def test_a_preserved_host_stays_within_allow_hosts(lab, site, host):
    alias = reencrypt("shop/signed", {443: site.port}, host_header="preserve", also_hosts="other.test")
    policy = write_manifests(lab.folder / "hosts.yaml", {"allowHosts": ["remote.test"]})
    with (
        lab.serve(alias, flags=["--policy", policy]) as proxy,
        connect_tls(proxy, "signed.shop.svc") as client,
    ):
        assert get(client, host).status == 421


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("port", [443, 80])
def test_a_request_that_the_remote_closes_on_is_not_ok(begin, proxy, port, earlier):
    client, server = begin(port=port)
    server.read_head()
    if earlier:
        assert passes(server, client, response())
        client.send(request(PAY))
        server.read_head()
    server.close()
    assert client.read_to_end() == b""
    client.close()
    line = proxy.logged(client)
    assert (line["result"], line["detail"]) == ("reset", "a request had no answer: the remote closed first")
