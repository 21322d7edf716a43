"""Remotes behind a site's CONNECT proxy: tinyproxy, or one that the test plays for what that cannot show.

tinyproxy would ask the system's DNS, so it is only ever left to reach `localhost` and loopback addresses.
"""

import re
from base64 import b64encode
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from egress_proxy.cli.upstream_proxy import PASSWORD as VARIABLE
from tests.support.clients import connect, connect_tls
from tests.support.hellos import trickle
from tests.support.messages import get, head, read_message, request, response
from tests.support.proxy import run, write_manifests
from tests.support.remotes import ALIAS_NAMES, DeadPort, HttpRemote, Remote
from tests.support.servers import free_port, start
from tests.support.services import MARKER, reencrypt, service

PASSWORD = f"{MARKER}_0.9"  # tinyproxy's configuration takes no odder character
WRONG = f"{MARKER}-wrong"
ODD = f"{MARKER} p@ss:/?#[]%41&é"
ESTABLISHED = head("HTTP/1.1 200 Connection established")


def basic(password):
    return b64encode(f"ramp:{password}".encode()).decode()


def assert_no_password(text):
    assert not [each for each in (MARKER, *map(basic, (PASSWORD, WRONG, ODD))) if each in text]


def url(port, password=PASSWORD):
    return f"http://ramp:{quote(password, safe='')}@127.0.0.1:{port}"


@contextmanager
def serving(lab, upstream, *aliases, flags=(), **options):
    with lab.serve(*aliases, flags=[f"--upstream-proxy={upstream}", *flags], **options) as proxy:
        yield proxy
        assert_no_password(proxy.stderr + (proxy.folder / "stdout").read_text() + proxy.admin("/metrics")[1])


def explain(lab, proxy, name, upstream):
    flags = f"--resolver={lab.dns.address}", f"--upstream-ca={lab.public_ca}", f"--upstream-proxy={upstream}"
    flags += ("--allow-range=127.0.0.1/32",)
    ran = run("explain", name, "--from=shop/web", "--aliases", proxy.folder / "aliases.yaml", *flags)
    assert_no_password(ran.stdout + ran.stderr)
    return ran


def visit(proxy, name):
    """One request in the clear. Its access line, with the `status` added."""
    with connect(proxy) as client:
        status = get(client, f"{name}.shop.svc").status
    return proxy.logged(client) | {"status": status}


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote(["localhost", *ALIAS_NAMES]))


@pytest.fixture(scope="module")
def greeter(lab):
    return lab.add(Remote(None))


@pytest.fixture(scope="module")
def tinyproxy(lab, remote, greeter):
    port = free_port()
    settings = [f"Port {port}", "Listen 127.0.0.1", f"BasicAuth ramp {PASSWORD}", 'LogFile "tinyproxy.log"']
    settings += [f"ConnectPort {each.port}" for each in (remote, greeter)]
    (lab.folder / "tinyproxy.conf").write_text("\n".join([*settings, "LogLevel Connect", ""]))
    return start(lab, port, "tinyproxy", "-d", "-c", "tinyproxy.conf")


def tunnels(lab, authority):
    return (lab.folder / "tinyproxy.log").read_text().count(f"CONNECT {authority} ")


@pytest.fixture(scope="module")
def aliases(lab, remote, greeter):
    ports = {443: remote.port, 80: remote.port}
    lab.add(DeadPort(("127.0.0.2", remote.port)))
    return [
        reencrypt("shop/opened", ports, "localhost"),
        service("shop/passed", ports, "localhost"),
        service("shop/mail", {25: greeter.port}, "localhost", app_protocol="smtp", claim_ports="true"),
        reencrypt("shop/second", ports, target="127.0.0.2", fallbacks="localhost"),
        service("shop/literal", ports, target="127.0.0.3"),
        service("shop/barred", {443: (barred := lab.add(DeadPort()).port), 80: barred}, "localhost"),
    ]


