"""psql and a real PostgreSQL, through the example's aliases and a few more."""

import signal
import socket
import ssl
import uuid
from contextlib import ExitStack, suppress

import pg8000.native
import pytest

from tests.support.both_ways import both_ways
from tests.support.clients import roots
from tests.support.databases import PASSWORD, NextLines, PostgreSql, example, printed, start_client
from tests.support.proxy import write_manifests
from tests.support.remotes import PUBLIC_CA, Remote, server_context
from tests.support.services import core, reencrypt, service
from tests.support.waiting import PATIENCE, wait_for

ORDERS, REPORTS = "orders.shop.svc.cluster.local", "reports.db.example.com"
LEDGER = "ledger.shop.svc"
PASSING, UNCLAIMED, CLAIMED = 5433, 5434, 5435  # a passthrough alias claims the first; SOLE, the last
SOLE = "sole.shop.svc"
USES_TLS = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
WHO = "select client_dn from pg_stat_ssl where pid = pg_backend_pid()"
both_openings = pytest.mark.parametrize("opening", ["postgres", "direct"])


def ledger(server):
    target = "ledger.db.example.com"
    return reencrypt("shop/ledger", {5432: server.port}, target, client_cert="ledger-cert")


def certificate(unit):
    """The Secret that lets a client in as app."""
    leaf = PUBLIC_CA.issue_cert("shop.test", common_name="app", organization_unit_name=unit)
    pair = {"tls.crt": leaf.cert_chain_pems[0].bytes(), "tls.key": leaf.private_key_pem.bytes()}
    secret = core("Secret", "shop/ledger-cert", stringData={key: pem.decode() for key, pem in pair.items()})
    secret["metadata"]["annotations"] = {"egress-proxy/hosts": "ledger.db.example.com"}
    return secret


@pytest.fixture(scope="module")
def server(lab):
    return lab.add(PostgreSql("*.db.example.com", "remote.test", "own.shop.svc"))


@pytest.fixture(scope="module")
def old(lab):
    return lab.add(Remote(None))


@pytest.fixture(scope="module")
def proxy(lab, server, old):
    lab.dns.records["*.db.example.com"] = ["127.0.0.1"]
    return lab.serve(
        *example("postgresql", server.port),
        service("shop/own", {PASSING: server.port}, claim_ports="true"),
        reencrypt("shop/sole", {CLAIMED: server.port}, app_protocol="postgresql", claim_ports="true"),
        reencrypt("shop/bare", {UNCLAIMED: server.port}),
        reencrypt("shop/impostor", {5432: server.port}, "other.remote.test"),
        reencrypt("shop/old", {5432: old.port}),
        ledger(server),
        certificate("first"),
        ports=(5432, PASSING, UNCLAIMED, CLAIMED),
    )


@pytest.fixture
def logged(proxy):
    return NextLines(proxy)


@pytest.fixture
def psql(proxy, server):
    def psql(host, port=5432, query=USES_TLS, **options):
        address, port = proxy.address(port)
        settings = {"host": host, "hostaddr": address, "port": port, "user": "app", "dbname": "postgres"}
        settings |= {"sslmode": "verify-full", "sslrootcert": roots(proxy), "channel_binding": "disable"}
        words = " ".join(f"{key}={value}" for key, value in (settings | options).items())
        return start_client([server.psql, "-XAtw", "-c", query, words], PGPASSWORD=PASSWORD)

    return psql


@both_openings
@pytest.mark.parametrize(
    ("host", "port", "alias"), [(ORDERS, 5432, "shop/orders"), ("bare.shop.svc", UNCLAIMED, "shop/bare")]
)
def test_reencrypt_verifies_as_the_alias(psql, proxy, logged, opening, host, port, alias):
    ours_only = proxy.folder / "ca/ca.crt"
    assert printed(psql(host, port, sslnegotiation=opening, sslrootcert=ours_only)) == "t"
    logged(sni=host, alias=alias, mode="reencrypt", protocol="postgresql", result="ok")


@both_openings
@pytest.mark.parametrize(
    ("host", "port", "alias"), [(REPORTS, 5432, "shop/reports"), ("own.shop.svc", PASSING, "shop/own")]
)
def test_passthrough_keeps_the_certificate_and_channel_binding(psql, lab, logged, opening, host, port, alias):
    options = {"sslnegotiation": opening, "sslrootcert": lab.public_ca, "channel_binding": "require"}
    assert printed(psql(host, port, **options)) == "t"
    logged(sni=host, alias=alias, mode="passthrough", protocol="postgresql", result="ok")


def test_channel_binding_notices_reencryption(psql):
    assert "SCRAM channel binding check failed" in printed(psql(ORDERS, channel_binding="prefer"))


@pytest.mark.parametrize("host", [ORDERS, REPORTS])
def test_a_large_result_arrives_whole(psql, host):
    rows = printed(psql(host, query="select generate_series(1, 50000)")).split()
    assert rows == [str(number) for number in range(1, 50001)]


def test_tls_with_no_name_goes_to_the_claimant(psql, logged):
    assert printed(psql(SOLE, CLAIMED, sslsni=0)) == "t"
    logged(sni=None, alias="shop/sole", result="ok")


