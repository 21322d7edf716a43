"""What an alias's bounds do to whole connections: opaque, upgraded, and open during an edit."""

from functools import partial
from itertools import product

import pytest

from tests.support.clients import connect, connect_tls, refusal
from tests.support.messages import head, read_message, request
from tests.support.proxy import run, write_manifests
from tests.support.remotes import HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import wait_for

PAY = "pay.shop.svc"
either_bound = pytest.mark.parametrize("bound", [{"allow_requests": "* /**"}, {"rate_limit": "9/s"}], ids=str)


def ask(client, path="/"):
    client.send(request(PAY, line=f"GET {path} HTTP/1.1"))
    return read_message(client).status


def edit(proxy, alias):
    """Returns once open connections have been held to the edit, which the end of a witness shows."""
    with connect_tls(proxy, "witness.shop.svc") as witness:
        write_manifests(proxy.folder / "aliases.yaml", alias)
        assert "withdrawn" in proxy.logged(witness)["detail"]


def witness_alias(lab):
    return reencrypt("shop/witness", {443: lab.add(HttpRemote()).port})


@either_bound
def test_what_the_ramp_cannot_read_is_refused(lab, bound):
    remote = lab.add(Remote())
    aliases = [
        service("shop/pay", {443: remote.port, 7000: remote.port}, claim_ports="true", **bound),
        reencrypt("shop/cache", {6379: remote.port}, app_protocol="redis", **bound),
        reencrypt("shop/odd", {7001: remote.port}, **bound),
    ]
    with lab.serve(*aliases, ports=(443, 7000, 7001, 6379)) as proxy:
        for name, port in (PAY, 443), ("remote.test", 443), ("cache.shop.svc", 6379):
            assert refusal(proxy, name, port)["result"] == "denied"
        with connect(proxy, 7000) as client:
            client.send(b"PING\r\n")
            assert proxy.logged(client)["result"] == "denied"
        assert remote.connections == []
        with connect_tls(proxy, "odd.shop.svc", 7001) as client:  # only the handshake shows what this is
            line = proxy.logged(client)
        assert (line["result"], "appProtocol" in line["detail"]) == ("denied", True)


@either_bound
def test_an_opaque_connection_is_withdrawn_when_a_bound_is_added(lab, bound):
    ports = {7000: (remote := lab.add(Remote(()))).port}
    with lab.serve(service("shop/pay", ports, claim_ports="true"), ports=[7000]) as proxy:
        with connect(proxy, 7000) as client:
            client.send(b"PING\r\n")
            assert remote.accept().read(6) == b"PING\r\n"
            write_manifests(
                proxy.folder / "aliases.yaml", service("shop/pay", ports, claim_ports="true", **bound)
            )
            line = proxy.logged(client)
        assert (line["result"], line["detail"][:9]) == ("denied", "withdrawn")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"allow_requests": "GET /a"}, [200, 403]),
        ({}, {"rate_limit": "1/h"}, [200, 429]),
        ({}, {"rate_limit": "fast"}, [502]),
        ({"allow_requests": "GET /"}, {"allow_requests": "GET /a"}, [200, 403]),
        ({"allow_requests": "GET /"}, {"allow_request": "GET /"}, [502]),
        ({"allow_requests": "GET /", "rate_limit": "1/h"}, {}, [200, 200]),
    ],
    ids=str,
)
def test_an_edit_applies_to_an_open_connection(lab, before, after, expected):
    ports = {443: lab.add(HttpRemote()).port}
    proxy = lab.serve(reencrypt("shop/pay", ports, **before), witness_alias(lab))
    with proxy, connect_tls(proxy, PAY) as client:
        assert ask(client) == 200
        edit(proxy, reencrypt("shop/pay", ports, **after))
        assert [ask(client, path) for path in ["/a", "/"][: len(expected)]] == expected


