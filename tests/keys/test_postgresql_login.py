"""psql, psycopg and pg8000 with no password, against PostgreSQL with SCRAM."""

import signal
import socket
import ssl

import pg8000.native
import psycopg
import pytest

from egress_proxy.model.postgresql import AUTHENTICATION_OK, SSL_REQUEST, message
from tests.support.clients import connect, roots
from tests.support.databases import PASSWORD, NextLines, PostgreSql, printed, start_client
from tests.support.messages import get
from tests.support.proxy import run
from tests.support.remotes import PUBLIC_CA, Remote, server_context
from tests.support.services import MARKER, keys, reencrypt, secret
from tests.support.waiting import PATIENCE, wait_for

ORDERS = "orders.shop.svc"
SLEEPING = "select count(*) from pg_stat_activity where query like 'select pg_sleep%' and state = 'active'"


@pytest.fixture(scope="module")
def server(lab):
    return lab.add(PostgreSql("remote.test"))


@pytest.fixture(scope="module")
def scripted(lab):
    return lab.add(Remote(None))


@pytest.fixture(scope="module")
def proxy(lab, server, scripted):
    return lab.serve(
        secret("shop/login", kind="kubernetes.io/basic-auth", username="app", password=PASSWORD),
        keys("shop/wrong", "postgresql", {"username": "app", "password": MARKER}),
        reencrypt("shop/orders", {5432: server.port}, credentials="login", claim_ports="true"),
        reencrypt("shop/wrong", {5433: server.port, 80: server.port}, credentials="wrong"),
        reencrypt("shop/scripted", {5433: scripted.port}, credentials="wrong"),
        ports=(5432, 5433, 80),
    )


@pytest.fixture
def settings(proxy):
    def settings(host=ORDERS, port=5432, **more):
        address, port = proxy.address(port)
        where = {"host": host, "hostaddr": address, "port": port, "dbname": "postgres", "user": "anyone"}
        return where | {"sslmode": "verify-full", "sslrootcert": str(roots(proxy))} | more

    return settings


@pytest.fixture
def psql(server, settings):
    def psql(query, *where, **more):
        words = " ".join(f"{key}={value}" for key, value in settings(*where, **more).items())
        return start_client([server.psql, "-XAtw", "-c", query, words])

    return psql


@pytest.mark.parametrize("opening", ["postgres", "direct"])
def test_psql_is_let_in_as_the_secrets_user(psql, opening):
    assert printed(psql("select system_user", sslnegotiation=opening)) == "scram-sha-256:app"


def test_psycopg_with_a_dummy_password(settings):
    with psycopg.connect(
        **settings(password="dummy", application_name="till", client_encoding="utf8")
    ) as connection:
        assert connection.execute("select user, current_setting('application_name')").fetchone() == (
            "app",
            "till",
        )


def test_pg8000(proxy):
    with socket.create_connection(proxy.address(5432), PATIENCE) as sock:
        context = ssl.create_default_context(cafile=roots(proxy))
        with pg8000.native.Connection(
            "anyone", ORDERS, "postgres", sock=sock, ssl_context=context
        ) as connection:
            assert connection.run("select user") == [["app"]]


def test_the_servers_own_refusals_after_the_login_reach_the_client(psql):
    assert 'database "missing" does not exist' in printed(psql("select 1", dbname="missing"))


def test_a_wrong_password_in_the_secret(proxy, psql):
    logged = NextLines(proxy)
    assert "could not log in with the alias's Secret" in printed(psql("select 1", "wrong.shop.svc", 5433))
    assert "the password is wrong (SQLSTATE 28P01)" in logged(result="login_failed")["detail"]


@pytest.mark.parametrize("client", ["psql", "psycopg"])
def test_a_query_can_be_cancelled(psql, settings, client):
    if client == "psql":
        sleeper = psql("select pg_sleep(60)")
        wait_for(lambda: printed(psql(SLEEPING)) == "1", "the query")
        sleeper.send_signal(signal.SIGINT)
        assert "canceling statement due to user request" in printed(sleeper)
        return
    with psycopg.connect(**settings(), autocommit=True) as connection:
        connection.pgconn.send_query(b"select pg_sleep(60)")
        wait_for(lambda: printed(psql(SLEEPING)) == "1", "the query")
        connection.cancel_safe()
        assert b"canceling statement" in connection.pgconn.get_result().error_message
        connection.close()


def test_http_does_not_get_the_password(proxy):
    with connect(proxy) as client:
        assert get(client, "wrong.shop").status == 404


def greet(scripted):
    """The remote's end, once it has the start-up message."""
    stream = scripted.accept()
    assert stream.read(8) == SSL_REQUEST
    stream.send(b"S")
    stream.start_tls(server_context(PUBLIC_CA.issue_cert("remote.test")), server_side=True)
    assert b"user\0app\0" in stream.read(int.from_bytes(stream.read(4)) - 4)
    return stream


def answer_to(stream, code, details=b""):
    stream.send(message(b"R", code.to_bytes(4) + details))
    return stream.read(int.from_bytes(stream.read(5)[1:]) - 4)


@pytest.mark.parametrize(
    ("code", "details", "start"),
    [
        (3, b"", MARKER.encode()),
        (5, b"salt", b"md5"),
        (10, b"SCRAM-SHA-256\0\0", b"SCRAM-SHA-256\0"),
        (10, b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0", b"SCRAM-SHA-256-PLUS\0"),
    ],
    ids=["cleartext", "md5", "scram", "channel binding"],
)
def test_the_password_itself_goes_only_to_a_server_that_asks_for_just_that(
    psql, scripted, code, details, start
):
    client = psql("select 1", "scripted.shop.svc", 5433)
    with greet(scripted) as stream:
        sent = answer_to(stream, code, details)
    assert sent.startswith(start) and (MARKER.encode() in sent) == (code == 3)
    assert "could not log in" in printed(client)


@pytest.mark.parametrize(
    ("rounds", "words"), [(999999999, "999999999 rounds of SCRAM"), (1, "for 1 rounds"), (0, "did not prove")]
)
def test_a_server_must_finish_scram_and_cannot_spend_our_cpu(proxy, psql, scripted, rounds, words):
    client = psql("select 1", "scripted.shop.svc", 5433)
    with greet(scripted) as stream:
        nonce = answer_to(stream, 10, b"SCRAM-SHA-256\0\0").partition(b"r=")[2]
        challenge = message(b"R", (11).to_bytes(4) + b"r=%sx,s=c2FsdA==,i=%d" % (nonce, rounds))
        stream.send(challenge if rounds else AUTHENTICATION_OK)
        assert "could not log in" in printed(client)
    wait_for(lambda: any(words in line["detail"] for line in proxy.access_log(result="login_failed")), words)


@pytest.mark.parametrize(
    ("host", "port", "words"), [("orders", 5432, "let the alias's user in"), ("wrong", 5433, "28P01")]
)
def test_explain_really_logs_in(lab, proxy, host, port, words):
    flags = [
        f"--aliases={proxy.folder}/aliases.yaml",
        f"--resolver={lab.dns.address}",
        f"--upstream-ca={lab.public_ca}",
    ]
    ran = run(
        "explain",
        f"{host}.shop.svc",
        f"--port={port}",
        "--from=shop/web",
        "--allow-range=127.0.0.0/8",
        *flags,
    )
    assert (ran.returncode, words in ran.stdout) == (int(host == "wrong"), True), ran
