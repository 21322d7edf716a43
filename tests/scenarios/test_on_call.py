"""Who is calling, with what result, and who gets the quota."""

import json
import threading
import time

import pytest

from tests.support.clients import connect, connect_tls, new_source
from tests.support.messages import get, head, read_message, request, response
from tests.support.proxy import run, write_manifests
from tests.support.remotes import AskedRemote, HttpRemote
from tests.support.services import reencrypt, secret, service
from tests.support.waiting import FULL_SIZE, background, wait_for

RANGES = {"shop": "127.1.0.0/16", "noisy": "127.2.0.0/16", "quiet": "127.3.0.0/16"}
POLICY = {"callers": {within: name for name, within in RANGES.items()}}


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(AskedRemote())


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def proxy(lab, remote, request):
    site = lab.add(HttpRemote())
    shared = {"allow_namespaces": "*"}
    with lab.serve(
        reencrypt("shop/pay", {443: remote.port, 80: remote.port}, pool="false"),
        reencrypt("shop/quota", {80: site.port}, rate_limit="5/s", **shared),
        reencrypt("shop/wide", {80: site.port}, rate_limit="3/h", allow_requests="GET /**", **shared),
        service("quiet/narrow", None, "wide.shop.svc.cluster.local", rate_limit="2/h", allow_requests="* /a"),
        flags=["--policy", write_manifests(lab.folder / "policy.yaml", POLICY), f"--workers={request.param}"],
        constants={"connection.http.exchange.STALL": 0.2, "ramp.reports.STALL": 0.2}
        if request.param == 1
        else {},
    ) as proxy:
        yield proxy


def status(proxy, namespace, host, line="GET / HTTP/1.1"):
    with connect(proxy, source=new_source(RANGES[namespace])) as client:
        client.send(request(host, line=line))
        return read_message(client).status


def test_statuses_are_counted_by_caller_and_logged(proxy, remote):
    with connect(proxy) as client:
        client.send(request("pay.shop") * 4)
        with remote.accept() as server:
            for answer in "200 OK", "429 Busy", "429 Busy", "299 Odd":
                read_message(server), server.send(response(status=answer)), read_message(client)
    assert proxy.logged(client)["statuses"] == {"200": 1, "429": 2, "299": 1}
    labels = {"alias": "shop/pay", "caller_namespace": "shop", "source": "remote"}
    assert [proxy.metric("responses_total", **labels, status=each) for each in ("429", "other")] == [2, 1]


def test_a_quiet_team_gets_through_beside_a_noisy_one(proxy):
    def make_noise():
        while not stop.wait(0.01):
            noisy.append(status(proxy, "noisy", "quota.shop"))

    noisy, quiet, stop, start = [], [], threading.Event(), time.monotonic()
    noise = background(make_noise)
    wait_for(lambda: 429 in noisy, "the burst to be spent")
    for _ in range(60 if FULL_SIZE else 5):
        quiet.append(status(proxy, "quiet", "quota.shop"))
        time.sleep(0.6)
    stop.set(), noise.result()
    served, seconds = (noisy + quiet).count(200), time.monotonic() - start
    print(f"quiet: {quiet.count(200)} of {len(quiet)}; all: {served} in {seconds:.1f} s")
    assert set(quiet[1:]) == {200} and served <= 5 + 5 * seconds
    assert proxy.metric("responses_total", caller_namespace="noisy", source="ramp") == noisy.count(429)


def test_an_imports_bounds_and_the_exported_aliass_both_hold(proxy):
    lines = "GET /b", "POST /a", "GET /a", "GET /a", "GET /a"
    assert [status(proxy, "quiet", "narrow", f"{line} HTTP/1.1") for line in lines] == [
        403,
        403,
        200,
        200,
        429,
    ]
    assert [status(proxy, "shop", "wide") for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(("line", "whose"), [("GET /b", "quiet/narrow"), ("POST /a", "shop/wide")])
def test_a_refusal_says_whose_rules_lack_the_request(proxy, line, whose):
    with connect(proxy, source=new_source(RANGES["quiet"])) as client:
        client.send(request("narrow", line=f"{line} HTTP/1.1"))
        read_message(client)
    assert proxy.logged(client)["detail"].startswith(f"{whose}: no rule allows")


def connections(proxy, *flags):
    ran = run("connections", f"--admin={proxy.wait_for_event('admin listening')['address']}", *flags)
    assert ran.returncode == 0, ran
    return ran.stdout


def test_connections_shows_who_waits(proxy, remote):
    with (
        connect_tls(proxy, "pay.shop.svc") as waiting,
        connect(proxy, source=new_source(RANGES["quiet"])) as idle,
    ):
        waiting.send(request("pay.shop.svc"))
        get(idle, "quota.shop")
        with remote.accept():
            time.sleep(0.1)
            first, second = json.loads(connections(proxy, "-o", "json"))
            assert (first["alias"], first["caller_address"]) == ("shop/pay", waiting.source)
            assert 0 < first["longest_wait_seconds"] <= first["age_seconds"] and first["bytes_up"]
            assert (second["caller_namespace"], second["longest_wait_seconds"]) == ("quiet", 0)
            title, row = map(str.split, connections(proxy, "--alias=pay.shop.svc").splitlines())
            assert dict(zip(title, row, strict=True))["REMOTE"] == f"remote.test:{remote.port}"
            assert "shop/pay" not in connections(proxy, "--namespace=quiet")
    wait_for(lambda: connections(proxy) == "No connection is open.\n", "both to end")


def test_a_tenant_cannot_list_them(proxy):
    assert proxy.admin("/connections", source=new_source())[0] == 403


def test_a_ramp_that_does_not_answer_is_not_taken_for_idle():
    ran = run("connections", "--admin=127.0.0.1:1")
    assert (ran.returncode, ran.stdout, "Connection refused" in ran.stderr) == (1, "", True)


@pytest.mark.parametrize("proxy", [1], indirect=True)
def test_a_response_that_goes_silent_is_counted(proxy, remote):
    with connect(proxy) as client:
        client.send(request("pay.shop"))
        server = remote.accept()
        server.send(head("HTTP/1.1 200 OK", "Content-Length: 9"))
        wait_for(lambda: proxy.metric("stalled_responses", alias="shop/pay") == 1, "the stall")
    with server:
        server.receive()  # the client has given up, and so the remote closes too
    wait_for(lambda: proxy.metric("late_failures_total", cause="stalled") == 1, "its end")
    assert proxy.metric("stalled_responses") == 0


@pytest.mark.parametrize(
    ("name", "caller", "said", "unsaid"),
    [
        ("remote.test", "shop", "To mend: shop/pay has that remote, and is called as pay.shop.svc", "create"),
        ("remote.test", "quiet", "To mend: create", "shop/pay"),
        ("files.remote.test", "shop", "the ramp adds no key", "credentials"),
    ],
)
def test_explain_knows_what_a_real_name_gets(lab, remote, name, caller, said, unsaid):
    pay = reencrypt("shop/pay", {443: remote.port}, credentials="key", also_hosts="files.remote.test")
    flags = [
        f"--aliases={write_manifests(lab.folder / 'few.yaml', pay, secret('shop/key', X_Key='k' * 20))}",
        f"--policy={write_manifests(lab.folder / 'policy.yaml', POLICY)}",
        f"--resolver={lab.dns.address}",
        f"--upstream-ca={lab.public_ca}",
    ]
    printed = run("explain", name, f"--from={caller}/web", "--allow-range=127.0.0.0/8", *flags).stdout
    assert said in printed and unsaid not in printed, printed
