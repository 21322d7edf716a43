"""What on-call sees of requests: the log and the metrics."""

import pytest
from h2 import events

from tests.support.clients import connect, connect_tls, curl
from tests.support.http2 import H2Peer
from tests.support.messages import get, read_message, request, response
from tests.support.proxy import write_manifests
from tests.support.remotes import AskedRemote, DeadPort
from tests.support.servers import free_port, start_nginx
from tests.support.services import reencrypt
from tests.support.tenants import RANGES, within
from tests.support.waiting import wait_for

FIELDS = {
    *("event", "time", "connection", "alias", "caller_address", "caller_namespace", "caller_pod"),
    *("method", "path", "status", "grpc_status", "result", "duration_ms"),
}
NGINX = """
server {
  listen 127.0.0.1:%d ssl http2;
  location / { return 200 ok; }
  location /down { return 503; }
}
"""


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(AskedRemote(alpn=["h2", "http/1.1"]))


@pytest.fixture(scope="module", params=[1, 2], ids=["1 worker", "2 workers"])
def proxy(lab, remote, request):
    nginx = dict.fromkeys((443, 80), start_nginx(lab, port := free_port(), NGINX % port))
    callers = {"127.1.0.0/16": "shop"} | {RANGES[name]: name for name in ("shop", "bank")}
    policy = {"callers": callers, "namespaces": {"shop": {"logRequests": True}}}
    return lab.serve(
        *(
            reencrypt(name, nginx, allow_namespaces="*")
            for name in ("shop/site", "shop/counted", "bank/site")
        ),
        reencrypt("shop/played", {443: remote.port, 80: remote.port}),
        reencrypt("shop/dead", dict.fromkeys((443, 80), lab.add(DeadPort()).port)),
        reencrypt("shop/bounded", nginx, allow_requests="* /, * /down"),
        flags=["--policy", write_manifests(lab.folder / "policy.yaml", policy), f"--workers={request.param}"],
    )


def lines(proxy, client):
    """The connection's line, and those of its requests."""
    [line] = wait_for(lambda: proxy.access_log(caller_address=client.source, event="connection"), "its line")
    return line, proxy.access_log(event="request", connection=line["connection"])


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_each_request_has_a_line_with_no_query(proxy, version):
    urls = "https://site.shop.svc/charges/1?key=SECRET", "https://site.shop.svc/down"
    done = curl(proxy, urls[1], version, "--request", "DELETE", urls[0])
    connection, requests = lines(proxy, done)
    assert [(it["method"], it["path"], it["status"], it["result"]) for it in requests] == [
        ("DELETE", "/charges/1", 200, "ok"),
        ("DELETE", "/down", 503, "ok"),
    ]
    assert (requests[0].keys(), requests[0]["alias"], requests[0]["caller_namespace"]) == (
        FIELDS,
        "shop/site",
        "shop",
    )
    assert connection["requests"] == 2
    assert "SECRET" not in (proxy.folder / "stdout").read_text() + proxy.stderr


@pytest.mark.parametrize(
    ("caller", "owner", "logged"), [("bank", "bank", 0), ("bank", "shop", 1), ("shop", "bank", 1)]
)
def test_either_namespace_turns_it_on(proxy, caller, owner, logged):
    with connect(proxy, source=within(caller)) as client:
        get(client, f"site.{owner}")
    connection, requests = lines(proxy, client)
    assert (connection["requests"], len(requests)) == (1, logged)


@pytest.mark.parametrize(
    ("target", "path"),
    [
        (b'/a"},{"b\\', '/a"},{"b\\'),
        (b"/a%0Ab", "/a%0Ab"),
        (b"/\xff\xc3", "/\\xff\\xc3"),
        ("/é\u2028\x85".encode(), "/é\u2028\x85"),
        (b"http://site.shop/a?SECRET", "/a"),
        (b"/a#SECRET", "/a"),
        (b"/" + b"a" * 5000 + b"?SECRET", "/" + "a" * 2047),
    ],
    ids=["quote", "newline", "not UTF-8", "line ends", "absolute", "fragment", "long"],
)
def test_a_path_stays_text(proxy, target, path):
    with connect(proxy) as client:
        client.send(b"GET %s HTTP/1.1\r\nHost: site.shop\r\n\r\n" % target)
        read_message(client)
    assert [it["path"] for it in lines(proxy, client)[1]] == [path]
    assert (proxy.folder / "stdout").read_bytes().isascii()


def test_a_request_with_no_answer_shows_while_it_waits_and_afterwards(proxy, remote):
    before = proxy.metric("requests_total", alias="shop/played", code="none")
    remote.forget()
    with connect(proxy) as client:
        client.send(request("played.shop"))
        remote.accept().read_head()
        assert proxy.metric("oldest_unanswered_seconds", alias="shop/played") > 0
        client.abort()
    [line] = lines(proxy, client)[1]
    assert (line["status"], line["result"]) == (None, "reset")
    assert proxy.metric("requests_total", alias="shop/played", code="none") == before + 1
    assert proxy.metric("oldest_unanswered_seconds", alias="shop/played") == 0


