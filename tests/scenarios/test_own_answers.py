"""A request is judged before its remote is dialled, and its client gets to read the ramp's answer."""

import http.client
import time

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

from tests.support.both_ways import run
from tests.support.clients import connect, connect_tls, curl, roots, tls_context
from tests.support.messages import get, read_message, request
from tests.support.programs import need
from tests.support.remotes import DeadPort, HttpRemote
from tests.support.services import reencrypt

PAY, LIMITED = "pay.shop.svc", "limited.shop.svc"
PIECE, PIECES, PAUSE = 64 << 10, 20, 0.1  # an upload of two seconds
JAVA = """
import java.net.*;

class Upload {
    public static void main(String[] urls) throws Exception {
        java.util.Arrays.stream(urls).parallel().map(Upload::status).forEachOrdered(System.out::println);
    }

    static String status(String url) {
        try {
            var connection = (HttpURLConnection) URI.create(url).toURL().openConnection();
            connection.setDoOutput(true);
            connection.setFixedLengthStreamingMode(%(piece)d * %(pieces)d);
            try (var body = connection.getOutputStream()) {
                for (int i = 0; i < %(pieces)d; i++, Thread.sleep(%(pause)d)) body.write(new byte[%(piece)d]);
            }
            return "" + connection.getResponseCode();
        } catch (Exception error) {
            return error.toString();
        }
    }
}
""" % {"piece": PIECE, "pieces": PIECES, "pause": PAUSE * 1000}  # noqa: UP031
every_way = pytest.mark.parametrize(
    ("scheme", "version"),
    [
        ("https", "--http1.1"),
        ("https", "--http2"),
        ("http", "--http1.1"),
        ("http", "--http2-prior-knowledge"),
    ],
)


@pytest.fixture(scope="module")
def site(lab):
    return lab.add(HttpRemote())


@pytest.fixture(scope="module")
def proxy(lab, site):
    def to(remote):
        return dict.fromkeys((443, 80), remote.port)

    lab.dns.records["gone.remote.test"] = []
    proxy = lab.serve(
        reencrypt("shop/pay", to(site), allow_requests="GET /"),
        reencrypt("shop/limited", to(site), rate_limit="1/h", pool="false"),
        reencrypt("shop/down", to(lab.add(DeadPort())), allow_requests="GET /"),
        reencrypt("shop/gone", to(site), "gone.remote.test"),
        reencrypt("shop/impostor", to(lab.add(HttpRemote(ca=trustme.CA())))),
    )
    assert curl(proxy, f"http://{LIMITED}").stdout == "hello"
    return proxy


@every_way
def test_a_forbidden_request_gets_403_while_the_remote_is_down(proxy, scheme, version):
    done = curl(proxy, f"{scheme}://down.shop.svc/admin", version, "-w%{http_code}")
    assert (done.stdout[-3:], proxy.logged(done)["result"]) == ("403", "denied")


@every_way
@pytest.mark.parametrize(
    ("alias", "cause", "result"),
    [
        ("down", "The remote could not be reached.", "connect_failed"),
        ("gone", "The remote's name did not resolve.", "dns_failed"),
        ("impostor", "The remote's certificate could not be verified.", "remote_untrusted"),
    ],
)
def test_a_remote_that_cannot_be_reached_is_a_502_with_its_cause(
    proxy, scheme, version, alias, cause, result
):
    done = curl(proxy, f"{scheme}://{alias}.shop.svc/", version, "-w%{http_code}")
    assert (done.stdout, proxy.logged(done)["result"]) == (f"egress-proxy: {cause}\n502", result)


def test_a_remote_that_was_down_at_the_handshake_is_dialled_for_a_later_request(lab):
    port = (down := DeadPort()).port
    proxy = lab.serve(reencrypt("shop/pay", {443: port}, allow_requests="GET /"))
    with proxy, connect_tls(proxy, PAY, alpn=["h2", "http/1.1"]) as client:
        client.send(request(PAY, line="GET /admin HTTP/1.1"))
        assert read_message(client).status == 403
        down.close()
        lab.add(HttpRemote(address=("127.0.0.1", port)))
        assert get(client, PAY).status == 200


