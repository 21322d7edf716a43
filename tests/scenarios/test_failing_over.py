"""`timeout`, `fail-over-on`, `split` and `back-off`, with curl and two regions of nginx."""

import itertools
import threading
import time
from collections import Counter
from email.utils import formatdate

import pytest

from egress_proxy.connection.http.filters.back_off import retry_after
from egress_proxy.connection.upstream.health import Health
from egress_proxy.model.names import AliasId
from egress_proxy.model.routing.target import Target
from tests.support.clients import connect, connect_tls, curl
from tests.support.messages import read_message, request, response
from tests.support.proxy import write_manifests
from tests.support.remotes import PUBLIC_CA, AskedRemote
from tests.support.servers import free_port, start_nginx
from tests.support.services import reencrypt, service
from tests.support.waiting import background, wait_for

US, EU, DEAD = "remote.test", "eu.remote.test", "dead.remote.test"
NGINX = """
log_format seen '$host $request_method $request_uri';
server {
  listen 127.0.0.1:%(port)d ssl http2;
  access_log seen.log seen;
  location / { return 200 "$host "; }
  location /us-down { if ($host = remote.test) { return 503 "$host "; } return 200 "$host "; }
  location /all-down { return 503 "$host "; }
  location /us-hangs {
    if ($host != remote.test) { return 200 "$host "; }
    proxy_pass http://127.0.0.1:%(mute)d;
  }
  location /wait { add_header Retry-After $arg_for always; return 429; }
}"""
VERSIONS = "--http1.1", "--http2"
both_versions = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture(scope="module")
def port(lab):
    lab.dns.records[DEAD] = ["127.0.0.9"]
    leaf = PUBLIC_CA.issue_cert(US, EU, "*.shop.svc")
    leaf.private_key_and_cert_chain_pem.write_to_path(lab.folder / "remote.pem")
    port = free_port()
    return start_nginx(lab, port, NGINX % {"port": port, "mute": lab.add(AskedRemote(names=())).port})


@pytest.fixture(scope="module")
def by_hand(lab):
    return lab.add(AskedRemote())


@pytest.fixture(scope="module")
def proxy(lab, port, by_hand):
    over = {"fallbacks": EU, "fail_over_on": "502, 503"}
    settings = {
        "last": over,
        "slow": {"timeout": "200ms"},
        "dead-first": {"fallbacks": f"{DEAD}, {EU}", "fail_over_on": "503"},
        "half": {"split": f"{EU}=50"},
        "to-dead": {"split": f"{DEAD}=100"},
        "parked": {"split": f"{EU}=0", "target": DEAD},
    }
    for version in "1", "2":
        settings |= {f"over{version}": over, f"slow-over{version}": over | {"timeout": "1s"}}
    return lab.serve(
        *(reencrypt(f"shop/{name}", {443: port}, **each) for name, each in settings.items()),
        reencrypt("shop/upload", {443: by_hand.port}, timeout="1s"),
        service("shop/through", {443: port}, split=f"{EU}=50"),
    )


def fetch(proxy, name, path, *arguments):
    return curl(proxy, f"https://{name}.shop.svc{path}", *arguments).stdout.split()


def seen(lab, word):
    return [
        line.rsplit(" ", 1)[0] for line in (lab.folder / "seen.log").read_text().splitlines() if word in line
    ]


@both_versions
def test_a_failing_region_costs_no_get_and_five_posts_at_most(lab, proxy, version):
    name = f"over{version[-1]}"
    assert fetch(proxy, name, f"/us-down?{name}-[1-2]", version) == [EU] * 2
    assert fetch(proxy, name, f"/us-down?{name}-[1-9]", version, "--data", "card") == [US] * 3 + [EU] * 6
    assert fetch(proxy, name, f"/us-down?{name}-[1-2]", version) == [EU] * 2
    expected = {f"{US} GET": 2, f"{EU} GET": 4, f"{US} POST": 3, f"{EU} POST": 6}
    wait_for(lambda: Counter(seen(lab, f"?{name}-")) == expected, "each to be seen once")


