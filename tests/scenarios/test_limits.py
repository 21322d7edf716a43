"""Timeouts, the connection limit, and running out of file descriptors."""

import fcntl
import resource
import select
import socket
import termios
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.clients import connect, connect_tls, refusal
from tests.support.hellos import client_hello
from tests.support.messages import get, head, request
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import background, wait_for

PATHS = ["passthrough", "opaque", "http"]


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote(OWN_NAMES + ALIAS_NAMES))


@pytest.fixture(scope="module")
def aliases(lab, remote):
    site = lab.add(HttpRemote())
    return [
        service("shop/passthrough", {443: remote.port}),
        reencrypt("shop/opaque", {443: remote.port}, app_protocol="opaque"),
        reencrypt("shop/http", {443: remote.port}, pool="false"),
        reencrypt("shop/site", {443: site.port, 80: site.port}),
    ]


@pytest.fixture(scope="module")
def hasty(lab, aliases):
    return lab.serve(*aliases, flags=["--hello-timeout=1", "--idle-timeout=1s"])


def exchange(proxy, remote, path):
    """Both ends, with a request body and a reply body under way."""
    client = connect_tls(proxy, f"{path}.shop.svc")
    client.send(request(f"{path}.shop.svc", "Content-Length: 1000", line="PUT / HTTP/1.1"))
    (server := remote.accept()).read_head()
    server.send(head("HTTP/1.1 200 OK", "Content-Length: 1000"))
    client.read_head()
    return client, server


def status(proxy):
    with suppress(ConnectionError), connect(proxy) as client:
        return get(client, "site.shop").status


def test_the_hello_timeout_covers_the_whole_opening(hasty):
    openings = {connect(hasty, 443): client_hello("site.shop.svc"), connect(hasty): request("site." * 50)}
    silent, stuck = connect(hasty, 443), connect(hasty, 443)
    stuck.send(client_hello("site.shop.svc"))  # and never finishes the handshake
    for at in range(100):  # each byte comes well within the limit
        answered = select.select([client.socket for client in openings], [], [], 0)[0]
        waiting = [client for client in openings if client.socket not in answered]
        if not waiting:
            break
        for client in waiting:
            with suppress(ConnectionError):
                client.send(openings[client][at : at + 1])
        time.sleep(0.1)
    assert not waiting
    for client in openings:
        client.close()
    assert [hasty.logged(client)["result"] for client in [*openings, stuck]] == ["timeout"] * 3
    with stuck, silent, suppress(ConnectionResetError):
        silent.read_to_end()


def test_one_busy_direction_keeps_a_connection_open_and_none_does_not(hasty, remote):
    remote.forget()
    idle = [exchange(hasty, remote, path) for path in PATHS]
    busy = [exchange(hasty, remote, path)[::step] for path in PATHS for step in (1, -1)]

    def beat():
        for writer, reader in busy:
            writer.send(b".")
            assert reader.read(1) == b"."

    def idle_ones_are_gone():
        beat()
        return all(hasty.access_log(caller_address=client.source) for client, _ in idle)

    wait_for(idle_ones_are_gone)
    for _ in range(15):  # and through one more limit
        beat()
        time.sleep(0.1)
    for client, _ in idle:
        assert hasty.logged(client)["result"] == "timeout"
        with pytest.raises(ConnectionError):
            client.read_to_end()


def test_a_half_closed_connection_is_not_kept_for_ever(lab, aliases, remote):
    remote.forget()
    with lab.serve(*aliases, flags=["--half-close-timeout=500ms"]) as proxy:
        whole, *halves = (exchange(proxy, remote, path) for path in ["opaque", "opaque", "passthrough"])
        for client, _ in halves:
            client.socket.shutdown(socket.SHUT_WR)
        assert [proxy.logged(client)["result"] for client, _ in halves] == ["timeout"] * 2
        whole[0].send(b"still here")
        assert whole[1].read(10) == b"still here"


def test_connections_over_the_limit_are_refused_until_one_ends(lab, aliases):
    with (
        lab.serve(*aliases, flags=["--max-connections=2"]) as proxy,
        connect(proxy) as a,
        connect(proxy) as b,
    ):
        assert [get(a, "site.shop").status, get(b, "site.shop").status] == [200, 200]
        line = refusal(proxy, "site.shop.svc")
        assert (line["result"], line["alert"]) == ("over_limit", "internal_error")
        assert status(proxy) == 503
        assert proxy.ready()
        a.close()
        wait_for(lambda: status(proxy) == 200, "a free place")
        assert get(b, "site.shop").status == 200


def test_out_of_file_descriptors_it_neither_spins_nor_exits(lab, aliases):
    # A fork would have imported all that the ramp must remember to import in time.
    with lab.serve(*aliases, fresh=True) as proxy, connect(proxy) as established:
        assert get(established, "site.shop").status == 200
        limit = proxy.open_files() + 10
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
        with ExitStack() as crowd:
            first, *_ = [crowd.enter_context(connect(proxy)) for _ in range(30)]
            wait_for(lambda: proxy.open_files() >= limit - 1, "the descriptors to run out")
            before = proxy.cpu_seconds()
            time.sleep(1)
            assert proxy.cpu_seconds() - before < 0.25
            assert get(first, "site.shop").status in {200, 502, 503}  # with no descriptor to dial with
            assert get(established, "site.shop").status == 200
        wait_for(lambda: status(proxy) == 200, "recovery")
        assert proxy.ready()


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_a_slow_reader_fed_by_the_kernel_is_not_idle_and_loses_nothing(lab, aliases, remote, ending):
    body = bytes(range(256)) * 4096  # fits the proxy's send queue, so nothing wakes it while we read

    def send_and_end():
        server.send(body)
        wait_for(lambda: not any(fcntl.ioctl(server.socket, termios.TIOCOUTQ, bytes(4))), "the last ACK")
        getattr(server, ending)()

    remote.forget()
    with (
        lab.serve(*aliases, flags=["--idle-timeout=1s", "--half-close-timeout=1s"]) as proxy,
        connect_tls(proxy, "opaque.shop.svc") as client,
        remote.accept() as server,
    ):
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32768)
        background(send_and_end)
        received = b""
        while len(received) < len(body):
            time.sleep(0.15)
            received += client.read(1) + client.receive(len(body))
        assert received == body
        client.close()
        assert proxy.logged(client)["result"] == {"close": "ok", "abort": "reset"}[ending]