def test_a_cut_response_is_not_ok(proxy, remote):
    remote.forget()
    with connect(proxy) as client:
        client.send(request("played.shop"))
        with remote.accept() as server:
            server.read_head()
            server.send(response(b"whole")[:-1])
        client.read_to_end()
    assert [(it["status"], it["result"]) for it in lines(proxy, client)[1]] == [(200, "reset")]


@pytest.mark.parametrize("version", ["--http1.1", "--http2-prior-knowledge"])
def test_a_request_that_never_reached_the_remote_counts(proxy, version):
    done = curl(proxy, "http://dead.shop/a", version)
    assert [(it["status"], it["result"]) for it in lines(proxy, done)[1]] == [(502, "connect_failed")]


@pytest.mark.parametrize("version", ["--http1.1", "--http2", "--http2-prior-knowledge"])
@pytest.mark.parametrize("alias", ["dead", "bounded"])
def test_many_requests_at_once_get_one_line_each_with_the_status_that_the_client_saw(proxy, alias, version):
    url = f"http{'s' * ('prior' not in version)}://{alias}.shop.svc/{{,down,no}}?[1-8]"
    at_once = ["--parallel"] + ["--parallel-immediate"] * ("prior" in version)
    done = curl(proxy, url, version, *at_once, "-o/dev/null", "-w%{http_code} ")
    seen = sorted(map(int, done.stdout.split()))
    assert seen == ([502] * 24 if alias == "dead" else [200] * 8 + [403] * 8 + [503] * 8), done.stderr

    def all_are_counted():
        closed = proxy.access_log(caller_address=done.source, event="connection")
        return sum(line["requests"] or 0 for line in closed) == len(seen)

    wait_for(all_are_counted)
    assert (
        sorted(it["status"] for it in proxy.access_log(caller_address=done.source, event="request")) == seen
    )


def test_pipelined_requests_get_one_line_each_whoever_answers(proxy):
    sent = [request("bounded.shop", line=f"GET {path} HTTP/1.1") for path in ("/", "/no", "/down", "/a b")]
    with connect(proxy) as client:
        client.send(b"".join(sent))
        seen = [read_message(client).status for _ in sent]
    results = "ok", "denied", "ok", "bad_http"
    assert seen == [200, 403, 503, 400]
    assert [(it["status"], it["result"]) for it in lines(proxy, client)[1]] == [
        *zip(seen, results, strict=True)
    ]


def test_the_grpc_status_comes_from_the_trailers(proxy, remote):
    remote.forget()
    with connect_tls(proxy, "played.shop.svc", alpn=["h2"]) as near:
        (client := H2Peer(near, client_side=True)).request("played.shop.svc", method="POST", path="/L/Echo")
        server = H2Peer(far := remote.accept(), client_side=False)
        server.wait_for(events.RequestReceived)
        server.h2.send_headers(1, [(":status", "200")])
        server.h2.send_headers(1, [("grpc-status", "14")], end_stream=True)
        server.flush()
        client.wait_for(events.StreamEnded)
        far.close()
    assert [(it["status"], it["grpc_status"]) for it in lines(proxy, near)[1]] == [(200, 14)]


def test_a_stream_whose_remote_breaks_the_protocol_is_a_502(proxy, remote):
    remote.forget()
    with connect_tls(proxy, "played.shop.svc", alpn=["h2"]) as near:
        (client := H2Peer(near, client_side=True)).request("played.shop.svc")
        server = H2Peer(far := remote.accept(), client_side=False)
        server.wait_for(events.RequestReceived)
        far.send(b"\0\0\1\1\4\0\0\0\1\x80")  # a header block that names index 0
        assert (b":status", b"502") in client.wait_for(events.ResponseReceived).headers
    assert [(it["status"], it["result"]) for it in lines(proxy, near)[1]] == [(502, "bad_http")]


def test_the_metrics_say_how_often_how_badly_how_slowly_and_who(proxy):
    before = proxy.metric("caller_bytes_total", caller_namespace="bank", direction="up")
    sent = [request("counted.shop", line=f"GET {path} HTTP/1.1") for path in ["/down"] * 20 + ["/"] * 3]
    for each in sent:
        with connect(proxy, source=within("bank")) as client:
            client.send(each)
            read_message(client)
    codes = {
        code: proxy.metric("requests_total", alias="shop/counted", code=code)
        for code in ("2xx", "5xx", "none")
    }
    assert codes == {"2xx": 3, "5xx": 20, "none": 0}
    assert proxy.metric("response_seconds_count", alias="shop/counted") == 23
    assert proxy.metric("response_seconds_bucket", alias="shop/counted", le="+Inf") == 23
    assert proxy.metric("response_seconds_sum", alias="shop/counted") > 0
    up = proxy.metric("caller_bytes_total", caller_namespace="bank", direction="up")
    assert up - before == sum(map(len, sent))
