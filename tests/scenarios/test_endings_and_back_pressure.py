"""How connections end, and what slow peers cost, on each path through the relay."""

import random
import socket
import ssl
import time
from contextlib import ExitStack

import pytest

from tests.support.clients import connect, connect_tls, roots, tls_context
from tests.support.messages import head, request
from tests.support.remotes import ALIAS_NAMES, OWN_NAMES, Remote
from tests.support.services import reencrypt, service
from tests.support.waiting import PATIENCE, background, wait_for

MIB = 1 << 20
BODY = random.Random(0).randbytes(MIB)
every_path = pytest.mark.parametrize("path", ["passthrough", "opaque", "http", "lifted"])


@pytest.fixture(scope="module")
def remote(lab):
    return lab.add(Remote(OWN_NAMES + ALIAS_NAMES))


@pytest.fixture(scope="module")
def proxy(lab, remote):
    return lab.serve(
        service("shop/passthrough", {443: remote.port}),
        service("shop/postgresql", {443: remote.port}, app_protocol="postgresql"),
        reencrypt("shop/opaque", {443: remote.port}, app_protocol="opaque"),
        reencrypt("shop/http", {443: remote.port}, pool="false"),  # the tests accept each connection by hand
        reencrypt("shop/lifted", {80: remote.port}, pool="false"),
    )


@pytest.fixture
def link(proxy, remote):
    """Both ends of a connection on which the remote may send without end, and the client `upload` bytes."""

    def link(path, upload=0):
        name = f"{path}.shop.svc"
        client = ends.enter_context(connect(proxy) if path == "lifted" else connect_tls(proxy, name))
        client.send(request(name, f"Content-Length: {upload}", line="POST / HTTP/1.1"))
        server = ends.enter_context(remote.accept())
        server.read_head()
        server.send(head("HTTP/1.1 200 OK"))
        client.read_head()
        return client, server

    remote.forget()
    with ExitStack() as ends:
        yield link


def send_and_close(stream, data):
    stream.send(data)
    stream.close()


@every_path
def test_a_client_that_shuts_its_write_side_still_gets_the_whole_reply(proxy, link, path):
    client, server = link(path)
    client.half_close()
    assert server.read_to_end() == b""
    background(send_and_close, server, BODY)
    assert client.read_to_end() == BODY
    client.close()
    assert proxy.logged(client)["result"] == "ok"


@pytest.mark.parametrize("path", ["passthrough", "opaque", "http"])
def test_a_bare_fin_is_passed_on_as_a_bare_fin(link, path):
    client, server = link(path)
    client.socket.shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionError, match="a FIN with no close_notify"):
        server.receive()
    background(send_and_close, server, BODY)
    assert client.read_to_end() == BODY


@pytest.mark.parametrize("path", ["passthrough", "opaque"])
def test_a_remote_that_shuts_its_write_side_still_gets_the_whole_upload(link, path):
    client, server = link(path)
    server.half_close()
    assert client.read_to_end() == b""
    background(send_and_close, client, BODY)
    assert server.read_to_end() == BODY


@every_path
def test_a_slow_reader_loses_nothing_when_the_remote_closes(link, path):
    client, server = link(path)
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    background(send_and_close, server, BODY * 8)
    received = bytearray()
    while data := client.receive():
        received += data
        time.sleep(0.001)
    assert received == BODY * 8


@pytest.mark.parametrize("tls_1_2_cipher", [None, "AESGCM", "CHACHA20"])
@pytest.mark.parametrize("name", ["postgresql.shop.svc", "opaque.shop.svc"])
def test_a_reset_after_the_remotes_close_notify_is_no_failure(proxy, remote, name, tls_1_2_cipher):
    """PostgreSQL ends so, because it closes without reading the client's close_notify."""
    context = tls_context(roots(proxy))
    if tls_1_2_cipher:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(tls_1_2_cipher)
    remote.forget()
    with connect_tls(proxy, name, context=context) as client:
        client.send(b"ask")
        server = remote.accept()
        assert server.read(3) == b"ask"
        server.send(b"answer")
        assert client.read(6) == b"answer"
        server.half_close()
        assert client.read_to_end() == b""
        server.abort()
        assert proxy.logged(client)["result"] == "ok"


