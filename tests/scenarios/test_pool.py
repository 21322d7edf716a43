"""The pool: who may share a connection to the remote, and what is never sent twice.

Each test plays both the clients and the remote, through an alias of its own.
"""

import itertools
import resource
import socket
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from egress_proxy.connection.upstream.idle import MAX_PER_CALLER
from tests.support.both_ways import way_to
from tests.support.clients import connect, connect_tls, roots, tls_context
from tests.support.messages import get, head, read_message, request, response
from tests.support.proxy import write_manifests
from tests.support.remotes import AskedRemote, HttpRemote
from tests.support.services import reencrypt, service
from tests.support.tenants import RANGES, within
from tests.support.waiting import background, wait_for

NAMES = (f"alias-{number}" for number in itertools.count())
POST = "POST / HTTP/1.1"


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(AskedRemote(alpn=["http/1.1"]))


def serve(lab, *aliases):
    callers = {"127.0.0.1/32": "shop"} | {RANGES[name]: name for name in ("shop", "bank")}
    file = write_manifests(lab.folder / "policy.yaml", {"callers": callers})
    return lab.serve(*aliases, flags=["--policy", file], ports=(443, 80, 8080))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    ports = dict.fromkeys((443, 80, 8080), remote.port)
    many = (reencrypt(f"shop/alias-{n}", ports, allow_namespaces="bank") for n in range(100))
    return serve(lab, *many, reencrypt("shop/unpooled", ports, pool="false"))


class Scene:
    def __init__(self, proxy, remote, name):
        self.proxy, self.remote, self.host = proxy, remote, f"{name}.shop.svc"
        self.alias = f"shop/{name}"

    def client(self, port=80, namespace="shop", source=None):
        if port == 443:
            return connect_tls(self.proxy, self.host, source=source or within(namespace))
        return connect(self.proxy, port, source or within(namespace))

    def used(self, *fields, reply=None, port=80, line="GET / HTTP/1.1", source=None):
        """The remote's end of a new connection, on which one client has come and gone."""
        with self.client(port, source=source) as client:
            client.send(request(self.host, *fields, line=line))
            server = self.remote.accept()
            server.read_head()
            server.send(reply or response(b"first"))
            read_message(client)
        self.proxy.logged(client)
        return server

    def reuses(self, server, **options):
        """Serves one more client, and says whether that went over `server`."""
        dialled, lines = len(self.remote.asked), len(self.proxy.access_log(alias=self.alias))
        with self.client(**options) as client:
            client.send(request(self.host))
            wait_for(lambda: self.remote.asked[dialled:] or server.has_bytes(), "the request")
            used = self.remote.accept() if self.remote.asked[dialled:] else server
            used.read_head()
            used.send(response(b"second"))
            assert read_message(client).body == b"second"
        assert self.proxy.wait_for_line(lines + 1, alias=self.alias)["reused"] == (used is server)
        return used is server


@pytest.fixture
def scene(proxy, remote):
    remote.forget()
    return Scene(proxy, remote, next(NAMES))


@pytest.mark.parametrize("port", [443, 80])
def test_the_next_client_gets_the_same_connection(scene, port):
    server = scene.used(port=port)
    assert scene.reuses(server, port=port) and scene.reuses(server, port=port)
    alias = scene.alias
    counts = [
        scene.proxy.metric("remote_connections_total", alias=alias, reused=it) for it in ("false", "true")
    ]
    assert counts == [1, 2]
    assert {(line["result"], line["requests"]) for line in scene.proxy.access_log(alias=alias)} == {("ok", 1)}


@pytest.mark.parametrize("other", [{"namespace": "bank"}, {"port": 8080}])
def test_another_namespace_or_port_does_not(scene, other):
    assert not scene.reuses(scene.used(), **other)


def test_another_alias_for_the_same_remote_does_not(scene, proxy, remote):
    assert not Scene(proxy, remote, next(NAMES)).reuses(scene.used())


