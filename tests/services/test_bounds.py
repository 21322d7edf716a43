"""`allow-requests` and `rate-limit`, between real clients and nginx or grpcio."""

import json
import queue
import re

import grpc
import pytest
import requests
from h2.events import ResponseReceived
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.services.test_grpc import REMOTE, Ledger, both_ways, dial
from tests.support.clients import connect, connect_tls, curl, node
from tests.support.http2 import H2Peer
from tests.support.messages import read_message, request
from tests.support.servers import free_port, start_nginx
from tests.support.services import reencrypt, service
from tests.support.waiting import PATIENCE

RULES = "GET /v1/charges/*, POST /v1/charges, * /health, GET /files/**, GET /v1/*/public"
ALLOWED = re.compile(rb"GET (/v1/charges/[^/]+|/health|/files/.*|/v1/[^/]+/public)", re.S)
PAY = "pay.shop.svc"
both_versions = pytest.mark.parametrize("version", ["--http1.1", "--http2"])


@pytest.fixture(scope="module")
def proxy(lab):
    port = free_port()
    reading = 'default_type text/plain; add_header x-read "$request_method $uri" always; return 200 "nginx";'
    start_nginx(lab, port, f"server {{ listen 127.0.0.1:{port} ssl http2; location / {{ {reading} }} }}")
    web, ledger = {443: port, 80: port}, dict.fromkeys((443, 80), lab.add(Ledger()).port)
    limited = {"allow_requests": RULES, "rate_limit": "3/h"}
    calls = {"allow_requests": "POST /L/Echo, POST /L/Chat", "rate_limit": "2/h"}
    return lab.serve(
        reencrypt("shop/pay", web, allow_requests=RULES),
        *(reencrypt(f"shop/{name}", web, **limited) for name in ("http11", "http2", "requests", "node")),
        *(reencrypt(f"shop/ledger{each}", ledger, REMOTE, **calls) for each in ledger),
        reencrypt("shop/quota", web, rate_limit="20/h"),
        reencrypt("bank/quota", web, rate_limit="20/h"),
        service("ops/quota", None, "quota.shop.svc.cluster.local"),
        flags=["--workers=2"],
    )


def status(proxy, url, *arguments):
    return int(curl(proxy, url, "--path-as-is", "-o/dev/null", "-w%{http_code}", *arguments).stdout)


@both_versions
@pytest.mark.parametrize(
    ("path", "arguments", "expected"),
    [
        ("/v1/charges/1?expand=../a", [], 200),
        ("/v1/charges/1", ["--head"], 200),
        ("/v1/charges", ["-da"], 200),
        ("/v1/charges/1", ["-XDELETE"], 403),
        ("/v1/refunds", ["-da"], 403),
        ("/files/../admin", [], 403),
        ("/v1/charges", ["-da", "-HX-HTTP-Method-Override: DELETE"], 403),
        ("/v1/charges", ["-da", "-Hx_http-METHOD: DELETE"], 403),
        ("/v1/charges", ["-da", "-HX.HTTP-Method_Override: DELETE"], 403),
        ("/v1/charges?_method=DELETE", ["-da"], 403),
        ("/files/@acme%2fwidget%23%3B", [], 200),
        ("/health", ["-HX-Method-Override;"], 403),
        ("/health", ["-HX-Original-URL: /admin"], 403),
    ],
)
def test_curl(proxy, version, path, arguments, expected):
    assert status(proxy, f"https://{PAY}{path}", version, *arguments) == expected


@both_versions
def test_curl_hears_the_refusal_of_an_upload(proxy, version, tmp_path):
    (body := tmp_path / "body").write_bytes(bytes(3 << 20))
    assert status(proxy, f"https://{PAY}/admin", version, "--data-binary", f"@{body}") == 403


@both_versions
def test_a_denied_request_spends_no_token(proxy, version):
    url = f"https://{re.sub('[-.]', '', version)}.shop.svc"
    assert [status(proxy, url + path, version) for path in ["/admin", "/health"] * 4] == [403, 200] * 3 + [
        403,
        429,
    ]


def test_requests(proxy):
    with requests.Session() as session:
        session.trust_env, session.headers["Host"] = False, "requests.shop.svc"
        url = "http://{}:{}".format(*proxy.address(80))
        replies = [session.post(url + path, b"x" * 100_000) for path in ["/admin", *["/v1/charges"] * 4]]
    assert [reply.status_code for reply in replies] == [403, 200, 200, 200, 429]
    assert ["x-read" in reply.headers for reply in replies] == [False, True, True, True, False]
    assert 1000 < int(replies[-1].headers["Retry-After"]) <= 1200


