"""The access log, the metrics and the health checks."""

import fcntl
import json
import os
import select
import socket
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.clients import connect, connect_tls, curl, refusal
from tests.support.hellos import client_hello, hello_for
from tests.support.messages import get, head, read_message, request
from tests.support.proxy import write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote
from tests.support.services import reencrypt, service
from tests.support.streams import Stream
from tests.support.waiting import PATIENCE, background, wait_for

BODY = b"b" * 50_000
FIELDS = {
    "event",
    "connection",
    "reused",
    "requests",
    "statuses",
    *("time", "result", "detail", "sni", "alias", "mode", "protocol", "remote", "remote_address"),
    *("caller_address", "caller_namespace", "caller_pod", "bytes_up", "bytes_down", "duration_ms"),
}


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote(OWN_NAMES + ALIAS_NAMES, body=BODY))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return lab.serve(
        reencrypt("shop/pay", {443: remote.port, 80: remote.port}),
        reencrypt("shop/counted", {443: remote.port}),
        service("shop/db", {443: remote.port}),
        service("shop/typo", mode="neither"),
    )


@pytest.mark.parametrize(
    ("name", "mode", "protocol"), [("pay", "reencrypt", "http"), ("db", "passthrough", "tls")]
)
def test_a_connection_ends_with_one_full_line(proxy, remote, name, mode, protocol):
    line = proxy.logged(curl(proxy, f"https://{name}.shop.svc/", "--data", "u" * 10_000))
    assert line.keys() == FIELDS
    expected = {
        "result": "ok",
        "sni": f"{name}.shop.svc",
        "alias": f"shop/{name}",
        "mode": mode,
        "protocol": protocol,
        "remote": f"remote.test:{remote.port}",
        "remote_address": "127.0.0.1",
        "caller_namespace": None,
        "caller_pod": None,
    }
    assert line.items() >= expected.items()
    assert 10_000 < line["bytes_up"] < 15_000
    assert 50_000 < line["bytes_down"] < 55_000
    assert 0 <= line["duration_ms"] < 1000 * PATIENCE
    assert abs(datetime.fromisoformat(line["time"]) - datetime.now(UTC)) < timedelta(minutes=1)


def test_a_refusal_has_the_same_fields_and_a_hostile_name_cannot_break_the_line(proxy):
    name = b'a"\n{"\\\xff\x00.shop'
    with connect(proxy, 443) as client:
        client.send(client_hello("x" * len(name)).replace(b"x" * len(name), name))
        assert client.read(1) == b"\x15"
    line = proxy.logged(client)
    assert line.keys() == FIELDS
    assert line["result"] in {"bad_opening", "unknown_alias"}


@pytest.mark.parametrize("letter", [b"a", b"\xff", b"\0"])
def test_a_long_name_is_logged_short(proxy, letter):
    with connect(proxy, 443) as client:
        client.send(hello_for(letter * 60_000))
        assert client.read(1) == b"\x15"
    line = proxy.logged(client)
    assert line["sni"] == letter.decode("latin-1") * 252 + "..."
    assert len(line["detail"]) < 1000


def test_the_long_lines_of_two_workers_on_one_pipe_stay_whole(lab, remote):
    callers, each = 8, 40
    policy = write_manifests(lab.folder / "requests.yaml", {"logRequests": True})
    alias, flags = reencrypt("shop/pay", {80: remote.port}), ["--workers=2", f"--policy={policy}"]
    reading, stdout = os.pipe()
    fcntl.fcntl(stdout, fcntl.F_SETPIPE_SZ, 4096)  # so that each write finds it full
    with open(reading, "rb") as pipe, lab.serve(alias, flags=flags, stdout=stdout) as proxy:
        os.close(stdout)
        for _ in range(callers):
            with connect(proxy) as client:
                for _ in range(each):
                    client.send(b"GET /%s HTTP/1.1\r\nHost: pay.shop.svc\r\n\r\n" % (b"\xff" * 2000))
                    assert read_message(client).status == 200
        lines = background(lambda: [pipe.readline() for _ in range(callers * (each + 1))]).result(PATIENCE)
    paths = [line["path"] for line in map(json.loads, lines) if line["event"] == "request"]
    assert len(paths) == callers * each and all(path.startswith("/\\xff") for path in paths)
    assert max(map(len, lines)) <= select.PIPE_BUF


@pytest.mark.parametrize("name", ["pay.shop.svc", "db.shop.svc"])
def test_a_completed_exchange_is_ok_even_if_the_client_then_resets(proxy, name):
    client = connect_tls(proxy, name)
    assert get(client, name).body == BODY
    client.abort()
    assert proxy.logged(client)["result"] == "ok"