def test_with_no_identity_another_address_does_not(lab):
    site = lab.add(HttpRemote())
    with lab.serve(reencrypt("shop/pay", {80: site.port})) as proxy:
        for count, source in enumerate(["127.1.9.1", "127.1.9.1", "127.1.9.2"], 1):
            with connect(proxy, source=source) as client:
                get(client, "pay")
            proxy.wait_for_line(count)
        assert [line["reused"] for line in proxy.access_log()] == [False, True, False]


def test_it_can_be_turned_off(proxy, remote):
    server = Scene(proxy, remote, "unpooled")
    with server.client() as client:
        client.send(request(server.host, "Connection: close"))
        with remote.accept() as far:
            assert read_message(far)["connection"] == "close"
            client.half_close()
            assert far.read_to_end() == b""


@pytest.mark.parametrize("port", [443, 80])
def test_connection_close_is_honoured_and_not_passed_on(scene, port):
    with scene.client(port) as client:
        client.send(
            request(scene.host, "Connection: TE, close") + request(scene.host, line="GET /never HTTP/1.1")
        )
        server = scene.remote.accept()
        assert read_message(server).all("connection") == ["TE"]
        server.send(response(b"last", "Connection: keep-alive"))
        answer = read_message(client)
        assert (answer["connection"], answer.body, client.read_to_end()) == ("close", b"last", b"")
    scene.proxy.logged(client)
    assert scene.reuses(server, port=port)


@pytest.mark.parametrize(
    ("fields", "reply"),
    [
        (["Authorization: NTLM TlRMTVNT"], None),
        (["Authorization: Kerberos YII="], None),
        (["Authorization: Basic eA==", "authorization: negotiate YII="], None),
        ([], response(b"", "WWW-Authenticate: Negotiate", "WWW-Authenticate: Basic", status="401 No")),
        ([], response(b"", "Connection: keep-alive, close")),
        ([], head("HTTP/1.0 200 OK", "Content-Length: 0")),
        ([], response(b"ok") + b"\r\n"),
        ([], response(b"", "Keep-Alive: timeout=0")),
        (["Content-Length: 5"], response(b"", status="413 Too Large")),
        (["Connection: Upgrade", "Upgrade: websocket"], head("HTTP/1.1 101 Switching Protocols")),
    ],
    ids=[
        "NTLM",
        "Kerberos",
        "Negotiate",
        "challenged",
        "close",
        "HTTP/1.0",
        "excess",
        "no time",
        "mid-request",
        "upgraded",
    ],
)
def test_a_connection_that_is_not_safe_is_not_kept(scene, fields, reply):
    with scene.client() as client:
        client.send(request(scene.host, *fields))
        server = scene.remote.accept()
        server.read_head()
        server.send(reply or response())
        client.read_head()
        client.half_close()
        assert server.read_to_end() == b""


@pytest.mark.parametrize("sent", [b"", response(b"whole")[:-1]], ids=["unanswered", "mid-response"])
def test_a_response_that_its_client_left_reaches_nobody_else(scene, sent):
    with scene.client() as client:
        client.send(request(scene.host))
        server = scene.remote.accept()
        server.read_head()
        server.send(sent)
        client.read(len(sent))
        client.abort()
    assert scene.proxy.logged(client)["result"] == "reset"
    assert not scene.reuses(server)


@pytest.mark.parametrize("login", ["Authorization: Basic eDp5", "Cookie: session=1"])
def test_one_that_carried_a_login_stays_with_that_client(scene, login):
    server = scene.used(login, source=(source := within("shop")))
    assert scene.reuses(server, source=source)
    assert not scene.reuses(server)


@pytest.mark.parametrize("framing", ["Content-Length: 9", "Transfer-Encoding: chunked"])
def test_one_that_carried_a_body_is_not_kept(scene, framing):
    with scene.client() as client:
        body = b"card=4242" if "Length" in framing else b"0\r\n\r\n"
        for message in request(scene.host, framing, line=POST) + body, request(scene.host):
            client.send(message)
        server = scene.remote.accept()
        server.read_head(), server.read(len(body)), server.read_head()
        server.send(response() * 2)
        read_message(client), read_message(client)
    assert server.read_to_end() == b""