@pytest.fixture(scope="module")
def proxy(lab, tinyproxy, aliases):
    ranges = {"allow": "127.0.0.1/32", "flags": ["--allow-range=127.0.0.2/32"]}
    with serving(lab, url(tinyproxy), *aliases, ports=(443, 80, 25), **ranges) as proxy:
        yield proxy


@pytest.mark.parametrize("name", ["opened", "passed"])
def test_both_modes_go_through_the_proxy(lab, proxy, remote, name):
    before = tunnels(lab, authority := f"localhost:{remote.port}")
    with connect_tls(proxy, f"{name}.shop.svc") as client:
        assert get(client, f"{name}.shop.svc").body == b"hello"
    line = proxy.logged(client)
    assert (line["result"], line["remote"], line["remote_address"]) == ("ok", authority, "127.0.0.1")
    assert tunnels(lab, authority) == before + 1
    assert remote.requests[-1].all("proxy-authorization") == []


def test_a_tunnel_is_pooled(proxy, remote):
    for count in 1, 2, 3:
        with connect(proxy, source="127.1.200.1") as client:
            assert get(client, "opened.shop.svc").body == b"hello"
        assert proxy.wait_for_line(count, caller_address=client.source)["reused"] == (count > 1)
    assert len({each.stream for each in remote.requests[-3:]}) == 1


def test_a_server_may_speak_first(proxy, greeter):
    with connect(proxy, 25) as client, greeter.accept() as server:
        server.send(b"220 ready\r\n")
        assert client.read(11) == b"220 ready\r\n"
        client.send(b"QUIT\r\n")
        assert server.read(6) == b"QUIT\r\n"
    assert proxy.logged(client)["bytes_down"] == 11


def test_a_target_that_the_proxy_cannot_reach_falls_back(lab, proxy, remote):
    for _ in range(2):
        line = visit(proxy, "second")
        assert (line["status"], line["remote"]) == (200, f"localhost:{remote.port}")
    assert tunnels(lab, f"127.0.0.2:{remote.port}") == 1


def test_a_literal_address_is_guarded(lab, proxy, remote):
    assert visit(proxy, "literal")["result"] == "address_denied"
    assert tunnels(lab, f"127.0.0.3:{remote.port}") == 0


def test_workers_get_the_password_from_the_environment(lab, tinyproxy, aliases):
    options = {"flags": ["--workers=2"], "env": {VARIABLE: f"{PASSWORD}\n"}}
    with serving(lab, f"http://ramp@127.0.0.1:{tinyproxy}", *aliases, **options) as proxy:
        assert {visit(proxy, "opened")["status"] for _ in range(12)} == {200}


def test_explain_goes_through_the_proxy(lab, proxy, tinyproxy):
    ran = explain(lab, proxy, "opened.shop.svc", url(tinyproxy))
    assert ran.returncode == 0 and f"through the upstream proxy 127.0.0.1:{tinyproxy}" in ran.stdout


@pytest.mark.parametrize(
    ("name", "password", "status", "cure"),
    [
        ("opened", None, "407 Proxy Authentication Required", "user and password"),
        ("opened", WRONG, "40[17]", "user and password"),  # it depends on tinyproxy's version
        ("barred", PASSWORD, "403 Forbidden", "--no-proxy"),
    ],
    ids=["no password", "wrong password", "barred port"],
)
def test_a_refusal_is_named(lab, tinyproxy, aliases, name, password, status, cure):
    upstream = url(tinyproxy, password) if password else f"http://127.0.0.1:{tinyproxy}"
    with serving(lab, upstream, *aliases) as proxy:
        line, ran = visit(proxy, name), explain(lab, proxy, f"{name}.shop.svc", upstream)
    assert (line["status"], line["result"], ran.returncode) == (502, "connect_failed", 1)
    for text in line["detail"], ran.stdout:
        assert re.search(f"proxy 127.0.0.1:{tinyproxy} answered CONNECT with {status}", text) and cure in text