def test_node_keeps_its_http2_session(proxy):
    script = """
    const socket = require("tls").connect({...via, servername: "node.shop.svc", ALPNProtocols: ["h2"]});
    const session = require("http2").connect("https://node.shop.svc", {createConnection: () => socket});
    const ask = path => new Promise(done => session.request({":path": path}).on("response", done).resume());
    Promise.all(["/health", "/admin", "/health", "/health", "/health"].map(ask)).then(heads => {
        console.log(JSON.stringify(heads.map(head => [head[":status"], "retry-after" in head])));
        session.close();
    });"""
    expected = [[200, False], [403, False], [200, False], [200, False], [429, True]]
    assert json.loads(node(proxy, script).stdout) == expected


@both_ways
def test_grpc_gets_a_status_and_its_other_streams_go_on(proxy, port):
    def code(method):
        return channel.unary_unary(f"/L/{method}").future(b"hi", timeout=PATIENCE).code()

    with dial(proxy, port, f"ledger{port}.shop.svc") as channel:
        (lines := queue.SimpleQueue()).put(b"before")
        chat = channel.stream_stream("/L/Chat")(iter(lines.get, None), timeout=PATIENCE)
        assert next(chat) == b"BEFORE"
        assert code("Fail") == grpc.StatusCode.PERMISSION_DENIED
        assert code("Echo") == grpc.StatusCode.OK
        assert code("Echo") == grpc.StatusCode.RESOURCE_EXHAUSTED
        lines.put(b"after")
        lines.put(None)
        assert list(chat) == [b"AFTER"]


def test_workers_and_imports_share_a_bucket_and_tenants_do_not(proxy):
    def ask(client, name):
        client.send(request(name))
        return read_message(client).status

    def anew(name):
        with connect(proxy) as client:
            return ask(client, name)

    assert [anew(f"quota.{each}.svc") for each in ["shop", "ops"] * 15] == [200] * 20 + [429] * 10
    with connect(proxy) as client:  # one worker alone gets the whole of the Pod's share
        assert [ask(client, "quota.bank.svc") for _ in range(21)] == [200] * 20 + [429]


@pytest.mark.parametrize("field", [(":path", "/health"), (":method", "GET")])
def test_a_repeated_pseudo_header_is_refused_by_the_ramp(proxy, field):
    with connect_tls(proxy, PAY, alpn=["h2"]) as client:
        peer = H2Peer(client, client_side=True)
        peer.request(PAY, field, method="DELETE", path="/v1/charges/1")
        assert (b":status", b"400") in peer.wait_for(ResponseReceived).headers
    assert "repeats a pseudo-header" in proxy.logged(client)["detail"]


def test_extended_connect_needs_a_rule_of_its_own(proxy):
    with connect_tls(proxy, PAY, alpn=["h2"]) as client:
        peer = H2Peer(client, client_side=True)
        peer.request(PAY, (":protocol", "websocket"), method="CONNECT", path="/files/a", end=False)
        assert (b":status", b"403") in peer.wait_for(ResponseReceived).headers


def over_http1(proxy, path):
    with connect(proxy) as client:
        client.send(request(PAY, line=f"GET {path} HTTP/1.1"))
        return next(iter(read_message(client).all("x-read")), "").encode("latin-1")


def over_http2(proxy, path):
    with connect_tls(proxy, PAY, alpn=["h2"]) as client:
        peer = H2Peer(client, client_side=True)
        peer.h2.config.validate_inbound_headers = False
        peer.request(PAY, path=path)
        return dict(peer.wait_for(ResponseReceived).headers).get(b"x-read", b"")


_WORDS = ["/", "/", "/a", "a", "/public", "/admin", "/..", "/.", ".", "..", "%2e", "%2E", "%2f", "%25", "2e"]
_ODD = ["%", "?", "#", "%3f", "%23", ";", "\\", "%5c", "%00", "%61", "+", "é", "%c0%ae", "*", "%ff"]
paths = st.builds(
    lambda start, middle, end: start + "".join(middle) + end,
    st.sampled_from(["/v1/charges/", "/v1/", "/files/", "/%66iles/a", "/health", "/"]),
    st.lists(st.sampled_from(_WORDS + _ODD), max_size=4),
    st.sampled_from(["", "", "/public", "/admin"]),
)


@pytest.mark.parametrize("read_by_nginx", [over_http1, over_http2])
def test_whatever_gets_through_nginx_reads_as_a_path_that_a_rule_allows(proxy, read_by_nginx):
    passed = []

    @settings(max_examples=300)
    @given(paths)
    @example("/v1/admin#/public")
    @example("/files/%2e%2e/admin")
    @example("/v1/charges/a%2fadmin")
    def holds(path):
        if read := read_by_nginx(proxy, path):
            passed.append(path)
            assert ALLOWED.fullmatch(read)

    holds()
    assert len(passed) > 30
