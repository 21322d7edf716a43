"""A filter can wait, or ask for a retry, in either HTTP version. Only this file knows of these two."""

import pytest
import trio
from h2.events import DataReceived, ResponseReceived

from egress_proxy.connection.http.codec.message import FieldNames
from egress_proxy.connection.http.exchange import Filter, Reply, Retry, Wait
from egress_proxy.connection.http.filters.chain import FILTERS
from egress_proxy.connection.io.fibers import in_trio
from egress_proxy.model.results import Result
from tests.support.clients import connect_tls, curl
from tests.support.http2 import H2Peer
from tests.support.messages import read_message, request
from tests.support.proxy import write_manifests
from tests.support.servers import free_port, start_nginx
from tests.support.services import reencrypt
from tests.support.waiting import wait_for

PAY = "pay.shop.svc"
WANTS_TOKEN = FieldNames([b"x-wants-token"])
NGINX = """
server {
  listen 127.0.0.1:%d ssl http2;
  location / { return 200 "$request_method $http_x_token"; }
  location /upload { client_body_buffer_size 1m; proxy_pass https://127.0.0.1:$server_port/; }
  location /busy { if ($http_x_attempt != 2) { return 503; } return 200 "third time"; }
  location /down { return 503 "attempt $http_x_attempt"; }
}
"""
both_versions = pytest.mark.parametrize("version", ["--http1.1", "--http2"])


class Token(Filter):
    """It takes a second to get one."""

    def __init__(self, site):
        pass

    def on_request(self, exchange):
        async def fetch():
            await in_trio(trio.sleep)(1)
            if exchange.request.values(WANTS_TOKEN) == b"forbidden":
                return Reply(Result.DENIED, "no token", status=403)
            return exchange.request.add(b"x-token", b"fresh")

        return Wait(fetch) if exchange.request.has(WANTS_TOKEN) else None


class RetryOn503(Filter):
    retries = True

    def __init__(self, site):
        pass

    def on_request(self, exchange):
        exchange.request.add(b"x-attempt", b"%d" % exchange.attempts)

    def on_response(self, exchange, response):
        return Retry() if response.status == 503 and exchange.attempts < 3 else None


@pytest.fixture(scope="module")
def proxy(lab):
    start_nginx(lab, port := free_port(), NGINX % port)
    return lab.serve(
        reencrypt("shop/pay", {443: port}),
        flags=["--policy", write_manifests(lab.folder / "policy.yaml", {"logRequests": True})],
        constants={"connection.http.filters.chain.FILTERS": [*FILTERS, Token, RetryOn503]},
    )


def statuses_logged(proxy, client):
    wait_for(lambda: proxy.access_log(caller_address=client.source, event="connection"), "its line")
    return [line["status"] for line in proxy.access_log(caller_address=client.source, event="request")]


@both_versions
def test_a_request_and_its_body_wait(proxy, version, tmp_path):
    (body := tmp_path / "body").write_bytes(bytes(500_000))
    done = curl(proxy, f"https://{PAY}/upload", version, "-HX-Wants-Token: yes", "--data-binary", f"@{body}")
    assert (done.stdout, statuses_logged(proxy, done)) == ("POST fresh", [200])


@both_versions
def test_a_wait_may_end_in_a_refusal(proxy, version):
    done = curl(proxy, f"https://{PAY}/", version, "-HX-Wants-Token: forbidden", "-w%{http_code}")
    assert (done.stdout[-3:], statuses_logged(proxy, done)) == ("403", [403])


@both_versions
def test_a_client_may_leave_during_a_wait(proxy, version):
    done = curl(proxy, f"https://{PAY}/", version, "-HX-Wants-Token: yes", "--max-time", "0.5")
    assert (done.stdout, len(statuses_logged(proxy, done))) == ("", 1)


def test_in_http1_answers_keep_their_order(proxy):
    sent = [request(PAY, line="GET /busy HTTP/1.1"), request(PAY, "X-Wants-Token: yes"), request(PAY)]
    with connect_tls(proxy, PAY) as client:
        client.send(b"".join(sent))
        assert [read_message(client).body for _ in sent] == [b"third time", b"GET fresh", b"GET "]


def test_in_http2_a_wait_holds_up_no_other_stream(proxy):
    with connect_tls(proxy, PAY, alpn=["h2"]) as stream:
        client = H2Peer(stream, client_side=True)
        slow, quick = client.request(PAY, ("x-wants-token", "yes")), client.request(PAY)
        assert [client.wait_for(ResponseReceived).stream_id for _ in range(2)] == [quick, slow]
        assert client.wait_for(DataReceived).data == b"GET fresh"


@both_versions
def test_the_client_sees_only_the_last_attempt(proxy, version):
    done = curl(proxy, f"https://{PAY}/{{busy,down,busy}}", version, "-w %{num_connects},")
    assert done.stdout == "third time 1,attempt 3 0,third time 0,"
    assert statuses_logged(proxy, done) == [200, 503, 200]


@both_versions
def test_what_cannot_be_sent_again_is_not(proxy, version):
    assert curl(proxy, f"https://{PAY}/down", version, "--data", "card").stdout == "attempt 0"
