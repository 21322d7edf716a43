"""A remote repeats the key, or a client tries to unseat it. The real process, with real clients."""

import gzip

import pytest

from tests.support.clients import connect, connect_tls, curl
from tests.support.messages import head, read_message, request, response
from tests.support.remotes import Remote
from tests.support.servers import free_port, start_nginx
from tests.support.services import MARKER, reencrypt, secret

PAY = "pay.shop.svc"
NGINX = """server {
  listen 127.0.0.1:%d ssl http2;
  gzip on; gzip_types *; gzip_min_length 0;
  location /body { return 403 "bad key: $http_x_api_key"; }
  location /location { return 302 "/login?key=$http_x_api_key"; }
  location /header { add_header X-Echo $http_authorization; return 200; }
  location / { add_header Set-Cookie "session=1"; return 200 "for $http_x_account"; }
}"""


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote())


@pytest.fixture(scope="module")
def proxy(lab, remote):
    start_nginx(lab, port := free_port(), NGINX % port)
    keys = {
        "X_Api_Key": f"key-{MARKER}",
        "Authorization": f"Bearer t-{MARKER}",
        "X_Account": "acct_0123456789",
    }
    cookies = secret("shop/cookies", **keys)
    cookies["metadata"]["annotations"]["egress-proxy/pass-cookies"] = "true"
    return lab.serve(
        secret("shop/token", **keys),
        cookies,
        reencrypt("shop/nginx", {443: port}, credentials="token"),
        reencrypt("shop/cookies", {443: port}, credentials="cookies"),
        reencrypt("shop/pay", {443: remote.port, 80: remote.port}, credentials="token", pool="false"),
    )


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("/body", [], "403 held the value of 'X-Api-Key'"),
        ("/body", ["--compressed"], "403 held the value of 'X-Api-Key'"),
        ("/location", [], "302 held the value of 'X-Api-Key'"),
        ("/header", [], "200 held the value of 'Authorization'"),
    ],
)
def test_curl_never_sees_the_key_that_nginx_repeats(proxy, version, path, options, cause):
    earlier = len(proxy.access_log(result="credential_echoed"))
    seen = curl(proxy, f"https://nginx.shop.svc{path}", version, "--include", *options)
    assert MARKER not in seen.stdout
    assert seen.returncode or seen.stdout.split()[1] == "502"
    assert proxy.wait_for_line(earlier + 1, result="credential_echoed")["detail"].endswith(cause)


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_an_account_comes_back_and_a_session_only_if_the_secret_says_so(proxy, version):
    for name, has_cookie in ("nginx", False), ("cookies", True):
        seen = curl(proxy, f"https://{name}.shop.svc/", version, "--include", "--compressed").stdout
        assert (seen.endswith("for acct_0123456789"), "session=1" in seen) == (True, has_cookie)


def test_a_body_that_is_under_way_is_cut(proxy, remote):
    with connect(proxy) as client:
        client.send(request(PAY))
        read_message(stream := remote.accept())
        stream.send(head("HTTP/1.1 200 OK") + b"data: 1\n\nkey-" + MARKER[:9].encode())
        client.read_head()
        assert client.read(9) == b"data: 1\n\n"
        stream.send(MARKER[9:].encode())
        with pytest.raises(ConnectionResetError):
            client.receive()
    assert proxy.logged(client)["result"] == "credential_echoed"


@pytest.mark.parametrize("body", [b"it ends in key-", bytes(20 << 20)], ids=["a near miss", "a large one"])
@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_a_body_that_ends_with_its_connection_arrives_whole(proxy, remote, body, coding):
    sent = gzip.compress(body, 1) if coding == "gzip" else body[:50_000]
    with connect_tls(proxy, PAY) as client:
        client.send(request(PAY))
        read_message(stream := remote.accept())
        stream.send(head("HTTP/1.1 200 OK", f"Content-Encoding: {coding}") + sent)
        stream.half_close()
        client.read_head()
        assert client.read_to_end() == sent


def test_a_client_cannot_have_an_added_header_stripped_joined_or_answered_unreadably(proxy, remote):
    fields = (
        "Connection: keep-alive, X-Account, x_api_key",
        "Proxy-Connection: Authorization",
        "X-Api_Key: mine",
        "x.account: mine",
        "Accept-Encoding: br, gzip;q=0.5, zstd, *",
        "Sec-WebSocket-Extensions: permessage-deflate",
        "Transfer-Encoding: chunked",
    )
    with connect(proxy) as client:
        client.send(request(PAY, *fields, line="POST / HTTP/1.1") + b"0\r\nX-Account: mine\r\nA: b\r\n\r\n")
        seen = read_message(stream := remote.accept())
        assert stream.read_head() == b"0\r\nA: b\r\n\r\n"
        stream.send(response())
        assert read_message(client).status == 200
    assert (seen["connection"], seen["accept-encoding"]) == ("keep-alive", "gzip;q=0.5")
    assert not any(word in seen.head for word in (b"mine", b"Proxy-", b"permessage"))
