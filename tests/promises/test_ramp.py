"""What `serve` reports: log fields, results, metrics and routes.

Each result is brought about for real, since a name that nothing logs any more has gone too.
"""

from contextlib import suppress

import pytest

from tests.promises.released import lost, offered
from tests.promises.reports import lost_from, types
from tests.support.clients import SOURCES, connect, connect_tls, curl, new_source, refusal, tls_context
from tests.support.http2 import H2Peer
from tests.support.messages import get, head, request
from tests.support.proxy import write_manifests
from tests.support.remotes import DeadPort, HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.tenants import NOBODY, visit

LOG = offered("access-log")
PAY = "pay.shop.svc"
FULL, SYSTEM, LOGGED = "127.4.0.0/16", "127.5.0.0/16", "127.6.0.0/16"
STARTUP = b"\0\0\0\x10\0\x03\0\0user\0a\0\0"  # how a PostgreSQL client opens in the clear


@pytest.fixture(scope="module")
def played(lab):
    """A remote whose part the test plays."""
    return lab.add(Remote(names=None))


@pytest.fixture(scope="module")
def played_h2(lab):
    return lab.add(Remote(alpn=["h2"]))


@pytest.fixture(scope="module")
def proxy(lab, remote, played, played_h2):
    lab.dns.records["closed.remote.test"] = ["127.0.0.2"]
    policy = {
        "callers": {SOURCES: "shop", FULL: "full", SYSTEM: "kube-system", LOGGED: "logged"},
        "namespaces": {"full": {"maxConnections": 0}, "logged": {"logRequests": True}},
    }
    web = {80: remote.port, 443: remote.port}
    return lab.serve(
        reencrypt("shop/pay", web),
        reencrypt("shop/h2", {443: played_h2.port}),
        service("shop/passed", web),
        service("shop/played", {80: played.port}),
        service("shop/raw", {7000: played.port}, claim_ports="true"),
        service("shop/db", {5432: played.port}, claim_ports="true", app_protocol="postgresql"),
        service("shop/typo", mode="neither"),
        reencrypt("shop/portless", {443: remote.port}),
        reencrypt("shop/guarded", web, "closed.remote.test"),
        reencrypt("shop/nameless", web, "missing.test"),
        reencrypt("shop/dead", {80: lab.add(DeadPort()).port}),
        reencrypt("shop/impostor", {80: lab.add(HttpRemote(["other.test"])).port}),
        reencrypt("bank/pay", web),
        reencrypt("logged/pay", web),
        reencrypt("kube-system/pay", web),
        ports=(443, 80, 5432, 7000),
        allow="127.0.0.1/32",
        flags=["--policy", write_manifests(lab.folder / "policy.yaml", policy), "--workers=2"],
    )


def asking(host, within=SOURCES):
    return lambda proxy: visit(proxy, new_source(within), host)


def sending(data):
    def send(proxy):
        with connect(proxy) as client, suppress(ConnectionError):
            client.send(data)
            client.read_to_end()
        return proxy.logged(client)

    return send


def outside_the_name_constraints(proxy):
    source = new_source(SYSTEM)
    with connect(proxy, 443, source) as client, pytest.raises(OSError):
        client.start_tls(tls_context(proxy.folder / "ca/ca.crt"), server_hostname="pay.kube-system.svc")
    return proxy.logged(client)


def distrusting(proxy):
    with connect(proxy, 443) as client, pytest.raises(OSError):
        client.start_tls(tls_context(proxy.folder.parent / "public-ca.pem"), server_hostname=PAY)
    return proxy.logged(client)


CAUSES = {
    "ok": asking(PAY),
    "bad_opening": sending(b"\x00\x01\x02 no protocol\r\n\r\n"),
    "no_name": lambda proxy: refusal(proxy, None),
    "short_name": lambda proxy: refusal(proxy, "pay.shop"),
    "unknown_alias": asking("missing.shop.svc"),
    "bad_alias": asking("typo.shop.svc"),
    "no_port": asking("portless.shop.svc"),
    "unknown_caller": asking(PAY, NOBODY),
    "denied": asking("pay.bank.svc"),
    "address_denied": asking("guarded.shop.svc"),
    "over_limit": asking(PAY, FULL),
    "dns_failed": asking("nameless.shop.svc"),
    "connect_failed": asking("dead.shop.svc"),
    "remote_untrusted": asking("impostor.shop.svc"),
    "no_certificate": outside_the_name_constraints,
    "client_rejected": distrusting,
    "bad_http": sending(request(PAY, "Content-Length: 1", "Content-Length: 2")),
}


@pytest.fixture(scope="module")
def lines(lab, proxy, played):
    """An access line for each result."""
    lines = {result: cause(proxy) for result, cause in CAUSES.items()}

    with connect(proxy) as client, played_through(client, played, request("played.shop.svc")) as far:
        far.send(head("HTTP/1.1 200 OK", "Content-Length: 10"))
        client.read_head()
        far.abort()
        lines["reset"] = proxy.logged(client)

    flags = ["--hello-timeout=500ms", "--drain-timeout=0"]
    with lab.serve(service("shop/played", {80: played.port}), flags=flags) as hasty:
        lines["timeout"] = sending(b"GET / HT")(hasty)
        with connect(hasty) as client, played_through(client, played, request("played.shop.svc")):
            hasty.terminate()
            lines["drained"] = hasty.logged(client)
    return lines


def played_through(client, played, data):
    """The remote's end of the connection, once the client's first bytes have reached it."""
    client.send(data)
    far = played.accept()
    assert far.receive()
    return far


@pytest.mark.parametrize("result", LOG["results"])
def test_a_result_is_still_logged_for_its_cause_with_every_field(lines, result):
    assert lines[result]["result"] == result
    assert lost(list(LOG["fields"]), list(lines[result])) == []


def test_the_fields_keep_their_types(proxy):
    assert lost(LOG["fields"], types(proxy.logged(curl(proxy, f"https://{PAY}/")))) == []


def test_a_requests_fields_keep_their_types(proxy):
    with connect(proxy, source=new_source(LOGGED)) as client:
        get(client, "pay.logged.svc")
    assert lost(LOG["request fields"], types(proxy.wait_for_line(1, event="request"))) == []


def test_modes_and_protocols_keep_their_names(proxy, played, played_h2):
    clients = [curl(proxy, f"https://{name}.shop.svc/") for name in ("pay", "passed")]
    with connect_tls(proxy, "h2.shop.svc", alpn=["h2"]) as client:
        H2Peer(client, client_side=True).request("h2.shop.svc")
        played_h2.accept().close()
        clients.append(client)
    for port, opening in (7000, b"\x00raw"), (5432, STARTUP):
        with connect(proxy, port) as client, played_through(client, played, opening):
            clients.append(client)
    logged = [proxy.logged(client) for client in clients]
    assert lost(LOG["values"], {field: [line[field] for line in logged] for field in LOG["values"]}) == []


def test_routes_metrics_and_events(proxy, played):
    with connect_tls(proxy, PAY) as client:
        assert get(client, PAY).status == 200
    proxy.logged(client)
    with connect(proxy) as client, played_through(client, played, request("played.shop.svc")):  # unanswered
        assert lost_from(proxy, "serve") == []
