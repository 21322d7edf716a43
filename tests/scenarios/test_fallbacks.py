"""An alias with fallbacks: which target serves, under which name, and what never goes to a second one."""

import itertools
import math
import socket
import time
from contextlib import closing

import pytest
import trustme

from egress_proxy.connection.upstream.failures import MEMORY
from egress_proxy.model.postgresql import SSL_REQUEST
from tests.support.clients import connect, connect_tls, roots, tls_context
from tests.support.messages import get, read_message, request, response
from tests.support.proxy import run, write_manifests
from tests.support.remotes import (
    ALIAS_NAMES,
    OWN_NAMES,
    PUBLIC_CA,
    DeadPort,
    HttpRemote,
    Remote,
    server_context,
)
from tests.support.services import service
from tests.support.waiting import PATIENCE, background, wait_for

NAMES = (*OWN_NAMES, *ALIAS_NAMES)
BACKUP = "backup.remote.test"
ADDRESSES = (f"127.0.13.{number}" for number in itertools.count(1))
MODES = "reencrypt", "passthrough"
FAULTS = {
    "refusing": MODES,
    "dropping": MODES,
    "nameless": MODES,
    "unanswered": MODES,
    # In passthrough, TLS is between the client and the remote.
    "mute": MODES[:1],
    "misnamed": MODES[:1],
    "untrusted": MODES[:1],
}
CASES = [(fault, mode) for fault, modes in FAULTS.items() for mode in modes]


def host(name):
    return f"{name}.remote.test"


def alias(name, port, first=None, fallbacks=BACKUP, mode="reencrypt", **annotations):
    ports = {443: port, 80: port}
    return service(f"shop/{name}", ports, host(first or name), fallbacks=fallbacks, mode=mode, **annotations)


def place(lab, name, port):
    """Gives a name an address of its own. Returns where its server is to listen."""
    lab.dns.records[host(name)] = [address := next(ADDRESSES)]
    return address, port


def visit(proxy, name):
    """One request that must be answered. Its access line, with the `body` added."""
    with connect_tls(proxy, f"{name}.shop.svc") as client:
        body = get(client, f"{name}.shop.svc").body
    return proxy.logged(client) | {"body": body}


def refused(proxy, name):
    with connect(proxy) as client:
        status = get(client, f"{name}.shop.svc").status
    return proxy.logged(client) | {"status": status}


@pytest.fixture(scope="module")
def backup(lab):
    """It shares its port with a first target for each fault."""
    backup = lab.add(HttpRemote(NAMES, body=b"backup"))
    port = backup.port
    lab.add(DeadPort(place(lab, "refusing", port)))
    lab.add(DeadPort(place(lab, "dropping", port), silent=True))
    lab.add(Remote(None, address=place(lab, "mute", port)))
    backup.impostors = [
        lab.add(HttpRemote(["other.test"], address=place(lab, "misnamed", port))),
        lab.add(HttpRemote(address=place(lab, "untrusted", port), ca=trustme.CA())),
    ]
    lab.add(HttpRemote(NAMES, address=place(lab, "healthy", port), body=b"first"))
    lab.dns.rcodes[host("nameless")] = "NXDOMAIN"
    lab.dns.losses[host("unanswered")] = math.inf
    return backup


@pytest.fixture(scope="module")
def proxy(lab, backup):
    port = backup.port
    return lab.serve(
        *(alias(f"{fault}-{mode}", port, fault, mode=mode) for fault, mode in CASES),
        alias("healthy", port),
        alias("named", port, "refusing", server_name="api.remote.test"),
        alias("ordered", port, "dropping", f"{host('mute')}, {host('healthy')}, {BACKUP}"),
        alias("hopeless", port, "refusing", ", ".join(map(host, ["misnamed", "nameless", "mute"]))),
        alias("pooled", port, "refusing"),
        alias("exported", port, "refusing"),
        service("shop/imported", None, "exported.shop.svc.cluster.local"),
        flags=["--connect-timeout=1500ms"],  # less than the usual head start
    )


@pytest.fixture(scope="module", autouse=True)
def outage(lab, backup):
    """It ends as this file starts, so that the other tests use the time for which it is remembered."""
    address = place(lab, "mended", backup.port)
    proxy = lab.serve(*(alias(mode, backup.port, "mended", mode=mode) for mode in MODES))
    with closing(DeadPort(address, silent=True)):
        began = time.monotonic()
        during = [visit(proxy, mode)["body"] for mode in MODES]
    lab.add(HttpRemote(NAMES, address=address, body=b"first"))
    return proxy, began, during + [visit(proxy, mode)["body"] for mode in MODES]


@pytest.mark.parametrize(("fault", "mode"), CASES)
def test_no_request_fails_with_the_first_target(proxy, backup, fault, mode):
    for _ in range(3):
        line = visit(proxy, f"{fault}-{mode}")
        assert (line["body"], line["result"]) == (b"backup", "ok")
        assert (line["remote"], line["remote_address"]) == (f"{BACKUP}:{backup.port}", "127.0.0.1")
    assert [each.requests for each in backup.impostors] == [[], []]


