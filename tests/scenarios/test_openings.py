"""ClientHellos as browsers and networks deliver them, and first bytes that are no opening at all."""

import errno
import subprocess

import pytest

from tests.support.clients import connect, connect_tls, roots
from tests.support.hellos import client_hello, in_records, trickle, with_extensions
from tests.support.messages import get, head, read_message, request
from tests.support.programs import need
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, HttpRemote, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import PATIENCE

GREASE, ECH, UNKNOWN = 0x0A0A, 0xFE0D, 0x7777
HELLO = client_hello("raw.shop.svc")
LIKE_CHROME = {
    GREASE: b"",
    ECH: b"\0\0\1\0\1\7\0\x20" + bytes(32) + b"\0\x90" + bytes(144),
    UNKNOWN: bytes(1400),
}
both_modes = pytest.mark.parametrize("name", ["through.shop.svc", "pay.shop.svc"])


@pytest.fixture(scope="module")
def raw(lab):
    return lab.add(Remote(names=None))


@pytest.fixture(scope="module")
def proxy(lab, raw):
    port = lab.add(HttpRemote(OWN_NAMES + ALIAS_NAMES, alpn=["http/1.1"])).port
    return lab.serve(
        service("shop/raw", {443: raw.port}),
        service("shop/through", {443: port}),
        reencrypt("shop/pay", {443: port, 80: port}),
    )


@pytest.mark.parametrize(
    ("hello", "piece"),
    [
        pytest.param(HELLO, 1, id="a byte at a time"),
        pytest.param(in_records(HELLO, 1), 4096, id="a record for each byte"),
        pytest.param(in_records(HELLO, 100), 7, id="records and reads cut apart"),
        pytest.param(with_extensions(HELLO, LIKE_CHROME), 1448, id="SNI in the second segment"),
        pytest.param(with_extensions(HELLO, {UNKNOWN: bytes(60_000)}), 100, id="near the limit"),
        pytest.param(HELLO + b"\x17\x03\x03\x00\x05early", 4096, id="early data in the same read"),
    ],
)
def test_the_remote_gets_the_hello_byte_for_byte(proxy, raw, hello, piece):
    with connect(proxy, 443) as client:
        trickle(client.socket, hello, piece)
        client.half_close()
        with raw.accept() as server:
            assert server.read_to_end() == hello
    assert proxy.logged(client)["alias"] == "shop/raw"


@both_modes
@pytest.mark.parametrize(
    "send_hello",
    [trickle, lambda sock, hello: sock.sendall(in_records(hello, 50))],
    ids=["a byte at a time", "several records"],
)
def test_the_handshake_completes_after_a_hello_in_pieces(proxy, name, send_hello):
    with connect_tls(proxy, name, send_hello=send_hello) as client:
        assert get(client, name).body == b"hello"


@both_modes
def test_the_handshake_completes_with_grease_and_ech(proxy, name):
    command = [need("openssl"), "s_client", "-connect", "{}:{}".format(*proxy.address()), "-servername", name]
    command += ["-CAfile", roots(proxy), "-verify_hostname", name, "-verify_return_error"]
    command += ["-serverinfo", f"{GREASE},{ECH}", "-alpn", b"\x8a\x8a,http/1.1"]
    result = subprocess.run(command, input=b"", capture_output=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    assert b"ALPN protocol: http/1.1" in result.stdout


@pytest.mark.parametrize(
    "opening",
    [
        pytest.param(b"\x16\x03\x01\x00\x08\x01\x00\x00\x04junk", id="a hello that ends too soon"),
        pytest.param(b"\x16\x03\x01\x00\x04\x02\x00\x00\x00", id="not a ClientHello"),
        pytest.param(with_extensions(HELLO, {UNKNOWN: bytes(65_600 - len(HELLO))}), id="over the limit"),
    ],
)
def test_a_malformed_hello_gets_a_decode_error(proxy, opening):
    with connect(proxy, 443) as client:
        client.send(opening)
        alert = client.read(7)
    assert (alert[0], alert[5:]) == (0x15, bytes([2, 50]))
    assert proxy.logged(client)["result"] == "bad_opening"


@pytest.mark.parametrize("opening", [b"\x00\x01\x02\xff" * 8, HELLO[:100]], ids=["noise", "half a hello"])
def test_a_client_that_leaves_without_a_name_is_routed_nowhere(proxy, opening):
    with connect(proxy, 443) as client:
        client.send(opening)
        try:
            client.half_close()
        except OSError as error:  # noise is answered with a reset, which may come first
            assert error.errno == errno.ENOTCONN
        line = proxy.logged(client)
    assert line["result"] in {"bad_opening", "no_name"}
    assert line["remote"] is None


@pytest.mark.parametrize(
    ("opening", "status"),
    [
        pytest.param(request("pay.shop", "Cookie: " + "c" * 60_000), 200, id="a large head"),
        pytest.param(request("pay.shop", "Cookie: " + "c" * 66_000), 431, id="too large a head"),
        pytest.param(head("GET / HTTP/1.0"), 400, id="HTTP/1.0 with no Host"),
        pytest.param(head("GET / HTTP/1.1"), 400, id="no Host"),
        pytest.param(request("pay.shop/x y"), 400, id="a bad Host"),
    ],
)
def test_a_plain_opening_in_pieces(proxy, opening, status):
    with connect(proxy) as client:
        trickle(client.socket, opening, max(1, len(opening) // 20))
        assert read_message(client).status == status