@both_versions
def test_the_last_hosts_answer_is_the_clients(proxy, version):
    assert fetch(proxy, "last", "/all-down", version, "-w%{http_code}") == [EU, "503"]


@both_versions
def test_a_fallback_that_cannot_be_reached_is_passed_over(proxy, version):
    assert fetch(proxy, "dead-first", "/us-down", version) == [EU]


def test_a_post_waits_until_a_get_has_found_the_host_mended():
    now, target = [0], Target(AliasId("shop", "pay"), US, 443, US)
    health = Health(lambda: now[0])

    def passed_over():
        return [health.passes_over(target, repeatable) for repeatable in (True, False)]

    for _ in range(5):
        assert passed_over() == [False, False]
        health.failed(target)
    now[0] = 31
    assert passed_over() == [False, True]
    health.failed(target)
    assert passed_over() == [True, True]
    now[0] = 92
    assert passed_over() == [False, False]


def test_only_one_request_tries_a_failed_host_and_only_a_new_one_clears_it():
    now, target = [10], Target(AliasId("shop", "pay"), US, 443, US)
    health = Health(lambda: now[0])
    for _ in range(5):
        health.failed(target)
    health.served(target, started=9)
    assert health.passes_over(target, repeatable=True)
    now[0] = 41
    health.trying(target, started=41)
    assert health.passes_over(target, repeatable=True)
    health.served(target, started=41)
    assert not health.passes_over(target, repeatable=False)


def test_under_steady_traffic_two_workers_lose_no_get_and_few_posts(lab, port):
    def call_on(method, *arguments):
        while not stop.is_set():
            path = f"/{'us-down' if down.is_set() else ''}?steady-{next(numbers)}-[1-10]"
            for word in fetch(proxy, "pay", path, *arguments, "--rate", "100/s", "-w%{http_code} ")[1::2]:
                answers.append((method, word))

    answers, numbers, down, stop = [], itertools.count(), threading.Event(), threading.Event()
    alias = reencrypt("shop/pay", {443: port}, fallbacks=EU, fail_over_on="503")
    with lab.serve(alias, flags=["--workers=2"]) as proxy:
        callers = [background(call_on, "GET", version) for version in VERSIONS]
        callers += [background(call_on, "POST", version, "-dx") for version in VERSIONS]
        wait_for(lambda: len(answers) > 100, "some requests")
        down.set()
        wait_for(lambda: len(answers) > 600, "more requests")
        stop.set()
        [each.result() for each in callers]
    counts = Counter(answers)

    def posts():
        lines = (lab.folder / "seen.log").read_text().splitlines()
        return [line.split()[-1] for line in lines if " POST " in line and "?steady-" in line]

    wait_for(lambda: len(posts()) >= counts["POST", "200"] + counts["POST", "503"], "nginx's log")
    print(dict(counts), len(posts()), "POSTs arrived")
    assert counts.keys() <= {("GET", "200"), ("POST", "200"), ("POST", "503")}
    assert counts["POST", "503"] <= 2 * 5 and len(set(posts())) == len(posts())


@both_versions
def test_a_remote_that_does_not_answer_in_time_is_a_504(proxy, version):
    done = curl(proxy, "https://slow.shop.svc/us-hangs", version, "-w%{http_code}")
    line = proxy.logged(done)
    assert (done.stdout[-3:], line["result"], line["statuses"]) == ("504", "timeout", {"504": 1})


@both_versions
def test_a_timeout_fails_over(proxy, version):
    assert fetch(proxy, f"slow-over{version[-1]}", "/us-hangs", version) == [EU]
    assert fetch(proxy, f"slow-over{version[-1]}", "/us-hangs", version, "-dx", "-w%{http_code}")[-1] == "504"


def test_neither_a_slow_upload_nor_a_slow_body_times_out(proxy, by_hand):
    with connect_tls(proxy, "upload.shop.svc") as client:
        client.send(request("upload.shop.svc", "Content-Length: 1", line="POST / HTTP/1.1"))
        with by_hand.accept() as remote:
            time.sleep(1.2)
            client.send(b"x")
            read_message(remote)
            remote.send(response(b"ab")[:-1])
            time.sleep(1.2)
            remote.send(b"b")
            assert read_message(client).body == b"ab"