def test_a_body_that_http_server_did_not_read_reaches_no_other_client(lab):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.wfile.write(response(status="401 Unauthorized"))

        def do_GET(self):
            self.wfile.write(response(b"mine"))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        background(site.serve_forever)
        with serve(lab, service("shop/pay", {80: site.server_port})) as proxy:
            with connect(proxy) as client:
                client.send(request("pay", "Content-Length: 9", line=POST) + b"card=4242")
                assert read_message(client).status == 401
            proxy.logged(client)
            with connect(proxy) as client:
                assert get(client, "pay").body == b"mine"
        site.shutdown()


def test_a_byte_while_idle_retires_it(scene):
    server = scene.used()
    server.send(response(b"for nobody", status="408 Request Timeout"))
    assert server.read_to_end() == b""


def test_the_remotes_keep_alive_timeout_is_obeyed(scene):
    assert scene.used(reply=response(b"", "Keep-Alive: max=9, timeout=1")).read_to_end() == b""


FAILURES = {
    "close": lambda server: server.close(),
    "reset": lambda server: server.abort(),
    "408": lambda server: server.send(response(b"", status="408 Request Timeout")),
    "408 in pieces": lambda server: [server.send(bytes([byte])) for byte in b"HTTP/1.1 408"],
    "no response": lambda server: server.send(b"idle for too long"),
    "half a status": lambda server: (server.send(b"HTTP/1."), server.close()),
}


@pytest.mark.parametrize("port", [443, 80])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_get_that_crosses_the_remotes_goodbye_is_sent_again(scene, port, failure):
    server = scene.used(port=port)
    with scene.client(port) as client:
        client.send(request(scene.host))
        sent = server.read_head()
        FAILURES[failure](server)
        with scene.remote.accept() as second:
            assert second.read_head() == sent
            second.send(response(b"again"))
            assert read_message(client).body == b"again"
    line = scene.proxy.logged(client)
    assert (line["result"], line["reused"], line["requests"]) == ("ok", False, 1)


def test_a_response_that_comes_a_byte_at_a_time_is_relayed(scene):
    server = scene.used(port=443)
    with scene.client(443) as client:
        client.send(request(scene.host))
        server.read_head()
        for byte in response(b"slow", status="404 Not Found"):
            server.send(bytes([byte]))
        assert read_message(client).body == b"slow"


def test_what_is_pipelined_waits_until_the_connection_has_proved_good(scene):
    server = scene.used()
    with scene.client() as client:
        client.send(request(scene.host))
        server.read_head()
        client.send(request(scene.host, "Content-Length: 0", line=POST))
        server.half_close()
        assert server.read_to_end() == b""
        with scene.remote.accept() as second:
            assert [read_message(second).line for _ in range(2)] == ["GET / HTTP/1.1", POST]


def test_a_client_that_has_half_closed_gets_a_new_connection(scene):
    scene.used()
    with scene.client() as client:
        client.socket.send(request(scene.host), socket.MSG_MORE)  # so that the FIN comes with it
        client.half_close()
        with scene.remote.accept() as second:
            second.read_head()
            second.send(response(b"whole"))
        assert read_message(client).body == b"whole"


def fill(scene, count):
    """The remote's ends of that many connections that are now in the pool."""
    clients, servers = [scene.client() for _ in range(count)], []
    for client in clients:
        client.send(request(scene.host))
        servers.append(scene.remote.accept())
    for client, server in zip(clients, servers, strict=True):
        server.read_head()
        server.send(response())
        with client:
            read_message(client)
        scene.proxy.logged(client)
    return servers


