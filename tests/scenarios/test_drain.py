"""SIGTERM: not ready at once, finish what is in flight, exit 0 by the deadline."""

import pytest

from tests.support.clients import connect, connect_tls
from tests.support.messages import get, head, read_message, request, response
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import wait_for

NAMES = ["through.shop.svc", "pay.shop.svc"]


@pytest.fixture
def remote(lab):
    return lab.add(Remote(OWN_NAMES + ALIAS_NAMES))


@pytest.fixture
def serve(lab, remote):
    aliases = (
        service("shop/through", {443: remote.port}),
        reencrypt("shop/pay", {443: remote.port}),
        reencrypt("shop/site", {80: lab.add(HttpRemote()).port}),
    )
    return lambda *flags, **options: lab.serve(*aliases, flags=flags, **options)


def in_flight(proxy, remote, name):
    (client := connect_tls(proxy, name)).send(request(name))
    (server := remote.accept()).read_head()
    return client, server


def test_requests_in_flight_finish_and_idle_connections_are_closed(serve, remote):
    proxy = serve("--drain-timeout=10m")
    flights = [in_flight(proxy, remote, name) for name in NAMES]
    with connect(proxy) as idle:
        assert get(idle, "site.shop").status == 200
        proxy.terminate()
        wait_for(lambda: not proxy.ready(), "/readyz to fail")
        assert proxy.admin("/livez")[0] == 200
        assert idle.read_to_end() == b""
    with pytest.raises(ConnectionRefusedError):
        connect(proxy)

    for client, server in flights:
        with client, server:
            server.send(response(b"finished"))
            assert read_message(client).body == b"finished"
    assert proxy.exit_code() == 0
    assert [proxy.logged(client)["result"] for client, _ in flights] == ["ok", "ok"]


def test_what_is_still_open_at_the_deadline_is_reset(serve, remote):
    # A fork writes its log sooner, which would hide a missing flush at the exit.
    proxy = serve("--drain-timeout=500ms", fresh=True)
    flights = [in_flight(proxy, remote, name) for name in NAMES]
    for client, server in flights:
        server.send(head("HTTP/1.1 200 OK"))
        client.read_head()
    proxy.terminate()
    assert proxy.exit_code() == 0
    for client, _ in flights:
        with pytest.raises(ConnectionResetError):
            client.read_to_end()
        assert proxy.logged(client)["result"] == "drained"


def test_new_connections_are_served_during_the_drain_delay(serve):
    proxy = serve("--drain-delay=2s")
    proxy.terminate()
    wait_for(lambda: not proxy.ready(), "/readyz to fail")
    with connect(proxy) as client:
        assert get(client, "site.shop").status == 200
    assert proxy.exit_code() == 0


def test_a_connection_that_has_asked_nothing_does_not_hold_the_drain(serve):
    proxy = serve("--drain-timeout=10m", "--hello-timeout=10m")
    with connect(proxy) as plain, connect_tls(proxy, "pay.shop.svc") as secure:
        proxy.terminate()
        assert (plain.read_to_end(), secure.read_to_end(), proxy.exit_code()) == (b"", b"", 0)


def test_a_client_that_has_only_shaken_hands_outlasts_one_that_is_idle(serve, remote):
    proxy = serve("--drain-timeout=10m")
    with connect_tls(proxy, "pay.shop.svc") as new, connect(proxy) as idle:
        get(idle, "site.shop")
        proxy.terminate()
        assert idle.read_to_end() == b""
        new.send(request("pay.shop.svc"))
        with remote.accept() as server:
            server.read_head()
            server.send(response(b"first"))
            assert read_message(new).body == b"first"
