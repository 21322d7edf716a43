"""Finding the remote: DNS, dead addresses, and the ways a dial fails."""

import ssl
from contextlib import closing, suppress

import pytest

from tests.support.clients import bad_gateway, connect, connect_tls, refusal
from tests.support.messages import get, read_message, request
from tests.support.remotes import DeadPort, HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(HttpRemote(names=None))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    def both(port):
        return {443: port, 80: port}

    names = ("moving", "steady", "popular", "late", "refusing-first", "silent-first", "missing", "unanswered")
    lab.dns.hold("unanswered.test")
    return lab.serve(
        *(service(f"shop/{name}", both(remote.port), f"{name}.test") for name in names),
        service("shop/local", both(remote.port), "localhost"),
        service("shop/refusing", both(lab.add(DeadPort()).port)),
        service("shop/silent", both(lab.add(DeadPort(silent=True)).port)),
        reencrypt("shop/mute", both(lab.add(Remote(names=None)).port)),
        flags=["--connect-timeout=1500ms"],
    )


def fetch(proxy, name):
    with connect(proxy) as client:
        return get(client, f"{name}.shop").body


def test_new_connections_follow_a_changed_address_and_old_ones_stay(lab, proxy, remote):
    lab.add(HttpRemote(names=None, address=("127.0.0.2", remote.port), body=b"moved"))
    lab.dns.records["moving.test"], lab.dns.ttls["moving.test"] = ["127.0.0.1"], 1
    with connect(proxy) as old:
        assert get(old, "moving.shop").body == b"hello"
        lab.dns.records["moving.test"] = ["127.0.0.2"]
        wait_for(lambda: fetch(proxy, "moving") == b"moved", "the TTL to run out", timeout=5)
        assert get(old, "moving.shop").body == b"hello"


def test_an_answer_is_kept_for_its_ttl(lab, proxy):
    lab.dns.records["steady.test"] = ["127.0.0.1"]
    assert [fetch(proxy, "steady") for _ in range(5)] == [b"hello"] * 5
    assert lab.dns.queries.count(("steady.test", "A")) == 1


def test_concurrent_look_ups_are_merged(lab, proxy):
    lab.dns.records["popular.test"] = ["127.0.0.1"]
    release = lab.dns.hold("popular.test")
    clients = [connect(proxy) for _ in range(10)]
    for client in clients:
        client.send(request("popular.shop"))
    assert fetch(proxy, "local") == b"hello"  # so the ten before it have been read
    release.set()
    for client in clients:
        with client:
            assert read_message(client).body == b"hello"
    assert lab.dns.queries.count(("popular.test", "A")) == 1


def test_a_name_that_appears_later_is_found(lab, proxy):
    assert refusal(proxy, "late.shop")["result"] == "dns_failed"
    lab.dns.records["late.test"] = ["127.0.0.1"]
    wait_for(lambda: fetch(proxy, "late") == b"hello", "the failure to be forgotten")


def test_localhost_needs_no_dns(lab, proxy):
    assert fetch(proxy, "local") == b"hello"
    assert not [name for name, _ in lab.dns.queries if name.startswith("localhost")]


@pytest.mark.parametrize(("name", "dead"), [("refusing-first", "127.0.0.3"), ("silent-first", "127.0.0.4")])
def test_a_dead_first_address_is_passed_over_within_the_connect_timeout(lab, proxy, remote, name, dead):
    lab.add(DeadPort((dead, remote.port), silent=name == "silent-first"))
    lab.dns.records[f"{name}.test"] = [dead, "127.0.0.1"]
    with connect(proxy) as client:
        assert get(client, f"{name}.shop").body == b"hello"
    assert proxy.logged(client)["remote_address"] == "127.0.0.1"


def test_an_address_that_dropped_syns_is_not_tried_first_again_on_that_port(lab, remote):
    dead = DeadPort(("127.0.0.5", remote.port), silent=True)
    other = lab.add(HttpRemote(names=None))
    lab.add(HttpRemote(names=None, address=("127.0.0.5", other.port), body=b"first"))
    lab.dns.records["pair.test"] = ["127.0.0.5", "127.0.0.1"]
    aliases = [
        service(f"shop/{n}", {80: r.port}, "pair.test") for n, r in (("pair", remote), ("other", other))
    ]
    with lab.serve(*aliases) as proxy:
        with closing(dead):
            assert fetch(proxy, "pair") == b"hello"
        mended = lab.add(HttpRemote(names=None, address=("127.0.0.5", remote.port), body=b"first"))
        assert [fetch(proxy, "pair") for _ in range(3)] == [b"hello"] * 3
        assert mended.connections == []
        assert fetch(proxy, "other") == b"first"


@pytest.mark.parametrize(("name", "result"), [("missing", "dns_failed"), ("refusing", "connect_failed")])
def test_a_failed_dial_is_an_alert_or_a_502(proxy, name, result):
    line = refusal(proxy, f"{name}.shop")
    assert (line["result"], line["alert"]) == (result, "internal_error")
    with connect(proxy) as client:
        assert get(client, f"{name}.shop").status == 502


def test_the_connect_timeout_covers_dns_tcp_and_tls(proxy):
    clients = {name: connect(proxy) for name in ("unanswered", "silent", "mute")}
    for name, client in clients.items():
        client.send(request(f"{name}.shop"))
    for name, client in clients.items():
        with client:
            status = read_message(client).status
        outcome = status, proxy.logged(client)["result"]
        assert outcome == (504, "timeout") or (name, *outcome) == ("unanswered", 502, "dns_failed")


class Fickle(HttpRemote):
    """Once `says` is set, it answers a hello with that much of a handshake, and closes."""

    says = None

    def _serve(self, stream):
        if self.says is None:
            return super()._serve(stream)
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        incoming.write(stream.receive())
        with suppress(ssl.SSLWantReadError):
            self.context.wrap_bio(incoming, outgoing, server_side=True).do_handshake()
        stream.send(outgoing.read()[: self.says])
        stream.close()


@pytest.mark.parametrize(
    ("known", "says", "dials"), [(False, 0, 1), (False, 150, 1), (True, 150, 1), (True, 0, 2)]
)
def test_a_remote_that_closes_in_mid_handshake_is_dialled_again_only_for_a_short_cut(lab, known, says, dials):
    remote = lab.add(Fickle())
    with lab.serve(reencrypt("shop/pay", {443: remote.port}, pool="false")) as proxy:
        if known:  # so the next hello has a session, and one key share
            with connect_tls(proxy, "pay.shop.svc") as client:
                get(client, "pay.shop.svc")
            proxy.logged(client)
        remote.says = says
        assert bad_gateway(proxy, "pay.shop.svc")["result"] == "connect_failed"
    assert len(remote.connections) - known == dials