@pytest.fixture
def played(lab):
    return lab.add(Remote(None))


@pytest.mark.parametrize("where", ["url", "environment"])
def test_the_proxy_gets_the_name_and_an_odd_password_and_dns_is_not_asked(lab, played, where):
    upstream, env = url(played.port, ODD), {}
    if where == "environment":
        upstream, env = url(played.port, WRONG), {VARIABLE: ODD}
    with serving(lab, upstream, service("shop/far", {80: 8080}, "far.remote.test"), env=env) as proxy:
        with connect(proxy) as client:
            client.send(request("far.shop.svc"))
            asked = read_message(tunnel := played.accept())
            tunnel.send(ESTABLISHED)
            assert read_message(tunnel)["host"] == "far.remote.test:8080"
            tunnel.send(response(b"far"))
            assert read_message(client).body == b"far"
        assert asked.line == "CONNECT far.remote.test:8080 HTTP/1.1"
        assert asked["proxy-authorization"] == f"Basic {basic(ODD)}"
    assert "far.remote.test" not in dict(lab.dns.queries)


def test_a_name_for_this_host_or_cluster_is_guarded_and_the_proxys_own_address_is_not(lab, played):
    hosts = "localhost", "App.localhost.", "localhost.localdomain", "ip6-localhost", "a.b.c.svc.cluster.local"
    aliases = [service(f"shop/a{number}", None, host) for number, host in enumerate(hosts)]
    with serving(
        lab, url(played.port), *aliases, service("shop/far"), allow=None, flags=["--connect-timeout=1s"]
    ) as proxy:
        assert {visit(proxy, f"a{number}")["result"] for number in range(len(hosts))} == {"address_denied"}
        assert played.connections == []
        with connect(proxy) as client:
            client.send(request("far.shop.svc"))
            assert read_message(played.accept()).line == "CONNECT remote.test:80 HTTP/1.1"


def test_a_greeting_in_the_same_packet_as_the_answer_arrives(lab, played):
    mail = service("shop/mail", {25: 25}, app_protocol="smtp", claim_ports="true")
    with serving(lab, url(played.port), mail, ports=[25]) as proxy, connect(proxy, 25) as client:
        (tunnel := played.accept()).read_head()
        tunnel.send(head("HTTP/1.1 100 Continue") + ESTABLISHED + b"220 ready\r\n")
        assert client.read(11) == b"220 ready\r\n"


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200\n\n",
        b"\r\nHTTP/1.1  204 Fine\r\nVia: a\n folded\r\n\r\n",
        head("HTTP/1.1 200 OK", "Content-Length: 5", "Transfer-Encoding: chunked", "no colon"),
        head("HTTP/1.1 102 Processing") + b"\r\n" + head("HTTP/1.1 103 Hints", "A: b") + ESTABLISHED,
    ],
    ids=["bare", "spaces", "framed", "interim"],
)
def test_any_2xx_opens_the_tunnel_however_it_is_spelt(lab, played, answer):
    played.forget()
    with serving(lab, url(played.port), service("shop/far")) as proxy, connect(proxy) as client:
        client.send(request("far.shop.svc"))
        (tunnel := played.accept()).read_head()
        trickle(tunnel.socket, answer)
        assert read_message(tunnel).line == "GET / HTTP/1.1"
        tunnel.send(response(b"far"))
        assert read_message(client).body == b"far"


