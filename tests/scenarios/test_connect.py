"""The CONNECT listener: the same routes, consent, guard and log, and never an open proxy."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests
import trustme

from tests.support.both_ways import run
from tests.support.clients import SOURCES, roots, tls_context
from tests.support.hellos import client_hello
from tests.support.messages import Message, get, read_message, request
from tests.support.programs import need
from tests.support.proxy import write_manifests
from tests.support.remotes import DeadPort, HttpRemote, Remote
from tests.support.services import MARKER, reencrypt, secret, service
from tests.support.streams import Stream
from tests.support.tenants import RANGES, cut_off, within
from tests.support.waiting import PATIENCE

POLICY = {
    "callers": {SOURCES: "shop", "127.0.0.1/32": "shop", RANGES["bank"]: "bank", RANGES["ops"]: "ops"},
    "allowHosts": ["remote.test", "*.remote.test", "*.svc", "*.cluster.local"],
    "namespaces": {"*": {"otherHosts": "report"}, "ops": {"otherHosts": "refuse"}},
}


def serve(lab, *manifests, policy=POLICY, flags=()):
    file = write_manifests(lab.folder / f"policy-{len(list(lab.folder.glob('policy-*')))}.yaml", policy)
    proxy = lab.serve(*manifests, flags=["--policy", file, "--connect-listen=127.0.0.1:0", *flags])
    proxy.policy, proxy.door = file, proxy.wait_for_event("connect listening")["address"]
    return proxy


def knock(proxy, words, namespace="shop"):
    address = "127.0.0.1", int(proxy.door.rpartition(":")[2])
    client = Stream(socket.create_connection(address, PATIENCE, (within(namespace), 0)))
    client.send(words)
    return client


def tunnel(proxy, authority, namespace="shop", behind=b""):
    client = knock(
        proxy, f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode() + behind, namespace
    )
    assert Message(client.read_head()).status == 200
    return client


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def raw(lab):
    return lab.add(Remote(names=None))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return serve(
        lab,
        reencrypt("shop/pay", {443: remote.port}, credentials="token"),
        secret("shop/token", Authorization=MARKER),
        service("ops/cdn", {443: remote.port}, also_hosts="*.cdn.remote.test"),
        reencrypt("test/remote", {443: 1}),  # its short name is a real host's
    )


@pytest.mark.parametrize("client", ["curl", "requests"])
def test_real_clients_reach_an_alias_a_wildcard_and_a_host_with_none(proxy, remote, client):
    def fetch(url):
        if client == "requests":
            proxies = {"https": f"http://{proxy.door}"}
            return requests.get(url, proxies=proxies, verify=roots(proxy), timeout=PATIENCE).text
        return run(
            need("curl"), "-sS", "--cacert", roots(proxy), url, HTTPS_PROXY=f"http://{proxy.door}"
        ).stdout

    assert fetch("https://pay.shop.svc") == "hello"
    assert remote.requests[-1]["authorization"] == MARKER
    assert fetch(f"https://{client}.remote.test:{remote.port}") == "hello"
    line = proxy.wait_for_line(1, sni=f"{client}.remote.test")
    expected = None, "no alias", "ok", f"{client}.remote.test:{remote.port}", "shop"
    assert (
        line["alias"],
        line["detail"].partition(";")[0],  # curl at times leaves with a reset, which is noted behind it
        line["result"],
        line["remote"],
        line["caller_namespace"],
    ) == expected
    assert proxy.metric("connections_total", alias="", result="ok")


def test_an_https_url_is_served_as_if_it_had_come_through_a_tunnel(proxy, remote):
    """As axios sends it."""
    login = "Proxy-Authorization: Basic eDp5"
    for host, alias in ("pay.shop.svc", "shop/pay"), (f"axios.remote.test:{remote.port}", None):
        with knock(proxy, request(host, login, line=f"GET https://{host}/a?b HTTP/1.1")) as client:
            assert read_message(client).body == b"hello"
        seen, line = remote.requests[-1], proxy.logged(client)
        assert (seen.line, seen["host"]) == ("GET /a?b HTTP/1.1", f"{seen.sni}:{remote.port}")
        assert (seen.all("authorization"), seen.all("proxy-authorization")) == ([MARKER] * bool(alias), [])
        assert (line["alias"], line["result"]) == (alias, "ok")


def test_an_https_url_is_refused_as_a_tunnel_is_and_its_remote_is_verified(lab, proxy):
    impostor = lab.add(HttpRemote(ca=trustme.CA()))
    for namespace, host, status, result in [
        ("bank", "pay.shop.svc", 404, "denied"),
        ("shop", "unlisted.test", 404, "denied"),
        ("shop", f"a.remote.test:{impostor.port}", 502, "remote_untrusted"),
    ]:
        with knock(proxy, request(host, line=f"GET https://{host}/ HTTP/1.1"), namespace) as client:
            assert read_message(client).status == status
        assert proxy.logged(client)["result"] == result
    assert not impostor.requests


def test_a_second_https_url_for_another_host_does_not_reach_the_first(proxy, remote):
    remote.requests.clear()
    sent = [request(it, line=f"GET https://{it}/ HTTP/1.1") for it in ("pay.shop.svc", "b.remote.test")]
    with knock(proxy, b"".join(sent)) as client:
        assert [read_message(client).status for _ in sent] == [200, 421]
    assert len(remote.requests) == 1


def test_an_address_is_judged_and_dialled_as_the_name_in_its_sni(proxy, remote):
    """As gRPC sends it. Nothing listens on that address."""
    with tunnel(proxy, "127.0.0.9:443") as client:
        client.start_tls(tls_context(roots(proxy)), server_hostname="pay.shop.svc")
        assert get(client, "pay.shop.svc").body == b"hello"
    assert (proxy.logged(client)["alias"], remote.requests[-1]["authorization"]) == ("shop/pay", MARKER)


@pytest.mark.parametrize(
    ("namespace", "sni"), [("bank", "pay.shop.svc"), ("shop", "unlisted.test"), ("shop", None)]
)
def test_an_address_opens_nothing_that_its_name_would_not(proxy, namespace, sni):
    with tunnel(proxy, "127.0.0.9:443", namespace) as client, pytest.raises(ssl.SSLError):
        client.start_tls(tls_context(roots(proxy), check_name=False), server_hostname=sni)
    line = proxy.logged(client)
    assert (line["result"], line["remote_address"]) == ("denied", None)


def test_plain_http_takes_the_connection_that_connect_dialled_and_no_other(lab, proxy):
    plain = lab.add(HttpRemote(names=None))
    for _ in range(20):
        with tunnel(proxy, host := f"remote.test:{plain.port}") as client:
            assert get(client, host).status == 200
    assert len(plain.connections) == 20


def test_a_wildcard_needs_no_dns_rule(proxy):
    with tunnel(proxy, "A.cdn.remote.test.:443", "ops") as client:
        client.start_tls(tls_context(roots(proxy), check_name=False), server_hostname="a.cdn.remote.test")
        assert get(client, "a.cdn.remote.test").body == b"hello"
    assert proxy.logged(client)["alias"] == "ops/cdn"


def test_another_namespace_cannot_block_a_host_by_an_alias_of_its_own(proxy, raw):
    """ops/cdn passes remote.test, and test/remote has it as a short name."""
    with tunnel(proxy, f"remote.test:{raw.port}", "bank", b"ping") as client, raw.accept() as server:
        assert server.read(4) == b"ping"
    assert proxy.logged(client)["alias"] is None


@pytest.mark.parametrize(
    ("namespace", "authority", "status", "result"),
    [
        (None, "pay.shop.svc:443", 404, "unknown_caller"),
        (None, "remote.test:443", 404, "unknown_caller"),
        ("bank", "pay.shop.svc:443", 404, "denied"),
        ("bank", "nope.shop.svc:443", 404, "unknown_alias"),
        ("ops", "other.remote.test:443", 404, "unknown_alias"),
        ("shop", "unlisted.test:443", 404, "denied"),
        ("shop", "127.0.0.1:8443", 404, "denied"),
        ("shop", "10-1-2-3.shop.pod.cluster.local:443", 404, "unknown_alias"),
        ("shop", "a.b.c.svc:443", 404, "unknown_alias"),
        ("shop", "localhost:443", 404, "unknown_alias"),
        ("shop", "pay.shop.svc:8443", 403, "no_port"),
        ("shop", "remote.test", 400, "bad_http"),
        ("shop", "remote.test:0", 400, "bad_http"),
        ("shop", "remote.test:65536", 400, "bad_http"),
        ("shop", "0x7f.1:443", 400, "bad_http"),
        ("shop", "*.remote.test:443", 400, "bad_http"),
        ("shop", "user@remote.test:443", 400, "bad_http"),
    ],
)
def test_a_refusal_is_a_status_and_one_sentence(proxy, namespace, authority, status, result):
    with knock(proxy, f"CONNECT {authority} HTTP/1.0\r\n\r\n".encode(), namespace) as client:
        reply = read_message(client)
    assert (reply.status, reply.body.count(b"\n"), proxy.logged(client)["result"]) == (status, 1, result)
    assert status != 404 or reply.body == b"egress-proxy: No alias of this name is open to you.\n"


def test_the_guard_binds_it_and_a_dead_remote_is_a_502(lab, raw):
    policy = POLICY | {"denyRanges": ["127.0.0.2/32"], "allowHosts": ["*"]}
    with serve(lab, reencrypt("shop/pay", None, "127.0.0.2"), policy=policy) as proxy:
        for authority, status in [
            (f"127.0.0.2:{raw.port}", 403),
            (f"[::ffff:127.0.0.2]:{raw.port}", 403),
            ("pay.shop.svc:443", 403),
            (proxy.door, 403),
            (proxy.wait_for_event("admin listening")["address"], 403),
            (f"remote.test:{lab.add(DeadPort()).port}", 502),
        ]:
            with knock(proxy, f"CONNECT {authority} HTTP/1.1\r\n\r\n".encode()) as client:
                assert read_message(client).status == status, authority


@pytest.mark.parametrize("policy", [{"otherHosts": "report"}, POLICY | {"enforcement": "report"}])
def test_no_setting_makes_it_an_open_proxy(lab, raw, policy):
    """With no callers nobody is known, and `enforcement: report` does not lift allowHosts here."""
    head = f"CONNECT 127.0.0.1:{raw.port} HTTP/1.1\r\n\r\n".encode()
    with serve(lab, policy=policy) as proxy, knock(proxy, head) as client:
        assert read_message(client).status == 404


def test_an_sni_for_another_host_reaches_no_remote(proxy, raw):
    with tunnel(proxy, f"remote.test:{raw.port}") as client, pytest.raises(ssl.SSLError):
        client.start_tls(tls_context(roots(proxy)), server_hostname="other.remote.test")
    with raw.accept() as server:
        assert server.read_to_end() == b""
    line = proxy.logged(client)
    assert (line["result"], "other.remote.test" in line["detail"]) == ("denied", True)


def test_a_hello_that_comes_with_the_head_is_passed_on_whole(proxy, raw):
    hello = client_hello("remote.test")
    with tunnel(proxy, f"remote.test:{raw.port}", behind=hello[:20]) as client, raw.accept() as server:
        client.send(hello[20:])
        assert server.read(len(hello)) == hello


def test_either_side_may_speak_first_and_half_close(proxy, raw):
    with tunnel(proxy, f"remote.test:{raw.port}") as client, raw.accept() as server:
        server.send(b"220 ready\r\n")
        assert client.read(11) == b"220 ready\r\n"
        client.half_close()
        assert server.read_to_end() == b""
        server.send(b"bye")
        server.close()
        assert client.read_to_end() == b"bye"
    assert proxy.logged(client)["result"] == "ok"


def test_plain_http_inside_may_name_only_that_host(lab, proxy):
    plain = lab.add(HttpRemote(names=None))
    before = proxy.metric("requests_total", alias="", code="2xx")
    with tunnel(proxy, host := f"remote.test:{plain.port}") as client:
        assert (get(client, host).status, get(client, "other.remote.test").status) == (200, 421)
    assert [each["host"] for each in plain.requests] == [host]
    assert proxy.metric("requests_total", alias="", code="2xx") == before + 1


def test_the_head_has_the_limits_of_any_other(lab):
    with serve(lab, flags=["--hello-timeout=0.3"]) as proxy:
        for words, status in [
            (b"CONNECT remote.test:443 HTTP/1.1\r\nX: " + b"x" * 70_000, 431),
            (b"CONNECT remote.test:443 HTTP/1.1\r\n", 504),
            (b"GET http://remote.test/ HTTP/1.1\r\nHost: remote.test\r\n\r\n", 405),
        ]:
            with knock(proxy, words) as client:
                assert read_message(client).status == status
        with knock(proxy, client_hello("ramp.test")) as client:
            client.read_to_end()
        assert "with http://" in proxy.logged(client)["detail"]


def test_going_to_refuse_cuts_only_the_hosts_that_got_no_alias(lab, raw):
    with serve(lab) as proxy:
        kept, server = tunnel(proxy, f"a.remote.test:{raw.port}", behind=b"a"), raw.accept()
        lost, _ = tunnel(proxy, f"b.remote.test:{raw.port}", behind=b"b"), raw.accept()
        write_manifests(proxy.folder / "aliases.yaml", service("shop/a", None, "a.remote.test"))
        proxy.wait_for_event("aliases loaded", 2)
        write_manifests(proxy.policy, POLICY | {"namespaces": {}})
        assert "withdrawn" in cut_off(proxy, lost)["detail"]
        kept.send(b"!")
        assert server.read(2) == b"a!"


@pytest.mark.parametrize("workers", [1, 2])
def test_the_default_limit_is_each_namespaces_own(lab, raw, workers):
    policy = POLICY | {
        "otherHosts": "report",
        "namespaces": {"*": {"maxConnections": 1}, "ops": {"maxConnections": 99}},
    }
    with serve(lab, policy=policy, flags=["--workers", workers]) as proxy:
        held = [tunnel(proxy, f"a.remote.test:{raw.port}", each) for each in ("shop", "bank", "ops", "ops")]
        for _ in range(4):
            with knock(proxy, f"CONNECT a.remote.test:{raw.port} HTTP/1.1\r\n\r\n".encode()) as client:
                assert read_message(client).status == 503
        for client in held:
            client.close()
            raw.accept().close()


def test_a_real_name_is_no_way_round_an_aliases_bounds(lab, raw):
    bounded = reencrypt(
        "shop/pay",
        None,
        "pay.remote.test",
        allow_requests="GET /ok",
        fallbacks="spare.remote.test",
        allow_namespaces="bank",
    )
    imports = [service(f"{each}/pay", None, "pay.shop.svc.cluster.local") for each in ("bank", "ops")]
    policy = POLICY | {"otherHosts": "report", "namespaces": {}}
    with serve(
        lab, bounded, *imports, reencrypt("shop/free", None, "free.remote.test"), policy=policy
    ) as proxy:
        for namespace, host in [("shop", "pay"), ("shop", "spare"), ("bank", "pay")]:
            with knock(
                proxy, f"CONNECT {host}.remote.test:{raw.port} HTTP/1.1\r\n\r\n".encode(), namespace
            ) as client:
                assert read_message(client).status == 404
            assert f"dial pay.{namespace}.svc" in proxy.logged(client)["detail"]
        for namespace, host in [("shop", "free"), ("ops", "pay")]:  # ops was not granted it
            with tunnel(proxy, f"{host}.remote.test:{raw.port}", namespace, b"ping"), raw.accept() as server:
                assert server.read(4) == b"ping"


def test_a_message_that_begins_with_tlss_first_byte_is_relayed(proxy, raw):
    message = (278).to_bytes(4, "little") + bytes(274)  # as MongoDB frames them
    with tunnel(proxy, f"remote.test:{raw.port}", behind=message), raw.accept() as server:
        assert server.read(278) == message


def test_grpc_is_read_as_http2_though_its_server_speaks_first(lab):
    server = grpc.server(ThreadPoolExecutor(1))
    echo = grpc.unary_unary_rpc_method_handler(lambda message, _: message)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", {"Echo": echo})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    lab.callback(server.stop, 0)
    with serve(lab, service("shop/ledger", {50051: port}, rate_limit="1000/s")) as proxy:
        options = [("grpc.http_proxy", f"http://{proxy.door}"), ("grpc.use_local_subchannel_pool", 1)]
        for count in range(1, 21):  # the two sides race
            with grpc.insecure_channel("ledger.shop.svc:50051", options) as channel:
                assert channel.unary_unary("/test/Echo")(b"hi", timeout=PATIENCE) == b"hi"
            assert proxy.wait_for_line(count)["protocol"] == "http2"