def test_a_probe_is_not_logged(proxy):
    probes = connect(proxy, 443), connect(proxy, 443)
    probes[0].close()
    probes[1].abort()
    refusal(proxy, "after.the.probes")
    assert [proxy.access_log(caller_address=probe.source) for probe in probes] == [[], []]


@pytest.mark.parametrize("fault", [[], ["--header", "Bad Field: s3cret"]], ids=["served", "refused"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_no_header_or_body_is_ever_logged(proxy, scheme, fault):
    secrets = ["--header", "Authorization: Bearer s3cret", "--data", "s3cret", *fault]
    proxy.logged(curl(proxy, f"{scheme}://pay.shop.svc/?key=s3cret", *secrets))
    assert "s3cret" not in f"{proxy.access_log()} {proxy.stderr}"


def test_metrics_agree_with_the_log(proxy):
    wait_for(lambda: proxy.metric("open_connections") == 0)
    with connect_tls(proxy, "counted.shop.svc") as client:
        get(client, "counted.shop.svc")
        assert proxy.metric("open_connections") == 1
    line = proxy.logged(client)
    assert proxy.metric("connections_total", alias="shop/counted", mode="reencrypt", result="ok") == 1
    for direction in ("up", "down"):
        assert (
            proxy.metric("bytes_total", alias="shop/counted", direction=direction)
            == line[f"bytes_{direction}"]
        )
    wait_for(lambda: proxy.metric("open_connections") == 0)
    assert (proxy.metric("aliases"), proxy.metric("aliases", state="ready")) == (4, 3)


def test_a_name_that_a_client_chose_never_becomes_a_label(proxy):
    before = proxy.metric("connections_total", result="unknown_alias")
    refusal(proxy, "invented.shop.svc")
    assert proxy.metric("connections_total", result="unknown_alias") == before + 1
    assert "invented" not in proxy.admin("/metrics")[1]


def test_the_admin_paths(proxy):
    assert [proxy.admin(path)[0] for path in ("/livez", "/readyz", "/metrics", "/other")] == [
        200,
        200,
        200,
        404,
    ]


def test_a_tenant_may_ask_for_health_but_not_for_metrics(lab, remote):
    policy = write_manifests(lab.folder / "callers.yaml", {"callers": {"127.0.0.0/14": "shop"}})
    with lab.serve(reencrypt("bank/pay", {80: remote.port}), flags=[f"--policy={policy}"]) as proxy:
        for tenant in "127.0.0.2", "127.1.0.1":
            status, text = proxy.admin("/metrics", tenant, {"X-Forwarded-For": "127.0.0.1"})
            assert status == 403 and "egress_proxy_" not in text
            assert [proxy.admin(path, tenant)[0] for path in ("/livez", "/readyz")] == [200, 200]
        for operator in "127.0.0.1", "127.9.0.1":
            assert "egress_proxy_aliases" in proxy.admin("/metrics", operator)[1]


def test_traffic_flows_while_standard_output_stalls(lab, remote):
    never_read, stdout = os.pipe()
    hello = client_hello(".".join(["n" * 61] * 4))  # a long name fills the log's queue sooner
    with (
        open(never_read),
        open(stdout, "w"),
        lab.serve(reencrypt("shop/pay", {443: remote.port}), stdout=stdout) as proxy,
    ):
        address = proxy.address()

        def lines_dropped_after_more_refusals():
            for _ in range(500):
                with socket.create_connection(address, PATIENCE) as client:
                    client.sendall(hello)
                    assert client.recv(7)[:1] == b"\x15"
            return proxy.metric("log_lines_dropped_total")

        assert any(lines_dropped_after_more_refusals() for _ in range(30))
        assert curl(proxy, "https://pay.shop.svc/").stdout == BODY.decode()
        proxy.terminate()
        assert proxy.exit_code() == 0


MALFORMED = {
    "upgrade": request("admin", "Connection: Upgrade", "Upgrade: h2c", "HTTP2-Settings: A"),
    "websocket": head("GET / HTTP/1.1", "Host: admin", "Connection: Upgrade, \xe9", "Upgrade: websocket"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_admin_request_does_not_end_the_process(proxy, case):
    host, _, port = proxy.wait_for_event("admin listening")["address"].rpartition(":")
    with connect_tls(proxy, "pay.shop.svc") as client:
        with Stream(socket.create_connection((host, int(port)))) as admin, suppress(ConnectionError):
            admin.send(MALFORMED[case])
            admin.read_to_end()
        with suppress(ConnectionError):  # the first probe may meet the admin server as it restarts
            proxy.ready()
        assert proxy.ready()
        assert get(client, "pay.shop.svc").body == BODY
