"""`auth: oauth2`, against Authlib's server."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clients import connect, connect_tls
from tests.support.messages import get, read_message, request
from tests.support.oauth import CLIENT_SECRET, Api, TokenServer
from tests.support.proxy import run, write_manifests
from tests.support.remotes import DeadPort
from tests.support.services import MARKER, reencrypt
from tests.support.waiting import FULL_SIZE, PATIENCE, wait_for

ALIASES = (f"fresh-{number}" for number in itertools.count())  # each has yet to fetch a token


@pytest.fixture(scope="module")
def server(lab):
    return lab.add(TokenServer())


@pytest.fixture(scope="module")
def api(lab, server):
    return lab.add(Api(server))


def alias(name, api, secret, **more):
    return reencrypt(f"shop/{name}", {80: api.port, 443: api.port}, credentials=secret, **more)


@pytest.fixture(scope="module")
def proxy(lab, server, api):
    variants = {
        "post": {"auth_method": "client_secret_post", "scope": "read write", "audience": "https://api"},
        "wrong": {"client_secret": f"wrong-{MARKER}"},
        "down": {"token_url": f"https://auth.remote.test:{lab.add(DeadPort()).port}/token"},
        "impostor": {"token_url": server.url.replace("auth.", "a.b.")},
        "inside": {"token_url": server.url.replace("auth.", "inside.")},
    }
    lab.dns.records["inside.remote.test"] = ["127.9.9.9"]
    return lab.serve(
        server.secret("shop/usual"),
        *(alias(f"fresh-{number}", api, "usual") for number in range(30)),
        *(server.secret(f"shop/{name}", **changes) for name, changes in variants.items()),
        *(alias(name, api, name) for name in variants),
        flags=["--connect-timeout=2"],
        allow="127.0.0.1/32",
    )


@pytest.fixture
def name(server, api):
    server.fault = None
    server.asked.clear(), api.requests.clear()
    return next(ALIASES) + ".shop"


def ask(proxy, host, *fields, line="GET / HTTP/1.1"):
    """The status, and the connection's line."""
    with connect(proxy) as client:
        client.send(request(host, *fields, line=line))
        status = read_message(client).status
    return status, proxy.logged(client)


def test_the_clients_dummy_is_replaced_and_one_token_serves_on(proxy, server, api, name):
    assert [ask(proxy, name, "Authorization: Bearer dummy")[0] for _ in range(3)] == [200] * 3
    [asked] = server.asked
    assert (asked.form, asked.headers["Authorization"][:6]) == (
        {"grant_type": "client_credentials"},
        "Basic ",
    )
    assert len({message["authorization"] for message in api.requests}) == 1


def test_the_secret_may_go_in_the_form(proxy, server, name):
    assert ask(proxy, "post.shop")[0] == 200
    [asked] = server.asked
    assert {
        "client_secret": CLIENT_SECRET,
        "scope": "read write",
        "audience": "https://api",
    }.items() < asked.form.items()
    assert "Authorization" not in asked.headers


def test_a_token_never_comes_back(proxy, name):
    status, line = ask(proxy, name, line="GET /echo HTTP/1.1")
    assert (status, line["result"]) == (502, "credential_echoed")


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 401)])
def test_a_401_drops_the_token_and_what_can_be_sent_again_is(proxy, server, api, name, method, status):
    ask(proxy, name)
    server.ends.clear()
    assert ask(proxy, name, "Content-Length: 0", line=f"{method} / HTTP/1.1")[0] == status
    assert (ask(proxy, name)[0], len(server.asked)) == (200, 2)
    assert len(api.requests) == 3 + (method == "GET")


def test_a_remote_that_rejects_every_token_does_not_wear_out_the_server(proxy, server, name):
    server.fault = lambda: {"access_token": f"useless-{len(server.asked)}"}
    assert [ask(proxy, name)[0] for _ in range(5)] == [401] * 5
    assert len(server.asked) == 2


@pytest.mark.parametrize("more", [{"expires_in": "3599"}, {}, {"expires_in": None, "error": None}])
def test_what_real_servers_answer_is_taken(proxy, server, name, more):
    server.fault = lambda: ({"access_token": server.new_token(), **more}, 201)
    assert [ask(proxy, name)[0] for _ in range(2)] == [200, 200] and len(server.asked) == 1


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"error": "invalid_scope"}, "answered 200, with the error invalid_scope"),
        (
            ({"error": CLIENT_SECRET, "error_description": CLIENT_SECRET}, 400),
            "answered 400; check the Secret",
        ),
        ("<html>Sign in</html>", "answered 200 with no access_token"),
        ({"access_token": "a\r\nX-Injected: b"}, "no access_token"),
        ([1, 2], "no access_token"),
        (("", 302, {"Location": "/elsewhere"}), "redirects are not followed"),
        (("busy", 503), "answered 503"),
        ("x" * 500_000, "no whole answer"),
    ],
    ids=["error", "the secret", "html", "two lines", "a list", "a redirect", "busy", "endless"],
)
def test_with_nonsense_for_a_token_no_request_leaves(proxy, server, api, name, answer, words):
    server.fault = lambda: answer
    status, line = ask(proxy, name)
    assert (status, line["result"], api.requests) == (502, "token_failed", [])
    assert words in line["detail"]


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("wrong", "invalid_client"),
        ("down", "Connection refused"),
        ("impostor", "certificate is not valid"),
        ("inside", "127.9.9.9"),
    ],
)
def test_the_server_is_judged_as_any_remote_is(proxy, api, name, host, words):
    status, line = ask(proxy, f"{host}.shop")
    assert (status, line["result"], words in line["detail"], api.requests) == (
        502,
        "token_failed",
        True,
        [],
    ), line["detail"]


