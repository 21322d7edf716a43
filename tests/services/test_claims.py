"""Clients that send no name and servers that speak first: redis-cli and mariadb, with their real servers.

Neither client can choose its source address, so both are in shop.
"""

import pytest

from egress_proxy.model.facts import Facts, Kind
from egress_proxy.model.status.readiness import readiness
from egress_proxy.sources.manifests import aliases_in
from tests.support.clients import connect, roots
from tests.support.databases import PASSWORD, MariaDb, NextLines, Redis, example, printed, start_client
from tests.support.hellos import client_hello
from tests.support.programs import need
from tests.support.proxy import run, write_manifests
from tests.support.remotes import PUBLIC_CA
from tests.support.services import reencrypt, service
from tests.support.tenants import RANGES, within

PASSING, CONTESTED, BANKS, OPENED, TWO_GREET, SHARED = range(7001, 7007)
RIVALS = [service(f"shop/{name}", {CONTESTED: 1}, claim_ports="true") for name in ("left", "right")]
ASKS_TOO_MUCH = reencrypt("shop/opened", {OPENED: 1}, app_protocol="mysql", claim_ports="true")


@pytest.fixture(scope="module")
def proxy(lab):
    redis = lab.add(Redis("redis.example.com", "remote.test")).port
    mariadb = lab.add(MariaDb("localhost")).port
    lab.dns.records |= {"redis.example.com": ["127.0.0.1"], "mysql.example.com": ["127.0.0.1"]}
    callers = {"127.0.0.1/32": "shop", RANGES["bank"]: "bank"}
    policy = write_manifests(lab.folder / "policy.yaml", {"callers": callers})
    return lab.serve(
        *example("redis", redis),
        *example("mysql", mariadb),
        service("shop/passing", {PASSING: redis}, claim_ports="true"),
        reencrypt("shop/greedy", {SHARED: redis}, claim_ports="true"),
        reencrypt("shop/sessions", {SHARED: redis}),
        *(reencrypt(f"shop/{name}", {CONTESTED: redis}, claim_ports="true") for name in ("left", "right")),
        reencrypt("bank/redis", {BANKS: redis, 6379: redis}, claim_ports="true", allow_namespaces="shop"),
        *(
            service(f"shop/{name}", {TWO_GREET: mariadb}, app_protocol="mysql", claim_ports="true")
            for name in "ab"
        ),
        ASKS_TOO_MUCH,
        flags=["--policy", policy],
        ports=(6379, 3306, PASSING, CONTESTED, BANKS, OPENED, TWO_GREET, SHARED),
    )


@pytest.fixture
def logged(proxy):
    return NextLines(proxy)


def redis_cli(proxy, port, *arguments, cacert=None, tls=True):
    host, port = proxy.address(port)
    secure = ["--tls", "--cacert", cacert or roots(proxy)] if tls else []
    command = [need("redis-cli"), "-h", host, "-p", port, *secure, *arguments]
    return printed(start_client(command, REDISCLI_AUTH=PASSWORD))


def mariadb(proxy, *arguments):
    """Asks for the TLS version. It dials localhost, the one name that leads to the proxy with no DNS."""
    where = ["--protocol=tcp", "--host=localhost", f"--port={proxy.address(3306)[1]}"]
    query = ["--batch", "--skip-column-names", "--execute=show status like 'Ssl_version'"]
    return printed(start_client([need("mariadb"), "--no-defaults", *where, *query, *arguments]))


def test_redis_cli_is_reencrypted_by_the_alias_that_claims_the_port(proxy, logged):
    ours_only = proxy.folder / "ca/ca.crt"
    assert redis_cli(proxy, 6379, "set", "colour", "green", cacert=ours_only) == "OK"
    assert redis_cli(proxy, 6379, "get", "colour", cacert=ours_only) == "green"
    logged(sni=None, alias="shop/redis", mode="reencrypt", result="ok")


def test_redis_cli_passes_through_with_its_certificate(proxy, lab, logged):
    pem = lab.folder / "client.pem"
    PUBLIC_CA.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(pem)
    assert redis_cli(proxy, PASSING, "--cert", pem, "--key", pem, "ping", cacert=lab.public_ca) == "PONG"
    logged(sni=None, alias="shop/passing", mode="passthrough", result="ok")