@every_way
def test_refusals_cost_the_remote_nothing(proxy, site, scheme, version):
    def status():
        return curl(proxy, f"{scheme}://{LIMITED}", version, "-w%{http_code}").stdout[-3:]

    status()  # the first client that offers both versions makes the ramp ask which the remote speaks
    dialled = len(site.connections)
    assert ([status() for _ in range(3)], len(site.connections)) == (["429"] * 3, dialled)


@pytest.mark.parametrize(
    ("name", "headers", "status"),
    [(PAY, {"Content-Length": PIECE * PIECES}, 403), (LIMITED, {"Connection": "close"}, 429)],
    ids=["kept alive", "chunked, and closing"],
)
def test_http_client_reads_a_refusal_after_a_slow_upload(proxy, name, headers, status):
    def slowly():
        for _ in range(PIECES):
            yield bytes(PIECE)
            time.sleep(PAUSE)

    client = http.client.HTTPConnection(name)
    client.sock = tls_context(roots(proxy)).wrap_socket(connect(proxy, 443).socket, server_hostname=name)
    with client.sock:
        client.request("POST", "/", slowly(), headers)
        assert client.getresponse().status == status


def test_java_reads_a_refusal_after_a_slow_upload(proxy, tmp_path):
    root = x509.load_pem_x509_certificate((proxy.folder / "ca/ca.crt").read_bytes())
    store = pkcs12.serialize_java_truststore([pkcs12.PKCS12Certificate(root, b"root")], NoEncryption())
    (tmp_path / "roots").write_bytes(store)
    (tmp_path / "hosts").write_text(f"127.0.0.1 {PAY} {LIMITED}\n")
    (tmp_path / "Upload.java").write_text(JAVA)
    options = f"-Djavax.net.ssl.trustStore={tmp_path}/roots", f"-Djdk.net.hosts.file={tmp_path}/hosts"
    urls = [f"https://{name}:{proxy.address(443)[1]}/" for name in (PAY, LIMITED)]
    done = run(need("java"), "-XX:TieredStopAtLevel=1", *options, tmp_path / "Upload.java", *urls)
    assert done.stdout.split() == ["403", "429"], done.stderr


@pytest.mark.parametrize("chunked", [False, True])
def test_the_request_behind_a_refused_body_is_served_and_the_body_is_not(proxy, site, chunked):
    site.requests.clear()
    body = request(PAY, "X-Smuggled: 1")
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    with connect_tls(proxy, PAY) as client:
        client.send(request(PAY, framing, line="POST / HTTP/1.1") + body[:9])
        assert read_message(client).status == 403
        client.send(body[9:] + request(PAY))
        assert (read_message(client).status, get(client, PAY).status) == (200, 200)
    assert [each.all("x-smuggled") for each in site.requests] == [[], []]


@pytest.fixture(scope="module")
def impatient(lab, site):
    bounds = {"MAX_DRAIN": 1 << 20, "DRAIN_IDLE": 0.3}
    users = "connection.http.http1", "connection.downstream.refuse"
    constants = {f"{module}.{name}": value for module in users for name, value in bounds.items()}
    return lab.serve(reencrypt("shop/pay", {80: site.port}, allow_requests="GET /"), constants=constants)


@pytest.mark.parametrize("goes_on", [True, False], ids=["for ever", "silent"])
@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_the_drain_is_bounded_by_size_and_by_silence(impatient, connection, goes_on):
    with connect(impatient) as client:
        fields = "Transfer-Encoding: chunked", f"Connection: {connection}"
        client.send(request(PAY, *fields, line="POST / HTTP/1.1") + b"fffffffff\r\n")
        assert read_message(client).status == 403
        if goes_on:
            with pytest.raises(ConnectionError):
                client.send(bytes(64 << 20))
        line = impatient.logged(client)
    assert (line["result"], line["bytes_up"] < 2 << 20) == ("denied", True)