@pytest.mark.parametrize("client_does", ["give up", "wait"])
def test_the_first_that_is_silent_retires_the_rest(scene, client_does):
    *rest, latest = fill(scene, 3)
    with scene.client() as client:
        client.send(request(scene.host))
        latest.read_head()
        if client_does == "give up":
            client.abort()
        assert [each.read_to_end() for each in rest] == [b"", b""]
        if client_does == "wait":  # it may only be slow
            latest.send(response(b"late"))
            assert read_message(client).body == b"late"


def test_only_once(scene):
    server = scene.used()
    with scene.client() as client:
        client.send(request(scene.host))
        server.read_head()
        server.close()
        with scene.remote.accept() as second:
            second.read_head()
            dialled = len(scene.remote.asked)
        assert client.read_to_end() == b""
    assert (scene.proxy.logged(client)["result"], len(scene.remote.asked)) == ("reset", dialled)


def test_a_get_whose_response_has_begun_is_not_sent_again(scene):
    server, dialled = scene.used(), len(scene.remote.asked)
    with scene.client() as client:
        client.send(request(scene.host))
        server.read_head()
        server.send(b"HTTP/1.1 200 OK\r\n")
        server.close()
        client.read_to_end()
    assert (scene.proxy.logged(client)["result"], len(scene.remote.asked)) == ("reset", dialled)


@pytest.mark.parametrize("port", [443, 80])
@pytest.mark.parametrize(("line", "size"), [(POST, 0), (POST, 256_000), ("PUT / HTTP/1.1", 1)])
def test_what_cannot_be_sent_again_gets_a_new_connection_and_leaves_the_used_one(scene, port, line, size):
    used, body = scene.used(port=port), b"x" * size
    with scene.client(port) as client:
        client.send(request(scene.host, f"Content-Length: {size}", line=line) + body)
        with scene.remote.accept() as server:
            assert read_message(server).body == body
            server.send(response(b"made", "Connection: close"))
            assert read_message(client).body == b"made"
    assert not scene.proxy.logged(client)["reused"]
    assert scene.proxy.metric("remote_connections_total", alias=scene.alias, reused="true") == 0
    assert scene.reuses(used, port=port)


def test_a_close_between_the_handshake_and_the_request_goes_unnoticed(scene):
    server = scene.used(port=443)
    with scene.client(443) as client:
        server.send(response(b"", status="408 Request Timeout"))
        server.close()
        client.send(request(scene.host))
        with scene.remote.accept() as second:
            second.read_head()
            second.send(response(b"made"))
            assert read_message(client).body == b"made"


@pytest.mark.parametrize("meanwhile", ["answers", "closes"])
def test_what_a_remote_does_during_the_clients_handshake_is_seen_before_the_request_leaves(scene, meanwhile):
    """The request comes in one read with the end of the handshake, so the relay meets it first."""
    server, incoming, outgoing = scene.used(port=443), ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = tls_context(roots(scene.proxy)).wrap_bio(incoming, outgoing, server_hostname=scene.host)
    with connect(scene.proxy, 443, within("shop")) as client:
        while not tls.version():
            client.send(outgoing.read())
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                client.send(outgoing.read())
                incoming.write(client.receive())
        server.send(response(b"for nobody")) if meanwhile == "answers" else server.close()
        tls.write(request(scene.host))
        client.send(outgoing.read())
        assert read_message(scene.remote.accept()).line == "GET / HTTP/1.1"


@pytest.mark.parametrize("failure", ["close", "reset", "408"])
def test_a_request_that_its_client_gave_up_on_is_not_sent_again(scene, failure):
    server, dialled = scene.used(), len(scene.remote.asked)
    with scene.client() as client:
        client.send(request(scene.host, line="DELETE /order HTTP/1.1"))
        server.read_head()
    server.read_to_end()  # Node then closes too
    FAILURES[failure](server)
    assert (scene.proxy.logged(client)["result"], len(scene.remote.asked)) == ("reset", dialled)