def test_a_client_that_stops_waiting_for_100_has_time_for_its_upload(proxy, by_hand):
    fields = "Content-Length: 2", "Expect: 100-continue"
    with connect_tls(proxy, "upload.shop.svc") as client:
        client.send(request("upload.shop.svc", *fields, line="POST / HTTP/1.1"))
        with by_hand.accept() as remote:
            client.send(b"x")
            time.sleep(1.3)
            client.send(b"y")
            assert read_message(remote).body == b"xy"
            remote.send(response())
            assert read_message(client).status == 200


def test_http1_is_split_by_request_and_the_rest_by_connection(proxy):
    assert set(fetch(proxy, "half", "/?[1-30]", "--http1.1")) == {US, EU}
    assert len(set(fetch(proxy, "half", "/?[1-30]", "--http2"))) == 1
    for name in "half", "through":
        remotes = set()

        def both_seen(name=name, remotes=remotes):
            done = curl(proxy, f"https://{name}.shop.svc/", "--http2")
            remotes.add(proxy.logged(done)["remote"].split(":")[0])
            return remotes == {US, EU}

        wait_for(both_seen, "both hosts")


@both_versions
def test_a_dead_split_host_loses_nothing_and_one_at_0_gets_nothing(proxy, version):
    assert fetch(proxy, "to-dead", "/", version, "-dx") == [US]
    assert fetch(proxy, "parked", "/", version, "-w%{http_code}")[-1] == "502"


def test_a_move_from_0_to_100_loses_no_request(lab, port):
    def at(percent):
        return reencrypt("shop/pay", {443: port}, split=f"{EU}={percent}")

    def call_on(version):
        while not moved:
            answers.extend(
                fetch(proxy, "pay", "/?[1-20]", version, "-dx", "--rate", "200/s", "-w%{http_code} ")
            )

    answers, moved = [], False
    with lab.serve(at(0)) as proxy:
        callers = [background(call_on, version) for version in VERSIONS]
        for count, percent in enumerate([10, 50, 100], 2):
            before = len(answers)
            wait_for(lambda before=before: len(answers) > before, "more requests")
            write_manifests(proxy.folder / "aliases.yaml", at(percent))
            proxy.wait_for_event("aliases loaded", count)
        moved = True
        [each.result() for each in callers]
        assert {*fetch(proxy, "pay", "/?[1-20]"), *fetch(proxy, "pay", "/?[1-20]", "--http1.1")} == {EU}
    print(len(answers) // 2, "requests")
    assert set(answers) == {US, EU, "200"} and len(answers) % 40 == 0


def test_after_retry_after_the_ramp_answers_for_every_worker(lab, port):
    alias = reencrypt("shop/polite", {80: port}, back_off="true")

    def ask(path):
        with connect(proxy) as client:
            client.send(request("polite.shop", line=f"GET {path} HTTP/1.1"))
            return read_message(client)

    with lab.serve(alias, flags=["--workers=2"]) as proxy:
        assert [ask(path).status for path in ("/wait", "/wait?for=soon", "/")] == [429, 429, 200]
        ask("/wait?for=1")
        wait_for(lambda: ask("/").status == 200, "the pause to end")
        ask("/wait?for=86400")
        answers = [ask("/held") for _ in range(10)]
        assert {(each.status, 290 < int(each["retry-after"]) <= 300) for each in answers} == {(429, True)}
        assert not seen(lab, "/held")
        assert proxy.metric("responses_total", status="429", source="remote") == 4


def test_retry_after_may_be_a_date():
    assert retry_after(formatdate(time.time() + 100, usegmt=True).lower()) == pytest.approx(100, abs=30)
    assert [retry_after(text) for text in ("1.5", "-1", "", "²", "mon, 99 jan 99999999999999 00:00")] == [
        1.5,
        0,
        0,
        0,
        0,
    ]