def test_a_first_target_that_works_is_the_only_one_dialled(proxy, backup):
    before = len(backup.connections)
    assert visit(proxy, "healthy")["remote"] == f"{host('healthy')}:{backup.port}"
    assert len(backup.connections) == before


def test_they_are_tried_in_order_past_two_that_hang(proxy):
    assert visit(proxy, "ordered")["body"] == b"first"


def test_server_name_holds_for_a_fallback_too(proxy, backup):
    assert visit(proxy, "named")["remote"] == f"{BACKUP}:{backup.port}"
    seen = backup.requests[-1]
    assert (seen.sni, seen["host"]) == ("api.remote.test", f"api.remote.test:{backup.port}")


def test_an_import_has_its_origins_fallbacks(proxy):
    line = visit(proxy, "imported")
    assert (line["alias"], line["body"]) == ("shop/imported", b"backup")


def test_the_pool_works_on_a_fallback(proxy, backup):
    for count in 1, 2, 3:
        with connect(proxy, source="127.1.200.1") as client:
            assert get(client, "pooled.shop.svc").body == b"backup"
        line = proxy.wait_for_line(count, alias="shop/pooled")
        assert (line["reused"], line["remote"]) == (count > 1, f"{BACKUP}:{backup.port}")
        assert backup.requests[-1]["host"] == line["remote"]


def test_when_all_fail_each_cause_is_named(proxy, backup):
    line = refused(proxy, "hopeless")
    assert (line["status"], line["result"]) == (502, "connect_failed")
    assert line["remote"] == f"{host('refusing')}:{backup.port}"
    first, misnamed, nameless, mute = line["detail"].split("; the fallback ")
    assert "Connection refused" in first
    assert misnamed.startswith(host("misnamed")) and "mismatch" in misnamed
    assert nameless.startswith(host("nameless"))
    assert mute.startswith(host("mute")) and "--connect-timeout" in mute


def test_allow_hosts_judges_each(lab, backup):
    policy = write_manifests(lab.folder / "hosts.yaml", {"allowHosts": [host("healthy"), BACKUP]})
    aliases = alias("healthy", backup.port), alias("stray", backup.port, "healthy", host("stray"))
    with lab.serve(*aliases, flags=["--policy", policy]) as proxy:
        assert visit(proxy, "healthy")["result"] == "ok"
        line = refused(proxy, "stray")
    assert line["result"] == "denied" and host("stray") in line["detail"]


def test_the_guard_judges_each(lab, backup):
    before = len(backup.connections)
    aliases = alias("refusing", backup.port), alias("backup", backup.port, fallbacks=host("healthy"))
    with lab.serve(*aliases, allow="127.0.13.0/24") as proxy:
        assert f"the fallback {BACKUP} failed too: 127.0.0.1" in refused(proxy, "refusing")["detail"]
        assert visit(proxy, "backup")["body"] == b"first"
    assert len(backup.connections) == before


class Pair:
    """A first target and a fallback, both played by the test."""

    def __init__(self, lab, name, mode="reencrypt"):
        names = OWN_NAMES if mode == "reencrypt" else None
        self.name, self.host = host(name), f"{name}.shop.svc"
        self.backup = lab.add(Remote(names))
        self.first = lab.add(Remote(names, address=place(lab, name, self.backup.port)))
        self.authority = f"{BACKUP}:{self.backup.port}"
        self.proxy = lab.serve(alias(name, self.backup.port, mode=mode))

    def client(self):
        return connect(self.proxy, source="127.1.200.2")

    def pooled(self):
        """The first target's end of a connection that is now in the pool."""
        with self.client() as client:
            client.send(request(self.host))
            (server := self.first.accept()).read_head()
            server.send(response())
            read_message(client)
        self.proxy.wait_for_line(1)
        return server

    def stop_listening(self):
        self.first._listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("mode", MODES)
def test_names_follow_the_one_that_served(lab, mode):
    pair, scheme = Pair(lab, f"names-{mode}", mode), "https" if mode == "reencrypt" else "http"
    pair.stop_listening()
    with pair.client() as client:
        client.send(request(pair.host, f"Origin: http://{pair.host}"))
        seen = read_message(server := pair.backup.accept())
        server.send(response(b"", f"Location: {scheme}://{pair.authority}/next", status="302 Found"))
        assert read_message(client)["location"] == f"http://{pair.host}/next"
    assert (seen["host"], seen["origin"]) == (pair.authority, f"{scheme}://{pair.authority}")
    assert server.sni == (BACKUP if mode == "reencrypt" else None)


@pytest.mark.parametrize("mode", MODES)
def test_a_request_that_was_sent_goes_to_no_other(lab, mode):
    pair = Pair(lab, f"sent-{mode}", mode)
    with pair.client() as client:
        client.send(request(pair.host))
        (server := pair.first.accept()).read_head()
        pair.stop_listening()
        server.abort()
        assert pair.proxy.logged(client)["result"] != "ok"
    assert pair.backup.connections == []