def test_redis_cli_in_the_clear_is_lifted_to_tls(proxy, logged):
    assert redis_cli(proxy, 6379, "ping", tls=False) == "PONG"
    logged(alias="shop/redis", protocol="opaque", result="ok")


def test_a_name_beats_the_claim(proxy, logged):
    assert redis_cli(proxy, SHARED, "--sni", "sessions.shop.svc", "ping") == "PONG"
    logged(alias="shop/sessions", result="ok")


def test_a_password_that_may_be_for_another_alias_reaches_no_claimant(proxy, logged):
    assert "PONG" not in redis_cli(proxy, SHARED, "ping", tls=False)
    detail = logged(result="no_name", remote_address=None)["detail"]
    assert "shop/sessions lists too; give one another port" in detail


def test_a_claim_counts_only_in_its_own_namespace(proxy, logged):
    assert "unrecognized name" in redis_cli(proxy, BANKS, "ping")
    logged(result="no_name")
    assert redis_cli(proxy, BANKS, "--sni", "redis.bank.svc", "ping") == "PONG"


def test_neither_of_two_claims_wins_but_each_alias_keeps_its_name(proxy, logged):
    assert "unrecognized name" in redis_cli(proxy, CONTESTED, "ping")
    line = logged(result="no_name", remote_address=None)
    assert "shop/left" in line["detail"] and "shop/right" in line["detail"]
    for name in "left", "right":
        assert redis_cli(proxy, CONTESTED, "--sni", f"{name}.shop.svc", "ping") == "PONG"


def test_two_claims_give_both_a_status_and_leave_other_namespaces_ready(tmp_path):
    facts = Facts(("cluster.local",), has_pods=True)
    for _, alias in aliases_in(tmp_path, [*RIVALS, service("bank/left", {CONTESTED: 1}, claim_ports="true")]):
        facts.put(Kind.SERVICE, alias.id, alias)
    reasons = {str(alias.id): readiness(facts, alias).reason for alias in facts.table}
    assert reasons == {"shop/left": "ClaimConflict", "shop/right": "ClaimConflict", "bank/left": "Ready"}


def test_check_reports_two_claims_and_a_mysql_alias_that_would_reencrypt(tmp_path):
    result = run("check", write_manifests(tmp_path / "aliases.yaml", *RIVALS, ASKS_TOO_MUCH))
    assert result.returncode == 1
    assert f"shop/left: shop/right claims port {CONTESTED} too" in result.stdout
    assert f"shop/right: shop/left claims port {CONTESTED} too" in result.stdout
    assert "shop/opened: mysql starts TLS inside its own protocol" in result.stdout


def test_mariadb_verifies_the_server_itself(proxy, lab, logged):
    assert "Ssl_version\tTLSv1." in mariadb(proxy, "--ssl-verify-server-cert", f"--ssl-ca={lab.public_ca}")
    logged(sni=None, alias="shop/mysql", mode="passthrough", result="ok")
    assert "TLS/SSL error" in mariadb(proxy, "--ssl-verify-server-cert", f"--ssl-ca={proxy.folder}/ca/ca.crt")


def test_mariadb_in_the_clear(proxy, logged):
    assert mariadb(proxy, "--skip-ssl") == "Ssl_version"
    logged(alias="shop/mysql", result="ok")


def test_where_the_server_speaks_first_the_claim_beats_even_a_name(proxy):
    with connect(proxy, 3306, "127.0.0.1") as client:
        client.send(client_hello("sessions.shop.svc"))
        assert b"MariaDB" in client.receive()


def test_another_namespace_is_not_greeted(proxy):
    with connect(proxy, 3306, within("bank")) as client:
        client.send(b"\1")
    line = proxy.logged(client)
    assert (line["result"], line["remote_address"]) == ("no_name", None)


@pytest.mark.parametrize(
    ("port", "result", "why"),
    [(OPENED, "bad_alias", "can only pass through"), (TWO_GREET, "no_name", "2 aliases claim")],
)
def test_a_client_that_awaits_a_greeting_is_refused_for_the_true_reason(proxy, logged, port, result, why):
    where = ["--host=127.0.0.1", f"--port={proxy.address(port)[1]}"]
    assert "ERROR 20" in printed(start_client([need("mariadb"), "--no-defaults", *where]))
    line = logged(sni=None, remote_address=None)
    assert line["result"] == result
    assert why in line["detail"]
