"""A ramp with few local ports, in a network namespace of its own."""

import socket
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

from loadtest.support.network import narrow_ports, own_network
from tests.support.clients import roots, tls_context
from tests.support.lab import Lab
from tests.support.messages import get
from tests.support.proxy import write_manifests
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.streams import Stream
from tests.support.tenants import CALLERS, within
from tests.support.waiting import PATIENCE

PORTS = 64


@pytest.fixture
def lab(tmp_path):
    with ExitStack() as stack:
        try:
            stack.enter_context(own_network())
        except PermissionError:
            pytest.skip("only root can make a network namespace")
        narrow_ports(PORTS)
        yield stack.enter_context(Lab(tmp_path))


def connect(proxy, port, source):
    """From a port outside the range, as a client on another host would take none of the ramp's."""
    return Stream(socket.create_connection(proxy.address(port), PATIENCE, (source, 20000)))


class Echo(Remote):
    """It closes only after its client has, so TIME_WAIT falls on the ramp."""

    def handle(self, stream):
        while data := stream.receive():
            stream.send(data)
        stream.close()


def serve_echo(lab, *flags):
    echo = lab.add(Echo(names=()))
    aliases = [
        service(f"{name}/echo", {7: echo.port}, app_protocol="opaque", claim_ports="true")
        for name in ("shop", "bank")
    ]
    policy = write_manifests(lab.folder / "policy.yaml", CALLERS)
    return echo, lab.serve(*aliases, ports=[7], flags=[f"--policy={policy}", *flags])


def call(proxy, namespace):
    with connect(proxy, 7, within(namespace)) as client, suppress(ConnectionError):
        client.send(b"?")
        client.receive()
    return proxy.logged(client)


def test_one_namespace_cannot_take_every_port(lab):
    _, proxy = serve_echo(lab)
    lines = [call(proxy, "shop") for _ in range(PORTS)]
    assert Counter(line["result"] for line in lines) == {"ok": 48, "over_limit": 16}
    assert "running out of local ports" in lines[-1]["detail"]
    assert [call(proxy, "bank")["result"] for _ in range(10)] == ["ok"] * 10
    assert proxy.metric("overload_total", limit="ports") == 16
    assert "shop holds 48" in proxy.wait_for_event("out of local ports")["cause"]


def test_each_source_address_brings_its_own_ports(lab):
    echo, proxy = serve_echo(lab, "--source-address=127.0.0.8", "--source-address=127.0.0.9")
    peers = Counter()
    echo.handle = lambda stream: (peers.update([stream.socket.getpeername()[0]]), Echo.handle(echo, stream))
    assert {call(proxy, "shop")["result"] for _ in range(90)} == {"ok"}
    assert peers == {"127.0.0.8": 45, "127.0.0.9": 45}


def test_ports_that_another_program_took_are_named_in_plain_words(lab):
    echo, proxy = serve_echo(lab)
    with ExitStack() as held:
        client = held.enter_context(connect(proxy, 7, within("shop")))
        with suppress(OSError):
            for _ in range(PORTS):
                held.enter_context(socket.create_connection(("127.0.0.1", echo.port)))
        client.send(b"?")
        line = proxy.logged(client)
    assert line["result"] == "over_limit"
    assert f"no local port left toward 127.0.0.1:{echo.port}" in line["detail"]


class Site(HttpRemote):
    def handle(self, stream):
        with stream:
            super().handle(stream)


@pytest.mark.parametrize("name", ["passed", "opaque", "http"])
def test_time_wait_is_left_to_the_remote_where_the_protocol_allows(lab, name):
    site = lab.add(Site(OWN_NAMES + ALIAS_NAMES))
    proxy = lab.serve(
        service("shop/passed", {443: site.port}),
        reencrypt("shop/opaque", {443: site.port}, app_protocol="opaque"),
        reencrypt("shop/http", {443: site.port}, pool="false"),
    )
    context = tls_context(roots(proxy))
    for _ in range(PORTS + PORTS // 4):
        with connect(proxy, 443, within("shop")) as client:
            client.start_tls(context, server_hostname=f"{name}.shop.svc")
            assert get(client, f"{name}.shop.svc").status == 200
        assert proxy.logged(client)["result"] == "ok"