def test_nor_does_one_that_the_pool_would_repeat(lab):
    pair = Pair(lab, "repeated")
    server = pair.pooled()
    with pair.client() as client:
        client.send(request(pair.host, line="DELETE /order HTTP/1.1"))
        server.read_head()
        pair.stop_listening()
        server.abort()
        assert read_message(client).status == 502
    assert pair.backup.connections == []


def test_a_post_that_meets_a_used_connection_arrives_once_at_the_fallback(lab):
    pair = Pair(lab, "stale")
    old = pair.pooled()
    pair.stop_listening()
    with pair.client() as client:
        fields = "Content-Length: 6", f"Origin: http://{pair.host}", "Connection: close"
        client.send(request(pair.host, *fields, line="POST /pay HTTP/1.1") + b"amount")
        seen = read_message(server := pair.backup.accept())
        server.send(response(b"paid", f"Location: https://{pair.authority}/receipt"))
        reply = read_message(client)
        server.half_close()
    assert (seen.line, seen["host"], seen.body) == ("POST /pay HTTP/1.1", pair.authority, b"amount")
    assert (seen["origin"], server.sni) == (f"https://{pair.authority}", BACKUP)
    assert (reply.body, reply["location"]) == (b"paid", f"http://{pair.host}/receipt")
    line = pair.proxy.wait_for_line(2)
    assert (line["result"], line["remote"], line["reused"]) == ("ok", pair.authority, False)
    old.half_close()
    assert old.read_to_end() == b""


def test_a_request_that_a_vanished_target_never_got_goes_to_the_fallback(lab):
    pair = Pair(lab, "vanished")
    pair.pooled().drop_packets()
    pair.stop_listening()
    with pair.client() as client:
        client.send(request(pair.host))
        server = pair.backup.accept()
        assert read_message(server)["host"] == pair.authority
        server.send(response(b"backup"))
        assert read_message(client).body == b"backup"


def test_a_name_that_vanishes_while_its_connection_is_pooled_fails_no_request(lab):
    pair = Pair(lab, "vanishing")
    lab.dns.ttls[pair.name] = 1
    pair.pooled()
    lab.dns.rcodes[pair.name] = "NXDOMAIN"
    time.sleep(1.5)  # past the TTL
    with pair.client() as client:
        client.send(request(pair.host))
        assert read_message(pair.backup.accept())["host"] == pair.authority


def test_a_claimed_postgresql_port_does_not_ask_one_that_is_passed_over(lab):
    backup = lab.add(Remote(None))
    mute = lab.add(Remote(None, address=place(lab, "database", backup.port)))
    database = service("shop/db", {5432: backup.port}, host("database"), fallbacks=BACKUP, claim_ports="true")
    dialled = []
    with lab.serve(database, ports=[5432], flags=["--connect-timeout=1500ms"]) as proxy:
        for _ in range(2):
            with connect(proxy, 5432) as client:
                client.send(SSL_REQUEST)
                shaken = background(shake_hands, proxy, client)
                with backup.accept() as server:
                    assert server.read(len(SSL_REQUEST)) == SSL_REQUEST
                    server.send(b"S")
                    server.start_tls(server_context(PUBLIC_CA.issue_cert(*NAMES)), server_side=True)
                    shaken.result(PATIENCE)
            dialled.append(len(mute.connections))
    assert dialled[0] == dialled[1] > 0


def shake_hands(proxy, client):
    assert client.read(1) == b"S"
    client.start_tls(tls_context(roots(proxy)), server_hostname="db.shop.svc")


def explain(lab, proxy, name):
    flags = f"--resolver={lab.dns.address}", f"--upstream-ca={lab.public_ca}", "--allow-range=127.0.0.0/8"
    ran = run("explain", name, "--from=shop/web", "--aliases", proxy.folder / "aliases.yaml", *flags)
    return ran.returncode, [" ".join(line.split()) for line in ran.stdout.splitlines()]


def test_explain_warns_of_one_that_fails_while_another_works(lab, proxy):
    code, lines = explain(lab, proxy, "misnamed-reencrypt.shop.svc")
    assert code == 0 and lines[-1] == "result: ok"
    assert any(line.startswith(f"WARN certificate {host('misnamed')}: ") for line in lines)
    assert f"ok certificate {BACKUP}: verified as {BACKUP}" in lines


def test_explain_fails_when_none_works(lab, backup):
    with lab.serve(alias("refusing", backup.port, fallbacks=host("untrusted"))) as proxy:
        code, lines = explain(lab, proxy, "refusing.shop.svc")
    assert code == 1 and "result: connect_failed" in lines
    assert [line.split()[1] for line in lines if line.startswith("FAIL")] == ["addresses", "certificate"]


def test_one_that_failed_is_passed_over_and_later_used_again(outage):
    proxy, began, early = outage
    assert early == [b"backup"] * 4
    time.sleep(max(0, began + MEMORY - time.monotonic()))
    for mode in MODES:
        wait_for(lambda mode=mode: visit(proxy, mode)["body"] == b"first", "the first target")
        assert visit(proxy, mode)["body"] == b"first"