@both_openings
@pytest.mark.parametrize(
    ("host", "alert", "result"),
    [
        ("absent.shop.svc", "unrecognized name", "unknown_alias"),
        ("orders", "unrecognized name", "short_name"),
        ("impostor.shop.svc", "internal error", "remote_untrusted"),
    ],
)
def test_a_refused_tls_client_gets_an_alert(psql, logged, opening, host, alert, result):
    assert alert in printed(psql(host, sslnegotiation=opening))
    logged(sni=host, result=result)


@pytest.mark.parametrize(("port", "result"), [(UNCLAIMED, "no_name"), (CLAIMED, "bad_opening")])
def test_a_plaintext_client_that_cannot_be_served_prints_why(psql, logged, port, result):
    complaint = printed(psql(ORDERS, port, sslmode="disable"))
    assert "FATAL:  egress-proxy: This connection needs TLS." in complaint
    assert logged(result=result)["remote_address"] is None


def test_a_plaintext_client_reaches_a_passthrough_claimant_whatever_it_dialled(psql, logged):
    assert printed(psql(REPORTS, PASSING, sslmode="disable")) == "f"
    logged(sni=None, alias="shop/own", protocol="postgresql", result="ok")


def test_a_remote_with_tls_off_serves_only_a_client_that_does_without(psql, server, logged):
    server.turn_tls("off")
    try:
        for host, alias in (ORDERS, "shop/orders"), (REPORTS, "shop/reports"):
            assert "internal error" in printed(psql(host))
            logged(alias=alias, result="connect_failed", detail="the remote has TLS turned off")
        assert printed(psql("own.shop.svc", PASSING, sslmode="prefer")) == "f"
    finally:
        server.turn_tls("on")


@both_ways
@pytest.mark.parametrize("state", ["off", "on"])
def test_a_client_that_only_prefers_tls_connects_either_way(proxy, server, state, direct):
    """Unlike libpq, pg8000 and pgjdbc do not try again in the clear."""
    host, port = ("127.0.0.1", server.port) if direct else proxy.address(PASSING)
    with ExitStack() as restore:
        if state == "off":
            server.turn_tls("off")
            restore.callback(server.turn_tls, "on")
        with pg8000.native.Connection("app", host, "postgres", port, PASSWORD) as connection:
            assert connection.run(USES_TLS) == [[state == "on"]]


def test_direct_tls_is_reencrypted_for_a_server_too_old_to_know_it(psql, old):
    client = psql("old.shop.svc", sslnegotiation="direct")
    with old.accept() as remote:
        assert remote.read(8) == bytes.fromhex("0000000804d2162f")
        remote.send(b"S")
        remote.start_tls(server_context(PUBLIC_CA.issue_cert("remote.test")), server_side=True)  # no ALPN
        assert b"user\0app\0" in remote.receive()
    printed(client)


def interrupted(psql, server, host, port, **options):
    """A psql that has had Ctrl-C during a long query, and a word that is only in that query."""
    mark = uuid.uuid4().hex
    client = psql(host, port, f"select pg_sleep(60), '{mark}'", **options)
    wait_for(lambda: mark in server.log, "the query to start")
    client.send_signal(signal.SIGINT)
    return client, mark


@both_openings
@pytest.mark.parametrize(
    ("host", "port", "alias"), [(SOLE, CLAIMED, "shop/sole"), ("own.shop.svc", PASSING, "shop/own")]
)
def test_ctrl_c_cancels_the_query_when_the_alias_claims_its_port(
    psql, server, logged, opening, host, port, alias
):
    client, _ = interrupted(psql, server, host, port, sslnegotiation=opening)
    assert "canceling statement due to user request" in printed(client)
    logged(sni=None, alias=alias, protocol="postgresql", result="ok")


def test_without_a_claim_the_query_runs_on_until_it_is_cancelled_in_sql(psql, server, logged):
    client, mark = interrupted(psql, server, "bare.shop.svc", UNCLAIMED)
    logged(result="no_name")
    cancel = f"select pg_cancel_backend(pid) from pg_stat_activity where query like 'select pg_sleep%{mark}%'"
    assert printed(psql(ORDERS, query=cancel)) == "t"
    assert "canceling statement" in printed(client)


@both_openings
def test_the_ramp_logs_in_with_a_certificate_that_the_client_lacks(psql, opening):
    options = {"dbname": "template1", "query": WHO, "sslnegotiation": opening, "password": "wrong"}
    assert "/OU=first/CN=app" in printed(psql(LEDGER, **options))
    assert "requires a valid client certificate" in printed(psql(ORDERS, **options))


def test_a_session_outlives_a_renewal_and_ends_with_the_secret(lab, server, proxy):
    def connect():
        host, port = ramp.address(5432)
        context = ssl.create_default_context(cafile=roots(ramp))
        sock = socket.create_connection((host, port), PATIENCE)
        return pg8000.native.Connection("app", LEDGER, "template1", sock=sock, ssl_context=context)

    def who_is_new():
        with connect() as connection:
            return connection.run(WHO)[0][0]

    alias = ledger(server)
    with lab.serve(alias, certificate("first"), ports=(5432,)) as ramp:
        session = connect()
        write_manifests(ramp.folder / "aliases.yaml", alias, certificate("second"))
        wait_for(lambda: "OU=second" in who_is_new(), "the new certificate")
        assert "OU=first" in session.run(WHO)[0][0]
        write_manifests(ramp.folder / "aliases.yaml", alias)
        with pytest.raises((pg8000.native.InterfaceError, ConnectionError, ssl.SSLError)):
            session.run("select pg_sleep(10)")
        with suppress(pg8000.native.InterfaceError):
            session.close()