@pytest.mark.parametrize(("path", "fin"), [("postgresql", False), ("passthrough", True), ("opaque", False)])
def test_a_reset_after_the_remotes_goodbye_is_a_failure_if_it_cuts_an_upload(proxy, remote, path, fin):
    remote.forget()
    with connect_tls(proxy, f"{path}.shop.svc") as client:
        client.send(b"ask")
        server = remote.accept()
        assert server.read(3) == b"ask"
        server.send(b"answer")
        assert client.read(6) == b"answer"
        server.half_close()
        if fin:
            server.socket.shutdown(socket.SHUT_WR)
        assert client.read_to_end() == b""
        client.socket.settimeout(0.3)
        with pytest.raises(TimeoutError):  # every buffer on the way is full
            client.send(BODY * 64)
        server.abort()
        assert proxy.logged(client)["result"] == "reset"


def test_a_reset_after_a_postgresql_reply_in_the_clear_is_a_failure_whatever_its_size(lab):
    start_up = b"\0\0\0\x08\0\3\0\0"
    reply = b"C\0\0\0\x11CREATE TABLE\0Z\0\0\0\5I"  # 24 bytes, as an alert is
    remote = lab.add(Remote(()))
    alias = service("shop/plain", {5432: remote.port}, app_protocol="postgresql", claim_ports="true")
    with lab.serve(alias, ports=[5432]) as proxy, connect(proxy, 5432) as client:
        client.send(start_up)
        server = remote.accept()
        assert server.read(len(start_up)) == start_up
        server.send(reply)
        assert client.read(24) == reply
        server.abort()
        line = proxy.logged(client)
        assert (line["protocol"], line["result"]) == ("postgresql", "reset")


@every_path
@pytest.mark.parametrize("size", [2, 10, MIB])  # 2 bytes make a record of the size of an alert
def test_a_remote_that_aborts_resets_the_client(proxy, link, path, size):
    client, server = link(path)
    sending = background(server.send, BODY[:size])
    assert client.read(size) == BODY[:size]
    sending.result(PATIENCE)
    server.abort()
    with pytest.raises(ConnectionResetError):
        client.read_to_end()
    assert proxy.logged(client)["result"] == "reset"


@every_path
def test_a_client_that_aborts_resets_the_remote(link, path):
    client, server = link(path, upload=MIB)
    client.send(b"part")
    assert server.read(4) == b"part"
    client.abort()
    with pytest.raises(ConnectionResetError):
        server.read_to_end()


@every_path
def test_a_truncated_body_never_ends_cleanly(link, path):
    client, server = link(path)
    server.send(b"part")
    assert client.read(4) == b"part"
    server.socket.close()  # no close_notify
    if path == "lifted":  # a plain client has only the FIN, and that is how the ending came
        assert client.read_to_end() == b""
    else:
        with pytest.raises(ConnectionError):
            client.read_to_end()


@every_path
@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_stalled_reader_blocks_its_writer_and_nobody_else(proxy, link, path, direction):
    total = 64  # MiB, well past what the kernel buffers
    client, server = link(path, upload=total * MIB)
    writer, reader = (server, client) if direction == "down" else (client, server)
    before = proxy.resident_bytes()
    sent = []

    def write():
        for _ in range(total):
            sent.append(writer.send(BODY))

    def blocked():
        count = len(sent)
        time.sleep(0.15)
        return count == len(sent)

    writing = background(write)
    wait_for(blocked)
    assert not writing.done()
    assert proxy.resident_bytes() - before < 8 * MIB

    other_client, other_server = link(path)
    background(send_and_close, other_server, BODY)
    assert other_client.read_to_end() == BODY

    assert all(reader.read(MIB) == BODY for _ in range(total))


@pytest.mark.parametrize("port", [80, 443])
def test_a_killed_process_resets_both_sides(lab, remote, port):
    remote.forget()
    aliases = reencrypt("shop/pay", {80: remote.port}), service("shop/through", {443: remote.port})
    with lab.serve(*aliases) as proxy:
        client = connect(proxy) if port == 80 else connect_tls(proxy, "through.shop.svc")
        client.send(request("pay.shop.svc"))
        server = remote.accept()
        server.read_head()
        server.send(head("HTTP/1.1 200 OK") + b"half")
        assert (client.read_head(), client.read(4)) == (head("HTTP/1.1 200 OK"), b"half")
    for end in client, server:
        with end, pytest.raises(ConnectionResetError):
            end.read_to_end()
