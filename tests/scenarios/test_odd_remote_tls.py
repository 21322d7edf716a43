"""Remotes whose TLS is old or odd, and what the log says when a handshake fails."""

import socket
import ssl

import pytest
import trustme

from tests.support.both_ways import both_ways, way_to
from tests.support.clients import bad_gateway, connect, connect_tls, curl, roots, tls_context
from tests.support.hellos import client_hello
from tests.support.messages import get
from tests.support.remotes import PUBLIC_CA, HttpRemote
from tests.support.servers import free_port, start, start_nginx
from tests.support.services import reencrypt

OLD_SUITES = ["AES256-GCM-SHA384", "AES128-SHA", "ECDHE-RSA-AES128-SHA"]
RENEGOTIATES = """
const pem = require('fs').readFileSync('remote.pem');
require('https').createServer({key: pem, cert: pem, maxVersion: 'TLSv1.2'}, (request, response) => {
  let size = 0;
  const count = part => size += part.length;
  const answer = () => request.on('data', count).on('end', () => response.end(`got ${size}`));
  request.socket.on('error', () => {}).renegotiate({}, error => error ? request.socket.destroy() : answer());
}).listen(%d, '127.0.0.1');
"""


def old_remote(lab, suite):
    site = HttpRemote(key_type=trustme.KeyType.RSA)
    site.context.maximum_version = ssl.TLSVersion.TLSv1_2
    site.context.set_ciphers(suite)
    return lab.add(site).port


def demanding(lab, version, alpn=()):
    site = lab.add(HttpRemote(alpn=alpn))
    site.context.maximum_version, site.context.verify_mode = version, ssl.CERT_REQUIRED
    PUBLIC_CA.configure_trust(site.context)
    return site.port


@pytest.fixture(scope="module")
def ports(lab):
    found = {suite.lower(): old_remote(lab, suite) for suite in OLD_SUITES}
    found["renegotiates"] = start(lab, port := free_port(), "node", "--eval", RENEGOTIATES % port)
    found["demands"] = demanding(lab, ssl.TLSVersion.TLSv1_3, ["h2", "http/1.1"])
    found["demands-early"] = demanding(lab, ssl.TLSVersion.TLSv1_2)
    found["plain"] = start_nginx(lab, port := free_port(), f"server {{ listen 127.0.0.1:{port}; }}")
    found["good"] = lab.add(HttpRemote()).port
    return found


@pytest.fixture(scope="module")
def proxy(lab, ports):
    return lab.serve(
        *(
            reencrypt(f"{tls}/{name}", {443: port, 80: port}, remote_tls=tls)
            for name, port in ports.items()
            for tls in ("modern", "legacy")
        )
    )


def offers_session(hello):
    """It has a session_ticket or a pre_shared_key that is not empty."""
    at = 43  # past the two headers, the version and the random
    for width in 1, 2, 1:  # the session id, the suites and the compression methods
        at += width + int.from_bytes(hello[at : at + width])
    at += 2
    while at < len(hello):
        kind, size = int.from_bytes(hello[at : at + 2]), int.from_bytes(hello[at + 2 : at + 4])
        if kind in (35, 41) and size:
            return True
        at += 4 + size
    return False


class AbortsOnSessions(HttpRemote):
    """As OpenSSL does with optional client certificates and no session id context. `ssl` sets one."""

    aborted = 0

    def _serve(self, stream):
        if offers_session(stream.socket.recv(65536, socket.MSG_PEEK)):
            self.aborted += 1
            stream.socket.sendall(bytes([21, 3, 3, 0, 2, 2, 80]))
            return stream.socket.close()
        super()._serve(stream)


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_a_remote_that_aborts_on_a_session_is_offered_none(lab, version):
    site = lab.add(AbortsOnSessions())
    site.context.maximum_version = ssl.TLSVersion[version]
    site.context.set_ecdh_curve("prime256v1")
    with lab.serve(reencrypt("shop/site", {443: site.port}, pool="false")) as proxy:
        for _ in range(8):
            with connect_tls(proxy, "site.shop.svc") as client:
                assert get(client, "site.shop.svc").status == 200
            assert proxy.logged(client)["result"] == "ok"
        assert site.aborted == 1
        direct = way_to(proxy, None, site.port, direct=True)
        assert direct.curl(direct.url).stdout == "hello"