def test_connection_close_is_passed_on_where_nothing_would_be_kept(scene):
    with scene.client() as client:
        client.send(request(scene.host, "Connection: close", "Content-Length: 10", line=POST) + b"12345")
        with scene.remote.accept() as server:
            assert b"Connection: close" in server.read_head()
            server.send(response(status="202 Accepted"))
            read_message(client)
            client.send(b"67890")
            assert server.read(10) == b"1234567890"
    assert scene.proxy.logged(client)["result"] == "ok"


def test_a_failed_second_dial_is_a_502(lab):
    remote = AskedRemote()
    with serve(lab, reencrypt("shop/pay", {443: remote.port})) as proxy:
        scene = Scene(proxy, remote, "pay")
        server = scene.used(port=443)
        with scene.client(443) as client:
            client.send(request(scene.host))
            server.read_head()
            remote.close()
            assert read_message(client).status == 502
        assert proxy.logged(client)["result"] == "connect_failed"


@pytest.mark.parametrize("edit", [{"server_name": "other.remote.test"}, {"allow_namespaces": "x"}, None])
def test_an_edit_or_a_deletion_retires_it(lab, remote, edit):
    remote.forget()
    with serve(lab, reencrypt("shop/pay", {80: remote.port})) as proxy:
        server = Scene(proxy, remote, "pay").used()
        after = reencrypt("shop/pay" if edit else "shop/other", {80: remote.port}, **edit or {})
        write_manifests(proxy.folder / "aliases.yaml", after)
        assert server.read_to_end() == b""


def test_an_address_that_dns_no_longer_gives_retires_it(lab):
    old = lab.add(HttpRemote(address=("127.0.0.2", 0), body=b"old"))
    lab.add(HttpRemote(address=("127.0.0.3", old.port), body=b"new"))
    lab.dns.records["moves.remote.test"], lab.dns.ttls["moves.remote.test"] = ["127.0.0.2"], 1
    with serve(lab, reencrypt("shop/pay", {443: old.port}, "moves.remote.test")) as proxy:
        way = way_to(proxy, "pay.shop.svc", None, direct=False)
        assert way.curl(way.url).stdout == "old"
        lab.dns.records["moves.remote.test"] = ["127.0.0.3"]
        wait_for(lambda: way.curl(way.url).stdout == "new", "the new address")


def test_real_clients_that_connect_for_each_request_share_connections(lab, monkeypatch):
    site = lab.add(HttpRemote(alpn=["http/1.1"]))
    with serve(lab, reencrypt("shop/pay", {443: site.port})) as proxy:
        way = way_to(proxy, "pay.shop.svc", None, direct=False)
        script = "require('https').get({...via, agent: false}, answer => answer.pipe(process.stdout));"

        def by_requests():
            with way.session(monkeypatch) as session:
                return session.get(way.url).text

        lines = itertools.count(1)
        for client in by_requests, lambda: way.curl(way.url).stdout, lambda: way.node(script).stdout:
            for _ in range(3):
                assert client() == "hello"
                line = proxy.wait_for_line(next(lines))
            assert (line["reused"], line["result"]) == (True, "ok")
    assert len(site.connections) <= 3 + 2 < len(site.requests) == 9  # two may be spares


def test_idle_connections_are_bounded_and_give_way(lab):
    site = lab.add(HttpRemote(names=None))
    with serve(lab, service("shop/pay", {80: site.port}), service("shop/other", {80: site.port})) as proxy:
        baseline = proxy.open_files()
        clients = [connect(proxy, source="127.0.0.1") for _ in range(MAX_PER_CALLER + 20)]
        assert all(get(client, "pay").status == 200 for client in clients)
        for client in clients:
            client.close()
        proxy.wait_for_line(len(clients))
        wait_for(lambda: proxy.open_files() <= baseline + MAX_PER_CALLER, "the surplus to be closed")
        assert proxy.open_files() > baseline + MAX_PER_CALLER // 2
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (baseline + 20, baseline + 20))
        clients = [connect(proxy, source="127.0.0.1") for _ in range(8)]
        assert all(get(client, "other").status == 200 for client in clients)