def test_a_proxy_that_misbehaves_is_named_and_never_quoted(lab, played):
    answers = {
        b"SSH-2.0-OpenSSH_9.2\r\n": "does not answer in HTTP",
        head(f"HTTP/1.1 {basic(PASSWORD)}"): "does not answer in HTTP",
        head("HTTP/1.1 200 OK", "Padding: " + "x" * 20_000)[:-2]: "does not answer in HTTP",
        response(MARKER.encode(), status=f"502 {basic(PASSWORD)}"): "502 Bad Gateway",
        b"": "not ready within --connect-timeout",
        None: "closed the connection",
    }
    with serving(lab, url(played.port), service("shop/far"), flags=["--connect-timeout=1s"]) as proxy:
        for answer, cause in answers.items():
            with connect(proxy) as client:
                client.send(request("far.shop.svc"))
                (tunnel := played.accept()).read_head()
                tunnel.close() if answer is None else tunnel.send(answer)
                assert read_message(client).status == (504 if answer == b"" else 502)
            detail = proxy.logged(client)["detail"]
            assert cause in detail and f"the upstream proxy 127.0.0.1:{played.port}" in detail


def test_no_proxy_is_dialled_directly_and_nothing_else_is_though_the_proxy_is_dead(lab):
    site, dead = lab.add(HttpRemote(None)), lab.add(DeadPort()).port
    lab.add(HttpRemote(None, address=("127.0.0.2", site.port)))
    lab.add(HttpRemote(None, address=("127.0.1.1", site.port)))
    lab.dns.records["guarded.dot.remote.test"] = ["127.0.2.1"]
    listed = "Exact.remote.test, *.star.remote.test .dot.remote.test,127.0.0.0/24"
    direct = ["exact.", "a.star.", "a.b.star.", "dot.", "a.dot."]
    proxied = ["", "a.exact.", "star.", "adot."]  # their address is in the range, which is not consulted
    results = {f"{name}remote.test": "ok" for name in direct} | {"127.0.0.2": "ok"}
    results |= {f"{name}remote.test": "connect_failed" for name in proxied} | {"127.0.1.1": "connect_failed"}
    results["guarded.dot.remote.test"] = "address_denied"
    aliases = [service(f"shop/a{n}", {80: site.port}, target=host) for n, host in enumerate(results)]
    with serving(lab, url(dead), *aliases, flags=["--no-proxy", listed], allow="127.0.0.0/23") as proxy:
        lines = {host: visit(proxy, f"a{n}") for n, host in enumerate(results)}
    assert {host: line["result"] for host, line in lines.items()} == results
    assert (
        f"the upstream proxy 127.0.0.1:{dead}: 127.0.0.1: Connection refused"
        in lines["remote.test"]["detail"]
    )


def test_the_usual_variables_are_not_read(lab, played):
    site = lab.add(HttpRemote())
    names = "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY"
    with lab.serve(
        reencrypt("shop/pay", {80: site.port}), env=dict.fromkeys(names, url(played.port))
    ) as proxy:
        assert visit(proxy, "pay")["status"] == 200
    assert played.connections == []


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        (["--upstream-proxy", f"https://ramp:{MARKER}@127.0.0.1:1"], {}, "expected http://"),
        (["--upstream-proxy", f"http://ramp:{MARKER}/x@127.0.0.1:1"], {}, "percent-encoded"),
        (["--upstream-proxy", f"http://ramp:[{MARKER}]@127.0.0.1:1"], {}, "percent-encoded"),
        ([], {"EGRESS_PROXY_UPSTREAM_PROXY": f"http://ramp:{MARKER}"}, "expected http://"),
        (["--upstream-proxy", "http://127.0.0.1:1"], {VARIABLE: MARKER}, "needs a user"),
        (["--upstream-proxy", url(1), "--no-proxy", "remote.test:443"], {}, "leave out the scheme, port"),
    ],
    ids=["https", "slash", "bracket", "no host", "no user", "port in no-proxy"],
)
def test_a_usage_error_names_its_cause_and_not_the_password(lab, arguments, env, said):
    ran = run("serve", "--aliases", write_manifests(lab.folder / "none.yaml"), *arguments, env=env)
    assert ran.returncode == 2 and said in " ".join(ran.stderr.split())
    assert_no_password(ran.stdout + ran.stderr)