@both_ways
@pytest.mark.parametrize("suite", OLD_SUITES)
def test_legacy_serves_an_old_suite(proxy, ports, suite, direct):
    way = way_to(proxy, f"{suite.lower()}.legacy.svc", ports[suite.lower()], direct)
    for _ in range(2):
        assert way.curl(way.url).stdout == "hello"


@pytest.mark.parametrize("suite", OLD_SUITES)
def test_without_legacy_the_log_names_it(proxy, suite):
    if suite in [each["name"] for each in ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).get_ciphers()]:
        pytest.skip("this Python offers the suite anyway")
    line = bad_gateway(proxy, f"{suite.lower()}.modern.svc")
    assert (line["result"], "remote-tls: legacy" in line["detail"]) == ("connect_failed", True)


@both_ways
def test_legacy_serves_a_remote_that_renegotiates(proxy, ports, direct):
    way = way_to(proxy, "renegotiates.legacy.svc", ports["renegotiates"], direct)
    assert way.curl(way.url, "--data", "x" * 500).stdout == "got 500"


def test_a_refused_renegotiation_gets_502_and_names_the_setting(proxy):
    done = curl(proxy, "https://renegotiates.modern.svc", "--write-out", "%{http_code}")
    line = proxy.logged(done)
    assert done.stdout.endswith("502"), done.stderr
    assert (line["result"], "remote-tls: legacy" in line["detail"]) == ("connect_failed", True)


@pytest.mark.parametrize(
    ("scheme", "version"),
    [
        ("https", "--http1.1"),
        ("https", "--http2"),
        ("http", "--http1.1"),
        ("http", "--http2-prior-knowledge"),
    ],
)
def test_a_remote_that_rejects_us_after_the_handshake_gets_the_client_a_502(proxy, scheme, version):
    done = curl(proxy, f"{scheme}://demands.modern.svc", version, "--write-out", "%{http_code}")
    line = proxy.logged(done)
    assert done.stdout.endswith("502"), done.stderr
    assert (line["result"], "client certificate" in line["detail"]) == ("connect_failed", True)


@pytest.mark.parametrize(
    ("name", "words"), [("plain", "does not speak TLS"), ("demands-early", "client certificate")]
)
def test_another_fault_is_not_blamed_on_age(proxy, name, words):
    detail = bad_gateway(proxy, f"{name}.modern.svc")["detail"]
    assert (words in detail, "legacy" in detail) == (True, False)


@pytest.mark.parametrize("leave", ["close", "abort"])
def test_a_client_that_gives_up_is_not_asked_about_trust(proxy, leave):
    with connect(proxy, 443) as client:
        client.send(client_hello("good.modern.svc"))
        client.receive()
        getattr(client, leave)()
    detail = proxy.logged(client)["detail"]
    assert ("the client left" in detail, "trust" in detail) == (True, False)


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_a_client_that_rejects_our_root_is(lab, proxy, version):
    context = tls_context(lab.public_ca)
    context.maximum_version = ssl.TLSVersion[version]
    with connect(proxy, 443) as client, pytest.raises(ssl.SSLCertVerificationError):
        client.start_tls(context, server_hostname="good.modern.svc")
    assert "does it trust our ca.crt?" in proxy.logged(client)["detail"]


def test_a_client_with_no_suite_of_ours_is_told_apart(proxy):
    context = tls_context(roots(proxy))
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("AES128-SHA")
    with connect(proxy, 443) as client, pytest.raises(ssl.SSLError):
        client.start_tls(context, server_hostname="good.modern.svc")
    assert "no shared cipher" in (detail := proxy.logged(client)["detail"]) and "trust" not in detail