@pytest.mark.parametrize(
    ("before", "rules", "stays"),
    [
        ({"allow_requests": "GET /**"}, "GET /ws", True),
        ({"allow_requests": "GET /**"}, "GET /a", False),
        ({}, "GET /ws", True),
        ({}, "GET /a", False),
    ],
    ids=str,
)
def test_an_upgraded_connection_lasts_while_its_request_is_allowed(lab, before, rules, stays):
    ports, upgrade = {443: (remote := lab.add(Remote())).port}, ("Connection: Upgrade", "Upgrade: websocket")
    proxy = lab.serve(reencrypt("shop/pay", ports, **before), witness_alias(lab))
    with proxy, connect_tls(proxy, PAY) as client:
        client.send(request(PAY, *upgrade, line="GET /ws HTTP/1.1"))
        read_message(server := remote.accept())
        server.send(head("HTTP/1.1 101 Switching Protocols", *upgrade))
        assert read_message(client).status == 101
        edit(proxy, reencrypt("shop/pay", ports, allow_requests=rules))
        if stays:
            client.send(b"frame")
            assert server.read(5) == b"frame"
            return
        assert proxy.logged(client)["detail"].startswith("withdrawn")
        with connect_tls(proxy, PAY) as again:
            again.send(request(PAY, *upgrade, line="GET /ws HTTP/1.1") + b"frame")
            assert read_message(again).status == 403


def test_report_lets_a_request_through_and_the_rate_limit_stands(lab, tmp_path):
    remote = lab.add(HttpRemote())
    policy = write_manifests(tmp_path / "policy.yaml", {"enforcement": "report"})
    alias = reencrypt("shop/pay", {443: remote.port}, allow_requests="GET /", rate_limit="2/h")
    with lab.serve(alias, flags=[f"--policy={policy}"]) as proxy:
        with connect_tls(proxy, PAY) as client:
            assert [ask(client, "/admin?token=secret"), ask(client)] == [200, 200]
        line = proxy.logged(client)
        assert line["result"] == "ok"
        assert line["detail"].startswith("would deny: no rule allows a 'GET' request;")
        with connect_tls(proxy, PAY) as client:
            assert ask(client) == 429
        assert proxy.logged(client)["result"] == "over_limit"
        assert len(remote.requests) == 2


def test_an_alias_that_becomes_an_import_holds_open_connections_to_what_it_imports(lab):
    ports = {443: lab.add(HttpRemote()).port}
    with (
        lab.serve(reencrypt("shop/pay", ports, allow_requests="GET /"), witness_alias(lab)) as proxy,
        connect_tls(proxy, PAY) as client,
        connect_tls(proxy, "witness.shop.svc") as witness,
    ):
        assert ask(client) == 200
        central = reencrypt("shop/central", ports, allow_requests="GET /a")
        write_manifests(proxy.folder / "aliases.yaml", central, service("shop/pay", None, "central.shop.svc"))
        proxy.logged(witness)
        assert [ask(client, "/a"), ask(client)] == [200, 403]


@pytest.mark.parametrize(
    "alias",
    [
        service("shop/pay", {443: 443}, rate_limit="9/s"),
        reencrypt("shop/pay", {5432: 5432}, app_protocol="postgresql", rate_limit="9/s"),
    ],
    ids=["no mode", "not HTTP"],
)
def test_check_fails_a_bound_that_would_refuse_every_port(tmp_path, alias):
    done = run("check", write_manifests(tmp_path / "pay.yaml", alias))
    assert (done.returncode, "cannot read as HTTP" in done.stdout) == (1, True)


def test_a_refused_path_is_logged_only_under_log_requests(lab):
    ports = {80: lab.add(HttpRemote()).port}
    aliases = [reencrypt(f"{each}/pay", ports, allow_requests="GET /*/a") for each in ("shop", "bank")]
    policy = write_manifests(lab.folder / "logged.yaml", {"namespaces": {"bank": {"logRequests": True}}})
    with lab.serve(*aliases, flags=["--policy", policy]) as proxy:
        for namespace, rest in product(["shop", "bank"], ["/getMe", "/../a", "%2f1/a", "/a?_method=PUT"]):
            with connect(proxy) as client:
                client.send(request(f"pay.{namespace}.svc", line=f"GET /bot123:TOKEN{rest} HTTP/1.1"))
                assert read_message(client).status == 403
            lines = partial(proxy.access_log, caller_address=client.source)
            [line] = wait_for(lambda lines=lines: [each for each in lines() if "detail" in each])
            assert ("TOKEN" in line["detail"]) == ("TOKEN" in str(lines())) == (namespace == "bank")