def test_a_slow_server_holds_up_only_its_own_alias_and_recovers(proxy, server, api, name):
    ask(proxy, "post.shop")
    release = threading.Event()
    server.fault = lambda: str(release.wait(PATIENCE))
    with connect(proxy) as waiting:
        waiting.send(request(name))
        assert ask(proxy, "post.shop")[0] == 200
        assert read_message(waiting).status == 502
        server.fault = release.set()
        wait_for(lambda: get(waiting, name).status == 200, "a token")
    assert "did not answer within" in proxy.logged(waiting)["detail"]


def test_workers_share_one_fetch_and_renew_ahead_and_outlast_a_failure(lab):
    server = lab.add(TokenServer(lifetime=6))
    api = lab.add(Api(server))
    with lab.serve(server.secret("shop/key"), alias("pay", api, "key"), flags=["--workers=2"]) as proxy:
        with ThreadPoolExecutor(12) as clients:
            assert set(clients.map(lambda _: ask(proxy, "pay.shop")[0], range(24))) == {200}
        assert len(server.asked) == 1
        server.ends = dict.fromkeys(server.ends, float("inf"))

        def fail_once():
            server.fault = None
            return "", 503

        server.fault = fail_once
        wait_for(lambda: len(server.asked) >= 3, "a renewal that nobody asked for, and its repeat")
        first = api.requests[0]["authorization"]
        wait_for(
            lambda: ask(proxy, "pay.shop") and api.requests[-1]["authorization"] != first, "the new token"
        )


def test_many_clients_lose_no_request_as_short_tokens_come_and_go(lab):
    server = lab.add(TokenServer(lifetime=5))
    api, seconds = lab.add(Api(server)), 60 if FULL_SIZE else 6

    def call_on(_):
        statuses = []
        with connect(proxy) as client:
            while time.monotonic() < end:
                client.send(
                    request("pay.shop", "Content-Length: 0", line="POST / HTTP/1.1")
                )  # never repeated
                statuses.append(read_message(client).status)
                time.sleep(0.5)
        return statuses

    with lab.serve(server.secret("shop/key"), alias("pay", api, "key"), flags=["--workers=2"]) as proxy:
        start = time.monotonic()
        end, count = start + seconds, 200 if FULL_SIZE else 10
        with ThreadPoolExecutor(count) as clients:
            statuses = list(itertools.chain.from_iterable(clients.map(call_on, range(count))))
        lifetimes = (time.monotonic() - start) / server.lifetime
    print(f"{len(statuses)} requests, and {len(server.asked)} fetches in {lifetimes:.1f} lifetimes")
    assert set(statuses) == {200}
    assert 2 <= len(server.asked) <= 2 * lifetimes + 1


def test_a_new_secret_reaches_an_open_connection(lab):
    server = lab.add(TokenServer())
    api = lab.add(Api(server))
    pay = alias("pay", api, "key")
    with lab.serve(server.secret("shop/key"), pay) as proxy, connect_tls(proxy, "pay.shop.svc") as client:
        assert get(client, "pay.shop.svc").status == 200
        write_manifests(proxy.folder / "aliases.yaml", server.secret("shop/key", scope="more"), pay)
        wait_for(
            lambda: get(client, "pay.shop.svc").status == 200 and len(server.asked) == 2, "a second token"
        )
    assert server.asked[1].form["scope"] == "more"
    assert api.requests[0]["authorization"] != api.requests[-1]["authorization"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_request_that_waits_for_a_token_outlasts_a_change_of_secret(lab, workers):
    server = lab.add(TokenServer())
    pay, release = alias("pay", lab.add(Api(server)), "key"), threading.Event()

    def slowly():
        server.fault = None
        release.wait(PATIENCE)
        return {"access_token": server.new_token()}

    server.fault = slowly
    with (
        lab.serve(server.secret("shop/key"), pay, flags=[f"--workers={workers}"]) as proxy,
        connect(proxy) as client,
    ):
        client.send(request("pay.shop"))
        wait_for(lambda: server.asked, "the first fetch")
        more = alias("more", lab.add(Api(server)), "key")
        write_manifests(proxy.folder / "aliases.yaml", server.secret("shop/key", scope="more"), pay, more)
        wait_for(lambda: ask(proxy, "more.shop")[0] == 200, "the change")
        release.set()
        assert read_message(client).status == 200


@pytest.mark.parametrize(
    ("host", "status", "words"), [("post", 0, "gave one, for"), ("wrong", 1, "invalid_client")]
)
def test_explain_really_fetches_one(lab, proxy, server, name, host, status, words):
    flags = [
        f"--aliases={proxy.folder}/aliases.yaml",
        f"--resolver={lab.dns.address}",
        f"--upstream-ca={lab.public_ca}",
    ]
    ran = run(
        "explain", f"{host}.shop.svc", "--from=shop/web", "--path=/", "--allow-range=127.0.0.1/32", *flags
    )
    assert (ran.returncode, words in ran.stdout, "auth: oauth2" in ran.stdout) == (status, True, True), ran
    assert len(server.asked) == 1
